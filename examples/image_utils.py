"""Loads labeled images from a directory or from scikit-image's photographs, and extracts features."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import skimage
from PIL import Image, ImageOps
from rich.progress import track
from sklearn.cluster import MiniBatchKMeans
from sklearn.feature_extraction.image import extract_patches_2d

type ImageSource = Path | Image.Image
"""An image, or a path that is read on demand so that a large dataset fits in memory."""

THUMBNAIL_SIZE = 32
# skimage.data's documentation credits each photograph.
PHOTOGRAPHS = (
    *("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry"),
    *("brick", "grass", "gravel", "camera"),
)


def crop_photograph_tiles(tile_count: int = 50, tile_size: int = 48) -> dict[str, list[ImageSource]]:
    """Returns non-overlapping square tiles, with each photograph as one class."""
    rng, images_by_class = np.random.default_rng(0), {}
    for name in PHOTOGRAPHS:
        photograph = Image.fromarray(getattr(skimage.data, name)())
        corners = list(product(*(range(0, length - tile_size + 1, tile_size) for length in photograph.size)))
        sampled_corners = rng.permutation(corners)[:tile_count].tolist()
        images_by_class[name] = [
            photograph.crop((x, y, x + tile_size, y + tile_size)) for x, y in sampled_corners
        ]
    return images_by_class


def find_image_files(directory: Path) -> dict[str, list[ImageSource]]:
    """Returns the image paths under each subdirectory, excluding hidden files and directories."""
    extensions = Image.registered_extensions()
    suffixes = {suffix for suffix, image_format in extensions.items() if image_format in Image.OPEN}
    images_by_class: dict[str, list[ImageSource]] = {}
    for path in sorted(directory.glob("*/**/*")):
        parts = path.relative_to(directory).parts
        is_hidden = any(part.startswith(".") for part in parts)
        if path.is_file() and path.suffix.lower() in suffixes and not is_hidden:
            images_by_class.setdefault(parts[0], []).append(path)
    return images_by_class


def load_image(source: ImageSource) -> Image.Image:
    """Returns the image in 8-bit RGB, with its EXIF orientation applied."""
    if isinstance(source, Path):
        try:
            with Image.open(source) as file:
                source = ImageOps.exif_transpose(file)
        except OSError as error:
            raise SystemExit(f"cannot read {source}: {error}") from error
    if source.mode.startswith("I;16"):
        # Pillow would clip 16-bit values at 255.
        source = Image.fromarray((np.asarray(source) >> 8).astype(np.uint8))
    return source.convert("RGB")


def load_thumbnails(sources: Sequence[ImageSource]) -> np.ndarray:
    """Returns a uint8 array of shape (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)."""
    return np.stack(
        [ImageOps.fit(load_image(source), (THUMBNAIL_SIZE, THUMBNAIL_SIZE)) for source in sources]
    )


def compute_hue_histogram(image: np.ndarray, bin_count: int = 24) -> np.ndarray:
    return np.histogram(skimage.color.rgb2hsv(image)[..., 0], bin_count, (0, 1))[0]


def compute_hog(image: np.ndarray) -> np.ndarray:
    """Returns the histogram of oriented gradients."""
    return skimage.feature.hog(image, cells_per_block=(2, 2), channel_axis=-1)


def compute_visual_words(images: np.ndarray, train_indices: np.ndarray, word_count: int = 128) -> np.ndarray:
    """Returns bag-of-visual-words features. The vocabulary is k-means over the training images' patches."""
    rng = np.random.RandomState(0)

    def extract_patches(image: np.ndarray, max_patches: int | None = None) -> np.ndarray:
        patches = extract_patches_2d(image, (5, 5), max_patches=max_patches, random_state=rng).reshape(-1, 75)
        patches = patches - patches.mean(1, np.float32, keepdims=True)
        return patches / (patches.std(1, keepdims=True) + 10)

    train_patches = np.concatenate([extract_patches(image, 100) for image in images[train_indices[:1000]]])
    vocabulary = MiniBatchKMeans(word_count, random_state=0).fit(train_patches)
    word_indices = (vocabulary.predict(extract_patches(image)) for image in images)
    return np.sqrt([np.bincount(indices, minlength=word_count) for indices in word_indices])


def compute_convnet_features(
    sources: Sequence[ImageSource], model_name: str, batch_size: int = 16
) -> np.ndarray:
    """Returns the pooled output of a pretrained network's backbone."""
    import torch
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(model_name)
    backbone = AutoModelForImageClassification.from_pretrained(model_name).base_model
    backbone.to(memory_format=torch.channels_last)
    feature_batches = []
    for start in track(range(0, len(sources), batch_size), model_name, transient=True):
        images = [load_image(source) for source in sources[start : start + batch_size]]
        with torch.inference_mode():
            output = backbone(**processor(images, return_tensors="pt"))
        feature_batches.append(output.pooler_output.flatten(1).numpy())
    return np.concatenate(feature_batches)
