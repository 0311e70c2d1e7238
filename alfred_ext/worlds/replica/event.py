"""The replica's response to an action. Images and object visibility are computed lazily."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.worlds.contract import Color, Metadata
from alfred_ext.worlds.replica.catalogue import CLASS_COLORS
from alfred_ext.worlds.replica.collision import is_any_point_visible, measure_axis_distance
from alfred_ext.worlds.replica.geometry import Float32Array, FloatArray
from alfred_ext.worlds.replica.renderer.frame import Frame, shade_flat
from alfred_ext.worlds.replica.renderer.lighting import DrawList
from alfred_ext.worlds.replica.snapshot import SceneSnapshot

MAX_INTERACTION_DISTANCE = 1.5
_OCCLUSION_TOLERANCE = 0.02
"""The boxes that approximate mesh and capsule colliders are up to this many metres too large."""


class ReplicaEvent:
    def __init__(self, status: dict[str, Any], snapshot: SceneSnapshot, camera: FloatArray) -> None:
        self._status, self.snapshot, self.camera = status, snapshot, camera
        self._frames: dict[int, Frame] = {}

    @property
    def metadata(self) -> Metadata:
        return _LazyKeyMapping(self._status, "objects", self._list_object_entries)

    @property
    def eye(self) -> FloatArray:
        return self.camera[:3, 3]

    @cached_property
    def obstacles(self) -> FloatArray:
        """The snapshot's colliders, followed by those of the held item."""
        snapshot = self.snapshot
        if not snapshot.held_shapes:
            return snapshot.colliders.boxes
        return np.concatenate([snapshot.colliders.boxes, self.camera @ snapshot.held_colliders])

    def _get_frame(self, size: int) -> Frame:
        if size not in self._frames:
            draw_list = self.snapshot.draw_list
            if self.snapshot.held_shapes:
                held_draw_list = self.snapshot.held_draw_list
                draw_list = DrawList(
                    np.concatenate([self.camera @ held_draw_list.matrices, draw_list.matrices]),
                    np.concatenate([held_draw_list.draws, draw_list.draws]),
                )
            self._frames[size] = Frame(self.snapshot.geometry.meshes, draw_list, self.camera, size)
        return self._frames[size]

    def render_instances(self, size: int = FRAME_SIZE) -> tuple[NDArray[np.int32], Float32Array]:
        """Return the instance image and the depth image, each [size, size]."""
        frame = self._get_frame(size)
        return frame.instances, frame.depths

    def render_semantics(self, size: int) -> tuple[NDArray[np.uint8], Float32Array]:
        """Return the class image and the depth image, each [size, size]."""
        instances, depth = self.render_instances(size)
        return self.snapshot.classes.take(instances), depth

    def render_color(self, size: int) -> NDArray[np.uint8]:
        if materials := self.snapshot.geometry.materials:
            return self._get_frame(size).shade_image(materials, self.snapshot.lighting)
        axes = self.camera[:3, :3].copy()
        return shade_flat(*self.render_instances(size), axes, CLASS_COLORS[self.snapshot.classes])

    @cached_property
    def frame(self) -> NDArray[np.uint8]:
        return self.render_color(FRAME_SIZE)

    @property
    def instance_image(self) -> NDArray[np.int32]:
        """[300, 300] instance indices."""
        return self._get_frame(FRAME_SIZE).instances

    @cached_property
    def instance_segmentation_frame(self) -> NDArray[np.uint8]:
        """The instance indices as little-endian RGB."""
        return self.instance_image.view(np.uint8).reshape(FRAME_SIZE, FRAME_SIZE, 4)[..., :3]

    @property
    def color_to_object_id(self) -> Mapping[Color, str]:
        instances = enumerate(self.snapshot.entries, start=1)
        return {(instance % 256, instance // 256, 0): entry["objectId"] for instance, entry in instances}

    def is_visible(self, instance: int) -> bool:
        """Apply AI2-THOR's rule: a collider within 1.5 m, and an unoccluded ray to a visibility point."""
        if instance in self.snapshot.held_shapes:
            return True
        shape, collider_offsets = self.snapshot.shapes[instance], self.snapshot.colliders.limits
        x, y, z = self.eye.tolist()
        volumes = np.concatenate([shape.drawn_boxes, shape.receptacle_boxes])
        return measure_axis_distance(
            volumes, x, z, y - 2, y + 2
        ) <= MAX_INTERACTION_DISTANCE and is_any_point_visible(
            self.camera,
            shape.reach_points,
            self.obstacles,
            collider_offsets[instance],
            collider_offsets[instance + 1],
            volumes,
            _OCCLUSION_TOLERANCE,
        )

    def _list_object_entries(self) -> list[Mapping[str, Any]]:
        return [
            _LazyKeyMapping(entry, "visible", self.is_visible, instance)
            for instance, entry in enumerate(self.snapshot.entries, start=1)
        ]


class _LazyKeyMapping(Mapping[str, Any]):
    """`entries` plus `key`, whose value is `compute(*arguments)`, evaluated on first access."""

    __slots__ = ("_arguments", "_compute", "_entries", "_key", "_value")

    def __init__(self, entries: dict[str, Any], key: str, compute_value: Any, *arguments: Any) -> None:
        self._entries, self._key, self._compute, self._arguments = entries, key, compute_value, arguments
        self._value = None

    def __getitem__(self, key: str) -> Any:
        if key != self._key:
            return self._entries[key]
        if self._value is None:
            self._value = self._compute(*self._arguments)
        return self._value

    def __iter__(self) -> Iterator[str]:
        return iter([*self._entries, self._key])

    def __len__(self) -> int:
        return len(self._entries) + 1
