"""Detected object positions, the last handled instances, and each target's interaction pixel."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.navigation.camera import MAP_SIZE, MAX_DEPTH, VIEW_SIZE, View, locate_cell, project_point
from alfred_ext.navigation.class_properties import (
    CLASS_COUNT,
    HAS_DOOR,
    HEIGHTS,
    IS_RECEPTACLE,
    TARGET_COUNT,
    WIDTHS,
)
from alfred_ext.worlds.replica.geometry import Float32Array

DISTANT, BEHIND_DOOR = 1, 2
"""Values of a detection's `inspection` field: the reason that it needs a closer view."""
MAX_INTERACTION_DISTANCE = 1.47
_POSITION_FIELDS = [("x", "f"), ("y", "f"), ("z", "f")]
_DETECTION_TYPE = np.dtype(
    [
        ("class_id", "i8"),
        *_POSITION_FIELDS,
        ("range", "f"),  # The depth at which the position was measured.
        ("evidence", "f"),  # The detection counts while this is positive.
        ("view_index", "i"),  # The last view that showed it.
        ("miss_count", "i"),  # The number of steps in which the agent faced it and its mask was empty.
        ("inspection", "i"),  # DISTANT, BEHIND_DOOR or 0.
    ]
)
_ANCHOR_TYPE = np.dtype([*_POSITION_FIELDS, ("radius", "f"), ("first_index", "i")])
_REGION_TYPE = np.dtype([("class_id", "i"), *_POSITION_FIELDS, ("radius", "f")])
_STATE_TYPE = np.dtype(
    [
        (name, "i")
        for name in ("detection_count", "region_count", "attempt_count", "view_index", "door_collision_count")
    ]
)
_MAX_DETECTION_COUNT, _TABLE_SIZE, _MAX_REGION_COUNT, _MAX_ATTEMPT_COUNT = 8192, 32768, 96, 256
_FAUCET, _BASIN, _FAUCET_DISTANCE = CLASS_IDS["Faucet"], CLASS_IDS["SinkBasin"], 0.7
_MAX_DOOR_DISTANCE, _MAX_DOOR_OFFSET = 1.1, 0.45
"""The maximum distance and lateral offset for opening a door, so that the interior is visible."""
_INSPECTION_DISTANCES = np.where(WIDTHS < 0.45, 0.7, 1.4)
"""Beyond this distance, a pencil may cover no pixel, and a narrow receptacle occludes its contents."""
_ASPECT_RATIOS = np.where(HAS_DOOR, (1.5 * HEIGHTS / WIDTHS).clip(1, 2.5), 1)
"""The height of a class's excluded region, relative to its width."""
_MIN_SURFACE_HEIGHT, _MAX_EVIDENCE = 0.25, 3.0
DEPTH_TOLERANCE = 0.15
"""Two measurements of one point may differ by this fraction of its depth."""


class ObjectMemory(NamedTuple):
    detections: np.ndarray
    """Of `_DETECTION_TYPE`: one for each class and voxel."""
    table: NDArray[np.int64]
    """A hash table from class and voxel to the index of the detection."""
    anchors: np.ndarray
    """[classes] of `_ANCHOR_TYPE`: the instance that was last handled, unless the radius is 0. An instance
    placed outside the view has a `first_index`, and is among the detections from that index on."""
    interaction_poses: NDArray[np.int64]
    """[targets, 4]: the x, z, heading and pitch at which that furniture was used or those slices were cut."""
    excluded_regions: np.ndarray
    """Of `_REGION_TYPE`: objects that were delivered, were searched or could not be used."""
    failed_attempts: NDArray[np.int64]
    """[attempts, 4]: a target, and the x, z and heading of a pose from which it could not be used."""
    state: np.ndarray
    """[1] of `_STATE_TYPE`."""


class FrameDetections(NamedTuple):
    """The detections of each target in one view. The arrays are [targets]."""

    areas: NDArray[np.int32]
    pixels: NDArray[np.int32]
    """The flat index of the best pixel to act on, or -1 if none is within reach."""
    distances: Float32Array
    """From the agent to that pixel, horizontally."""


def create_object_memory() -> ObjectMemory:
    return ObjectMemory(
        np.zeros(_MAX_DETECTION_COUNT, _DETECTION_TYPE),
        np.zeros(_TABLE_SIZE, np.int64),
        np.zeros(CLASS_COUNT, _ANCHOR_TYPE),
        np.zeros((TARGET_COUNT, 4), np.int64),
        np.zeros(_MAX_REGION_COUNT, _REGION_TYPE),
        np.full((_MAX_ATTEMPT_COUNT, 4), -1),
        np.zeros(1, _STATE_TYPE),
    )


def get_detections(memory: ObjectMemory) -> np.ndarray:
    return memory.detections[: memory.state["detection_count"][0]]


def exclude_region(memory: ObjectMemory, class_id: int, position: Float32Array, radius: float) -> None:
    memory.excluded_regions[memory.state["region_count"][0] % _MAX_REGION_COUNT] = (
        class_id,
        *position,
        radius,
    )
    memory.state["region_count"] += 1


def add_hidden_position(memory: ObjectMemory, x: float, y: float, z: float) -> None:
    """Request a view of a position behind a door that was just opened."""
    if (index := memory.state["detection_count"][0]) < _MAX_DETECTION_COUNT:
        memory.detections[index] = (0, x, y, z, 0, 0, 0, 0, BEHIND_DOOR)
        memory.state["detection_count"] += 1


@njit(cache=True, fastmath=True, forceinline=True)
def is_excluded(
    regions: np.ndarray, anchors: np.ndarray, class_id: int, x: float, y: float, z: float
) -> bool:
    """Whether the point lies in one of `regions`, or on a faucet other than that of the basin last used."""
    if class_id == _FAUCET and anchors[_BASIN].radius > 0:
        return (anchors[_BASIN].x - x) ** 2 + (anchors[_BASIN].z - z) ** 2 > _FAUCET_DISTANCE**2
    for region in regions:
        if region.class_id == class_id:
            vertical_offset = (region.y - y) / _ASPECT_RATIOS[class_id]
            if (region.x - x) ** 2 + vertical_offset**2 + (region.z - z) ** 2 < region.radius**2:
                return True
    return False


@njit(cache=True)
def add_failed_attempt(memory: ObjectMemory, target: int, x: int, z: int, heading: int) -> None:
    memory.failed_attempts[memory.state[0].attempt_count % _MAX_ATTEMPT_COUNT] = target, x, z, heading
    memory.state["attempt_count"][0] += 1


@njit(cache=True, forceinline=True)
def has_failed_attempt(
    attempts: NDArray[np.int64], attempt_count: int, target: int, x: int, z: int, heading: int
) -> bool:
    for i in range(min(attempt_count, len(attempts))):
        if (
            attempts[i, 0] == target
            and attempts[i, 1] == x
            and attempts[i, 2] == z
            and attempts[i, 3] == heading
        ):
            return True
    return False


@njit(cache=True)
def update_objects(memory: ObjectMemory, view: View, x: int, z: int, heading: int) -> FrameDetections:
    """Add the view from the cell (`x`, `z`) to `memory`."""
    memory.state["view_index"][0] += 1
    detected = _add_pixels(memory, view, heading)
    _decay_missing_detections(memory, view)
    for target, attempt_x, attempt_z, attempt_heading in memory.failed_attempts[
        : memory.state[0].attempt_count
    ]:
        if attempt_x == x and attempt_z == z and attempt_heading == heading:
            detected.pixels[target] = -1
    return detected


@njit(cache=True, forceinline=True)
def _find_detection(
    detections: np.ndarray, table: NDArray[np.int64], state: np.ndarray, key: int, needs_inspection: bool
) -> int:
    """Return the index of the voxel's detection, creating it if needed, or -1 if `detections` is full."""
    slot = (key * 2654435761 >> 12) & (_TABLE_SIZE - 1)
    while table[slot] and table[slot] >> 16 != key:
        slot = (slot + 1) & (_TABLE_SIZE - 1)
    if not table[slot]:
        index = state[0]["detection_count"]
        if index == _MAX_DETECTION_COUNT:
            return -1
        table[slot], state[0]["detection_count"] = key << 16 | index, index + 1
        detections[index]["inspection"] = DISTANT * needs_inspection
    return table[slot] & 0xFFFF


@njit(cache=True, fastmath=True)
def _add_pixels(memory: ObjectMemory, view: View, heading: int) -> FrameDetections:
    areas, pixels = np.zeros(TARGET_COUNT, np.int32), np.full(TARGET_COUNT, -1, np.int32)
    scores, distances = np.full((2, TARGET_COUNT), 9, np.float32)
    classes, points, depths, is_held, eye = view.classes, view.points, view.depth, view.is_held, view.eye
    anchors, detections, table, state = memory.anchors, memory.detections, memory.table, memory.state
    regions, view_index = memory.excluded_regions[: state[0].region_count], state[0].view_index
    max_door_distance, last_key, index = (
        MAX_INTERACTION_DISTANCE if state[0].door_collision_count else _MAX_DOOR_DISTANCE,
        0,
        -1,
    )
    for row in range(VIEW_SIZE):
        for column in range(VIEW_SIZE):
            class_id, depth = classes[row, column] + 0, depths[row, column]
            if class_id == 0 or is_held[row, column] or depth > MAX_DEPTH:
                continue
            is_inner = (
                0 < row < VIEW_SIZE - 1
                and 0 < column < VIEW_SIZE - 1
                and classes[row - 1, column] == classes[row + 1, column] == class_id
                and classes[row, column - 1] == classes[row, column + 1] == class_id
            )
            if is_inner and areas[class_id] > 8 and (row | column) & 1:  # Subsample large objects.
                areas[class_id] += 1
                continue
            x, y, z = points[row, column, 0], points[row, column, 1], points[row, column, 2]
            key = ((class_id * MAP_SIZE + locate_cell(x)) * MAP_SIZE + locate_cell(z)) * 16 + int(
                max(y, 0) * 3
            ) % 16
            distance = np.sqrt((x - eye[0]) ** 2 + (z - eye[2]) ** 2)
            if key != last_key:
                is_surface = IS_RECEPTACLE[class_id] and not HAS_DOOR[class_id] and y > _MIN_SURFACE_HEIGHT
                last_key, index = key, _find_detection(detections, table, state, key, is_surface)
                detection = detections[index]
                if index >= 0 and detection.view_index != view_index:
                    if detection.evidence <= 0 or depth < 0.8 * detection.range:
                        detection.x, detection.y, detection.z, detection.range = x, y, z, depth
                    detection.class_id, detection.view_index = class_id, view_index
                    detection.evidence = min(max(detection.evidence, 0) + 1, _MAX_EVIDENCE)
                    detection.inspection *= distance >= _INSPECTION_DISTANCES[class_id]
            edge_cost, anchor = 0.0 if is_inner else 0.2, anchors[class_id]
            if anchor.radius > 0 and index >= anchor.first_index:
                anchor_distance = np.sqrt((anchor.x - x) ** 2 + (anchor.y - y) ** 2 + (anchor.z - z) ** 2)
                if (
                    _discount_depth_error(anchor_distance, eye, anchor.x, anchor.y, anchor.z, x, y, z)
                    < anchor.radius
                ):
                    target = CLASS_COUNT + class_id
                    if anchor.first_index:
                        anchor.x, anchor.y, anchor.z, anchor.radius, anchor.first_index = x, y, z, 0.3, 0
                    areas[target] += 1
                    if (
                        distance < MAX_INTERACTION_DISTANCE
                        and anchor_distance + edge_cost / 4 < scores[target]
                    ):
                        scores[target], pixels[target] = (
                            anchor_distance + edge_cost / 4,
                            row * VIEW_SIZE + column,
                        )
                        distances[target] = distance
            if is_excluded(regions, anchors, class_id, x, y, z):
                continue
            areas[class_id] += 1
            lateral_offset = abs(z - eye[2]) if heading & 1 else abs(x - eye[0])
            is_reachable = (
                distance < max_door_distance and lateral_offset < _MAX_DOOR_OFFSET
                if HAS_DOOR[class_id]
                else distance < MAX_INTERACTION_DISTANCE
            )
            if is_reachable and distance + lateral_offset + edge_cost < scores[class_id]:
                scores[class_id], pixels[class_id] = (
                    distance + lateral_offset + edge_cost,
                    row * VIEW_SIZE + column,
                )
                distances[class_id] = distance
    return FrameDetections(areas, pixels, distances)


@njit(cache=True, fastmath=True, forceinline=True)
def _discount_depth_error(
    point_distance: float,
    eye: Float32Array,
    x: float,
    y: float,
    z: float,
    other_x: float,
    other_y: float,
    other_z: float,
) -> float:
    """Return `point_distance` minus the component along the view ray that is within `DEPTH_TOLERANCE`."""
    distance = np.sqrt((x - eye[0]) ** 2 + (y - eye[1]) ** 2 + (z - eye[2]) ** 2)
    depth_difference = abs(
        np.sqrt((other_x - eye[0]) ** 2 + (other_y - eye[1]) ** 2 + (other_z - eye[2]) ** 2) - distance
    )
    return np.sqrt(
        max(point_distance**2 - depth_difference**2, 0)
        + max(depth_difference - DEPTH_TOLERANCE * distance, 0) ** 2
    )


@njit(cache=True, fastmath=True)
def _decay_missing_detections(memory: ObjectMemory, view: View) -> None:
    """Lower the evidence of each unoccluded detection absent from `view`, more so at a small depth."""
    detections, view_index, depths, is_held = (
        memory.detections,
        memory.state[0].view_index,
        view.depth,
        view.is_held,
    )
    for index in range(memory.state[0].detection_count):
        detection = detections[index]
        if detection.evidence > 0 and detection.view_index != view_index:
            row, column, depth = project_point(view.eye, view.axes, detection.x, detection.y, detection.z)
            if depth and not is_held[row, column] and depths[row, column] > (1 - DEPTH_TOLERANCE) * depth:
                detection.evidence -= 0.7 * min(max(1.5 / depth - 0.4, 0.05), 1)
