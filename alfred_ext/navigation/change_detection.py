"""Whether an action changed the view, with a tolerance for noise and for objects that physics shifts."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.worlds.replica.geometry import Float32Array

_DEPTH_NOISE, _COLOR_NOISE = 0.05, 6
"""The noise thresholds: depth in metres, and colour in 8-bit levels."""
_LARGE_CHANGE_AREA = 400
"""From this number of changed pixels on, the connected-component check is skipped."""


def compare_semantic_images(
    previous_images: tuple[NDArray[np.uint8], Float32Array],
    current_images: tuple[NDArray[np.uint8], Float32Array],
) -> NDArray[np.bool_]:
    """Return the pixels whose class or depth differs."""
    return (previous_images[0] != current_images[0]) | (
        abs(previous_images[1] - current_images[1]) > _DEPTH_NOISE
    )


def compare_frames(previous_frame: NDArray[np.uint8], current_frame: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return the blocks, [VIEW_SIZE, VIEW_SIZE], in which the colour of a pixel differs."""
    is_changed = (
        np.maximum(previous_frame, current_frame) - np.minimum(previous_frame, current_frame) > _COLOR_NOISE
    )
    rows = np.logical_or.reduce(is_changed.reshape(VIEW_SIZE, -1, is_changed[0].size), 1)
    return np.logical_or.reduce(rows.reshape(VIEW_SIZE, VIEW_SIZE, -1), 2)


def has_changed_region(is_changed: NDArray[np.bool_], min_area: int) -> bool:
    """Whether `min_area` of the pixels in `is_changed` are connected."""
    if not min_area <= (changed_count := np.count_nonzero(is_changed)) < _LARGE_CHANGE_AREA:
        return bool(changed_count >= min_area)
    return bool(np.bincount(ndimage.label(is_changed, np.ones((3, 3)))[0][is_changed]).max() >= min_area)
