import re

import numpy as np
import pytest
from PIL import Image

from tests.optional import require_package

CLASSICAL_FEATURES = ["raw pixels", "hue histogram", "HoG", "visual words"]
RING_FEATURES = ["rings, Cartesian", "rings, polar"]


def parse_errors(output):
    """Returns the random-search errors and the solver's errors, each keyed by feature set."""
    rows = re.findall(r"^(.+?) +\d+ +(\S+)% +(\S+)%$", output, re.MULTILINE)
    return [{row[0]: float(row[column]) for row in rows} for column in (1, 2)]


@pytest.mark.slow
def test_better_features_have_lower_test_error(run_example, tmp_path):
    require_package("torch")
    require_package("transformers")
    random_search_errors, solver_errors = parse_errors(run_example("image_features.py"))
    assert list(solver_errors) == [*CLASSICAL_FEATURES, "ConvNet", *RING_FEATURES]
    assert all(solver_errors[name] < random_search_errors[name] for name in [*CLASSICAL_FEATURES, "ConvNet"])
    assert solver_errors["ConvNet"] < solver_errors["visual words"] < solver_errors["raw pixels"]
    assert solver_errors["rings, polar"] == 0
    assert solver_errors["rings, Cartesian"] > 30
    with Image.open(tmp_path / "image_features.png") as plot:
        assert plot.format == "PNG"


def write_stripes(directory, image_count):
    """Writes two classes that differ in stripe orientation, in several sizes, formats and bit depths."""
    rng = np.random.default_rng(0)
    for name, axis in [("horizontal", 0), ("vertical é", 1)]:
        (directory / name).mkdir(parents=True)
        (directory / name / "._0.png").write_text("macOS resource fork")
        (directory / name / "notes.txt").write_text("not an image")
        for index in range(image_count):
            wave = np.sin(np.indices(rng.integers(40, 60, 2))[axis] / 2 + rng.uniform(0, 6)) / 4 + 0.5
            suffix, dtype = [("JPG", np.uint8), ("png", np.uint8), ("png", np.uint16)][index % 3]
            Image.fromarray((wave * np.iinfo(dtype).max).astype(dtype)).save(
                directory / name / f"{index}.{suffix}"
            )


@pytest.mark.slow
def test_images_are_loaded_from_directory(run_example, server, tmp_path):
    write_stripes(tmp_path / "stripes", 18)
    output = run_example(
        "image_features.py", "stripes", "--no-convnet", "--plot", "plot.svg", address=server.address
    )
    solver_errors = parse_errors(output)[1]
    assert "36 images of 2 classes" in output
    assert list(solver_errors) == CLASSICAL_FEATURES + RING_FEATURES
    assert solver_errors["HoG"] == 0
    assert "visual words" in (tmp_path / "plot.svg").read_text()


def test_too_few_images_are_rejected(run_example, tmp_path):
    write_stripes(tmp_path / "stripes", 2)
    assert "at least 6 images each, got {'horizontal': 2, " in run_example(
        "image_features.py", "stripes", expected_exit_code=2
    )
