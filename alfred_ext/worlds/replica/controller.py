"""The replica's implementation of the AI2-THOR API: the preconditions and effects of each action."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from alfred_ext.worlds.contract import ApiAction
from alfred_ext.worlds.grid import CELL_METRES, Cell, Pose, parse_teleport, parse_yaw
from alfred_ext.worlds.replica.collision import (
    cast_ray,
    find_overlaps,
    measure_axis_distance,
    measure_distances,
)
from alfred_ext.worlds.replica.event import ReplicaEvent
from alfred_ext.worlds.replica.geometry import (
    AGENT_ABOVE_FLOOR,
    AGENT_RADIUS,
    FloatArray,
    compute_bounds,
    compute_camera_pose,
    create_matrix,
    create_rotation,
    transform_points,
)
from alfred_ext.worlds.replica.objects import (
    ReplicaObject,
    assign_parents,
    create_furniture,
    create_slices,
    restore_item,
)
from alfred_ext.worlds.replica.placement import find_placement
from alfred_ext.worlds.replica.room_geometry import RoomGeometry, load_geometry
from alfred_ext.worlds.replica.rooms import OPEN
from alfred_ext.worlds.replica.snapshot import HAND_POSITION, Colliders, SceneSnapshot

Effect = Callable[[], None]
"""Applies an interaction whose preconditions hold."""

_MAX_HORIZON = 90
_CONTACT_TOLERANCE, _DOOR_TOLERANCE = 0.02, 0.04
"""Shallower contacts are ignored, since boxes approximate round and mesh colliders."""
_FOOTPRINT = np.array([(-1, 1, -1), (1, 1, -1), (1, 1, 1), (-1, 1, 1)])


class ActionRejectedError(Exception):
    """A precondition of the action failed, and the state is unchanged."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ActionRejectedError(message)


class Replica:
    def __init__(self, geometry: RoomGeometry | str = "box") -> None:
        """`geometry` is "box", "mesh" or a custom `RoomGeometry`."""
        self.geometry = load_geometry(geometry) if isinstance(geometry, str) else geometry
        self.held: ReplicaObject | None = None
        self._held_rotation: FloatArray = np.eye(3)
        """The held item's rotation in the camera's frame."""
        self._yaw_offset = 0
        """Degrees from `pose.heading`. Nonzero only after a teleport with `snapToGrid` false."""

    def reset(self, scene_name: str) -> ReplicaEvent:
        self.room_number = int(scene_name.removeprefix("FloorPlan").removesuffix("_physics"))
        self.room = self.geometry.get_room(self.room_number)
        self.objects = [create_furniture(placement) for placement in self.room.furniture]
        self.pose, self.horizon, self.held = Pose(0, 0, 0), 0, None
        self._items_start_dirty, self._last_action, self._yaw_offset = False, "Reset", 0
        return self._create_event("", objects_changed=True)

    def step(self, action: ApiAction) -> ReplicaEvent:
        name = action["action"]
        if name not in _AGENT_ACTIONS and name not in _SCENE_ACTIONS and name not in _INTERACTIONS:
            raise ValueError(f"the replica has no action {name!r}")
        try:
            if name in _INTERACTIONS:
                target_id = action["receptacleObjectId" if name == "PutObject" else "objectId"]
                effect = self._prepare_interaction(name, target_id, action.get("exactSize", False))
                is_held = name != "PutObject" or (self.held and self.held.id == action["objectId"])
                _require(is_held, f"{action['objectId']} is not held")
                effect()
            elif handler := _AGENT_ACTIONS.get(name) or _SCENE_ACTIONS.get(name):
                handler(self, action)
        except ActionRejectedError as error:
            if not self._is_rejected_by_client(action):
                self._last_action = name
            return self._create_event(str(error), objects_changed=False)
        self._last_action = name
        return self._create_event("", objects_changed=name not in _AGENT_ACTIONS)

    def can_interact(self, action_name: str, target: ReplicaObject) -> bool:
        """Return whether the interaction would succeed in the current state."""
        try:
            self._prepare_interaction(action_name, target.id)
        except ActionRejectedError:
            return False
        return True

    def find_object(self, object_id: str) -> ReplicaObject | None:
        return next((entity for entity in self.objects if entity.id == object_id), None)

    def get_instance_index(self, target: ReplicaObject) -> int:
        return self.objects.index(target) + 1

    def is_free(self, cell: Cell) -> bool:
        room = self.room
        return cell in room.walkable and not _is_agent_colliding(self._open_doors, cell, room.agent_height)

    def create_view(self, pose: Pose, horizon: int) -> ReplicaEvent:
        """Return an event without status for `pose` and `horizon`. The agent does not move."""
        return ReplicaEvent({}, self._snapshot, compute_camera_pose(pose, horizon, self.room.agent_height))

    def get_floor_plan(self) -> tuple[list[tuple[str, FloatArray]], frozenset[Cell]]:
        """Return the furniture's types and (x, z) corners, [4, 2], lowest first, and the walkable cells."""
        tops = [
            (placement.type, transform_points(placement.pose @ placement.model.bounding_box, _FOOTPRINT))
            for placement in self.room.furniture
        ]
        tops.sort(key=lambda top: top[1][:, 1].max())
        return [(name, corners[:, ::2]) for name, corners in tops], self.room.walkable

    def _create_event(self, error: str, objects_changed: bool) -> ReplicaEvent:
        if objects_changed:
            self._snapshot = SceneSnapshot(
                self.geometry, self.room, self.objects, self.held, self._held_rotation
            )
            opened = (entity for entity in self.objects if entity.is_open and not entity.is_item)
            self._open_doors = np.concatenate([np.empty((0, 4, 4)), *map(_select_door_colliders, opened)])
        (x, z, heading), height, held = self.pose, self.room.agent_height, self.held
        status = {
            "sceneName": f"FloorPlan{self.room_number}_physics",
            "lastAction": self._last_action,
            "lastActionSuccess": not error,
            "errorMessage": error,
            "agent": {
                "position": {"x": x * CELL_METRES, "y": height, "z": z * CELL_METRES},
                "rotation": {"x": 0.0, "y": (90.0 * heading + self._yaw_offset) % 360, "z": 0.0},
                "cameraHorizon": float(self.horizon),
            },
            "inventoryObjects": [{"objectId": held.id, "objectType": held.type}] if held else [],
        }
        if self._last_action == "GetReachablePositions":
            status["actionReturn"] = [
                {"x": cell[0] * CELL_METRES, "y": height, "z": cell[1] * CELL_METRES}
                for cell in filter(self.is_free, sorted(self.room.walkable))
            ]
        camera = compute_camera_pose(self.pose, self.horizon, height, self._yaw_offset)
        self._event = ReplicaEvent(status, self._snapshot, camera)
        return self._event

    def _is_rejected_by_client(self, action: ApiAction) -> bool:
        """Return whether AI2-THOR's client rejects `action` itself, which leaves `lastAction` unchanged."""
        is_opening = {"OpenObject": True, "CloseObject": False}.get(action["action"])
        object_id = action.get("objectId")
        return any(entity.id == object_id and entity.is_open is is_opening for entity in self.objects)

    def _set_toggles(self, action: ApiAction) -> None:
        states = {toggle["objectType"]: toggle["isOn"] for toggle in action["objectToggles"]}
        for entity in self.objects:
            entity.is_on = entity.abilities.toggleable and states.get(entity.type, entity.is_on)

    def _set_states(self, action: ApiAction) -> None:
        if action["StateChange"] == "CanBeDirty":
            self._items_start_dirty = action["forceAction"]

    def _set_poses(self, action: ApiAction) -> None:
        furniture = [entity for entity in self.objects if not entity.is_item]
        items = [
            restore_item(entry, self.geometry.find_item_model(self.room, entry["objectName"]))
            for entry in action["objectPoses"]
        ]
        for item in items:
            item.is_dirty = self._items_start_dirty
        assign_parents(items, furniture)
        self.objects, self.held = furniture + items, None

    def _teleport(self, action: ApiAction) -> None:
        """Accept any cell, since an episode may start where the older imported scenes have furniture.

        With `snapToGrid` false, as skills send it, keep the yaw to one degree and require a free cell.
        """
        (pose, horizon), yaw_offset = parse_teleport(action), 0
        if action.get("snapToGrid") is False:
            yaw_offset = round(parse_yaw(action) - 90 * pose.heading + 180) % 360 - 180
            _require(self.is_free(pose[:2]), "a wall or furniture is in the way")
        _require(abs(horizon) <= _MAX_HORIZON, "the camera does not tilt that far")
        if self.held and not action.get("forceAction"):  # ALFRED's look actions are unforced teleports.
            camera = compute_camera_pose(pose, horizon, self.room.agent_height, yaw_offset)
            is_colliding = _is_room_colliding(
                camera @ self._snapshot.held_colliders, self._snapshot.colliders
            )
            _require(not is_colliding, f"{self.held.id} would collide")
        self.pose, self.horizon, self._yaw_offset = pose, horizon, yaw_offset

    def _drop_held(self, _: ApiAction) -> None:
        """Move the held item straight down onto the first collider, with no bouncing or rolling."""
        if (item := self.held) is None:
            raise ActionRejectedError("nothing is held")
        hand = (self._event.camera @ (*HAND_POSITION, 1))[:3]
        height, boxes = hand[1] - self.room.floor_height, self._snapshot.colliders.boxes
        fraction = min(cast_ray(boxes, 0, len(boxes), tuple(hand), (0.0, -height, 0.0)), 1.0)
        low, high = compute_bounds(item.bounding_box[None])
        base = (low[0] + high[0]) / 2, low[1], (low[2] + high[2]) / 2
        self._move_with_contents(item, create_matrix(hand - (0, fraction * height, 0) - base) @ item.pose)
        assign_parents(
            [item], [entity for entity in self.objects if not (entity.is_item or entity.is_closed)]
        )
        self.held = None

    def _move_ahead(self, _: ApiAction) -> None:
        _require(self.is_free(self.pose.ahead), "a wall or furniture is in the way")
        self.pose = self.pose.apply_action("MoveAhead_25")

    def _rotate_agent(self, action: ApiAction) -> None:
        self.pose = self.pose.apply_action(f"{action['action']}_90")

    def _prepare_interaction(self, name: str, target_id: str, exact_size: bool = False) -> Effect:
        target = self.find_object(target_id)
        if target is None or not self._event.is_visible(self.get_instance_index(target)):
            raise ActionRejectedError(f"{target_id} is out of reach")
        if name == "PutObject":
            return self._prepare_put(target, exact_size)
        return _INTERACTIONS[name](self, target)

    def _prepare_door(self, target: ReplicaObject, is_opening: bool) -> Effect:
        can_move = target.abilities.openable and target.is_open != is_opening
        _require(can_move, f"{target.id} has no door to move that way")
        _require(not target.is_on, f"{target.id} is running")
        if is_opening:
            door, held = _select_door_colliders(target), self._event.camera @ self._snapshot.held_colliders
            hits_agent = _is_agent_colliding(door, self.pose[:2], self.room.agent_height)
            hits_item = find_overlaps(door, held, _DOOR_TOLERANCE).any()
            _require(not (hits_agent or hits_item), f"{target.id} would hit the agent")
        return partial(self._move_door, target)

    def _move_door(self, target: ReplicaObject) -> None:
        """Open or close `target`, and move its contents with their receptacle box, as in a drawer."""
        before = target.shape.receptacle_boxes
        target.is_open = not target.is_open
        after = target.shape.receptacle_boxes
        for item in self.objects if not np.array_equal(before, after) else ():
            if item.parent is target:
                index = measure_distances(before, item.bounding_box[None, :3, 3]).argmin()
                self._move_with_contents(item, after[index] @ np.linalg.inv(before[index]) @ item.pose)

    def _prepare_toggle(self, target: ReplicaObject, is_on: bool) -> Effect:
        can_toggle = target.abilities.toggleable and target.is_on != is_on
        _require(can_toggle, f"{target.id} cannot be switched that way")
        _require(not (target.is_open and target.is_enclosure), f"{target.id} is open")
        return partial(setattr, target, "is_on", is_on)

    def _prepare_pickup(self, item: ReplicaObject) -> Effect:
        _require(item.is_item, f"{item.id} cannot be picked up")
        _require(self.held is None, "the hand is full")
        held_rotation = create_rotation(0, -self.horizon)  # Camera-relative, and upright at pickup.
        boxes = self._event.camera @ create_matrix(HAND_POSITION, held_rotation) @ item.shape.local.colliders
        carried = map(self.get_instance_index, self._list_with_contents(item))
        is_colliding = _is_room_colliding(boxes, self._snapshot.colliders, carried)
        _require(not is_colliding, f"{item.id} would collide at the hand")

        def pick_up() -> None:
            self.held, self._held_rotation, item.parent = item, held_rotation, None

        return pick_up

    def _prepare_put(self, receptacle: ReplicaObject, exact_size: bool = False) -> Effect:
        if (item := self.held) is None:
            raise ActionRejectedError("nothing is held")
        _require(not receptacle.is_closed, f"{receptacle.id} is closed")
        pose = None
        if attachment := receptacle.model.attachment:
            _require(item.type in attachment.types, f"{receptacle.id} does not take a {item.type}")
            if not any(entity.parent is receptacle for entity in self.objects):
                pose = receptacle.pose @ attachment.pose
        elif receptacle.abilities.receptacle and receptacle not in self._list_with_contents(item):
            pose = find_placement(item, receptacle, self._event, exact_size)
        if pose is None:
            raise ActionRejectedError(f"{receptacle.id} has no room")

        def put_down() -> None:
            self._move_with_contents(item, pose)
            self.held, item.parent = None, receptacle

        return put_down

    def _prepare_slicing(self, whole: ReplicaObject) -> Effect:
        _require(whole.abilities.sliceable and whole is not self.held, f"{whole.id} cannot be sliced")

        def slice_whole() -> None:
            self.objects += create_slices(whole)
            whole.parent, whole.is_sliced = None, True

        return slice_whole

    def _prepare_cleaning(self, item: ReplicaObject) -> Effect:
        return partial(setattr, item, "is_dirty", False)

    def _list_with_contents(self, item: ReplicaObject) -> list[ReplicaObject]:
        return [item, *(entity for entity in self.objects if entity.parent and item in entity.ancestors)]

    def _move_with_contents(self, item: ReplicaObject, pose: FloatArray) -> None:
        motion = pose @ np.linalg.inv(item.pose)
        for entity in self._list_with_contents(item):
            entity.set_pose(motion @ entity.pose)


_AGENT_ACTIONS: dict[str, Callable[[Replica, ApiAction], None] | None] = {
    "Initialize": None,
    "Pass": None,
    "GetReachablePositions": None,
    "SetStateOfAllObjects": Replica._set_states,
    "TeleportFull": Replica._teleport,
    "MoveAhead": Replica._move_ahead,
    "RotateLeft": Replica._rotate_agent,
    "RotateRight": Replica._rotate_agent,
}
"""The actions that change no object."""
_SCENE_ACTIONS = {
    "SetObjectToggles": Replica._set_toggles,
    "SetObjectPoses": Replica._set_poses,
    "DropHandObject": Replica._drop_held,
}
_INTERACTIONS: dict[str, Callable[[Replica, ReplicaObject], Effect]] = {
    "OpenObject": partial(Replica._prepare_door, is_opening=True),
    "CloseObject": partial(Replica._prepare_door, is_opening=False),
    "ToggleObjectOn": partial(Replica._prepare_toggle, is_on=True),
    "ToggleObjectOff": partial(Replica._prepare_toggle, is_on=False),
    "PickupObject": Replica._prepare_pickup,
    "PutObject": Replica._prepare_put,
    "SliceObject": Replica._prepare_slicing,
    "CleanObject": Replica._prepare_cleaning,
}


def _is_agent_colliding(boxes: FloatArray, cell: Cell, agent_height: float) -> bool:
    """Return whether any of `boxes` penetrates the capsule of an agent in `cell`."""
    x, z, half_length = cell[0] * CELL_METRES, cell[1] * CELL_METRES, AGENT_ABOVE_FLOOR - AGENT_RADIUS
    distance = measure_axis_distance(boxes, x, z, agent_height - half_length, agent_height + half_length)
    return distance < AGENT_RADIUS - _CONTACT_TOLERANCE


def _is_room_colliding(
    boxes: FloatArray, colliders: Colliders, ignored_instances: Iterable[int] = ()
) -> bool:
    overlaps = find_overlaps(boxes, colliders.boxes, _CONTACT_TOLERANCE)
    for instance in ignored_instances:
        overlaps[colliders.limits[instance] : colliders.limits[instance + 1]] = False
    return bool(overlaps.any())


def _select_door_colliders(target: ReplicaObject) -> FloatArray:
    """Return the colliders that move when `target` opens, in their open position."""
    closed, opened = (target.get_shape(state).colliders for state in (0, OPEN))
    return opened[(opened != closed).any((1, 2))] if opened.shape == closed.shape else opened
