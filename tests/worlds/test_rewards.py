"""Rewards against values derived from the official reward table."""

from pathlib import Path

import numpy as np
import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.data.schema import NamedAction, Plan, PlannedSubgoal, TaskTargets
from alfred_ext.worlds.goals import LOOK_TASK, SIMPLE_TASK, Goal
from alfred_ext.worlds.layouts import Layout
from alfred_ext.worlds.rewards import RewardTracker
from alfred_ext.worlds.simulation import ObjectStates

OBJECT_FLAGS = {"pickupable": True, "receptacle": True, "toggleable": True, "receptacleObjectIds": []}
PUT_ACTION = {"action": "PutObject", "objectId": "Egg", "receptacleObjectId": "Pan"}
GOTO_ACTION = {"action": "GotoLocation", "location": "loc|0|4|0|0"}


def create_metadata(last_action, z=0, held=None, **objects):
    return {
        "lastAction": last_action,
        "agent": {"position": {"x": 0, "z": z / 4}, "rotation": {"y": 0}, "cameraHorizon": 0},
        "inventoryObjects": [{"objectId": held}] if held else [],
        "objects": [{"objectId": name} | OBJECT_FLAGS | fields for name, fields in objects.items()],
    }


def create_tracker(*subgoals, task_type=SIMPLE_TASK, expert_steps=99):
    np.save("corridor.npy", np.array([(0, z) for z in range(5)]) / 4)
    plan = Plan([None] * expert_steps, [PlannedSubgoal(NamedAction(""), action) for action in subgoals])
    goal = Goal(task_type, TaskTargets("Apple", "Sofa", "", "Lamp", False))
    tracker = RewardTracker(plan, goal, Layout(Path("corridor.npy")), create_metadata("TeleportFull"))
    tracker.start_subgoal(0, create_metadata("TeleportFull", held="Egg"))
    return tracker


def compute_rewards(tracker, *events, object_states=None):
    return pytest.approx([tracker.update(metadata, object_states or ObjectStates()) for metadata in events])


def test_goto_rewards_distance_decrease_and_arrival():
    tracker = create_tracker(GOTO_ACTION, PUT_ACTION)
    moves = [create_metadata("MoveAhead", z) for z in (1, 0, 1, 2)]
    assert compute_rewards(tracker, create_metadata("OpenObject"), *moves) == [-0.5, 0.2, -0.2, 0.2, 4.2]
    assert tracker.last_passed_index == 0


@pytest.mark.parametrize(
    ("action", "failure_state", "success_state", "expected"),
    [
        ("PickupObject", {"held": "Pan"}, {"held": "Egg"}, [-1, 2]),
        ("PickupObject", {}, {"held": "Egg"}, [0, 2]),
        ("PutObject", {"Pan": {}}, {"Pan": {"receptacleObjectIds": ["Egg"]}}, [-1, 2]),
        ("SliceObject", {"Egg": {"isSliced": False}}, {"Egg": {"isSliced": True}}, [-4, 1]),
        ("ToggleObjectOn", {"Egg": {"isToggled": False}}, {"Egg": {"isToggled": True}}, [-1, 1]),
    ],
)
def test_interaction_failure_and_success_rewards(action, failure_state, success_state, expected):
    tracker = create_tracker(PUT_ACTION | {"action": action.removesuffix("On")})
    events = (
        create_metadata("MoveAhead"),
        create_metadata(action, **failure_state),
        create_metadata(action, **success_state),
    )
    assert compute_rewards(tracker, *events) == [-0.1, *expected]


@pytest.mark.parametrize(("action", "state_name"), [("CleanObject", "clean"), ("HeatObject", "hot")])
def test_clean_and_heat_rewards(action, state_name):
    tracker = create_tracker({"action": action, "cleanObjectId": "Egg"}, GOTO_ACTION, PUT_ACTION)
    assert compute_rewards(tracker, create_metadata("PutObject")) == [0]
    assert compute_rewards(
        tracker, create_metadata("ToggleObjectOff"), object_states=ObjectStates(**{state_name: {"Egg"}})
    ) == [2]


def test_cool_rewards_cooling_reopening_and_pickup():
    tracker = create_tracker({"action": "CoolObject", "objectId": "Fridge"}, GOTO_ACTION, PUT_ACTION)
    reopen_metadata = create_metadata("OpenObject", Fridge={"isOpen": True})
    events = (
        create_metadata("CloseObject"),
        reopen_metadata,
        reopen_metadata,
        create_metadata("PickupObject", held="Egg"),
    )
    assert compute_rewards(tracker, *events, object_states=ObjectStates(cold={"Egg"})) == [2, 2, 0, 2]


def test_later_subgoals_test_the_picked_up_slice():
    planned_object_id, actual_object_id = "Egg|0|0|0|EggSliced_1", "Egg|0|0|0|EggSliced_2"
    pickup_action, put_action = (
        {**PUT_ACTION, "action": name, "objectId": planned_object_id}
        for name in ("PickupObject", "PutObject")
    )
    events = (
        create_metadata("PickupObject", held=actual_object_id),
        create_metadata(
            "OpenObject", held=actual_object_id, Pan={"receptacleObjectIds": [planned_object_id]}
        ),
        create_metadata("PutObject", Pan={"receptacleObjectIds": [actual_object_id]}),
    )
    assert compute_rewards(create_tracker(pickup_action, put_action), *events) == [2, -1, 2]


def test_extra_steps_are_penalized_and_the_goal_is_rewarded_once():
    final_metadata = create_metadata("MoveAhead", Apple={}, Sofa={"receptacleObjectIds": ["Apple"]})
    events = *[create_metadata("MoveAhead")] * 3, final_metadata, final_metadata
    assert compute_rewards(create_tracker(PUT_ACTION, expert_steps=1), *events) == [
        -0.1,
        -0.1,
        -0.11,
        4.89,
        0,
    ]


def test_navigation_reads_objects_only_if_lamp_visibility_decides_the_goal():
    tracker, object_states = create_tracker(PUT_ACTION, task_type=LOOK_TASK), ObjectStates()

    def create_lamp_metadata(is_on, is_visible):
        return create_metadata(
            "MoveAhead", held="Apple", Apple={}, Lamp={"isToggled": is_on, "visible": is_visible}
        )

    tracker.update(create_lamp_metadata(False, True), object_states)
    assert (
        tracker.update(create_metadata("MoveAhead") | {"objects": None}, object_states, objects_changed=False)
        == -0.1
    )
    tracker.update(create_lamp_metadata(True, False), object_states)
    assert tracker.update(create_lamp_metadata(True, True), object_states, objects_changed=False) == 4.9


@pytest.mark.parametrize("content", [[], [[0, np.nan]], [[0, 0], [1e9, 0]], [1, 2], [["a", "b"]]])
def test_invalid_layout_error_names_the_file(content):
    np.save("bad.npy", np.array(content))
    with pytest.raises(UserError, match=r"bad\.npy: not a floor layout"):
        Layout(Path("bad.npy"))
