"""The replica's scene objects: their state, creation, containment and AI2-THOR metadata."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from alfred_ext.worlds.replica.catalogue import OPENABLE_FURNITURE, Affordances
from alfred_ext.worlds.replica.collision import measure_distances
from alfred_ext.worlds.replica.geometry import FloatArray, create_matrix, create_rotation
from alfred_ext.worlds.replica.rooms import ON, OPEN, Model, Placement, PosedShape

_ENCLOSURE_TYPES = OPENABLE_FURNITURE | {"Box"}
_UPRIGHT_COSINE = 0.9
_MAX_PARENT_DISTANCE = 0.05
"""ALFRED's scenes are six months newer than the imported ones, and some furniture moved in between."""
_VOLUME_WEIGHT = 0.01
"""Of two receptacle boxes that both contain an item, the smaller is its parent."""


@dataclass(eq=False, slots=True)
class ReplicaObject:
    id: str
    type: str
    abilities: Affordances
    model: Model
    pose: FloatArray
    posed_shapes: dict[int, PosedShape]
    """The cached shapes at `pose`, keyed by state bits."""
    is_open: bool
    is_on: bool
    is_dirty: bool = False
    is_sliced: bool = False
    parent: Self | None = None
    """The containing receptacle. None for furniture, and for an item that is held, sliced or on the floor."""

    @property
    def is_item(self) -> bool:
        return self.abilities.pickupable

    @property
    def is_enclosure(self) -> bool:
        """Whether the object occludes its contents when closed. False for a toilet or a laptop."""
        return self.abilities.openable and self.type in _ENCLOSURE_TYPES

    @property
    def is_closed(self) -> bool:
        return not self.is_open and self.is_enclosure

    @property
    def is_hidden(self) -> bool:
        parent = self.parent
        return self.is_sliced or (parent is not None and (parent.is_closed or parent.is_hidden))

    @property
    def ancestors(self) -> list[Self]:
        """The receptacles that contain this object, innermost first."""
        return [self.parent, *self.parent.ancestors] if self.parent else []

    @property
    def shape(self) -> PosedShape:
        state = self.is_open * OPEN | self.is_on * ON
        return self.posed_shapes.get(state) or self.get_shape(state)

    @property
    def origin(self) -> FloatArray:
        return self.pose[:3, 3]

    @property
    def bounding_box(self) -> FloatArray:
        return self.pose @ self.model.bounding_box

    def get_shape(self, state: int) -> PosedShape:
        if state not in self.posed_shapes:
            self.posed_shapes[state] = PosedShape(self.model.shapes[state], self.pose)
        return self.posed_shapes[state]

    def set_pose(self, pose: FloatArray) -> None:
        self.pose, self.posed_shapes = pose, {}


def describe_objects(objects: list[ReplicaObject]) -> list[dict[str, Any]]:
    """Return the entries of the metadata's `objects`, without `visible`."""
    contents: dict[ReplicaObject, list[str]] = defaultdict(list)
    entries = []
    for entity in objects:
        ancestor_ids, ancestor, pose = [], entity.parent, entity.pose
        while ancestor:
            contents[ancestor].append(entity.id)
            ancestor_ids.append(ancestor.id)
            ancestor = ancestor.parent
        pickupable, receptacle, openable, toggleable, sliceable = entity.abilities
        entries.append(
            {
                "objectId": entity.id,
                "objectType": entity.type,
                "position": {"x": pose.item(3), "y": pose.item(7), "z": pose.item(11)},
                "pickupable": pickupable,
                "receptacle": receptacle,
                "openable": openable,
                "toggleable": toggleable,
                "sliceable": sliceable,
                "dirtyable": pickupable,
                "isOpen": entity.is_open,
                "isToggled": entity.is_on,
                "isDirty": entity.is_dirty,
                "isSliced": entity.is_sliced,
                # Later iterations append to this list.
                "receptacleObjectIds": contents[entity] if receptacle else None,
                "parentReceptacles": ancestor_ids or None,
            }
        )
    return entries


def create_furniture(placement: Placement) -> ReplicaObject:
    name, model = placement.name, placement.model
    return _create_object(name, placement.type, model, placement.pose, placement.posed_shapes, is_item=False)


def restore_item(entry: dict[str, Any], model: Model) -> ReplicaObject:
    """Create the item that `entry`, an element of a scene's `object_poses`, describes."""
    object_type, pose = entry["objectName"].partition("_")[0], read_item_pose(entry)
    object_id = format_object_id(object_type, pose[:3, 3])
    if model.resting_pose is not None and pose[1, 1] > _UPRIGHT_COSINE:
        pose = pose @ model.resting_pose
    return _create_object(object_id, object_type, model, pose, {}, is_item=True)


def create_item(object_type: str, model: Model, pose: FloatArray) -> ReplicaObject:
    return _create_object(
        format_object_id(object_type, pose[:3, 3]), object_type, model, pose, {}, is_item=True
    )


def create_slices(unsliced_object: ReplicaObject) -> list[ReplicaObject]:
    slices = []
    for part in unsliced_object.model.slices:
        object_id, pose = f"{unsliced_object.id}|{part.name}", unsliced_object.pose @ part.pose
        slices.append(_create_object(object_id, part.type, part.model, pose, {}, is_item=True))
        slices[-1].parent = unsliced_object.parent
    return slices


def _create_object(
    object_id: str,
    object_type: str,
    model: Model,
    pose: FloatArray,
    shapes: dict[int, PosedShape],
    is_item: bool,
) -> ReplicaObject:
    affordances = _create_affordances(
        is_item, model.is_receptacle, OPEN in model.shapes, ON in model.shapes, bool(model.slices)
    )
    is_open, is_on = bool(model.initial_state & OPEN), bool(model.initial_state & ON)
    return ReplicaObject(object_id, object_type, affordances, model, pose, shapes, is_open, is_on)


_create_affordances = cache(Affordances)


def read_item_pose(entry: dict[str, Any]) -> FloatArray:
    """Return the pose of `entry`, an element of a scene's `object_poses`."""
    position, angles = entry["position"], entry["rotation"]
    axes = create_rotation(angles["y"], angles["x"], angles["z"])
    return create_matrix((position["x"], position["y"], position["z"]), axes)


def parse_object_position(object_id: str) -> FloatArray:
    return np.array(object_id.split("|")[1:4], float)


def format_object_id(object_type: str, position: np.ndarray) -> str:
    """Format an id as C# does: keep seven digits, round halves away from zero, and omit the sign of -0."""
    fields = [f"{float(f'{value:.7g}') * (1 + 1e-9):+06.2f}" for value in position.tolist()]
    return "|".join([object_type, *fields]).replace("-00.00", "00.00")


def assign_parents(items: list[ReplicaObject], furniture: list[ReplicaObject]) -> None:
    """Set each item's parent to the receptacle whose box is nearest to a point just above the item's base."""
    receptacles = [entity for entity in (*furniture, *items) if entity.abilities.receptacle]
    if not (items and receptacles):
        return
    volumes = [receptacle.shape.receptacle_boxes for receptacle in receptacles]
    receptacle_indices, boxes = (
        np.repeat(np.arange(len(volumes)), list(map(len, volumes))),
        np.concatenate(volumes),
    )
    if not len(boxes):
        return
    bounds = np.array([item.pose for item in items]) @ np.array([item.model.bounding_box for item in items])
    half_heights = abs(bounds[:, 1, :3]).sum(1)
    points = bounds[:, :3, 3].copy()
    points[:, 1] -= np.maximum(half_heights - 0.03, 0)
    distances = measure_distances(boxes, points)
    costs = distances + _VOLUME_WEIGHT * np.cbrt(abs(np.linalg.det(boxes[:, :3, :3])))
    # A movable receptacle contains only items that are inside its box and have a smaller footprint.
    footprints = dict(zip(items, abs(bounds[:, ::2, :3]).sum(2).prod(1).tolist(), strict=True))
    capacities = np.array([footprints.get(receptacle, np.inf) for receptacle in receptacles])[
        receptacle_indices
    ]
    max_distances = np.where(np.isinf(capacities), _MAX_PARENT_DISTANCE, 0)
    costs[(distances > max_distances) | (np.array(list(footprints.values()))[:, None] >= capacities)] = np.inf
    for item, index, cost in zip(items, costs.argmin(1).tolist(), costs.min(1).tolist(), strict=True):
        item.parent = receptacles[receptacle_indices[index]] if cost < np.inf else None
