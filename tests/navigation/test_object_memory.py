"""Masks and remembered objects, against the replica's true state."""

import json
import runpy

import numpy as np
import pytest

from alfred_ext.data.actions import NAVIGATION
from alfred_ext.navigation.camera import MAP_CENTER
from alfred_ext.navigation.class_properties import CLASS_SIZES_FILE
from alfred_ext.navigation.path_planner import NO_HINT
from tests.navigation.simulated_agent import (
    APPLE,
    FRIDGE_APPLE,
    KNIFE,
    OTHER_APPLE,
    SimulatedAgent,
    get_target,
)
from tests.package_copy import SOURCE_ROOT
from tests.worlds.replica.scenes import FRIDGE_ID, TABLE_ID


def approach_target(agent, target):
    for _ in range(20):
        if agent.navigator.detected.pixels[target] >= 0:
            return
        hint = agent.navigator.get_hint(target)
        assert hint != NO_HINT
        agent.execute_action(NAVIGATION[hint])
    pytest.fail(f"target {target} is not reachable after 20 steps")


def test_masks_select_the_nearest_instance_of_the_target_class():
    agent = SimulatedAgent(APPLE, OTHER_APPLE, KNIFE)
    assert agent.get_selected_object(get_target("Apple")).origin == pytest.approx(APPLE[1:])
    assert agent.get_selected_object(get_target("Knife")).type == "Knife"
    assert agent.get_selected_object(get_target("SideTable")).id == TABLE_ID
    assert not agent.navigator.create_mask(get_target("Fridge")).any()


def test_masks_distinguish_the_last_handled_instance_from_another():
    agent, apple = SimulatedAgent(APPLE, FRIDGE_APPLE), get_target("Apple")
    assert agent.execute_action("PickupObject", apple)
    handled_object = agent.world.held
    assert agent.execute_action("PutObject", get_target("SideTable"))
    agent.execute_actions("RotateRight_90")
    assert agent.execute_action("OpenObject", get_target("Fridge"))
    approach_target(agent, apple)
    assert agent.get_selected_object(apple).parent.id == FRIDGE_ID
    approach_target(agent, last_handled_target := get_target("Apple", is_last_handled=True))
    assert agent.get_selected_object(last_handled_target) is handled_object


def test_closing_a_door_frees_its_cell_and_keeps_the_contents_in_memory():
    agent, apple = SimulatedAgent(FRIDGE_APPLE, yaw=90, cell=(0, -1)), get_target("Apple")
    navigator, fridge = agent.navigator, agent.world.find_object(FRIDGE_ID)
    handled_fridge = get_target("Fridge", is_last_handled=True)
    closed_clearance = navigator.occupancy.clearance.copy()
    assert navigator.get_hint(apple) == NO_HINT
    assert agent.execute_action("OpenObject", get_target("Fridge"))
    assert fridge.is_open and navigator.is_open(get_target("Fridge"))
    door_cells = np.s_[MAP_CENTER - 2 : MAP_CENTER + 3, MAP_CENTER + 2 : MAP_CENTER + 4]
    assert (navigator.occupancy.clearance[door_cells] < closed_clearance[door_cells]).any()

    assert agent.execute_action("CloseObject", handled_fridge)
    assert not fridge.is_open and not navigator.is_open(get_target("Fridge"))
    assert np.allclose(navigator.occupancy.clearance[door_cells], closed_clearance[door_cells], atol=0.02)
    assert navigator.detected.pixels[apple] < 0
    goal = navigator.goals[apple]
    # The map's z axis is the initial heading, which is the room's x axis. It starts at z = -0.25.
    assert np.allclose((goal["z"], goal["y"], -0.25 - goal["x"]), FRIDGE_APPLE[1:], atol=0.12)

    agent.execute_actions("RotateLeft_90", "RotateLeft_90")
    approach_target(agent, handled_fridge)
    assert agent.execute_action("OpenObject", handled_fridge)
    assert agent.execute_action("PickupObject", apple)


@pytest.mark.parametrize("uses_frames", [False, True])
def test_slicing_replaces_the_object_by_its_slices(uses_frames):
    agent, apple = SimulatedAgent(APPLE, KNIFE, uses_frames=uses_frames), get_target("Apple")
    assert agent.execute_action("PickupObject", get_target("Knife"))
    assert agent.execute_action("SliceObject", apple)
    assert not agent.navigator.has_failed and agent.navigator.held_class == get_target("Knife")
    assert agent.navigator.goals[apple]["score"] == np.inf
    assert agent.execute_action("PutObject", get_target("SideTable"))
    agent.execute_actions("RotateLeft_90", "RotateLeft_90", *["MoveAhead_25"] * 4)
    approach_target(agent, get_target("AppleSliced"))
    assert agent.execute_action("PickupObject", get_target("AppleSliced"))
    assert "AppleSliced" in agent.world.held.id


def test_class_sizes_are_those_that_the_script_measures():
    script = runpy.run_path(str(SOURCE_ROOT / "scripts/measure_class_sizes.py"))
    assert json.loads(CLASS_SIZES_FILE.read_text()) == script["measure_class_sizes"]()
