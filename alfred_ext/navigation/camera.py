"""The agent's camera: 3D points from a depth image, and their correction by the floor's pixels.

Positions are in metres from where the episode began, with +z along its first heading and y above the floor.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from alfred_ext.worlds.grid import CELL_METRES, Pose
from alfred_ext.worlds.replica.geometry import (
    AGENT_ABOVE_FLOOR,
    CAMERA_ABOVE_AGENT,
    FOCAL_LENGTH,
    Float32Array,
    create_rotation,
)

VIEW_SIZE = 100
"""The side of the class and depth images: every third pixel of ALFRED's frame."""
MAP_SIZE = 112
MAP_CENTER = MAP_SIZE // 2
EYE_HEIGHT = AGENT_ABOVE_FLOOR + CAMERA_ABOVE_AGENT
MAX_DEPTH = 4.95
"""AI2-THOR's client caps depth at 5 m."""

_FOCAL_PIXELS = FOCAL_LENGTH * VIEW_SIZE
_HELD_ITEM_DEPTH, _HELD_CONTENTS_DEPTH = 0.8, 0.5
_MIN_FLOOR_ERROR, _MAX_FLOOR_ERROR, _MAX_FLOOR_SLOPE = -0.22, 0.3, 0.012
"""Bounds on the log ratio of a floor pixel's depth to the floor plane's, and on its change for each row.
On a vertical surface, the ratio changes by at least 0.023 for each row."""
_BIN_SIZE, _PRIOR_PIXEL_COUNT = 10, 20.0
_BIN_CENTERS = np.arange(_BIN_SIZE / 2, VIEW_SIZE, _BIN_SIZE)
_SMOOTHING = np.exp(-0.5 * ((np.arange(VIEW_SIZE)[:, None] + 0.5 - _BIN_CENTERS) / 9) ** 2).astype(np.float32)


class View(NamedTuple):
    """One observation. The images are [VIEW_SIZE, VIEW_SIZE]."""

    classes: NDArray[np.uint8]
    depth: Float32Array
    """The depth in metres, corrected with the floor's pixels."""
    points: Float32Array
    """[VIEW_SIZE, VIEW_SIZE, 3]: the position of each pixel."""
    is_floor: NDArray[np.bool_]
    is_held: NDArray[np.bool_]
    """The held item and its contents."""
    eye: Float32Array
    axes: Float32Array
    """The camera's right, up and forward directions, as columns."""


def create_view(
    classes: NDArray[np.uint8], depth: Float32Array, pose: Pose, pitch: int, held_class: int
) -> View:
    """`held_class` is the class id of the held item, or 0."""
    eye = np.array(
        [(pose.x - MAP_CENTER) * CELL_METRES, EYE_HEIGHT, (pose.z - MAP_CENTER) * CELL_METRES], "f"
    )
    axes = create_rotation(90 * pose.heading, pitch).astype(np.float32)
    is_held = _find_held_pixels(classes, depth, held_class)
    depth, is_floor = _correct_depth(classes, depth, axes)
    return View(classes, depth, _compute_points(depth, eye, axes), is_floor, is_held, eye, axes)


@njit(cache=True, forceinline=True)
def locate_cell(metres: float) -> int:
    return min(max(int(metres / CELL_METRES + (MAP_CENTER + 0.5)), 3), MAP_SIZE - 4)


@njit(cache=True, fastmath=True, forceinline=True)
def project_point(
    eye: Float32Array, axes: Float32Array, x: float, y: float, z: float
) -> tuple[int, int, float]:
    """Return the point's row, column and depth. The depth is 0 if it is not well inside the image."""
    x, y, z = x - eye[0], y - eye[1], z - eye[2]
    depth = x * axes[0, 2] + y * axes[1, 2] + z * axes[2, 2]
    if depth < 0.15:
        return 0, 0, 0.0
    column = VIEW_SIZE / 2 + _FOCAL_PIXELS * (x * axes[0, 0] + z * axes[2, 0]) / depth
    row = VIEW_SIZE / 2 - _FOCAL_PIXELS * (x * axes[0, 1] + y * axes[1, 1] + z * axes[2, 1]) / depth
    if not (2 <= row < VIEW_SIZE - 2 and 2 <= column < VIEW_SIZE - 2):
        return 0, 0, 0.0
    return int(row), int(column), depth


@njit(cache=True)
def _find_held_pixels(classes: NDArray[np.uint8], depth: Float32Array, held_class: int) -> NDArray[np.bool_]:
    """Return the held item's mask, dilated by one pixel because predicted depth is unreliable at edges."""
    is_held = np.zeros(classes.shape, np.bool_)
    for row in range(1, VIEW_SIZE - 1 if held_class else 0):
        for column in range(1, VIEW_SIZE - 1):
            class_id = classes[row, column]
            if class_id and depth[row, column] < (
                _HELD_ITEM_DEPTH if class_id == held_class else _HELD_CONTENTS_DEPTH
            ):
                for i in range(row - 1, row + 2):
                    for j in range(column - 1, column + 2):
                        is_held[i, j] = True
    return is_held


@njit(cache=True, fastmath=True)
def _correct_depth(
    classes: NDArray[np.uint8], depth: Float32Array, axes: Float32Array
) -> tuple[Float32Array, NDArray[np.bool_]]:
    """Return `depth` minus the local error measured against the known floor plane, and the floor mask."""
    rows = (np.arange(VIEW_SIZE) + 0.5 - VIEW_SIZE / 2) / _FOCAL_PIXELS
    inverse_floor_depths = ((rows * axes[1, 1] - axes[1, 2]) / EYE_HEIGHT).astype(np.float32)
    is_floor, bin_count = np.zeros((VIEW_SIZE, VIEW_SIZE), np.bool_), VIEW_SIZE // _BIN_SIZE
    sums = np.zeros((bin_count, bin_count), np.float32)
    counts = np.zeros_like(sums)
    min_ratio, max_ratio = np.exp(_MIN_FLOOR_ERROR), np.exp(_MAX_FLOOR_ERROR)
    for row in range(VIEW_SIZE):
        upper_row = min(max(row - 2, 0), VIEW_SIZE - 5)
        for column in range(VIEW_SIZE if inverse_floor_depths[row] > 1 / MAX_DEPTH else 0):
            ratio = depth[row, column] * inverse_floor_depths[row]
            ratio_change = (
                depth[upper_row + 4, column] * inverse_floor_depths[upper_row + 4]
                - depth[upper_row, column] * inverse_floor_depths[upper_row]
            )
            if (
                not classes[row, column]
                and min_ratio < ratio < max_ratio
                and abs(ratio_change) < 4 * _MAX_FLOOR_SLOPE * ratio
            ):
                is_floor[row, column] = True
                sums[row // _BIN_SIZE, column // _BIN_SIZE] += ratio - 1
                counts[row // _BIN_SIZE, column // _BIN_SIZE] += 1
    errors, weights = _SMOOTHING @ sums @ _SMOOTHING.T, _SMOOTHING @ counts @ _SMOOTHING.T
    corrected_depth = np.maximum(depth, np.float32(0.01)) / (
        np.float32(1) + errors / (weights + np.float32(_PRIOR_PIXEL_COUNT))
    )
    for row in range(VIEW_SIZE):
        for column in range(VIEW_SIZE):
            if is_floor[row, column]:
                corrected_depth[row, column] = 1 / inverse_floor_depths[row]
            elif depth[row, column] > MAX_DEPTH:
                corrected_depth[row, column] = depth[row, column]
    return corrected_depth.astype(np.float32), is_floor


@njit(cache=True, fastmath=True)
def _compute_points(depth: Float32Array, eye: Float32Array, axes: Float32Array) -> Float32Array:
    points = np.empty((VIEW_SIZE, VIEW_SIZE, 3), np.float32)
    offsets = ((np.arange(VIEW_SIZE) + 0.5 - VIEW_SIZE / 2) / _FOCAL_PIXELS).astype(np.float32)
    for row in range(VIEW_SIZE):
        x, y, z = axes[:, 2] - offsets[row] * axes[:, 1]
        for column in range(VIEW_SIZE):
            right, distance = offsets[column], depth[row, column]
            points[row, column, 0] = eye[0] + distance * (x + right * axes[0, 0])
            points[row, column, 1] = eye[1] + distance * y
            points[row, column, 2] = eye[2] + distance * (z + right * axes[2, 0])
    return points
