"""Action selection from a policy's probabilities, masking actions invalid in the navigator's state."""

from itertools import compress

import numpy as np

from alfred_ext.data.actions import ACTIONS, INTERACTIONS, STOP
from alfred_ext.data.classes import CLASSES, FURNITURE
from alfred_ext.navigation.class_properties import CLASS_COUNT, HAS_DOOR
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.navigation.occupancy_map import COLLIDED
from alfred_ext.worlds.grid import HORIZON_DELTAS, MAX_PITCH, MIN_PITCH
from alfred_ext.worlds.replica.catalogue import get_affordances

ACTION_NAMES = (*ACTIONS, STOP)
MAX_IDLE_STEPS = 250
"""The agent stops after this many steps without a successful interaction."""
_REPEAT_FACTOR = 0.15
"""Scales an action's probability each time that it was taken from the same pose, which breaks loops."""


def _list_affordances(class_name: str) -> set[str]:
    affordances = get_affordances(class_name, is_item=class_name not in FURNITURE)
    flags = (
        affordances.pickupable,
        affordances.receptacle,
        *[affordances.openable] * 2,
        *[affordances.toggleable] * 2,
        affordances.sliceable,
    )
    return set(compress(INTERACTIONS, flags))


_AFFORDANCES = list(map(_list_affordances, CLASSES))


def select_action(navigator: Navigator, probabilities: np.ndarray, target: int) -> str:
    """Return the best valid action for `target`. `probabilities` is in the order of `ACTION_NAMES`."""
    if navigator.idle_step_count > MAX_IDLE_STEPS:
        return STOP
    class_id = target % CLASS_COUNT
    applicable_actions = _AFFORDANCES[class_id] if navigator.detected.pixels[target] >= 0 else set()
    exclusion_conditions = {
        "MoveAhead_25": navigator.occupancy.cells[navigator.pose.ahead] == COLLIDED,
        "LookUp_15": navigator.pitch <= MIN_PITCH,
        "LookDown_15": navigator.pitch >= MAX_PITCH,
        "PickupObject" if navigator.held_class else "PutObject": True,
        "OpenObject" if navigator.is_open(class_id) else "CloseObject": HAS_DOOR[class_id],
        STOP: ACTION_NAMES[probabilities.argmax()] != STOP,
    }
    excluded_actions = (
        set(compress(exclusion_conditions, exclusion_conditions.values()))
        | set(INTERACTIONS) - applicable_actions
    )
    if navigator.has_failed and navigator.last_action in HORIZON_DELTAS:  # The held item blocks that look.
        excluded_actions.add(navigator.last_action)
    action_counts = navigator.action_counts[navigator.pose, navigator.pitch]
    weights = [
        -1 if name in excluded_actions else probability * _REPEAT_FACTOR ** action_counts[name]
        for name, probability in zip(ACTION_NAMES, probabilities.tolist(), strict=True)
    ]
    return ACTION_NAMES[np.argmax(weights)]
