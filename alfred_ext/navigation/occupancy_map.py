"""The occupancy grid. Each view raises the evidence of observed obstacles, and lowers it in free space."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from alfred_ext.navigation.camera import (
    MAP_CENTER,
    MAP_SIZE,
    MAX_DEPTH,
    VIEW_SIZE,
    View,
    locate_cell,
    project_point,
)
from alfred_ext.worlds.grid import CELL_METRES
from alfred_ext.worlds.replica.geometry import Float32Array

UNKNOWN, FLOOR, VISITED, COLLIDED = range(4)
_OBSTACLE_TYPE = np.dtype(
    [
        ("x", "f"),
        ("y", "f"),
        ("z", "f"),
        ("range", "f"),
        ("evidence", "f"),
        ("view_index", "i"),
        ("pixel_count", "i"),
    ]
)
"""A point of an obstacle, the depth of its measurement, and its pixels in the last view that showed it."""
_SUBDIVISIONS, _MAX_OBSTACLE_COUNT = 3, 12_000
_MIN_HEIGHT, _MAX_HEIGHT = 0.15, 1.7
_MAX_EVIDENCE, _MAX_DEPTH_STEP = 3.0, 0.06


class OccupancyMap(NamedTuple):
    cells: NDArray[np.uint8]
    """[MAP_SIZE, MAP_SIZE]: UNKNOWN, FLOOR, VISITED or COLLIDED."""
    clearance: Float32Array
    """[MAP_SIZE, MAP_SIZE]: the distance from each cell's centre to the nearest obstacle, or 1."""
    extent: NDArray[np.int64]
    """The lowest x and z, then the highest x and z, of the observed cells."""
    obstacles: np.ndarray
    """Of `_OBSTACLE_TYPE`, at most one for each subcell. Entry 0 is unused."""
    obstacle_indices: NDArray[np.int16]
    """For each subcell, an index into `obstacles`, or 0."""
    floor_views: NDArray[np.int16]
    """For each subcell, the index of the last view that showed its floor."""
    counts: NDArray[np.int64]
    """The number of entries of `obstacles`, and the number of views."""


def create_occupancy_map() -> OccupancyMap:
    subcell_shape = (_SUBDIVISIONS * MAP_SIZE,) * 2
    return OccupancyMap(
        np.zeros((MAP_SIZE, MAP_SIZE), np.uint8),
        np.ones((MAP_SIZE, MAP_SIZE), np.float32),
        np.full(4, MAP_CENTER),
        np.zeros(_MAX_OBSTACLE_COUNT, _OBSTACLE_TYPE),
        np.zeros(subcell_shape, np.int16),
        np.zeros(subcell_shape, np.int16),
        np.array([1, 0]),
    )


def restore_obstacles(occupancy: OccupancyMap, evidence: Float32Array) -> None:
    """Restore `obstacles["evidence"]` from `evidence`, and reset `COLLIDED` cells to `FLOOR`."""
    occupancy.obstacles["evidence"] = evidence
    occupancy.cells[occupancy.cells == COLLIDED] = FLOOR


@njit(cache=True, forceinline=True)
def get_window(occupancy: OccupancyMap, x: int, z: int) -> tuple[int, int, int, int]:
    """Return the start and end cells of the observed area and the cell (`x`, `z`), with a margin."""
    low_x, low_z, high_x, high_z = occupancy.extent
    return min(low_x, x) - 2, min(low_z, z) - 2, max(high_x, x) + 3, max(high_z, z) + 3


@njit(cache=True)
def update_occupancy(occupancy: OccupancyMap, view: View) -> None:
    occupancy.counts[1] += 1
    _add_pixels(occupancy, view)
    _update_evidence(occupancy, view)
    _compute_clearance(occupancy)


@njit(cache=True, forceinline=True)
def _locate_subcell(metres: float) -> int:
    return min(
        max(int((metres / CELL_METRES + (MAP_CENTER + 0.5)) * _SUBDIVISIONS), 0), _SUBDIVISIONS * MAP_SIZE - 1
    )


@njit(cache=True, fastmath=True)
def _add_pixels(occupancy: OccupancyMap, view: View) -> None:
    cells, obstacles, indices, counts = (
        occupancy.cells,
        occupancy.obstacles,
        occupancy.obstacle_indices,
        occupancy.counts,
    )
    points, depths, is_held, is_floor, floor_views = (
        view.points,
        view.depth,
        view.is_held,
        view.is_floor,
        occupancy.floor_views,
    )
    low_x, low_z, high_x, high_z = occupancy.extent
    for row in range(1, VIEW_SIZE - 1):
        for column in range(1 + row % 2, VIEW_SIZE - 1, 2):
            x, y, z, depth = (
                points[row, column, 0],
                points[row, column, 1],
                points[row, column, 2],
                depths[row, column],
            )
            if is_held[row, column] or depth > MAX_DEPTH or y > _MAX_HEIGHT:
                continue
            i, j, subcell = locate_cell(x), locate_cell(z), (_locate_subcell(x), _locate_subcell(z))
            low_x, low_z, high_x, high_z = min(low_x, i), min(low_z, j), max(high_x, i), max(high_z, j)
            if is_floor[row, column]:
                cells[i, j], floor_views[subcell] = max(cells[i, j], FLOOR), counts[1]
                continue
            # A network blurs depth across an edge, which gives points that float between two surfaces.
            max_depth_step = _MAX_DEPTH_STEP * depth
            is_floating = (
                min(abs(depths[row, column - 1] - depth), abs(depths[row, column + 1] - depth))
                > max_depth_step
                or min(abs(depths[row - 1, column] - depth), abs(depths[row + 1, column] - depth))
                > max_depth_step
            )
            if is_floating or y < _MIN_HEIGHT:
                continue
            if not indices[subcell] and counts[0] < len(obstacles):
                indices[subcell], counts[0] = counts[0], counts[0] + 1
            obstacle = obstacles[indices[subcell]]
            if obstacle.view_index != counts[1]:
                obstacle.view_index, obstacle.pixel_count = counts[1], 0
                if obstacle.evidence <= 0 or depth < obstacle.range:
                    obstacle.x, obstacle.y, obstacle.z, obstacle.range = x, y, z, depth
            obstacle.pixel_count += 1
    occupancy.extent[:] = low_x, low_z, high_x, high_z


@njit(cache=True, fastmath=True)
def _update_evidence(occupancy: OccupancyMap, view: View) -> None:
    """Update each obstacle's evidence, weighted by inverse distance because depth errors grow with it."""
    obstacles, view_index, floor_views = occupancy.obstacles, occupancy.counts[1], occupancy.floor_views
    depths, is_held, eye, axes = view.depth, view.is_held, view.eye, view.axes
    for index in range(1, occupancy.counts[0]):
        obstacle = obstacles[index]
        if obstacle.view_index == view_index:
            distance = np.sqrt(
                (obstacle.x - eye[0]) ** 2 + (obstacle.y - eye[1]) ** 2 + (obstacle.z - eye[2]) ** 2
            )
            # Within 2 m a subcell covers many pixels, so a single pixel is treated as noise.
            if obstacle.pixel_count > 1 or distance > 2:
                obstacle.evidence = min(max(obstacle.evidence, 0) + 1 / distance, _MAX_EVIDENCE)
        elif obstacle.evidence > 0:
            row, column, depth = project_point(eye, axes, obstacle.x, obstacle.y, obstacle.z)
            if not depth or is_held[row, column]:
                continue
            min_depth = min(
                depths[row, column],
                depths[row - 1, column],
                depths[row + 1, column],
                depths[row, column - 1],
                depths[row, column + 1],
            )
            shows_floor = floor_views[_locate_subcell(obstacle.x), _locate_subcell(obstacle.z)] == view_index
            if min(min_depth, MAX_DEPTH) > depth * (1.02 if shows_floor else 1.06):
                obstacle.evidence -= 3 / depth**2


@njit(cache=True, fastmath=True)
def _compute_clearance(occupancy: OccupancyMap) -> None:
    clearance, obstacles = occupancy.clearance, occupancy.obstacles
    clearance[:] = 1
    for index in range(1, occupancy.counts[0]):
        obstacle = obstacles[index]
        if obstacle.evidence <= 0:
            continue
        i, j = locate_cell(obstacle.x), locate_cell(obstacle.z)
        offset_x, offset_z = (
            obstacle.x - (i - MAP_CENTER) * CELL_METRES,
            obstacle.z - (j - MAP_CENTER) * CELL_METRES,
        )
        neighbor_i, neighbor_j = i + (offset_x > 0) * 2 - 1, j + (offset_z > 0) * 2 - 1
        neighbor_distance_x, neighbor_distance_z = CELL_METRES - abs(offset_x), CELL_METRES - abs(offset_z)
        clearance[i, j] = min(clearance[i, j], max(abs(offset_x), abs(offset_z)))
        clearance[neighbor_i, j] = min(clearance[neighbor_i, j], neighbor_distance_x)
        clearance[i, neighbor_j] = min(clearance[i, neighbor_j], neighbor_distance_z)
        clearance[neighbor_i, neighbor_j] = min(
            clearance[neighbor_i, neighbor_j], 0.7 * (neighbor_distance_x + neighbor_distance_z)
        )
