"""The expert: select interaction poses, act in the replica, and record actions by subgoal and phrase."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice, pairwise

import numpy as np

from alfred_ext.data.schema import Scene
from alfred_ext.worlds.contract import ApiAction
from alfred_ext.worlds.grid import CELL_METRES, DIRECTIONS, HORIZON_STEP, Cell, Pose
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.geometry import CAMERA_ABOVE_AGENT, FloatArray, transform_points
from alfred_ext.worlds.replica.objects import ReplicaObject
from alfred_ext.worlds.route_search import search_route
from alfred_ext.worlds.simulation import Simulation

_WALKING_HORIZON = 45
_HORIZON_RANGE = (-15, 60)
_MAX_PITCH_ERROR = 18
"""The expert keeps `_WALKING_HORIZON` if the target is within this many degrees of it."""
_PREFERRED_DISTANCE, _PREFERRED_DOOR_DISTANCE = 0.6, 1.05
_MAX_DISTANCE = 1.6
_MAX_LATERAL_RATIO = 0.45
_LATERAL_COST, _TRAVEL_COST, _CURRENT_POSE_BONUS = 1.5, 0.1, 1.0
_SURFACE_GRID = np.array([(x, -1, z) for x in (-0.6, 0, 0.6) for z in (-0.6, 0, 0.6)])
_MAX_POSE_ATTEMPTS = 3
_VIEW_SIZE, _MIN_TARGET_PIXELS = 100, 6
"""A target must cover this many pixels of an image of the semantic agent's size."""
_TURNS = {
    1: ("right", ["RotateRight_90"]),
    2: ("around", ["RotateRight_90"] * 2),
    3: ("left", ["RotateLeft_90"]),
}


class DemonstrationError(Exception):
    """This attempt at a demonstration failed. Another pose, task or room may succeed."""


@dataclass(frozen=True)
class RecordedAction:
    name: str
    api_action: ApiAction


@dataclass(frozen=True)
class ActionGroup:
    """The actions of one phrase. `category` selects its templates, and the other fields are substituted."""

    category: str
    actions: list[RecordedAction]
    item_type: str
    furniture_type: str
    side: str = ""


@dataclass(frozen=True)
class RecordedSubgoal:
    planner_action: ApiAction
    argument_types: list[str]
    groups: list[ActionGroup] = field(default_factory=list)


def list_actions(subgoals: list[RecordedSubgoal]) -> list[tuple[int, RecordedAction]]:
    """Return each action with the index of its subgoal."""
    return [
        (index, action)
        for index, subgoal in enumerate(subgoals)
        for group in subgoal.groups
        for action in group.actions
    ]


class Expert:
    """Each public method walks to its target and adds a subgoal, or raises `DemonstrationError`.

    Objects are passed by id, since undoing a failed attempt recreates the world's objects.
    """

    def __init__(self, world: Replica, scene: Scene) -> None:
        self.world, self.simulation = world, Simulation(world, scene)
        self.subgoals: list[RecordedSubgoal] = []

    def get_object(self, object_id: str) -> ReplicaObject:
        scene_object = self.world.find_object(object_id)
        assert scene_object, object_id
        return scene_object

    def pick_up_item(self, item_id: str, category: str = "pick") -> None:
        def run_subgoal() -> None:
            item = self.get_object(item_id)
            receptacle = self._get_furniture(item)
            self._begin_subgoal("PickupObject", [item], objectId=item_id)
            self._open_door(receptacle)
            self._record_interaction(category, "PickupObject", item, item, receptacle)
            self._close_door(receptacle)

        self._visit_object(item_id, run_subgoal)

    def put_item(self, receptacle_id: str) -> None:
        def run_subgoal() -> None:
            item, receptacle = self._get_held_item(), self.get_object(receptacle_id)
            furniture = self._get_furniture(receptacle)
            self._begin_subgoal(
                "PutObject", [item, receptacle], objectId=item.id, receptacleObjectId=receptacle_id
            )
            self._open_door(furniture)
            self._record_interaction("put", "PutObject", receptacle, item, receptacle)
            self._close_door(furniture)

        self._visit_object(receptacle_id, run_subgoal)

    def slice_item(self, item_id: str) -> str:
        """Slice `item_id` with the held knife, and return the id of the slice that covers the most pixels."""
        slice_ids = []

        def run_subgoal() -> None:
            item = self.get_object(item_id)
            receptacle = self._get_furniture(item)
            self._begin_subgoal("SliceObject", [item], objectId=item_id)
            self._open_door(receptacle)
            self._record_interaction("slice", "SliceObject", item, item, receptacle)
            slices = [
                scene_object
                for scene_object in self.world.objects
                if scene_object.type == f"{item.type}Sliced"
            ]
            slice_ids.append(max(slices, key=self._count_pixels).id)
            self._close_door(receptacle)

        self._visit_object(item_id, run_subgoal)
        return slice_ids[-1]

    def clean_item(self, basin_id: str) -> None:
        def run_subgoal() -> None:
            item, basin = self._get_held_item(), self.get_object(basin_id)
            faucets = [scene_object for scene_object in self.world.objects if scene_object.type == "Faucet"]
            if not faucets:
                raise DemonstrationError("the room has no Faucet")
            faucet = min(
                faucets, key=lambda scene_object: math.dist(scene_object.origin, basin.bounding_box[:3, 3])
            )
            self._begin_subgoal("CleanObject", [item], objectId=basin_id, cleanObjectId=item.id)
            self._record_interaction("put", "PutObject", basin, item, basin)
            self._record_interaction("wash", "ToggleObjectOn", faucet, item, faucet)
            self._record_interaction("switch_off", "ToggleObjectOff", faucet, item, faucet)
            self._retrieve_item(item, basin)

        self._visit_object(basin_id, run_subgoal)

    def heat_item(self, microwave_id: str) -> None:
        def run_subgoal() -> None:
            item, microwave = self._get_held_item(), self.get_object(microwave_id)
            self._enclose_item("HeatObject", "put", microwave)
            self._record_interaction("cook", "ToggleObjectOn", microwave, item, microwave)
            self._record_interaction("switch_off", "ToggleObjectOff", microwave, item, microwave)
            self._retrieve_item(item, microwave)

        self._visit_object(microwave_id, run_subgoal)

    def cool_item(self, fridge_id: str) -> None:
        def run_subgoal() -> None:
            item, fridge = self._get_held_item(), self.get_object(fridge_id)
            self._enclose_item("CoolObject", "chill", fridge)
            self._retrieve_item(item, fridge)

        self._visit_object(fridge_id, run_subgoal)

    def toggle_lamp(self, lamp_id: str) -> None:
        def run_subgoal() -> None:
            lamp = self.get_object(lamp_id)
            self._begin_subgoal("ToggleObject", [lamp], objectId=lamp_id)
            self._record_interaction("light", "ToggleObjectOn", lamp, self._get_held_item(), lamp)

        self._visit_object(lamp_id, run_subgoal)

    def _visit_object(self, target_id: str, run_subgoal: Callable[[], None]) -> None:
        """Walk to the best pose from which `run_subgoal` succeeds."""
        subgoal_count = len(self.subgoals)
        poses = _iterate_interaction_poses(self.world, self.get_object(target_id))
        for pose, horizon in islice(poses, _MAX_POSE_ATTEMPTS):
            try:
                self._walk_to(pose, horizon, self._get_furniture(self.get_object(target_id)))
                return run_subgoal()
            except DemonstrationError:
                self._undo_subgoals(subgoal_count)
        raise DemonstrationError(f"no pose allows the interaction with {target_id}")

    def _undo_subgoals(self, kept_count: int) -> None:
        del self.subgoals[kept_count:]
        self.simulation = Simulation(self.world, self.simulation.scene)
        for _, action in list_actions(self.subgoals):
            self.simulation.replay(action.api_action)

    def _get_held_item(self) -> ReplicaObject:
        assert self.world.held
        return self.world.held

    def _get_furniture(self, scene_object: ReplicaObject) -> ReplicaObject:
        """Return the outermost receptacle of `scene_object`, or `scene_object` itself if it has none."""
        return (scene_object.ancestors or [scene_object])[-1]

    def _enclose_item(self, subgoal_type: str, category: str, appliance: ReplicaObject) -> None:
        item = self._get_held_item()
        self._begin_subgoal(subgoal_type, [item], objectId=appliance.id)
        self._open_door(appliance)
        self._record_interaction(category, "PutObject", appliance, item, appliance)
        self._close_door(appliance)

    def _retrieve_item(self, item: ReplicaObject, appliance: ReplicaObject) -> None:
        self._open_door(appliance)
        self._record_interaction("take_back", "PickupObject", item, item, appliance)
        self._close_door(appliance)

    def _open_door(self, furniture: ReplicaObject) -> None:
        if furniture.is_closed:
            self._record_interaction("open", "OpenObject", furniture, furniture, furniture)

    def _close_door(self, furniture: ReplicaObject) -> None:
        if furniture.is_open:
            self._record_interaction("close", "CloseObject", furniture, furniture, furniture)

    def _walk_to(self, goal: Pose, horizon: int, furniture: ReplicaObject) -> None:
        if (self.world.pose, self.world.horizon) == (goal, horizon):
            return
        location = f"loc|{goal.x}|{goal.z}|{goal.heading}|{horizon}"
        self._begin_subgoal("GotoLocation", [furniture], location=location)
        steps = pairwise(_find_route(self.world.room.walkable, self.world.pose, goal))
        segments = [
            [next_pose for _, next_pose in segment]
            for is_turn, segment in groupby(steps, lambda step: step[0].heading != step[1].heading)
            if not is_turn
        ]
        if segments:
            self._tilt_camera(_WALKING_HORIZON, furniture)
        for segment in segments:
            self._turn_to_heading("turn", segment[-1].heading, furniture)
            if segment is segments[-1]:
                category = "walk_to" if segment[-1] == goal else "walk_beside"
            else:
                category = "walk" if segment[-1].ahead in self.world.room.walkable else "walk_to_obstacle"
            self._record_navigation(category, ["MoveAhead_25"] * len(segment), furniture)
        self._turn_to_heading("last_turn" if segments else "face", goal.heading, furniture)
        self._tilt_camera(horizon, furniture, is_final=True)

    def _turn_to_heading(self, category: str, heading: int, furniture: ReplicaObject) -> None:
        if quarter_turns := (heading - self.world.pose.heading) % 4:
            side, names = _TURNS[quarter_turns]
            self._record_navigation("turn_around" if side == "around" else category, names, furniture, side)

    def _tilt_camera(self, horizon: int, furniture: ReplicaObject, is_final: bool = False) -> None:
        if step_count := (horizon - self.world.horizon) // HORIZON_STEP:
            name, side = ("LookDown_15", "down") if step_count > 0 else ("LookUp_15", "up")
            self._record_navigation(
                "look_at" if is_final else "look", [name] * abs(step_count), furniture, side
            )

    def _record_navigation(
        self, category: str, names: list[str], furniture: ReplicaObject, side: str = ""
    ) -> None:
        actions = [self._execute_action(name, {"forceAction": True}) for name in names]
        self.subgoals[-1].groups.append(ActionGroup(category, actions, "", furniture.type, side))

    def _record_interaction(
        self, category: str, name: str, target: ReplicaObject, item: ReplicaObject, furniture: ReplicaObject
    ) -> None:
        """Apply the action `name` to `target`. The phrase may name `item` and `furniture`."""
        if (pixel_count := self._count_pixels(target)) < _MIN_TARGET_PIXELS:
            raise DemonstrationError(
                f"{target.id} covers {pixel_count} pixels, expected at least {_MIN_TARGET_PIXELS}"
            )
        arguments: ApiAction = {"objectId": target.id}
        if name == "PutObject":
            arguments = {"objectId": item.id, "receptacleObjectId": target.id}
            arguments |= {"forceAction": True, "placeStationary": True}
        action = self._execute_action(name, arguments)
        self.subgoals[-1].groups.append(ActionGroup(category, [action], item.type, furniture.type))

    def _count_pixels(self, target: ReplicaObject) -> int:
        view = self.world.create_view(self.world.pose, self.world.horizon)
        return int((view.render_instances(_VIEW_SIZE)[0] == self.world.get_instance_index(target)).sum())

    def _execute_action(self, name: str, arguments: ApiAction) -> RecordedAction:
        api_action = {"action": name.partition("_")[0], **arguments}
        if not (outcome := self.simulation.replay(api_action)).success:
            raise DemonstrationError(f"{name} failed: {outcome.error}")
        return RecordedAction(name, api_action)

    def _begin_subgoal(self, subgoal_type: str, arguments: list[ReplicaObject], **fields: str) -> None:
        argument_types = [scene_object.type for scene_object in arguments]
        self.subgoals.append(RecordedSubgoal({"action": subgoal_type, **fields}, argument_types))


def _iterate_interaction_poses(world: Replica, target: ReplicaObject) -> Iterator[tuple[Pose, int]]:
    """Yield poses and horizons that face `target`, best first. `target` or its door is visible."""
    door = next(
        (scene_object for scene_object in (target, *target.ancestors) if _has_door(scene_object)), None
    )
    instance = world.get_instance_index(door or target)
    cells, points = np.array(sorted(world.room.walkable)), _list_target_points(target)
    offsets = points[:, ::2] - CELL_METRES * cells[:, None]
    nearest_indices = np.square(offsets).sum(2).argmin(1)
    forward_distances = offsets[np.arange(len(cells)), nearest_indices] @ np.array(DIRECTIONS).T
    lateral_distances = abs(np.roll(forward_distances, 1, 1))
    travel_distances = CELL_METRES * abs(cells - world.pose[:2]).sum(1, keepdims=True)
    costs = abs(forward_distances - (_PREFERRED_DOOR_DISTANCE if door else _PREFERRED_DISTANCE))
    costs += _LATERAL_COST * lateral_distances + _TRAVEL_COST * travel_distances
    costs[travel_distances[:, 0] == 0, world.pose.heading] -= _CURRENT_POSE_BONUS
    is_facing = (lateral_distances < _MAX_LATERAL_RATIO * forward_distances) & (
        forward_distances < _MAX_DISTANCE
    )
    for index, heading in np.argwhere(is_facing)[costs[is_facing].round(6).argsort(kind="stable")].tolist():
        pose = Pose(cells.item(index, 0), cells.item(index, 1), heading)
        height = world.room.agent_height + CAMERA_ABOVE_AGENT - points[nearest_indices[index], 1]
        horizon = _select_horizon(np.degrees(np.arctan2(height, forward_distances[index, heading])))
        if world.create_view(pose, horizon).is_visible(instance):
            yield pose, horizon


def _find_route(walkable: frozenset[Cell], start: Pose, goal: Pose) -> list[Pose]:
    """Return the poses of a shortest route, including both ends. It leaves `walkable` only if necessary."""
    cells = np.array(list(walkable))
    x_origin, z_origin = cells.min(0).tolist()
    grid = np.zeros(np.ptp(cells, axis=0) + 1, np.bool_)
    grid[*(cells - (x_origin, z_origin)).T] = True
    depth = grid.shape[1]
    nodes, _ = search_route(
        grid, *(((x - x_origin) * depth + z - z_origin) * 4 + heading for x, z, heading in (start, goal))
    )
    return [
        Pose(node // 4 // depth + x_origin, node // 4 % depth + z_origin, node % 4)
        for node in reversed(nodes.tolist())
    ]


def _has_door(scene_object: ReplicaObject) -> bool:
    return scene_object.abilities.openable and not scene_object.is_item


def _list_target_points(target: ReplicaObject) -> FloatArray:
    """Return the [points, 3] to face: a grid on a receptacle's surface, otherwise the object's centre."""
    volumes = target.shape.receptacle_boxes
    if target.is_item or target.abilities.openable or not len(volumes):
        return target.bounding_box[None, :3, 3]
    return transform_points(volumes, _SURFACE_GRID).reshape(-1, 3)


def _select_horizon(pitch: float) -> int:
    if abs(pitch - _WALKING_HORIZON) <= _MAX_PITCH_ERROR:
        return _WALKING_HORIZON
    return int(np.clip(HORIZON_STEP * round(pitch / HORIZON_STEP), *_HORIZON_RANGE))
