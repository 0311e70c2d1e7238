"""Read image files and segment the object from the background."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import check_regular_file

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
THUMBNAIL_SIZE = 48

_MAX_IMAGE_SIZE = 512
_BACKGROUND_TOLERANCE = 8
_NOISE_MULTIPLIER = 4
"""Multiplies the background's median deviation to give about five standard deviations of sensor noise."""
_BLACK_AND_WHITE = np.array([(0, 0, 0), (255, 255, 255)])


@dataclass(frozen=True)
class View:
    """One image of an object. `mask` is [height, width] and `pixels` is [height, width, 3]."""

    mask: NDArray[np.bool_]
    pixels: NDArray[np.uint8] | None = None
    feature_maps: NDArray[np.float16] | None = None
    """ResNet-18 feature maps of the full image, [512, 7, 7]."""

    def crop_square(self, scale: float) -> NDArray[np.uint8]:
        """Return the masked object, centred on a black square of `scale` times its longer side."""
        pixels = np.full(3, 255, np.uint8) if self.pixels is None else crop_to_mask(self.pixels, self.mask)
        crop = crop_to_mask(self.mask, self.mask)[..., None] * pixels
        padding = int(max(crop.shape[:2]) * scale) - np.array(crop.shape[:2])
        return np.pad(crop, [*zip(padding // 2, padding - padding // 2, strict=True), (0, 0)])

    def create_thumbnail(self) -> NDArray[np.uint8]:
        return np.array(Image.fromarray(self.crop_square(1.1)).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE)))


def crop_to_mask(image: NDArray, mask: NDArray[np.bool_]) -> NDArray:
    """Crop `image` to the bounding box of `mask`."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


def list_image_files(directory: Path) -> list[Path]:
    """List the images under `directory` recursively, skipping hidden files and directories."""
    image_paths = []
    for path in sorted(path for path in directory.iterdir() if not path.name.startswith(".")):
        if path.is_dir():
            image_paths += list_image_files(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            image_paths.append(path)
    return image_paths


def read_view(path: Path) -> View:
    """Read an image. The mask is its alpha channel, else its foreground, else the full image."""
    try:
        check_regular_file(path)
        with Image.open(path) as file:
            is_lossy = file.format in ("JPEG", "MPO")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values to 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: cannot read this image: {error}") from error
    image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE), Image.Resampling.NEAREST)
    rgba = np.asarray(image)
    pixels, is_opaque = rgba[..., :3], rgba[..., 3] >= 128
    mask = _segment_foreground(pixels, is_lossy) if is_opaque.all() else is_opaque
    if not mask.any():
        raise UserError(f"{path}: the object mask is empty: all pixels are black, white or transparent")
    return View(mask, pixels)


def read_views(paths: Iterable[Path], unsegmented_paths: list[Path]) -> Iterator[View]:
    """Yield a view per path, and append to `unsegmented_paths` those whose mask is the full image."""
    for path in paths:
        view = read_view(path)
        if view.mask.all():
            unsegmented_paths.append(path)
        yield view


def warn_unsegmented_images(paths: list[Path]) -> None:
    if paths:
        log_message(
            f"No object was segmented from a uniform background in {len(paths):,} image(s), such as "
            f"{paths[0]}, so the full image is used. Add an alpha channel to specify the object mask."
        )


def _segment_foreground(pixels: NDArray[np.uint8], is_lossy: bool) -> NDArray[np.bool_]:
    if (background := _estimate_background(pixels)) is None:
        return np.ones(pixels.shape[:2], bool)
    colour, tolerance = background
    contrast = _compute_contrast(pixels, colour)
    mask = contrast > tolerance
    if not mask.any():  # A uniform image is a colour sample, unless it is black or white.
        return np.full(mask.shape, not _is_black_or_white(colour))
    # JPEG ringing around the object is proportional to its contrast.
    return mask & (contrast > np.quantile(contrast[mask], 0.6) / 3) if is_lossy else mask


def _estimate_background(pixels: NDArray[np.uint8]) -> tuple[NDArray, float] | None:
    """Return the background colour and its contrast tolerance, or None if it is not uniform."""
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    for colour in _BLACK_AND_WHITE:  # In a tight crop, only the corners may be background.
        if (_compute_contrast(corners, colour) == 0).sum() >= 2:
            return colour, _BACKGROUND_TOLERANCE
    for corner in corners:
        similar_pixels = border[_compute_contrast(border, corner) <= 3 * _BACKGROUND_TOLERANCE]
        colour = np.median(similar_pixels, axis=0).round()
        noise = float(np.median(_compute_contrast(similar_pixels, colour)))
        tolerance = max(_BACKGROUND_TOLERANCE, _NOISE_MULTIPLIER * noise)
        corner_count = (_compute_contrast(corners, colour) <= tolerance).sum()
        # Two matching corners alone could be the sky in a photograph.
        min_corner_count = 2 if _is_black_or_white(colour) or len(similar_pixels) > 0.75 * len(border) else 3
        if noise <= _BACKGROUND_TOLERANCE and corner_count >= min_corner_count:
            return colour, tolerance
    return None


def _is_black_or_white(colour: NDArray) -> bool:
    return bool(_compute_contrast(_BLACK_AND_WHITE, colour).min() <= _BACKGROUND_TOLERANCE)


def _compute_contrast(pixels: NDArray, colour: NDArray) -> NDArray[np.int16]:
    return np.abs(pixels.astype(np.int16) - colour.astype(np.int16)).max(axis=-1)
