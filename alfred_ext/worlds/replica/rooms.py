"""The static description of a room and of the models in it."""

from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import Struct

from alfred_ext.data.classes import parse_object_type
from alfred_ext.worlds.grid import Cell
from alfred_ext.worlds.replica.geometry import (
    AGENT_ABOVE_FLOOR,
    FloatArray,
    create_visibility_points,
    transform_points,
)
from alfred_ext.worlds.replica.renderer.rasterizer import LABEL, OPAQUE

OPEN, ON = 1, 2
"""The bits of an object's state."""
LIGHT_COLUMN_COUNT = 13
"""Type, position, direction, colour, range, tangent of half the cone's angle, and shadow strength."""

_DRAW_MARGIN, _LABEL_OFFSET = 0.003, 0.012
_REACH_BOX_COUNT = 4
_NO_MATRICES, _NO_POINTS = np.empty((0, 4, 4)), np.empty((0, 3))
_NO_DRAWS, _NO_LIGHTS = np.empty((0, 4), np.int32), np.empty((0, LIGHT_COLUMN_COUNT))


class Shape:
    """An object's geometry in one state. Only imported scenes have draws and lights."""

    def __init__(
        self,
        colliders: FloatArray = _NO_MATRICES,
        visibility_points: FloatArray = _NO_POINTS,
        receptacle_boxes: FloatArray = _NO_MATRICES,
        label_boxes: FloatArray = _NO_MATRICES,
        draw_matrices: FloatArray = _NO_MATRICES,
        draws: np.ndarray = _NO_DRAWS,
        lights: FloatArray = _NO_LIGHTS,
    ) -> None:
        self.colliders, self.visibility_points = colliders, visibility_points
        self.receptacle_boxes, self.label_boxes = receptacle_boxes, label_boxes
        """Label boxes mark a part of the object that has no collider, such as a basin's floor."""
        self.draw_matrices, self.draws, self.lights = draw_matrices, draws, lights

    @cached_property
    def drawn_boxes(self) -> FloatArray:
        """The colliders and then the label boxes, enlarged to prevent z-fighting."""
        boxes = np.concatenate([self.colliders, self.label_boxes])
        half_sizes = np.linalg.norm(boxes[:, :3, :3], axis=1, keepdims=True)
        boxes[:, :3, :3] *= 1 + _DRAW_MARGIN / half_sizes.clip(1e-6)
        boxes[len(self.colliders) :, 1, 3] += _LABEL_OFFSET
        return boxes

    @cached_property
    def box_flags(self) -> np.ndarray:
        """The rasterizer's flags for `drawn_boxes`."""
        return np.repeat(np.array([OPAQUE, LABEL], np.int32), [len(self.colliders), len(self.label_boxes)])

    @cached_property
    def reach_points(self) -> FloatArray:
        """The scene's visibility points, plus points in the first boxes, since ALFRED's scenes have more."""
        added_points = create_visibility_points(self.drawn_boxes[:_REACH_BOX_COUNT])
        return np.concatenate([self.visibility_points, added_points.reshape(-1, 3)])


class PosedShape:
    """A shape in the room's frame. Each array is transformed on first use."""

    def __init__(self, local: Shape, pose: FloatArray) -> None:
        self.local, self.pose = local, pose

    @cached_property
    def colliders(self) -> FloatArray:
        return self.pose @ self.local.colliders

    @cached_property
    def receptacle_boxes(self) -> FloatArray:
        return self.pose @ self.local.receptacle_boxes

    @cached_property
    def drawn_boxes(self) -> FloatArray:
        """The boxes that the box geometry renders."""
        return self.pose @ self.local.drawn_boxes

    @cached_property
    def draw_matrices(self) -> FloatArray:
        return self.pose @ self.local.draw_matrices

    @cached_property
    def reach_points(self) -> FloatArray:
        return transform_points(self.pose, self.local.reach_points)

    @cached_property
    def lights(self) -> FloatArray:
        lights = self.local.lights.copy()
        lights[:, 1:4] = transform_points(self.pose, lights[:, 1:4])
        lights[:, 4:7] = lights[:, 4:7] @ self.pose[:3, :3].T
        return lights


class _Immutable(Struct, dict=True, eq=False):
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Attachment(_Immutable, eq=False):
    """The pose of the item in a single-item receptacle, such as a stove burner, and the accepted types."""

    pose: np.ndarray
    types: list[str]


class Model(_Immutable, eq=False, omit_defaults=True):
    shapes: dict[int, Shape]
    """Keyed by state bits. An `OPEN` shape makes the object openable, and an `ON` shape toggleable."""
    bounding_box: np.ndarray
    initial_state: int = 0
    is_receptacle: bool = False
    attachment: Attachment | None = None
    slices: list["Placement"] = []
    """The slices, posed in the coordinate frame of the unsliced object."""
    resting_pose: np.ndarray | None = None
    """The pose after Unity's physics settles the item, relative to its pose in the scene."""


class Placement(_Immutable, eq=False):
    name: str
    """The object id of furniture, the `objectName` of an item, or the last field of a slice's id."""
    model: Model
    pose: np.ndarray

    @cached_property
    def type(self) -> str:
        return parse_object_type(self.name) if "|" in self.name else self.name.partition("_")[0]

    @cached_property
    def posed_shapes(self) -> dict[int, PosedShape]:
        """The shapes at `pose`, keyed by state bits and shared by all episodes in the room."""
        return {state: PosedShape(shape, self.pose) for state, shape in self.model.shapes.items()}


class Environment(_Immutable, eq=False):
    ambient: np.ndarray
    """[4, 3]: the ambient colours from below, the side and above, and the colour of the sky."""
    probe_box: np.ndarray
    """[3, 3]: the reflection probe's position, and the lowest and highest corner of its box."""
    bounds: np.ndarray
    """[2, 3]: the corners of the space that a directional light's shadow map covers."""


class Room(_Immutable, eq=False, omit_defaults=True):
    agent_height: float
    walkable: frozenset[Cell]
    structure: Shape
    """Walls, floors and other static geometry with no class."""
    furniture: list[Placement]
    items: list[Placement]
    """The movable objects at their default poses in AI2-THOR's scene."""
    item_models: dict[str, Model] = msgspec.field(default_factory=dict)
    """Keyed by ALFRED's `objectName`. An unlisted name uses the model of the first of `items` of its type."""
    environment: Environment | None = None

    @property
    def floor_height(self) -> float:
        return self.agent_height - AGENT_ABOVE_FLOOR

    @cached_property
    def posed_structure(self) -> PosedShape:
        return PosedShape(self.structure, np.eye(4))

    @cached_property
    def _models_by_name(self) -> dict[str, Model]:
        models_by_type = {name.partition("_")[0]: model for name, model in self.item_models.items()}
        models_by_type |= {item.type: item.model for item in reversed(self.items)}
        return models_by_type | {item.name: item.model for item in self.items} | self.item_models

    def find_item_model(self, object_name: str) -> Model | None:
        models = self._models_by_name
        return models.get(object_name) or models.get(object_name.partition("_")[0])
