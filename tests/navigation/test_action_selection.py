import numpy as np
import pytest

from alfred_ext.data.actions import STOP
from alfred_ext.navigation.action_selection import ACTION_NAMES, MAX_IDLE_STEPS, select_action
from tests.navigation.simulated_agent import APPLE, OTHER_APPLE, SimulatedAgent, get_target

FALLBACK_ACTION = "RotateLeft_90"


def select_agent_action(agent, probabilities, target=0):
    array = np.array([probabilities.get(name, 0.0) for name in ACTION_NAMES])
    return select_action(agent.navigator, array, target)


def is_allowed(agent, action, target=0):
    selected_action = select_agent_action(agent, {action: 1 - 1e-6, FALLBACK_ACTION: 1e-6}, target)
    assert selected_action in (action, FALLBACK_ACTION)
    return selected_action == action


def test_an_interaction_needs_an_affordance_and_a_matching_inventory():
    agent, apple, table = SimulatedAgent(APPLE, OTHER_APPLE), get_target("Apple"), get_target("SideTable")
    assert is_allowed(agent, "PickupObject", apple)
    assert not is_allowed(agent, "PickupObject", table)
    assert not is_allowed(agent, "OpenObject", apple)
    assert not is_allowed(agent, "PutObject", table)
    assert agent.execute_action("PickupObject", apple)
    assert agent.navigator.detected.pixels[apple] >= 0
    assert not is_allowed(agent, "PickupObject", apple)
    assert is_allowed(agent, "PutObject", table)


@pytest.mark.parametrize("start", [{"yaw": 180}, {"cell": (0, -5)}], ids=["behind", "distant"])
def test_an_unreachable_target_is_masked(start):
    agent = SimulatedAgent(APPLE, **start)
    assert not is_allowed(agent, "PickupObject", get_target("Apple"))
    assert not agent.simulation.act("PickupObject", None, "Apple").success


def test_a_door_is_opened_only_if_closed_and_closed_only_if_open():
    agent, fridge = SimulatedAgent(yaw=90, cell=(0, -1)), get_target("Fridge")
    assert is_allowed(agent, "OpenObject", fridge) and not is_allowed(agent, "CloseObject", fridge)
    assert agent.execute_action("OpenObject", fridge)
    fridge = get_target("Fridge", is_last_handled=True)
    assert is_allowed(agent, "CloseObject", fridge) and not is_allowed(agent, "OpenObject", fridge)


def test_a_move_is_masked_after_a_collision():
    agent = SimulatedAgent()
    agent.execute_actions("MoveAhead_25")
    assert is_allowed(agent, "MoveAhead_25")
    assert not agent.execute_action("MoveAhead_25")
    assert not is_allowed(agent, "MoveAhead_25")


@pytest.mark.parametrize(("action", "count", "horizon"), [("LookUp_15", 4, -30), ("LookDown_15", 2, 60)])
def test_a_look_is_masked_at_the_pitch_limit(action, count, horizon):
    agent = SimulatedAgent(yaw=90, cell=(2, 0))
    for _ in range(count):
        assert is_allowed(agent, action)
        agent.execute_actions(action)
    assert agent.world.horizon == horizon and not is_allowed(agent, action)


def test_stop_is_never_the_replacement_for_a_masked_action():
    agent = SimulatedAgent()
    assert select_agent_action(agent, {"PutObject": 0.5, STOP: 0.4, FALLBACK_ACTION: 0.1}) == FALLBACK_ACTION
    assert select_agent_action(agent, {"PutObject": 0.4, STOP: 0.5, FALLBACK_ACTION: 0.1}) == STOP


def test_a_repeat_from_the_same_pose_is_penalized_until_the_next_interaction():
    agent, probabilities = SimulatedAgent(APPLE), {"RotateRight_90": 0.7, "RotateLeft_90": 0.3}
    for _ in range(4):
        assert select_agent_action(agent, probabilities) == "RotateRight_90"
        agent.execute_actions("RotateRight_90")
    assert select_agent_action(agent, probabilities) == "RotateLeft_90"
    assert select_agent_action(agent, {"RotateRight_90": 0.95, "RotateLeft_90": 0.05}) == "RotateRight_90"
    assert agent.execute_action("PickupObject", get_target("Apple"))
    assert select_agent_action(agent, probabilities) == "RotateRight_90"


def test_the_agent_stops_after_max_idle_steps_without_an_interaction():
    agent = SimulatedAgent(APPLE)
    agent.execute_actions(*[FALLBACK_ACTION] * 4)
    assert agent.execute_action("PickupObject", get_target("Apple"))
    agent.execute_actions(*["LookUp_15", "LookDown_15"] * (MAX_IDLE_STEPS // 2))
    assert select_agent_action(agent, {FALLBACK_ACTION: 1}) == FALLBACK_ACTION
    agent.execute_actions("LookUp_15")
    assert select_agent_action(agent, {FALLBACK_ACTION: 1}) == STOP
