"""ALFRED's action rules over a world: scene restoration, action execution and demonstration replay."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import ACTIONS, INTERACTIONS, NAVIGATION, STOP
from alfred_ext.data.classes import CLASS_IDS, CLASSES
from alfred_ext.data.masks import FRAME_SIZE, decode_mask
from alfred_ext.data.schema import LowAction, Scene
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.worlds.contract import (
    MAX_ATTEMPTS,
    ApiAction,
    EpisodeError,
    Event,
    Metadata,
    World,
    WorldError,
    call_with_retries,
)
from alfred_ext.worlds.grid import CELL_METRES, HORIZON_DELTAS
from alfred_ext.worlds.sensors import find_object, get_color_image, select_class, select_object

View = TypeVar("View")

_INITIALIZE = {
    "action": "Initialize",
    "gridSize": CELL_METRES,
    "cameraY": 0.75,
    "visibility_distance": 1.5,  # The client spells it visibilityDistance; this is what ALFRED sends.
    "makeAgentsVisible": False,
    **dict.fromkeys(("renderImage", "renderDepthImage", "renderClassImage", "renderObjectImage"), True),
}
_LOOK_DEGREES = {name.partition("_")[0]: degrees for name, degrees in HORIZON_DELTAS.items()}
_LOOK_RENDER_OPTIONS = {
    "tempRenderChange": True,
    "renderImage": True,
    **dict.fromkeys(
        ("renderNormalsImage", "renderClassImage", "renderObjectImage", "renderDepthImage"), False
    ),
}
_EXTRA_ARGUMENTS: dict[str, ApiAction] = {
    "OpenObject": {"moveMagnitude": 1.0},
    "CloseObject": {"forceAction": True},
    "PutObject": {"forceAction": True, "placeStationary": True},
}
_STATE_KEYS = {
    "CanBeDirty": ("dirtyable", "isDirty"),
    "CanBeFilled": ("canFillWithLiquid", "isFilledWithLiquid"),
}
_REPLAYED_KEYS = ("action", "objectId", "receptacleObjectId", "placeStationary", "forceAction")


@dataclass
class ObjectStates:
    """The ids of cleaned, heated and cooled objects, independent of the simulator's dirt and temperature."""

    clean: set[str] = field(default_factory=set)
    hot: set[str] = field(default_factory=set)
    cold: set[str] = field(default_factory=set)
    picked_up: set[str] = field(default_factory=set, compare=False)
    """The ids that the agent has held, for `Goal.requires_pickup`."""


@dataclass(frozen=True)
class Outcome:
    success: bool
    api_action: ApiAction | None = None
    """In the leaderboard's format. None if a precondition failed, such as target selection."""
    error: str = ""


class _PreconditionError(Exception):
    """The action fails by ALFRED's rules. No other exception counts as a failed action."""


class Simulation:
    """One episode's scene, restored in `world`."""

    def __init__(self, world: World, scene: Scene) -> None:
        self._world, self.scene = world, scene
        self.object_states = ObjectStates()
        self.event: Event = world.reset(f"FloorPlan{scene.scene_num}")
        failures = []
        for action in _list_restoration_actions(scene):
            self._send_action(action)
            if not self.metadata["lastActionSuccess"]:
                failures.append((action, self.metadata["errorMessage"]))
        for action, message in failures:
            if not _is_state_restored(action, self.metadata):
                cause = f"{action['action']} failed: {message}"
                raise EpisodeError(f"{scene.floor_plan} could not be restored: {cause}")

    @property
    def frame(self) -> NDArray[np.uint8]:
        """A copy of the RGB frame. The client's frames are read-only views with a negative stride."""
        return self.event.frame.copy()

    def act(
        self, action: str, mask: NDArray[np.bool_] | None = None, target_class: str | int | None = None
    ) -> Outcome:
        """Attempt one of `ACTIONS`. An unknown `action` or a malformed target raises `UserError`."""
        try:
            return self._execute_action(self._create_api_action(action, mask, target_class))
        except _PreconditionError as error:
            return Outcome(False, error=str(error))

    def replay(self, recorded: ApiAction) -> Outcome:
        """Execute a demonstration's `api_action`, which has an object id and needs no mask."""
        return self.execute({key: recorded[key] for key in _REPLAYED_KEYS if key in recorded})

    def execute(self, action: ApiAction) -> Outcome:
        """Send `action` unchanged, and update `object_states`."""
        try:
            return self._execute_action(action)
        except _PreconditionError as error:
            return Outcome(False, error=str(error))

    def _select_target(self, mask: NDArray[np.bool_] | None, target_class: str | int | None) -> str:
        if target_class is None:
            if mask is None or (target := select_object(self.event, _validate_mask(mask))) is None:
                raise _PreconditionError("the mask selects no object")
            return target
        if mask is not None:
            raise UserError(f"the decision has both a mask and target_class={target_class!r}, expected one")
        class_id = _validate_class(target_class)
        if not class_id or (target := select_class(self.event, class_id)) is None:
            raise _PreconditionError(f"no {CLASSES[class_id] or 'such object'} is in view")
        return target

    def _create_api_action(
        self, action: str, mask: NDArray[np.bool_] | None, target_class: str | int | None
    ) -> ApiAction:
        if action in NAVIGATION:
            return {"action": action.partition("_")[0], "forceAction": True}
        if action not in INTERACTIONS:
            raise UserError(
                f"the action {action!r} is not one of ALFRED's actions: {', '.join(ACTIONS)}, {STOP}"
            )
        target = self._select_target(mask, target_class)
        held = self.metadata["inventoryObjects"]
        objects = {"objectId": target}
        if action == "PutObject":
            if not held:
                raise _PreconditionError("nothing is held")
            objects = {"objectId": held[0]["objectId"], "receptacleObjectId": target}
        if action == "SliceObject" and not (held and "Knife" in held[0]["objectType"]):
            raise _PreconditionError("no knife is held")
        return {"action": action, **objects, **_EXTRA_ARGUMENTS.get(action, {})}

    def _execute_action(self, action: ApiAction) -> Outcome:
        name = action["action"]
        self._send_action(self._create_look_action(_LOOK_DEGREES[name]) if name in _LOOK_DEGREES else action)
        metadata = self.metadata  # Saved, because toggling a faucet sends further actions.
        if metadata["lastActionSuccess"] and "objectId" in action:
            self._update_object_states(name, action["objectId"])
        return Outcome(metadata["lastActionSuccess"], action, metadata["errorMessage"] or "")

    def _send_action(self, action: ApiAction) -> None:
        self.event = self._world.step(action)
        self.metadata: Metadata = self.event.metadata

    def _create_look_action(self, degrees: int) -> ApiAction:
        """Return a teleport that changes the horizon by `degrees`. The API's LookUp and LookDown move by 30.

        The player reads the depth and segmentation flags only at Initialize, so it still renders both.
        """
        agent = self.metadata["agent"]
        return {
            "action": "TeleportFull",
            **{axis: agent["position"][axis] for axis in "xyz"},
            "rotation": round(agent["rotation"]["y"], 4),
            "horizon": round(agent["cameraHorizon"] + degrees, 3),
            **_LOOK_RENDER_OPTIONS,
        }

    def _update_object_states(self, name: str, object_id: str) -> None:
        if name == "PickupObject":
            self.object_states.picked_up.add(object_id)
        elif name == "ToggleObjectOn" and "Faucet" in object_id:
            _add_contents(self.object_states.clean, self._find_basin(object_id))
            self._send_action({"action": "Pass"})
            for item_id in self._find_basin(object_id)["receptacleObjectIds"] or ():
                item = find_object(self.metadata, item_id)
                if item and item["dirtyable"] and item["isDirty"]:
                    self._send_action({"action": "CleanObject", "objectId": item_id})
        elif name == "ToggleObjectOn" and "Microwave" in object_id:
            _add_contents(self.object_states.hot, self._list_objects("Microwave")[0])
        elif name == "CloseObject" and "Fridge" in object_id:
            _add_contents(self.object_states.cold, self._list_objects("Fridge")[0])

    def _list_objects(self, object_type: str) -> list[Metadata]:
        entries = [entry for entry in self.metadata["objects"] if entry["objectType"] == object_type]
        if not entries:
            raise _PreconditionError(f"the scene has no {object_type}")
        return entries

    def _find_basin(self, faucet_id: str) -> Metadata:
        faucet = find_object(self.metadata, faucet_id)
        basins = [basin for basin in self._list_objects("SinkBasin") if basin["visible"]]
        if faucet is None or not basins:
            raise _PreconditionError("no basin is in view")
        return min(basins, key=lambda basin: math.dist(_get_position(basin), _get_position(faucet)))


def decode_recorded_mask(low_action: LowAction) -> NDArray[np.bool_] | None:
    runs = low_action.discrete_action.args.mask
    return None if runs is None else decode_mask(runs)


def _validate_mask(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    pixels = np.asarray(mask)
    if pixels.squeeze().shape != (FRAME_SIZE, FRAME_SIZE):
        raise UserError(f"mask has the shape {pixels.shape}, expected {(FRAME_SIZE, FRAME_SIZE)}")
    if pixels.dtype.kind == "f" and (pixels % 1).any():
        raise UserError("mask has fractional values, expected 0 or 1; threshold it first")
    return pixels


def _validate_class(target_class: str | int) -> int:
    class_id = CLASS_IDS.get(target_class, -1) if isinstance(target_class, str) else int(target_class)
    if not 0 <= class_id < len(CLASSES):
        raise UserError(f"target_class={target_class!r} is not in alfred_ext.data.classes.CLASSES")
    return class_id


def _get_position(entry: Metadata) -> list[float]:
    return [entry["position"][axis] for axis in "xyz"]


def _add_contents(ids: set[str], receptacle: Metadata) -> None:
    if receptacle["receptacleObjectIds"] is None:
        ids.clear()  # The official evaluator does this, and scores must be comparable.
    else:
        ids.update(receptacle["receptacleObjectIds"])


def _is_state_restored(action: ApiAction, metadata: Metadata) -> bool:
    """Return whether `metadata` has the object states that `action` sets.

    Unity reports a failure when an object already has the requested state, such as a lamp that is off.
    """
    if action["action"] == "SetObjectToggles":
        expected = {toggle["objectType"]: toggle["isOn"] for toggle in action["objectToggles"]}
        entries = (entry for entry in metadata["objects"] if entry["objectType"] in expected)
        return all(entry["isToggled"] == expected[entry["objectType"]] for entry in entries)
    if action["action"] == "SetStateOfAllObjects":
        ability, state = _STATE_KEYS[action["StateChange"]]
        entries = (entry for entry in metadata["objects"] if entry.get(ability))
        return all(entry[state] == action["forceAction"] for entry in entries)
    return False


def _list_restoration_actions(scene: Scene) -> list[ApiAction]:
    actions: list[ApiAction] = [_INITIALIZE, _INITIALIZE]
    if scene.object_toggles:
        actions.append({"action": "SetObjectToggles", "objectToggles": scene.object_toggles})
    if scene.dirty_and_empty:
        actions.append({"action": "SetStateOfAllObjects", "StateChange": "CanBeDirty", "forceAction": True})
        actions.append({"action": "SetStateOfAllObjects", "StateChange": "CanBeFilled", "forceAction": False})
    return [*actions, {"action": "SetObjectPoses", "objectPoses": scene.object_poses}, scene.init_action]


class ReplayError(EpisodeError):
    """One demonstration could not be replayed."""


def replay_demonstration(
    world: World, trajectory: Trajectory, capture: Callable[[Event], View]
) -> tuple[list[View], list[str]]:
    """Return `capture(event)` before each action and after the last, and a message per failed action."""
    details = trajectory.read_details()

    def run_replay() -> tuple[list[View], list[str]]:
        simulation = Simulation(world, details.scene)
        views, failures = [capture(simulation.event)], []
        for index, low_action in enumerate(details.plan.low_actions if details.plan else ()):
            if not (outcome := simulation.replay(low_action.api_action)).success:
                failures.append(
                    f"action {index} ({low_action.discrete_action.action}) failed in replay: {outcome.error}"
                )
            views.append(capture(simulation.event))
        return views, failures

    try:
        return call_with_retries(run_replay)
    except WorldError as error:
        raise ReplayError(f"{trajectory.path}: replay failed in {MAX_ATTEMPTS} attempts: {error}") from error
    except EpisodeError as error:
        raise ReplayError(f"{trajectory.path}: {error}") from error


def replay_frames(world: World, trajectory: Trajectory, size: int = FRAME_SIZE) -> list[NDArray[np.uint8]]:
    """Return N + 1 frames of [size, size, 3] for N actions. Raise `ReplayError` if an action fails."""
    frames, failures = replay_demonstration(
        world, trajectory, lambda event: get_color_image(event, size).copy()
    )
    if failures:
        raise ReplayError(f"{trajectory.path}: {failures[0]}")
    return frames
