"""Migrate a room of format 1, which described fitted solids, to `Room`."""

from typing import Any

import numpy as np
from msgspec import Struct

from alfred_ext.data.classes import parse_object_type
from alfred_ext.worlds.grid import Cell
from alfred_ext.worlds.replica.catalogue import LAMPS, get_affordances
from alfred_ext.worlds.replica.geometry import (
    FloatArray,
    compute_bounds,
    create_box,
    create_matrix,
    create_rotation,
    create_visibility_points,
)
from alfred_ext.worlds.replica.rooms import ON, OPEN, Model, Placement, Room, Shape

_OPENING, _OPEN_ONLY = 7, 8
"""Columns of a part, after its two corners and its shape. An opening is the axis of a missing face, or 0."""
_WALL_THICKNESS, _RECEPTACLE_HEIGHT = 0.01, 0.3

_StoredArray = list[list[float]] | dict[str, int]
"""An empty array was stored as its number of columns."""


class _ModelVersion1(Struct):
    parts: _StoredArray


class _FurnitureVersion1(Struct):
    id: str
    position: tuple[float, float, float]
    yaw: float
    parts: _StoredArray
    holds: _StoredArray


class RoomVersion1(Struct):
    agent_height: float
    walkable: frozenset[Cell]
    pieces: list[_FurnitureVersion1]
    structure: _StoredArray
    models: dict[str, _ModelVersion1]


def migrate_room(stored_room: RoomVersion1) -> Room:
    """Convert round solids to boxes, and drop the recorded put positions, which `placement` computes."""
    furniture = [
        Placement(
            entry.id,
            _migrate_model(parse_object_type(entry.id), entry.parts, entry.holds),
            create_matrix(entry.position, create_rotation(entry.yaw)),
        )
        for entry in stored_room.pieces
    ]
    models = {
        name: _migrate_model(name.partition("_")[0], model.parts, None)
        for name, model in stored_room.models.items()
    }
    for name, model in models.items():
        base_name, _, slice_number = name.partition("|")
        if slice_number not in ("", "0") and base_name in models:
            models[base_name].slices.append(
                Placement(f"{base_name.partition('_')[0]}Sliced_{slice_number}", model, np.eye(4))
            )
    items = {name: model for name, model in models.items() if "|" not in name}
    structure = Shape(_create_boxes(_to_rows(stored_room.structure), is_open=False))
    return Room(stored_room.agent_height, stored_room.walkable, structure, furniture, [], items)


def _to_rows(stored_array: _StoredArray) -> list[Any]:
    return [] if isinstance(stored_array, dict) else stored_array


def _migrate_model(type_name: str, parts: _StoredArray, receptacle_volumes: _StoredArray | None) -> Model:
    """Convert `parts` and the receptacle volumes `receptacle_volumes`, which is None for an item."""
    affordances, rows = get_affordances(type_name, receptacle_volumes is None), _to_rows(parts)
    low, high = compute_bounds(_create_boxes([row for row in rows if not row[_OPEN_ONLY]] or rows, False))
    floors = (
        [[*low, high[0], low[1], high[2]]] * affordances.receptacle
        if receptacle_volumes is None
        else _to_rows(receptacle_volumes)
    )
    volumes = [
        create_box(np.subtract(row[:3], _WALL_THICKNESS), np.add(row[3:6], (0.01, _RECEPTACLE_HEIGHT, 0.01)))
        for row in floors
    ]
    shapes = {}
    for state in (0, OPEN)[: 1 + affordances.openable]:
        boxes = _create_boxes(
            [row for row in rows if state or not row[_OPEN_ONLY]], bool(state) or not affordances.openable
        )
        points = create_visibility_points(boxes).reshape(-1, 3)
        shapes[state] = Shape(boxes, points, np.reshape(volumes, (-1, 4, 4)))
    shapes |= {state | ON: shape for state, shape in shapes.items() if affordances.toggleable}
    initial_state = ON * (type_name in LAMPS) | OPEN * (affordances.openable and receptacle_volumes is None)
    return Model(shapes, create_box(low, high), initial_state, affordances.receptacle)


def _create_boxes(parts: list[list[float]], is_open: bool) -> FloatArray:
    boxes = []
    for part in parts:
        corners, opening = np.reshape(part[:6], (2, 3)), int(part[_OPENING]) * is_open
        boxes += [create_box(*corners)] * (not opening)
        for axis, side in np.ndindex(3, 2) if opening else ():
            if (axis, side) != (opening, 1):
                wall = corners.copy()
                wall[1 - side, axis] = corners[side, axis] + _WALL_THICKNESS * (1 - 2 * side)
                boxes.append(create_box(*wall))
    return np.reshape(boxes, (-1, 4, 4))
