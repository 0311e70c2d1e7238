"""Random scenes and tasks of ALFRED's seven types, with demonstrations verified to reach their goals."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.data.schema import Scene, TaskTargets
from alfred_ext.sample.expert import DemonstrationError, Expert, RecordedAction, RecordedSubgoal, list_actions
from alfred_ext.worlds.goals import (
    CLEAN_TASK,
    COOL_TASK,
    HEAT_TASK,
    LOOK_TASK,
    MOVABLE_RECEPTACLE_TASK,
    TWO_OBJECT_TASK,
    Goal,
)
from alfred_ext.worlds.grid import CELL_METRES
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.event import ReplicaEvent
from alfred_ext.worlds.replica.geometry import FloatArray, compute_bounds, create_rotation
from alfred_ext.worlds.replica.objects import ReplicaObject
from alfred_ext.worlds.replica.rooms import Placement, Room
from alfred_ext.worlds.simulation import Simulation

MAX_ACTION_COUNT = 80
_MAX_ATTEMPTS = 500
_START_HORIZON = 30
_SIZE_TOLERANCE = 0.03
"""A copy may be this many metres wider or taller than the item that it replaces."""

Mask = NDArray[np.bool_]

_SLICEABLE_TYPES = ("Apple", "Bread", "Lettuce", "Potato", "Tomato")
_MOVABLE_RECEPTACLES = ("Bowl", "Box", "Pan", "Plate", "Pot")
_FOOD_AND_DISHES = (*_SLICEABLE_TYPES, "Bowl", "Cup", "Egg", "Mug", "Plate")
_ITEM_TYPES = {
    HEAT_TASK: _FOOD_AND_DISHES,
    COOL_TASK: (*_FOOD_AND_DISHES, "Pan", "Pot", "WineBottle"),
    CLEAN_TASK: (*_FOOD_AND_DISHES, "Cloth", "DishSponge", "Kettle", "Knife", "Ladle", "SoapBar", "Spatula"),
}
"""The other task types accept any item type."""
_APPLIANCE_TYPES = {
    CLEAN_TASK: ("SinkBasin",),
    HEAT_TASK: ("Microwave",),
    COOL_TASK: ("Fridge",),
    LOOK_TASK: ("DeskLamp", "FloorLamp"),
}
_STATE_CHANGES = {CLEAN_TASK: Expert.clean_item, HEAT_TASK: Expert.heat_item, COOL_TASK: Expert.cool_item}
_DESTINATION_TYPES = frozenset(
    "ArmChair BathtubBasin Bed Cabinet Cart CoffeeTable CounterTop Desk DiningTable Drawer Dresser Fridge "  # noqa: SIM905
    "GarbageCan Ottoman Shelf SideTable SinkBasin Sofa Toilet".split()
)


@dataclass(frozen=True)
class Demonstration:
    task_type: str
    scene: Scene
    targets: TaskTargets
    subgoals: list[RecordedSubgoal]
    masks: list[Mask | None]
    """The interaction mask of each action, or None for navigation."""

    @property
    def item_type(self) -> str:
        return self.targets.object_target + "Sliced" * self.targets.object_sliced

    @property
    def destination_type(self) -> str:
        return self.targets.parent_target or self.targets.toggle_target


def generate_demonstration(
    world: Replica, task_type: str, is_sliced: bool, room_numbers: Sequence[int], rng: random.Random
) -> Demonstration:
    """Sample a room and a task until the expert completes one in at most `MAX_ACTION_COUNT` actions.

    `is_sliced` selects a sliced item, except in the task types that never have one.
    """
    is_sliced = is_sliced and task_type not in (LOOK_TASK, TWO_OBJECT_TASK)
    for _ in range(_MAX_ATTEMPTS):
        try:
            return _attempt_task(world, task_type, is_sliced, rng.choice(room_numbers), rng)
        except DemonstrationError as error:
            last_error = error
    raise UserError(
        f"no demonstration of {task_type} succeeded in {_MAX_ATTEMPTS} attempts in the rooms "
        f"{', '.join(map(str, room_numbers))}; last: {last_error}. Pass another --seed"
    )


def _attempt_task(
    world: Replica, task_type: str, is_sliced: bool, room_number: int, rng: random.Random
) -> Demonstration:
    scene, item_type = _sample_scene(world, task_type, is_sliced, room_number, rng)
    expert = Expert(world, scene)
    items = [
        scene_object
        for scene_object in world.objects
        if scene_object.is_item and _is_on_furniture(scene_object)
    ]
    furniture = [scene_object for scene_object in world.objects if not scene_object.is_item]
    item = _choose_object(items, [item_type], rng)
    items.remove(item)
    appliance_types = _APPLIANCE_TYPES.get(task_type, ())
    appliance = _choose_object(furniture, appliance_types, rng) if appliance_types else None
    second_item = _choose_object(items, [item_type], rng) if task_type == TWO_OBJECT_TASK else None
    movable_receptacles = (
        _select_fitting_receptacles(items, item) if task_type == MOVABLE_RECEPTACLE_TASK else []
    )
    movable_receptacle = (
        _choose_object(movable_receptacles, set(_MOVABLE_RECEPTACLES) - {item_type}, rng)
        if task_type == MOVABLE_RECEPTACLE_TASK
        else None
    )
    knife = _choose_object(items, ("ButterKnife", "Knife"), rng) if is_sliced else None
    source_furniture = [
        scene_object.ancestors[-1] for scene_object in (item, second_item, movable_receptacle) if scene_object
    ]
    destination_types = _DESTINATION_TYPES - {*appliance_types, *(source.type for source in source_furniture)}
    if appliance and task_type == LOOK_TASK:
        destination = appliance
    else:
        destination = _choose_object(
            _select_fitting_receptacles(furniture, movable_receptacle or item), destination_types, rng
        )
    targets = TaskTargets(
        object_target=item_type,
        parent_target="" if task_type == LOOK_TASK else destination.type,
        mrecep_target=movable_receptacle.type if movable_receptacle else "",
        toggle_target=destination.type if task_type == LOOK_TASK else "",
        object_sliced=is_sliced,
    )
    goal = Goal(task_type, targets)
    if goal.count_met_conditions(expert.simulation.metadata, expert.simulation.object_states):
        raise DemonstrationError("a goal condition holds in the initial state")

    item_id = item.id
    if knife:
        expert.pick_up_item(knife.id)
        item_id = expert.slice_item(item_id)
        expert.put_item(source_furniture[0].id)
    expert.pick_up_item(item_id)
    if appliance and task_type in _STATE_CHANGES:
        _STATE_CHANGES[task_type](expert, appliance.id)
    if movable_receptacle:
        expert.put_item(movable_receptacle.id)
        expert.pick_up_item(movable_receptacle.id)
    if second_item:
        expert.put_item(destination.id)
        expert.pick_up_item(second_item.id, "pick_second")
    (expert.toggle_lamp if task_type == LOOK_TASK else expert.put_item)(destination.id)

    actions = [action for _, action in list_actions(expert.subgoals)]
    if len(actions) > MAX_ACTION_COUNT:
        raise DemonstrationError(
            f"the demonstration has {len(actions)} actions, expected at most {MAX_ACTION_COUNT}"
        )
    masks = verify_demonstration(world, scene, goal, actions)
    return Demonstration(task_type, scene, targets, expert.subgoals, masks)


def _sample_scene(
    world: Replica, task_type: str, is_sliced: bool, room_number: int, rng: random.Random
) -> tuple[Scene, str]:
    """Return the scene and the type of the task's item."""
    room = world.geometry.rooms[room_number]
    appliance_types = _APPLIANCE_TYPES.get(task_type, ())
    present_types = sorted({placement.type for placement in room.furniture}.intersection(appliance_types))
    item_types = _SLICEABLE_TYPES if is_sliced else _ITEM_TYPES.get(task_type)
    candidates = [item for item in room.items if item_types is None or item.type in item_types]
    if not candidates or (appliance_types and not present_types):
        raise DemonstrationError(f"FloorPlan{room_number} lacks the objects for {task_type}")
    item = rng.choice(candidates)
    items = _duplicate_item(room.items, item, rng) if task_type == TWO_OBJECT_TASK else room.items
    scene = replace(
        create_scene(room, room_number, items, rng),
        object_toggles=[
            {"isOn": False, "objectType": name} for name in present_types if task_type == LOOK_TASK
        ],
        dirty_and_empty=task_type == CLEAN_TASK,
    )
    return scene, item.type


def _is_on_furniture(item: ReplicaObject) -> bool:
    return item.parent is not None and not item.parent.is_item


def _select_fitting_receptacles(receptacles: list[ReplicaObject], item: ReplicaObject) -> list[ReplicaObject]:
    """Return the `receptacles` with a box wider and longer than `item`. Any other placement would fail."""

    def measure_footprints(boxes: np.ndarray) -> np.ndarray:
        return np.sort(np.linalg.norm(boxes[..., :3, 0:3:2], axis=-2))

    footprint = measure_footprints(item.model.bounding_box)
    return [
        scene_object
        for scene_object in receptacles
        if (footprint < measure_footprints(scene_object.shape.local.receptacle_boxes)).all(1).any()
    ]


def _choose_object(objects: list[ReplicaObject], types: Collection[str], rng: random.Random) -> ReplicaObject:
    """Sample uniformly from `types` and then from its `objects`, to avoid a bias to frequent types."""
    if not (present_types := sorted({scene_object.type for scene_object in objects}.intersection(types))):
        raise DemonstrationError(f"the room has no usable {' or '.join(sorted(types))}")
    chosen_type = rng.choice(present_types)
    return rng.choice([scene_object for scene_object in objects if scene_object.type == chosen_type])


def create_scene(room: Room, room_number: int, items: list[Placement], rng: random.Random) -> Scene:
    """Return ALFRED's `scene` entry with `items` at their poses and a random start pose."""
    x, z = rng.choice(sorted(room.walkable))
    return Scene(
        floor_plan=f"FloorPlan{room_number}",
        scene_num=room_number,
        init_action={
            "action": "TeleportFull",
            "horizon": _START_HORIZON,
            "rotateOnTeleport": True,
            "rotation": 90 * rng.randrange(4),
            "x": x * CELL_METRES,
            "y": room.agent_height,
            "z": z * CELL_METRES,
        },
        object_poses=list(map(_format_pose, items)),
        object_toggles=[],
        dirty_and_empty=False,
    )


def _duplicate_item(items: list[Placement], original_item: Placement, rng: random.Random) -> list[Placement]:
    """Replace a random item of another type by a copy of `original_item` that fits there, if there is one."""
    base_centre, size = _measure_item(original_item)
    candidates = [
        item
        for item in items
        if item.type != original_item.type and (size <= _measure_item(item)[1] + _SIZE_TOLERANCE).all()
    ]
    if not candidates:
        return items
    replaced_item, pose = rng.choice(candidates), original_item.pose.copy()
    pose[:3, 3] += _measure_item(replaced_item)[0] - base_centre
    return [
        Placement(original_item.name, original_item.model, pose) if item is replaced_item else item
        for item in items
    ]


def _measure_item(item: Placement) -> tuple[FloatArray, FloatArray]:
    """Return the centre of the bottom face of the item's axis-aligned box, and the box's size."""
    low, high = compute_bounds((item.pose @ item.model.bounding_box)[None])
    return np.where((False, True, False), low, (low + high) / 2), high - low


def _format_pose(item: Placement) -> dict[str, Any]:
    """Return the `object_poses` entry of `item`. This is the inverse of `read_item_pose`."""
    axes = item.pose[:3, :3]
    yaw = math.degrees(math.atan2(axes[0, 2], axes[2, 2]))
    tilt = create_rotation(yaw).T @ axes  # Removing the yaw first keeps a pitch of 90 degrees well defined.
    pitch, roll = (math.degrees(math.atan2(-tilt[row, row + 1], tilt[2 * row, 2 * row])) for row in (1, 0))
    return {
        "objectName": item.name,
        "position": _format_vector(item.pose[:3, 3].tolist()),
        "rotation": _format_vector([pitch % 360, yaw % 360, roll % 360]),
    }


def _format_vector(values: list[float]) -> dict[str, float]:
    return {axis: round(value, 4) for axis, value in zip("xyz", values, strict=True)}


def verify_demonstration(
    world: Replica, scene: Scene, goal: Goal, actions: list[RecordedAction]
) -> list[Mask | None]:
    """Return each action's mask. Raise unless all succeed, and `goal` holds after the last but not before."""
    simulation, masks = Simulation(world, scene), []
    for action in actions:
        mask, event = None, simulation.event
        target_id = action.api_action.get("receptacleObjectId") or action.api_action.get("objectId", "")
        if target := world.find_object(target_id):
            assert isinstance(event, ReplicaEvent)
            mask = event.render_instances()[0] == world.get_instance_index(target)
            if action.name == "PickupObject" and goal.is_satisfied(
                simulation.metadata, simulation.object_states
            ):
                raise DemonstrationError("the goal holds before the last subgoal")
        if not (outcome := simulation.act(action.name, mask)).success:
            raise DemonstrationError(f"{action.name} failed with its mask: {outcome.error}")
        masks.append(mask)
    if not goal.is_satisfied(simulation.metadata, simulation.object_states):
        raise DemonstrationError("the goal does not hold after the last action")
    return masks
