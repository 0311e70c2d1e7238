"""The position and the interaction pose of each target, relative to the agent.

The expert, whose route the instructions describe, takes the shortest path and stops facing the target.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from alfred_ext.navigation.camera import EYE_HEIGHT, MAP_CENTER
from alfred_ext.navigation.class_properties import CLASS_COUNT, HAS_DOOR, IS_FURNITURE, IS_RECEPTACLE
from alfred_ext.navigation.object_memory import ObjectMemory
from alfred_ext.navigation.occupancy_map import COLLIDED, VISITED, OccupancyMap
from alfred_ext.navigation.path_planner import STEP_COST, UNREACHABLE, Routes, search_routes
from alfred_ext.worlds.grid import CELL_METRES, DIRECTIONS, HORIZON_STEP
from alfred_ext.worlds.replica.geometry import Float32Array
from seq2seq.observation_schema import FINE_UNIT, TARGET_OFFSET
from seq2seq.observation_schema import BearingColumn as Column

_COLUMN_COUNT = len(Column)
_CLUSTER_RADII = np.where(IS_FURNITURE, 0.7, 0.3)
_MIN_CLEARANCE, _MAX_PARENT_DISTANCE = 0.17, 0.4
_SEARCH_RADIUS, _DOOR_DISTANCE = 5, 2.0
"""Both distances are in cells."""


@njit(cache=True, forceinline=True)
def rotate_to_heading(x: float, z: float, heading: int) -> tuple[float, float]:
    """Return the offset (`x`, `z`) as distances ahead and to the right."""
    forward_x, forward_z = DIRECTIONS[heading]
    return x * forward_x + z * forward_z, x * forward_z - z * forward_x


@njit(cache=True)
def encode_bearings(
    targets: NDArray[np.int8],
    goals: np.ndarray,
    routes: Routes,
    occupancy: OccupancyMap,
    memory: ObjectMemory,
) -> NDArray[np.int8]:
    """Return a row of `BearingColumn` for each of `targets`, from which `TARGET_OFFSET` is subtracted.

    A target's interaction pose is where the agent last used it, or else the free cell nearest to its centre.
    """
    x, z, heading, low_x, low_z = routes.x, routes.z, routes.heading, routes.low_x, routes.low_z
    costs, is_walkable = _find_free_cells(occupancy, routes)
    route_costs, first_actions = search_routes(costs, x - low_x, z - low_z, heading)
    is_walkable &= route_costs[:, :, 0] < UNREACHABLE
    detections = memory.detections[: memory.state[0].detection_count]
    centers, rows = _compute_centers(detections, goals), np.zeros((len(targets), _COLUMN_COUNT), np.int8)
    for index in range(len(targets)):
        target, row = targets[index] + TARGET_OFFSET, rows[index]
        if not target or goals[target].score == np.inf:
            continue
        class_id, center = target % CLASS_COUNT, centers[target]
        target_cell_x, target_cell_z = (
            center[0] / CELL_METRES + MAP_CENTER,
            center[2] / CELL_METRES + MAP_CENTER,
        )
        row[Column.AHEAD], row[Column.RIGHT] = _encode_offset(target_cell_x - x, target_cell_z - z, heading)
        row[Column.PARENT_CLASS] = 0 if IS_FURNITURE[class_id] else _find_parent_class(detections, center)
        pose_x, pose_z, facing, pitch = memory.interaction_poses[target]
        if pose_x:
            row[Column.PITCH_CHANGE] = _encode_cells((pitch - routes.pitch) / HORIZON_STEP)
        else:
            angle = np.arctan2(
                EYE_HEIGHT - center[1], np.hypot(target_cell_x - x, target_cell_z - z) * CELL_METRES
            )
            row[Column.PITCH_CHANGE] = _encode_cells((np.degrees(angle) - routes.pitch) / HORIZON_STEP)
            min_distance = _DOOR_DISTANCE * HAS_DOOR[class_id]
            i, j, facing = _find_nearest_pose(
                is_walkable, target_cell_x - low_x, target_cell_z - low_z, min_distance
            )
            if not i:
                continue
            pose_x, pose_z = i + low_x, j + low_z
            row[Column.POSE_DISTANCE] = _encode_cells(
                np.hypot(target_cell_x - pose_x, target_cell_z - pose_z)
            )
        row[Column.POSE_AHEAD], row[Column.POSE_RIGHT] = _encode_offset(
            float(pose_x - x), float(pose_z - z), heading
        )
        row[Column.FACING] = (facing - heading) % 4 + 1
        if 0 <= pose_x - low_x < len(costs) and 0 <= pose_z - low_z < costs.shape[1]:
            row[Column.FIRST_ACTIONS] = first_actions[pose_x - low_x, pose_z - low_z, facing]
    return rows


@njit(cache=True, forceinline=True)
def _encode_cells(value: float) -> int:
    return int(np.rint(min(max(value * FINE_UNIT, -127), 127)))


@njit(cache=True, forceinline=True)
def _encode_offset(x: float, z: float, heading: int) -> tuple[int, int]:
    ahead, right = rotate_to_heading(x, z, heading)
    return _encode_cells(ahead), _encode_cells(right)


@njit(cache=True)
def _find_free_cells(occupancy: OccupancyMap, routes: Routes) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return equal costs for the cells of the window that may be free, and those that may be a goal."""
    costs, cells, clearance = (
        np.zeros((len(routes.costs), routes.costs.shape[1]), np.uint8),
        occupancy.cells,
        occupancy.clearance,
    )
    is_walkable = costs > 0
    for i in range(1, len(costs) - 1):
        for j in range(1, costs.shape[1] - 1):
            x, z = routes.low_x + i, routes.low_z + j
            if cells[x, z] == VISITED or (cells[x, z] != COLLIDED and clearance[x, z] >= _MIN_CLEARANCE):
                costs[i, j] = STEP_COST
                # An unobserved cell counts only beside an observed one, since it may lie behind a wall.
                is_walkable[i, j] = (
                    cells[x, z] | cells[x - 1, z] | cells[x + 1, z] | cells[x, z - 1] | cells[x, z + 1]
                )
    return costs, is_walkable


@njit(cache=True)
def _find_nearest_pose(
    is_walkable: NDArray[np.bool_], x: float, z: float, min_distance: float
) -> tuple[int, int, int]:
    """Return the nearest cell and the heading that faces (`x`, `z`) from it, or zeros if none is near."""
    min_squared_distance, pose, (width, depth) = np.inf, (0, 0, 0), is_walkable.shape
    for i in range(max(int(x) - _SEARCH_RADIUS, 0), min(int(x) + _SEARCH_RADIUS + 2, width)):
        for j in range(max(int(z) - _SEARCH_RADIUS, 0), min(int(z) + _SEARCH_RADIUS + 2, depth)):
            offset_x, offset_z = x - i, z - j
            if (
                is_walkable[i, j]
                and offset_x**2 + offset_z**2 < min_squared_distance
                and max(abs(offset_x), abs(offset_z)) >= min_distance
            ):
                heading = (
                    (1 if offset_x > 0 else 3)
                    if abs(offset_x) > abs(offset_z)
                    else (0 if offset_z > 0 else 2)
                )
                min_squared_distance, pose = offset_x**2 + offset_z**2, (i, j, heading)
    return pose


@njit(cache=True)
def _compute_centers(detections: np.ndarray, goals: np.ndarray) -> Float32Array:
    """Return [targets, 3]: the centre of the box around the detections near each target's goal."""
    centers = np.empty((len(goals), 3), np.float32)
    for target, goal in enumerate(goals):
        centers[target] = goal.x, goal.y, goal.z
    for _ in range(2):
        min_corners, max_corners = centers.copy(), centers.copy()
        for detection in detections:
            class_id = detection.class_id
            squared_distance = (detection.x - centers[class_id, 0]) ** 2 + (
                detection.z - centers[class_id, 2]
            ) ** 2
            if detection.evidence > 0 and squared_distance < _CLUSTER_RADII[class_id] ** 2:
                for axis, value in enumerate((detection.x, detection.y, detection.z)):
                    min_corners[class_id, axis], max_corners[class_id, axis] = (
                        min(min_corners[class_id, axis], value),
                        max(max_corners[class_id, axis], value),
                    )
        centers = (min_corners + max_corners) / np.float32(2)
    return centers


@njit(cache=True, fastmath=True)
def _find_parent_class(detections: np.ndarray, position: Float32Array) -> int:
    """Return the class of the receptacle detected nearest to the base of an item, or 0."""
    min_squared_distance, class_id = _MAX_PARENT_DISTANCE**2, 0
    x, y, z = position[0], position[1] - np.float32(0.05), position[2]
    for detection in detections:
        squared_distance = (detection.x - x) ** 2 + 2 * (detection.y - y) ** 2 + (detection.z - z) ** 2
        if (
            squared_distance < min_squared_distance
            and detection.evidence > 0
            and IS_RECEPTACLE[detection.class_id]
        ):
            min_squared_distance, class_id = squared_distance, detection.class_id
    return class_id
