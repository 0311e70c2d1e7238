"""The room file: xz-compressed JSON with one shape table that all rooms share."""

import gzip
import lzma
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors, write_bytes
from alfred_ext.worlds.replica.geometry import FloatArray
from alfred_ext.worlds.replica.room_migration import RoomVersion1, migrate_room
from alfred_ext.worlds.replica.rooms import LIGHT_COLUMN_COUNT, Room, Shape

FORMAT_VERSION = 2
_GZIP_MAGIC = b"\x1f\x8b"
"""Format 1 was compressed with gzip."""
_ROOM_FILE_DESCRIPTION = "a room file"
_MILLIMETRES_PER_METRE = 1000
_DECIMALS = 4
_DRAW_DIGITS = 7


class _StoredFile(Struct):
    format: int
    rooms: dict[int, msgspec.Raw] = {}
    shapes: list[msgspec.Raw] = []


class _StoredShape(Struct, array_like=True):
    """Arrays are flattened column by column, and the first four are in millimetres."""

    colliders: list[int]
    visibility_points: list[int]
    receptacle_boxes: list[int]
    label_boxes: list[int]
    draw_matrices: list[float]
    draws: list[int]
    lights: list[float]


class RoomFile(Mapping[int, Room]):
    """Rooms by number. Each is decoded on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with wrap_read_errors(path, _ROOM_FILE_DESCRIPTION):
                content = path.read_bytes()
                decompress = gzip.decompress if content.startswith(_GZIP_MAGIC) else lzma.decompress
                self._stored = msgspec.json.decode(decompress(content), type=_StoredFile)
        except (lzma.LZMAError, zlib.error, EOFError) as error:
            raise UserError(
                f"{path}: not {_ROOM_FILE_DESCRIPTION}: the file is truncated or damaged"
            ) from error
        if self._stored.format not in (1, FORMAT_VERSION):
            raise UserError(f"{path}: format is {self._stored.format}, expected 1 or {FORMAT_VERSION}")
        self._rooms: dict[int, Room] = {}
        self._shapes: dict[int, Shape] = {}

    def __getitem__(self, room_number: int) -> Room:
        if room_number not in self._rooms:
            with wrap_read_errors(self.path, _ROOM_FILE_DESCRIPTION):
                self._rooms[room_number] = self._decode_room(self._stored.rooms[room_number])
        return self._rooms[room_number]

    def __contains__(self, room_number: object) -> bool:
        return room_number in self._stored.rooms

    def __iter__(self) -> Iterator[int]:
        return iter(self._stored.rooms)

    def __len__(self) -> int:
        return len(self._stored.rooms)

    def _decode_room(self, content: msgspec.Raw) -> Room:
        if self._stored.format == 1:
            return migrate_room(msgspec.json.decode(content, type=RoomVersion1))
        return msgspec.json.decode(content, type=Room, dec_hook=self._decode_value)

    def _decode_value(self, value_type: type, value: Any) -> Shape | FloatArray:
        if value_type is not Shape:
            return np.array(value, float)
        if value not in self._shapes:
            self._shapes[value] = _decode_shape(self._stored.shapes[value])
        return self._shapes[value]


def write_rooms(path: Path, rooms: Mapping[int, Room], *, include_meshes: bool) -> None:
    shape_indices: dict[bytes, int] = {}

    def encode_value(value: Shape | np.ndarray) -> Any:
        if isinstance(value, Shape):
            return shape_indices.setdefault(_encode_shape(value, include_meshes), len(shape_indices))
        return (value.round(_DECIMALS) + 0.0).tolist()

    encoded_rooms = {}
    for room_number, room in sorted(rooms.items()):
        environment = room.environment if include_meshes else None
        room = msgspec.structs.replace(room, walkable=sorted(room.walkable), environment=environment)
        encoded_rooms[room_number] = msgspec.Raw(msgspec.json.encode(room, enc_hook=encode_value))
    content = msgspec.json.encode(
        _StoredFile(FORMAT_VERSION, encoded_rooms, [msgspec.Raw(shape) for shape in shape_indices])
    )
    write_bytes(path, lzma.compress(content))


def _encode_shape(shape: Shape, include_meshes: bool) -> bytes:
    def quantize_values(values: FloatArray) -> list[int]:
        return np.rint(values * _MILLIMETRES_PER_METRE).astype(int).ravel("F").tolist()

    def round_digits(values: FloatArray) -> list[float]:
        return [float(f"{value:.{_DRAW_DIGITS}g}") for value in values.round(12).ravel("F").tolist()]

    render_shape = shape if include_meshes else Shape()
    return msgspec.json.encode(
        _StoredShape(
            quantize_values(shape.colliders[:, :3]),
            quantize_values(shape.visibility_points),
            quantize_values(shape.receptacle_boxes[:, :3]),
            quantize_values(shape.label_boxes[:, :3]),
            round_digits(render_shape.draw_matrices[:, :3]),
            render_shape.draws.ravel("F").tolist(),
            round_digits(render_shape.lights),
        )
    )


def _decode_shape(content: msgspec.Raw) -> Shape:
    def unflatten_array(values: list[Any], *row_shape: int) -> np.ndarray:
        return np.ascontiguousarray(np.array(values, float).reshape(-1, *row_shape, order="F"))

    def decode_matrices(values: list[Any], unit: float) -> FloatArray:
        matrices = np.ones((len(values) // 12, 4, 4))
        matrices[:, :3], matrices[:, 3, :3] = unflatten_array(values, 3, 4) / unit, 0
        return matrices

    stored_shape = msgspec.json.decode(content, type=_StoredShape)
    return Shape(
        decode_matrices(stored_shape.colliders, _MILLIMETRES_PER_METRE),
        unflatten_array(stored_shape.visibility_points, 3) / _MILLIMETRES_PER_METRE,
        decode_matrices(stored_shape.receptacle_boxes, _MILLIMETRES_PER_METRE),
        decode_matrices(stored_shape.label_boxes, _MILLIMETRES_PER_METRE),
        decode_matrices(stored_shape.draw_matrices, 1),
        unflatten_array(stored_shape.draws, 4).astype(np.int32),
        unflatten_array(stored_shape.lights, LIGHT_COLUMN_COUNT),
    )
