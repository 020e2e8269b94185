"""Compares image features by the test error of linear classifiers that lossd fits on them.

    python examples/image_features.py [DIRECTORY]

The last two rows show how features determine linear separability: two concentric rings are not linearly
separable in Cartesian coordinates, but are in polar coordinates.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import image_utils
import numpy as np
from matplotlib.figure import Figure
from server_utils import open_client
from sklearn.datasets import make_circles
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import lossd

RANDOM_SEARCH_TRIALS = 300
L2_CANDIDATES = (1e-4, 1e-2, 1.0)
MIN_IMAGES_PER_CLASS = 6
"""Ensures that every class occurs in the training, validation and test sets."""


class FeatureReport(NamedTuple):
    name: str
    feature_count: int
    random_search_error: float
    solver_error: float


def split_indices(labels: np.ndarray) -> list[np.ndarray]:
    """Returns the row indices of a stratified 75% / 25% split."""
    return train_test_split(np.arange(len(labels)), stratify=labels, random_state=0)


def compute_error_rate(
    client: lossd.Client, head: lossd.Linear | tuple, features: np.ndarray, labels: np.ndarray
) -> float:
    return client.evaluate(features, labels, head=head, loss="classerror").loss


def fit_by_random_search(client: lossd.Client, features: np.ndarray, labels: np.ndarray) -> lossd.Linear:
    """The baseline: samples random weight matrices, and returns the one with the lowest training error."""
    rng, shape = np.random.default_rng(0), (labels.max() + 1, features.shape[1])
    candidates = ((rng.standard_normal(shape, np.float32), None) for _ in range(RANDOM_SEARCH_TRIALS))
    return lossd.Linear(*min(candidates, key=lambda head: compute_error_rate(client, head, features, labels)))


def fit_by_solver(client: lossd.Client, features: np.ndarray, labels: np.ndarray) -> lossd.Linear:
    """Selects `l2` on a validation split, then fits on all rows."""
    train_indices, validation_indices = split_indices(labels)
    validation_set = features[validation_indices], labels[validation_indices]

    def compute_validation_error(l2: float) -> float:
        fit = client.fit(features[train_indices], labels[train_indices], l2=l2, validation=validation_set)
        return fit.history[-1].validation_error

    return client.fit(features, labels, l2=min(L2_CANDIDATES, key=compute_validation_error)).head


def evaluate_features(
    client: lossd.Client, name: str, features: np.ndarray, labels: np.ndarray
) -> FeatureReport:
    train_indices, test_indices = split_indices(labels)
    features = np.asarray(features, np.float32).reshape(len(labels), -1)
    # Standardizing makes random weights and `l2` comparable across feature sets.
    features = StandardScaler().fit(features[train_indices]).transform(features)
    errors = []
    for fit_head in (fit_by_random_search, fit_by_solver):
        head = fit_head(client, features[train_indices], labels[train_indices])
        errors.append(compute_error_rate(client, head, features[test_indices], labels[test_indices]))
    return FeatureReport(name, features.shape[1], *errors)


def generate_feature_sets(
    images_by_class: dict[str, list], convnet: str | None
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields (name, features, labels) for each feature set."""
    sources = [source for images in images_by_class.values() for source in images]
    labels = np.repeat(range(len(images_by_class)), [len(images) for images in images_by_class.values()])
    thumbnails = image_utils.load_thumbnails(sources)
    train_indices, _ = split_indices(labels)
    yield "raw pixels", thumbnails, labels
    yield (
        "hue histogram",
        np.stack([image_utils.compute_hue_histogram(image) for image in thumbnails]),
        labels,
    )
    yield "HoG", np.stack([image_utils.compute_hog(image) for image in thumbnails]), labels
    yield "visual words", image_utils.compute_visual_words(thumbnails, train_indices), labels
    if convnet:
        yield "ConvNet", image_utils.compute_convnet_features(sources, convnet), labels
    points, ring_labels = make_circles(1000, noise=0.05, factor=0.5, random_state=0)
    x, y = points.T
    yield "rings, Cartesian", points, ring_labels
    yield "rings, polar", np.column_stack([np.hypot(x, y), np.arctan2(y, x)]), ring_labels


def plot_errors(reports: list[FeatureReport], path: Path) -> None:
    figure = Figure((7, 4.5), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(reports))
    names, _, random_search_errors, solver_errors = zip(*reports, strict=True)
    for offset, errors, label, color in [
        (-0.2, random_search_errors, "random search", "silver"),
        (0.2, solver_errors, "L-BFGS", "C0"),
    ]:
        bars = axes.barh(positions + offset, 100 * np.array(errors), 0.4, label=label, color=color)
        axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.set(yticks=positions, yticklabels=names, xlabel="test error (%)", xlim=(0, 108))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "directory", nargs="?", type=Path, help="one subdirectory per class (default: photograph tiles)"
    )
    parser.add_argument(
        "--convnet", default="microsoft/resnet-50", help="a Hugging Face model, or a directory"
    )
    parser.add_argument(
        "--no-convnet", dest="convnet", action="store_const", const=None, help="run without PyTorch"
    )
    parser.add_argument("--plot", type=Path, default=Path("image_features.png"), help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.directory:
        images_by_class = image_utils.find_image_files(arguments.directory)
    else:
        images_by_class = image_utils.crop_photograph_tiles()
    counts = {name: len(images) for name, images in images_by_class.items()}
    if len(counts) < 2 or min(counts.values()) < MIN_IMAGES_PER_CLASS:
        parser.error(
            f"{arguments.directory} must have at least 2 subdirectories with at least "
            f"{MIN_IMAGES_PER_CLASS} images each, got {counts or 'none'}"
        )

    reports = []
    with open_client() as client:
        for name, features, labels in generate_feature_sets(images_by_class, arguments.convnet):
            print(f"Fitting on {name}", flush=True)
            reports.append(evaluate_features(client, name, features, labels))
    print(f"\nTest error on {sum(counts.values())} images of {len(counts)} classes, and on two rings\n")
    print(f"{'features':<18}{'size':>6}{'random search':>15}{'L-BFGS':>8}")
    for report in reports:
        print("{:<18}{:>6}{:>15.1%}{:>8.1%}".format(*report))
    plot_errors(reports, arguments.plot)
    print(f"\nSaved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
