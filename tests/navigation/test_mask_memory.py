"""With colour frames, the navigator finds handled objects again although the class image omits them."""

import numpy as np

from tests.navigation.simulated_agent import APPLE, FRIDGE_APPLE, SimulatedAgent, get_target
from tests.navigation.test_object_memory import approach_target
from tests.worlds.replica.scenes import FRIDGE_ID


def hide_class(agent, class_name):
    agent.perturb = lambda classes, depth, frame: (
        classes * (classes != get_target(class_name)),
        depth,
        frame,
    )


def test_an_unrecognized_item_is_masked_while_held_and_found_after_a_put():
    agent, handled_apple = SimulatedAgent(APPLE, uses_frames=True), get_target("Apple", is_last_handled=True)
    hide_class(agent, "Apple")
    assert agent.execute_action("PickupObject", get_target("Apple"))
    apple = agent.world.held
    agent.execute_actions("RotateLeft_90")
    is_apple = agent.simulation.event.render_semantics(100)[0] == get_target("Apple")
    is_held = agent.navigator.view.is_held
    assert is_apple.any() and is_held[is_apple].all() and is_held.sum() < 3 * is_apple.sum()

    agent.execute_actions("RotateRight_90")
    assert agent.execute_action("PutObject", get_target("SideTable"))
    assert not agent.navigator.view.is_held.any()
    agent.execute_actions("RotateLeft_90", "RotateLeft_90", "MoveAhead_25", "MoveAhead_25")
    assert agent.navigator.detected.pixels[handled_apple] < 0
    approach_target(agent, handled_apple)
    assert agent.execute_action("PickupObject", handled_apple) and agent.world.held is apple


def test_an_unrecognized_door_is_closed_and_opened_again():
    agent = SimulatedAgent(FRIDGE_APPLE, yaw=90, cell=(0, -1), uses_frames=True)
    hide_class(agent, "Fridge")
    assert agent.execute_action("OpenObject", get_target("Fridge"))
    for action, is_open in (("CloseObject", False), ("OpenObject", True)):
        assert not np.any(agent.navigator.view.classes == get_target("Fridge"))
        assert agent.execute_action(action, get_target("Fridge", is_last_handled=True))
        assert agent.world.find_object(FRIDGE_ID).is_open == is_open
