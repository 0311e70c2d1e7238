"""Cheapest routes over cells and headings, and the choice of a pose from which to act or to explore."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from alfred_ext.navigation.camera import EYE_HEIGHT, MAP_SIZE, locate_cell
from alfred_ext.navigation.class_properties import (
    CLASS_COUNT,
    HAS_DOOR,
    HEIGHTS,
    IS_CONTAINER,
    IS_TALL_DOOR,
    TARGET_COUNT,
)
from alfred_ext.navigation.object_memory import (
    FrameDetections,
    ObjectMemory,
    add_failed_attempt,
    has_failed_attempt,
    is_excluded,
)
from alfred_ext.navigation.occupancy_map import COLLIDED, UNKNOWN, VISITED, OccupancyMap, get_window
from alfred_ext.worlds.grid import CELL_METRES, DIRECTIONS, HORIZON_STEP, MAX_PITCH, MIN_PITCH

MOVE, LEFT, RIGHT, UP, DOWN = range(5)
"""In the order of `alfred_ext.data.actions.NAVIGATION`."""
ARRIVED, NO_HINT = 5, -1
STEP_COST = 2
"""The cost of a turn, and of a move over open floor."""
UNREACHABLE = 2000
GOAL_TYPE = np.dtype(
    [
        *((name, "f") for name in ("score", "x", "y", "z")),
        *((name, "i") for name in ("i", "j", "heading", "pitch")),
    ]
)
"""A position, and the pose from which to view it. `i` and `j` index the arrays of `Routes`."""

_BLOCKED_CLEARANCE, _TIGHT_CLEARANCE, _BLOCKED_COST = 0.13, 0.2, 25 * STEP_COST
_DISTANCE_COST = 2.4
"""The cost per cell between the pose and the target. It exceeds STEP_COST, so routes end near the target."""
_MAX_MISS_COUNT, _SAFE_INTERACTION_DISTANCE, _FAILED_HEADING_COST = 4, 1.25, 20
_CONFIRMED_EVIDENCE, _UNCONFIRMED_COST = 2.0, 6.0
"""A detection costs this much for each unit of evidence that it lacks, so confirmed ones are preferred."""
_BLOCK_SIZE = 4
_SWEEPS = ((15, 2 * _BLOCK_SIZE), (45, _BLOCK_SIZE), (0, _BLOCK_SIZE), (60, _BLOCK_SIZE))
"""The pitch, and the side of the blocks of cells to look from. The first shows tables and high shelves."""


class Routes(NamedTuple):
    """The routes from the agent's pose within a window of its map."""

    costs: NDArray[np.int16]
    """[width, depth, headings]."""
    first_actions: NDArray[np.uint8]
    """[width, depth, headings]: a bit for each action that begins a cheapest route."""
    low_x: int
    low_z: int
    """The map's cell at index (0, 0)."""
    x: int
    z: int
    heading: int
    pitch: int


class Exploration(NamedTuple):
    last_sweeps: NDArray[np.uint8]
    """[blocks, blocks, headings]: the last sweep in which the agent observed that heading from that block."""
    sweep: NDArray[np.int64]
    """[1]: the current sweep, from 1."""


def create_exploration() -> Exploration:
    block_count = MAP_SIZE // _BLOCK_SIZE + 1
    return Exploration(np.zeros((block_count, block_count, 4), np.uint8), np.ones(1, np.int64))


@njit(cache=True)
def search_routes(
    cell_costs: NDArray[np.uint8], x: int, z: int, heading: int
) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    """Return the `costs` and `first_actions` of `Routes` from the given pose.

    `cell_costs`, [width, depth], is the cost of entering each cell. It is 0 on the border and at obstacles.
    """
    width, depth = cell_costs.shape
    route_costs = np.full(width * depth * 4, UNREACHABLE, np.int16)
    first_actions = np.zeros(len(route_costs), np.uint8)
    # Dial's algorithm: a linked list of states for each cost.
    heads = np.full(UNREACHABLE, -1, np.int32)
    states, links = np.empty((2, 3 * len(route_costs) + 1), np.int32)
    start_state = (x * depth + z) * 4 + heading
    route_costs[start_state], heads[0], states[0], links[0], entry_count, max_cost = (
        0,
        0,
        start_state,
        -1,
        1,
        0,
    )
    entry_costs, current_cost = cell_costs.ravel(), 0
    while current_cost <= max_cost:
        entry = heads[current_cost]
        while entry >= 0:
            state, entry = states[entry], links[entry]
            if route_costs[state] < current_cost:
                continue
            cell, facing = state >> 2, state & 3
            next_cell = cell + DIRECTIONS[facing][0] * depth + DIRECTIONS[facing][1]
            for action in range(3):
                turned_state = cell * 4 + ((facing + 2 * action + 1) & 3)
                successor = next_cell * 4 + facing if action == MOVE else turned_state
                cost = current_cost + (entry_costs[next_cell] if action == MOVE else STEP_COST)
                if cost == current_cost or cost > min(route_costs[successor], UNREACHABLE - 1):
                    continue
                action_bits = 1 << action if state == start_state else first_actions[state]
                if cost == route_costs[successor]:
                    first_actions[successor] |= action_bits
                    continue
                route_costs[successor], first_actions[successor], max_cost = (
                    cost,
                    action_bits,
                    max(max_cost, cost),
                )
                states[entry_count], links[entry_count], heads[cost] = successor, heads[cost], entry_count
                entry_count += 1
        current_cost += 1
    return route_costs.reshape(width, depth, 4), first_actions.reshape(width, depth, 4)


@njit(cache=True, forceinline=True)
def select_first_action(action_bits: int) -> int:
    """Prefer a move to a turn, so that routes do not oscillate."""
    for action in (MOVE, LEFT, RIGHT):
        if action_bits >> action & 1:
            return action
    return ARRIVED


@njit(cache=True)
def plan_routes(occupancy: OccupancyMap, x: int, z: int, heading: int, pitch: int) -> Routes:
    """Return the routes from the given pose. Unobserved, narrow and blocked cells have increasing costs."""
    low_x, low_z, end_x, end_z = get_window(occupancy, x, z)
    costs, cells, clearances = (
        np.zeros((end_x - low_x, end_z - low_z), np.uint8),
        occupancy.cells,
        occupancy.clearance,
    )
    for i in range(1, len(costs) - 1):
        for j in range(1, costs.shape[1] - 1):
            cell, clearance = cells[low_x + i, low_z + j], clearances[low_x + i, low_z + j]
            if cell == VISITED:
                costs[i, j] = STEP_COST
            elif cell != COLLIDED and clearance >= _BLOCKED_CLEARANCE:
                costs[i, j] = (
                    STEP_COST
                    + (cell == UNKNOWN)
                    + 5 * STEP_COST * (clearance < _TIGHT_CLEARANCE)
                    + (clearance < 0.3)
                )
            elif cell != COLLIDED and clearance >= _BLOCKED_CLEARANCE / 3:
                costs[i, j] = _BLOCKED_COST
    route_costs, first_actions = search_routes(costs, x - low_x, z - low_z, heading)
    return Routes(route_costs, first_actions, low_x, low_z, x, z, heading, pitch)


@njit(cache=True)
def update_goal_if_cheaper(
    goals: np.ndarray,
    target: int,
    position: tuple[Any, Any, Any],
    penalty: float,
    routes: Routes,
    memory: ObjectMemory,
    detected: FrameDetections,
) -> bool:
    """Store the cheapest pose that faces `position` in `goals[target]`, if it has a lower score.

    Return whether the agent is in such a pose and has no pixel of `target`. Target 0 is only to be viewed.
    """
    goal, costs, (x, y, z), is_missing = goals[target], routes.costs, position, False
    attempts, state = memory.failed_attempts, memory.state[0]
    cell_x, cell_z = locate_cell(x) - routes.low_x, locate_cell(z) - routes.low_z
    min_forward_offset = 3 + min(state.door_collision_count, 2) if HAS_DOOR[target % CLASS_COUNT] else 2
    for heading in range(4):
        (forward_x, forward_z), heading_cost = DIRECTIONS[heading], penalty
        for index in range(min(state.attempt_count, len(attempts)) if target >= CLASS_COUNT else 0):
            # A door may have been opened from the side, so another heading is preferred after a failure.
            if (
                attempts[index, 0] == target
                and attempts[index, 3] == heading
                and HAS_DOOR[target - CLASS_COUNT]
            ):
                heading_cost += _FAILED_HEADING_COST
        for forward_offset in range(min_forward_offset, 6):
            for lateral_offset in range(-2, 3):
                i, j = (
                    cell_x - forward_offset * forward_x - lateral_offset * forward_z,
                    cell_z - forward_offset * forward_z + lateral_offset * forward_x,
                )
                if not (0 <= i < costs.shape[0] and 0 <= j < costs.shape[1]):
                    continue
                cost = costs[i, j, heading]
                score = (
                    cost
                    + heading_cost
                    + _DISTANCE_COST
                    * (forward_offset + abs(lateral_offset) * (1 + (abs(lateral_offset) > 1)))
                )
                if (
                    cost == UNREACHABLE
                    or score >= goal.score
                    or has_failed_attempt(
                        attempts, state.attempt_count, target, i + routes.low_x, j + routes.low_z, heading
                    )
                ):
                    continue
                angle = np.degrees(np.arctan2(EYE_HEIGHT - y, forward_offset * CELL_METRES))
                pitch = min(max(HORIZON_STEP * round(angle / HORIZON_STEP), MIN_PITCH), MAX_PITCH)
                if cost == 0 and routes.pitch == pitch and detected.pixels[target] < 0:
                    if not target:
                        return True
                    add_failed_attempt(memory, target, routes.x, routes.z, heading)
                    is_missing = True
                    continue
                goal.score, goal.x, goal.y, goal.z = score, x, y, z
                goal.i, goal.j, goal.heading, goal.pitch = i, j, heading, pitch
    return is_missing


@njit(cache=True, forceinline=True)
def estimate_route_cost(routes: Routes, x: float, z: float) -> int:
    """Return a lower bound on the score of a goal at the position (`x`, `z`)."""
    return STEP_COST * (abs(locate_cell(x) - routes.x) + abs(locate_cell(z) - routes.z))


@njit(cache=True)
def plan_exploration(
    exploration: Exploration,
    routes: Routes,
    occupancy: OccupancyMap,
    memory: ObjectMemory,
    detected: FrameDetections,
) -> tuple[int, int, int]:
    """Return the first actions, the pitch and the cost of the nearest view with unobserved content.

    That is a surface observed only at long range, or an unobserved heading from some block of cells.
    When none is left, the next sweep begins.
    """
    cells, clearance, costs = occupancy.cells, occupancy.clearance, routes.costs
    last_sweeps, sweep = exploration.last_sweeps, exploration.sweep[0]
    pitch, side = _SWEEPS[(sweep - 1) % len(_SWEEPS)]
    if -HORIZON_STEP <= routes.pitch - pitch <= (HORIZON_STEP if sweep > 1 else 0):
        last_sweeps[(routes.x + side // 2) // side, (routes.z + side // 2) // side, routes.heading] = sweep
    min_cost, first_actions = UNREACHABLE, 0
    for i in range(costs.shape[0]):
        for j in range(costs.shape[1]):
            x, z = routes.low_x + i, routes.low_z + j
            if cells[x, z] == VISITED or (cells[x, z] != UNKNOWN and clearance[x, z] >= _TIGHT_CLEARANCE):
                for heading in range(4):
                    if (
                        costs[i, j, heading] < min_cost
                        and last_sweeps[(x + side // 2) // side, (z + side // 2) // side, heading] < sweep
                    ):
                        min_cost, first_actions = costs[i, j, heading], routes.first_actions[i, j, heading]
    goals = np.zeros(1, GOAL_TYPE)
    goal = goals[0]
    goal.score = max_score = min(min_cost, 2 * _BLOCKED_COST) + STEP_COST
    for detection in memory.detections[: memory.state[0].detection_count]:
        if (
            detection.inspection
            and (detection.evidence > 0 or not detection.class_id)
            and estimate_route_cost(routes, detection.x, detection.z) < goal.score
            and update_goal_if_cheaper(
                goals, 0, (detection.x, detection.y, detection.z), 0.0, routes, memory, detected
            )
        ):
            detection.inspection = 0
    if goal.score < max_score:
        goal_state = goal.i, goal.j, goal.heading
        return routes.first_actions[goal_state], goal.pitch, costs[goal_state]
    # Increment `sweep` to raise the route cost limit, which admits longer routes and blocked cells.
    if min_cost >= min(_BLOCKED_COST * sweep, UNREACHABLE) and sweep < 250:
        exploration.sweep[0] += 1
    return first_actions, pitch, min_cost


@njit(cache=True)
def select_goals(routes: Routes, memory: ObjectMemory, detected: FrameDetections) -> np.ndarray:
    """Return [targets] of `GOAL_TYPE`. The score is infinite for a target with no reachable detection."""
    goals = np.zeros(TARGET_COUNT, GOAL_TYPE)
    for goal in goals:
        goal["score"] = np.inf
    anchors, regions = memory.anchors, memory.excluded_regions[: memory.state[0].region_count]
    for detection in memory.detections[: memory.state[0].detection_count]:
        class_id = detection.class_id
        height = np.float32(HEIGHTS[class_id] / 2) if IS_TALL_DOOR[class_id] else detection.y
        position = detection.x, height, detection.z
        penalty = _UNCONFIRMED_COST * max(_CONFIRMED_EVIDENCE - detection.evidence, 0)
        if (
            detection.evidence > 0
            and detection.miss_count < _MAX_MISS_COUNT
            and estimate_route_cost(routes, detection.x, detection.z) + penalty < goals[class_id].score
            and not is_excluded(regions, anchors, class_id, detection.x, detection.y, detection.z)
        ):
            detection.miss_count += update_goal_if_cheaper(
                goals, class_id, position, penalty, routes, memory, detected
            )
    for class_id, anchor in enumerate(anchors):
        position = anchor.x, anchor.y, anchor.z
        is_missing = anchor.radius > 0 and update_goal_if_cheaper(
            goals, CLASS_COUNT + class_id, position, 0.0, routes, memory, detected
        )
        if is_missing and anchor.first_index and anchor.radius > 1:  # The item may lie on another shelf.
            anchor.y = (anchor.y + 0.7) % 1.9
    _defer_interactions(goals, routes, detected)
    return goals


@njit(cache=True)
def _defer_interactions(goals: np.ndarray, routes: Routes, detected: FrameDetections) -> None:
    """Remove the pixel of each target that the agent should approach further before it acts."""
    for target, goal in enumerate(goals):
        if detected.pixels[target] < 0 or goal.score == np.inf:
            continue
        cost = routes.costs[goal.i, goal.j, goal.heading]
        # From the edge of its view, the agent would not see the inside of a door or a basin.
        is_oblique = (
            target < CLASS_COUNT
            and IS_CONTAINER[target]
            and (cost > STEP_COST or abs(routes.pitch - goal.pitch) > HORIZON_STEP)
        )
        is_oblique |= IS_TALL_DOOR[target % CLASS_COUNT] and cost == 0 and routes.pitch != goal.pitch
        if is_oblique or (
            detected.distances[target] > _SAFE_INTERACTION_DISTANCE and 0 < cost <= 4 * STEP_COST
        ):
            detected.pixels[target] = -1


@njit(cache=True)
def select_hint(first_actions: int, goal_pitch: int, routes: Routes, occupancy: OccupancyMap) -> int:
    """Return a route's next navigation action, or NO_HINT at its end. Unobserved floor is viewed first."""
    action, (forward_x, forward_z) = select_first_action(first_actions), DIRECTIONS[routes.heading]
    if action == ARRIVED:
        return NO_HINT if routes.pitch == goal_pitch else DOWN if routes.pitch < goal_pitch else UP
    is_unobserved = occupancy.cells[routes.x + forward_x, routes.z + forward_z] == UNKNOWN
    return DOWN if action == MOVE and is_unobserved and routes.pitch < MAX_PITCH else action
