"""An immutable snapshot of the objects between two interactions, with cached collision and draw arrays."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.worlds.replica.geometry import FloatArray, create_matrix
from alfred_ext.worlds.replica.objects import ReplicaObject, describe_objects
from alfred_ext.worlds.replica.renderer.lighting import DrawList, compute_lighting
from alfred_ext.worlds.replica.renderer.rasterizer import FLAGS, INSTANCE, MOVABLE
from alfred_ext.worlds.replica.renderer.shader import Lighting
from alfred_ext.worlds.replica.room_geometry import RoomGeometry
from alfred_ext.worlds.replica.rooms import PosedShape, Room, Shape

HAND_POSITION = (0, -0.16, 0.38)
"""The held item's position in the camera's frame, in metres."""

_EMPTY_SHAPE = PosedShape(Shape(), np.eye(4))


class Colliders(NamedTuple):
    boxes: FloatArray
    limits: list[int]
    """Instance n has `boxes[limits[n]:limits[n + 1]]`."""


class SceneSnapshot:
    """Instance 0 is the structure, and instance n is `objects[n - 1]`."""

    def __init__(
        self,
        geometry: RoomGeometry,
        room: Room,
        objects: list[ReplicaObject],
        held_item: ReplicaObject | None,
        held_rotation: FloatArray,
    ) -> None:
        """`held_rotation` is the held item's rotation in the camera's frame."""
        self.geometry, self.room, self.entries = geometry, room, describe_objects(objects)
        self.classes = np.array([0, *(CLASS_IDS.get(entity.type, 0) for entity in objects)], np.uint8)
        self.shapes = [room.posed_structure]
        """Each instance's shape in the room's frame. Empty for held and sliced objects."""
        self.held_shapes: dict[int, PosedShape] = {}
        """The held item and its contents by instance, in the camera's frame."""
        self._is_hidden, self._is_static = [False], [True]
        self._item_flags = MOVABLE * np.array([0, *(entity.is_item for entity in objects)], np.int32)
        hand_transform = (
            create_matrix(HAND_POSITION, held_rotation) @ np.linalg.inv(held_item.pose) if held_item else None
        )
        for instance, entity in enumerate(objects, start=1):
            shape = _EMPTY_SHAPE if entity.is_sliced else entity.shape
            if hand_transform is not None and (
                entity is held_item or (entity.parent and held_item in entity.ancestors)
            ):
                self.held_shapes[instance] = PosedShape(shape.local, hand_transform @ entity.pose)
                shape = _EMPTY_SHAPE
            self.shapes.append(shape)
            self._is_hidden.append(entity.is_hidden)
            self._is_static.append(not (entity.is_item or entity.abilities.openable))

    @cached_property
    def colliders(self) -> Colliders:
        boxes = [shape.colliders for shape in self.shapes]
        return Colliders(np.concatenate(boxes), [0, *np.cumsum(list(map(len, boxes))).tolist()])

    @cached_property
    def held_colliders(self) -> FloatArray:
        """The colliders of `held_shapes`, in the camera's frame."""
        return np.concatenate([shape.colliders for shape in (_EMPTY_SHAPE, *self.held_shapes.values())])

    @cached_property
    def draw_list(self) -> DrawList:
        shapes = dict(enumerate(self.shapes))
        if self.geometry.materials is None:  # Contents would be visible through the gaps between colliders.
            shapes = {instance: shape for instance, shape in shapes.items() if not self._is_hidden[instance]}
        return self._create_draw_list(shapes)

    @cached_property
    def held_draw_list(self) -> DrawList:
        """The draws of `held_shapes`, in the camera's frame."""
        return self._create_draw_list(self.held_shapes)

    @cached_property
    def lighting(self) -> Lighting:
        meshes, materials, environment = self.geometry.meshes, self.geometry.materials, self.room.environment
        assert materials and environment
        lights = np.concatenate(
            [shape.lights for shape in self.shapes if len(shape.local.lights)] or [_EMPTY_SHAPE.lights]
        )
        is_static = np.array(self._is_static)[self.draw_list.draws[:, INSTANCE]]
        return compute_lighting(meshes, materials, environment, self.draw_list, is_static, lights)

    def _create_draw_list(self, shapes: dict[int, PosedShape]) -> DrawList:
        if self.geometry.materials is None:
            parts = [shape.drawn_boxes if instance else shape.colliders for instance, shape in shapes.items()]
            matrices = np.concatenate(parts)
            draws = np.zeros((len(matrices), 4), np.int32)
            draws[:, FLAGS] = np.concatenate([shape.local.box_flags for shape in shapes.values()])
        else:
            parts = [shape.draw_matrices for shape in shapes.values()]
            matrices = np.concatenate(parts)
            draws = np.concatenate([shape.local.draws for shape in shapes.values()])
        draws[:, INSTANCE] = np.repeat(list(shapes), list(map(len, parts)))
        draws[:, FLAGS] |= self._item_flags[draws[:, INSTANCE]]
        return DrawList(matrices, draws)
