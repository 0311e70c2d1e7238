"""Coordinate frames and ALFRED's camera. Axes are Unity's: x right, y up, z forward. Lengths are metres.

A pose is a [4, 4] rigid transform from an object's frame to the room's. A box is a [4, 4] matrix with
orthogonal columns that maps the cube [-1, 1]^3 onto it.
"""

import itertools
import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from alfred_ext.worlds.grid import CELL_METRES, Pose

FloatArray = NDArray[Any]
"""An array of float64. The dtype is `Any` because NumPy's stubs lose it in most operations."""
Float32Array = NDArray[np.float32]

FOCAL_LENGTH = 0.5 / math.tan(math.radians(30))
"""In image widths."""
CAMERA_ABOVE_AGENT = 0.675
"""ALFRED requests 0.75, but the first teleport restores Unity's default."""
AGENT_ABOVE_FLOOR = 0.9
AGENT_RADIUS = 0.2
CUBE_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_IDENTITY = np.eye(4)


def create_rotation(yaw: float, pitch: float = 0, roll: float = 0) -> FloatArray:
    """Return the [3, 3] rotation from an object's frame to the room's, for Unity's angles in degrees."""
    (cy, sy), (cp, sp), (cr, sr) = ((math.cos(a), math.sin(a)) for a in map(math.radians, (yaw, pitch, roll)))
    return np.array(
        [
            [cy * cr + sy * sp * sr, sy * sp * cr - cy * sr, sy * cp],
            [cp * sr, cp * cr, -sp],
            [cy * sp * sr - sy * cr, sy * sr + cy * sp * cr, cy * cp],
        ]
    )


def create_matrix(position: ArrayLike, axes: ArrayLike = _IDENTITY[:3, :3]) -> FloatArray:
    matrix = _IDENTITY.copy()
    matrix[:3, :3], matrix[:3, 3] = axes, position
    return matrix


def create_box(low: ArrayLike, high: ArrayLike) -> FloatArray:
    """Return the axis-aligned box with the corners `low` and `high`."""
    return create_matrix(np.add(low, high) / 2, np.diag(np.subtract(high, low) / 2))


def transform_points(matrices: FloatArray, points: np.ndarray) -> FloatArray:
    """Apply `matrices`, [..., 4, 4], to `points`, [points, 3], and return [..., points, 3]."""
    return points @ matrices[..., :3, :3].mT + matrices[..., None, :3, 3]


def compute_bounds(boxes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and maximum corner of the axis-aligned bounds of `boxes`, [boxes, 4, 4]."""
    corners = transform_points(boxes, CUBE_CORNERS).reshape(-1, 3)
    return corners.min(0), corners.max(0)


def create_visibility_points(boxes: FloatArray) -> FloatArray:
    """Return [..., 9, 3]: each box's centre, and a point near each of its corners."""
    return transform_points(boxes, np.concatenate([np.zeros((1, 3)), 0.8 * CUBE_CORNERS]))


@cache
def _compute_camera_axes(yaw: int, horizon: int) -> FloatArray:
    return create_rotation(yaw, horizon)


def compute_camera_pose(pose: Pose, horizon: int, agent_height: float, yaw_offset: int = 0) -> FloatArray:
    """`yaw_offset` is added to the heading, in degrees."""
    position = pose.x * CELL_METRES, agent_height + CAMERA_ABOVE_AGENT, pose.z * CELL_METRES
    return create_matrix(position, _compute_camera_axes(90 * pose.heading + yaw_offset, horizon))
