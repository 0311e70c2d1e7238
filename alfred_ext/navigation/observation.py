"""A navigator's state as the arrays of `seq2seq.observation_schema`."""

from collections.abc import Mapping

import numpy as np
from numba import njit
from numpy.typing import NDArray

from alfred_ext.navigation.bearings import encode_bearings, rotate_to_heading
from alfred_ext.navigation.camera import MAP_CENTER, MAP_SIZE, MAX_DEPTH, VIEW_SIZE
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.navigation.object_memory import FrameDetections
from alfred_ext.navigation.occupancy_map import COLLIDED, UNKNOWN, VISITED, OccupancyMap
from alfred_ext.navigation.path_planner import NO_HINT, STEP_COST, Routes, select_hint
from alfred_ext.worlds.grid import CELL_METRES, DIRECTIONS, HORIZON_STEP, MAX_PITCH, MIN_PITCH
from seq2seq.observation_schema import (
    BEARINGS,
    BYTE_UNIT,
    LOCAL_OCCUPANCY,
    OBJECTS,
    STATUS,
    TARGET_OFFSET,
    VIEW,
    BearingColumn,
    ObjectColumn,
    StatusColumn,
)

_THUMBNAIL_SIZE, _MAX_TARGET_COUNT, _OBJECT_COLUMN_COUNT = 12, 48, len(ObjectColumn)
_THUMBNAIL_PIXELS = np.ix_(
    *[((np.arange(_THUMBNAIL_SIZE) + 0.5) * VIEW_SIZE / _THUMBNAIL_SIZE).astype(int)] * 2
)
_TARGET, _FIRST_HINT = ObjectColumn.TARGET.value, ObjectColumn.ROUTE_MOVE_AHEAD.value
_CELLS_BEHIND, _CELLS_AHEAD, _CELLS_LATERAL = 3, 9, 6
_OCCUPANCY_SHAPE = (_CELLS_BEHIND + 1 + _CELLS_AHEAD, 2 * _CELLS_LATERAL + 1)
SHAPES: dict[str, tuple[int, ...]] = {
    VIEW: (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE, 2),
    OBJECTS: (_MAX_TARGET_COUNT, len(ObjectColumn)),
    STATUS: (len(StatusColumn),),
    BEARINGS: (_MAX_TARGET_COUNT, len(BearingColumn)),
    LOCAL_OCCUPANCY: _OCCUPANCY_SHAPE,
}
GEOMETRY_ARRAYS = (BEARINGS, LOCAL_OCCUPANCY)
"""Only an agent with the `geometry` setting reads these."""
_NEIGHBORS = ((1, 0), (2, 0), (0, -1), (0, 1), (1, -1), (1, 1))
"""The (ahead, right) offsets in cells, in the order of `StatusColumn`."""
_MAP_OBJECT_COLUMNS = [column for column in ObjectColumn if column.name.startswith("ROUTE_")]
_MAP_STATUS_COLUMNS = [
    *(column for column in StatusColumn if column.name.startswith("EXPLORE_")),
    *range(StatusColumn.AHEAD_IS_UNKNOWN, StatusColumn.REPEATS_1),
    StatusColumn.IS_REPEAT_SWEEP,
]


def encode_observation(navigator: Navigator) -> dict[str, np.ndarray]:
    """Return the arrays of `SHAPES`."""
    view, routes, occupancy = navigator.view, navigator.routes, navigator.occupancy
    inverse_depth = 255 / (1 + np.minimum(view.depth[_THUMBNAIL_PIXELS], MAX_DEPTH))
    rows = _encode_objects(navigator.goals, navigator.detected, routes, occupancy)
    return {
        VIEW: np.stack([view.classes[_THUMBNAIL_PIXELS], inverse_depth.astype(np.uint8)], 2),
        OBJECTS: rows,
        STATUS: _encode_status(navigator),
        BEARINGS: encode_bearings(
            rows[:, ObjectColumn.TARGET], navigator.goals, routes, occupancy, navigator.objects
        ),
        LOCAL_OCCUPANCY: _encode_local_occupancy(occupancy, *navigator.pose),
    }


def remove_map_features(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Keep only the targets in view and no routes, for an agent without memory. Leading axes are kept."""
    objects, status = arrays[OBJECTS].copy(), arrays[STATUS].copy()
    objects[objects[..., ObjectColumn.IS_VISIBLE] == 0, ObjectColumn.IS_KNOWN :] = 0
    objects[..., _MAP_OBJECT_COLUMNS] = status[..., _MAP_STATUS_COLUMNS] = 0
    zero_arrays = {name: np.zeros_like(arrays[name]) for name in arrays.keys() & GEOMETRY_ARRAYS}
    return {**arrays, **zero_arrays, OBJECTS: objects, STATUS: status}


@njit(cache=True, forceinline=True)
def _encode_byte(value: float) -> int:
    return int(np.rint(min(max(value * BYTE_UNIT, -127), 127)))


@njit(cache=True)
def _encode_objects(
    goals: np.ndarray, detected: FrameDetections, routes: Routes, occupancy: OccupancyMap
) -> NDArray[np.int8]:
    rows, row_count = np.zeros((_MAX_TARGET_COUNT, _OBJECT_COLUMN_COUNT), np.int8), 0
    rows[:, _TARGET] = -TARGET_OFFSET
    for target in range(len(goals) - 1, 0, -1):
        goal = goals[target]
        area = detected.areas[target]
        if row_count == _MAX_TARGET_COUNT or (goal.score == np.inf and not area):
            continue
        row = rows[row_count]
        row_count += 1
        row[ObjectColumn.TARGET], row[ObjectColumn.IS_KNOWN] = target - TARGET_OFFSET, BYTE_UNIT
        row[ObjectColumn.IS_VISIBLE] = BYTE_UNIT * (area > 0)
        row[ObjectColumn.IS_REACHABLE] = BYTE_UNIT * (detected.pixels[target] >= 0)
        row[ObjectColumn.PIXEL_AREA] = _encode_byte(np.log1p(area) / 4)
        if goal.score == np.inf:
            continue
        goal_state = goal.i, goal.j, goal.heading
        hint = select_hint(routes.first_actions[goal_state], goal.pitch, routes, occupancy)
        if hint != NO_HINT:
            row[_FIRST_HINT + hint] = BYTE_UNIT
        row[ObjectColumn.ROUTE_COST] = _encode_byte(np.log1p(routes.costs[goal_state] / STEP_COST) / 2)
        row[ObjectColumn.HEIGHT] = _encode_byte(goal.y - 1)
        offset_x, offset_z = (
            goal.x - (routes.x - MAP_CENTER) * CELL_METRES,
            goal.z - (routes.z - MAP_CENTER) * CELL_METRES,
        )
        ahead, right = rotate_to_heading(offset_x, offset_z, routes.heading)
        row[ObjectColumn.AHEAD], row[ObjectColumn.RIGHT] = (
            _encode_byte(np.arcsinh(2 * ahead)),
            _encode_byte(np.arcsinh(2 * right)),
        )
        offset_x, offset_z = float(goal.i + routes.low_x - routes.x), float(goal.j + routes.low_z - routes.z)
        ahead, right = rotate_to_heading(offset_x, offset_z, routes.heading)
        row[ObjectColumn.ROUTE_END_AHEAD] = _encode_byte(np.arcsinh(ahead) / 2)
        row[ObjectColumn.ROUTE_END_RIGHT] = _encode_byte(np.arcsinh(right) / 2)
    return rows


@njit(cache=True)
def _encode_local_occupancy(occupancy: OccupancyMap, x: int, z: int, heading: int) -> NDArray[np.int8]:
    values, (forward_x, forward_z) = np.zeros(_OCCUPANCY_SHAPE, np.int8), DIRECTIONS[heading]
    for ahead in range(-_CELLS_BEHIND, _CELLS_AHEAD + 1):
        for right in range(-_CELLS_LATERAL, _CELLS_LATERAL + 1):
            i, j = x + ahead * forward_x + right * forward_z, z + ahead * forward_z - right * forward_x
            if not (0 <= i < MAP_SIZE and 0 <= j < MAP_SIZE):
                continue
            cell, clearance = occupancy.cells[i, j], occupancy.clearance[i, j]
            if cell == COLLIDED:
                value = -1.0
            elif cell != VISITED and clearance < 1:
                value = min(max(10 * (clearance - CELL_METRES), -1), 0.5)
            else:
                value = 0.0 if cell == UNKNOWN else 1.0
            values[ahead + _CELLS_BEHIND, right + _CELLS_LATERAL] = int(BYTE_UNIT * value)
    return values


def _encode_status(navigator: Navigator) -> NDArray[np.int8]:
    (x, z, heading), occupancy = navigator.pose, navigator.occupancy
    forward_x, forward_z = DIRECTIONS[heading]
    pitch_index = (min(max(navigator.pitch, MIN_PITCH), MAX_PITCH) - MIN_PITCH) // HORIZON_STEP
    values = [0.0] * len(StatusColumn)
    values[StatusColumn.PITCH_UP_30 + pitch_index] = values[
        StatusColumn.EXPLORE_MOVE_AHEAD + navigator.exploration_hint
    ] = 1
    values[StatusColumn.LAST_ACTION_FAILED] = navigator.has_failed
    values[StatusColumn.HAS_OPEN_DOOR] = bool(navigator.open_doors)
    for index, (ahead, right) in enumerate(_NEIGHBORS):
        cell_index = x + ahead * forward_x + right * forward_z, z + ahead * forward_z - right * forward_x
        cell, start = occupancy.cells.item(cell_index), StatusColumn.AHEAD_IS_UNKNOWN + 3 * index
        clearance = 0 if cell == COLLIDED else min(occupancy.clearance.item(cell_index), 0.3)
        values[start : start + 3] = cell == UNKNOWN, cell == VISITED, 4 * clearance
    values[StatusColumn.REPEATS_1 : StatusColumn.REPEATS_8 + 1] = (
        navigator.repeat_count >= count for count in (1, 2, 3, 5, 8)
    )
    values[StatusColumn.IDLE_STEPS_FINE] = min(navigator.idle_step_count, 8) / 8
    values[StatusColumn.IDLE_STEPS_COARSE] = min(navigator.idle_step_count, 80) / 32
    values[StatusColumn.COLLISION_COUNT] = min(navigator.collision_count, 10) / 4
    values[StatusColumn.EXPLORE_COST] = min(navigator.exploration_cost, 16) / 8
    values[StatusColumn.IS_REPEAT_SWEEP] = navigator.exploration.sweep.item() > 1
    values[StatusColumn.IS_BEFORE_FIRST_INTERACTION] = not navigator.last_target_class
    status = (BYTE_UNIT * np.array(values)).astype(np.int8)
    status[StatusColumn.HELD_CLASS], status[StatusColumn.LAST_TARGET_CLASS] = (
        navigator.held_class,
        navigator.last_target_class,
    )
    return status
