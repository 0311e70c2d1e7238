"""The official subgoal tracker and reward function.

Put, clean, heat and cool are tested on the object that was picked up. The official tracker reads that id from
the plan, where it may be another slice, the unsliced object or missing, so that no policy can pass.
"""

from typing import NamedTuple

from alfred_ext.data.schema import Plan
from alfred_ext.worlds.contract import ApiAction, Metadata
from alfred_ext.worlds.goals import Goal
from alfred_ext.worlds.layouts import Layout, get_agent_location, parse_location
from alfred_ext.worlds.sensors import find_object, get_held_id
from alfred_ext.worlds.simulation import ObjectStates


class _RewardRule(NamedTuple):
    trigger_actions: tuple[str, ...]
    success_reward: float
    failure_reward: float = 0
    default_reward: float = -0.1


_DOOR_ACTIONS = ("OpenObject", "CloseObject")
_HAND_ACTIONS = ("PickupObject", "PutObject")
_TOGGLE_ACTIONS = ("ToggleObjectOn", "ToggleObjectOff")
_MOVE_ACTIONS = ("MoveAhead", "RotateLeft", "RotateRight", "LookUp", "LookDown", "Teleport", "TeleportFull")
_REWARD_RULES = {
    "GotoLocation": _RewardRule(_MOVE_ACTIONS, 4, default_reward=-0.5),
    "PickupObject": _RewardRule(("PickupObject", *_DOOR_ACTIONS), 2, -1),
    "PutObject": _RewardRule(("PutObject", *_DOOR_ACTIONS), 2, -1),
    "CoolObject": _RewardRule(_DOOR_ACTIONS + _HAND_ACTIONS, 2),
    "HeatObject": _RewardRule(_DOOR_ACTIONS + _HAND_ACTIONS + _TOGGLE_ACTIONS, 2),
    "CleanObject": _RewardRule(_HAND_ACTIONS + _TOGGLE_ACTIONS, 2),
    "SliceObject": _RewardRule(("SliceObject", *_DOOR_ACTIONS), 1, -4),
    "ToggleObject": _RewardRule(_TOGGLE_ACTIONS, 1, -1),
}
SUBGOAL_TYPES = tuple(_REWARD_RULES)
_ARRIVAL_DISTANCE = 3
_DISTANCE_REWARD_SCALE = 0.2
_GOAL_REWARD = 5
_EXTRA_STEP_PENALTY = -0.01


class RewardTracker:
    def __init__(self, plan: Plan, goal: Goal, layout: Layout | None, metadata: Metadata) -> None:
        """Without `layout`, no subgoal is tested, and only the goal reward and step penalty apply."""
        self.last_passed_index = -1
        """Index of the last subgoal that passed."""
        self._planner_actions = [subgoal.planner_action for subgoal in plan.high_pddl]
        self._last_index = len(self._planner_actions) - 1 - (self._planner_actions[-1]["action"] == "End")
        self._remaining_expert_steps = len(plan.low_actions)
        self._goal, self._layout, self._location = goal, layout, get_agent_location(metadata)
        self._are_object_conditions_met: bool | None = None
        self._is_goal_reached = False
        self._rewarded_cooling_stages: set[str] = set()
        self._picked_up_id: str | None = None

    def start_subgoal(self, index: int, metadata: Metadata) -> None:
        """Make `index` the current subgoal, whether or not the previous ones have passed."""
        self.last_passed_index = index - 1
        self._picked_up_id = get_held_id(metadata) or self._picked_up_id

    def update(self, metadata: Metadata, states: ObjectStates, objects_changed: bool = True) -> float:
        """Test the current subgoal and then the goal on `metadata`, and return the reward.

        `objects_changed=False` avoids reading the object list, which a world may compute lazily.
        """
        reward = self._update_subgoal(metadata, states, self._layout) if self._layout else 0.0
        if self._is_goal_reached:  # The goal ends all rewards, even if subgoals remain.
            return 0.0
        if objects_changed or self._are_object_conditions_met is None:
            self._are_object_conditions_met = self._goal.is_satisfied(metadata, states, any_pose=True)
        self._is_goal_reached = self._are_object_conditions_met and self._goal.is_satisfied(metadata, states)
        penalty = _EXTRA_STEP_PENALTY * (self._remaining_expert_steps < 0)
        self._remaining_expert_steps -= 1
        return reward + (_GOAL_REWARD * self._is_goal_reached + penalty)

    def _update_subgoal(self, metadata: Metadata, states: ObjectStates, layout: Layout) -> float:
        """Advance `last_passed_index` if the current subgoal passes, and return that subgoal's reward."""
        planner_action = self._planner_actions[min(self.last_passed_index + 1, self._last_index)]
        rule = _REWARD_RULES[planner_action["action"]]
        previous_location, self._location = self._location, get_agent_location(metadata)
        if metadata["lastAction"] not in rule.trigger_actions:
            return rule.default_reward
        has_passed: bool | None
        if planner_action["action"] == "GotoLocation":
            target = parse_location(planner_action["location"])
            previous_distance = layout.measure_distance(previous_location, target)
            current_distance = layout.measure_distance(self._location, target)
            has_passed, reward = (
                current_distance < _ARRIVAL_DISTANCE,
                _DISTANCE_REWARD_SCALE * (previous_distance - current_distance),
            )
        else:
            has_passed, reward = self._test_interaction(planner_action, metadata, states)
        if has_passed is None:
            return reward
        if has_passed and planner_action["action"] == "PickupObject":
            self._picked_up_id = get_held_id(metadata)
        self.last_passed_index += has_passed
        return reward + (rule.success_reward if has_passed else rule.failure_reward)

    def _test_interaction(
        self, planner_action: ApiAction, metadata: Metadata, states: ObjectStates
    ) -> tuple[bool | None, float]:
        """Return whether the subgoal passes (None if its target is absent), and the partial reward."""
        held_id, picked_up_id = get_held_id(metadata), self._picked_up_id
        match planner_action["action"]:
            case "PickupObject":
                expected_id = _remove_slice_suffix(planner_action["objectId"])
                return None if held_id is None else _remove_slice_suffix(held_id) == expected_id, 0
            case "PutObject":
                receptacle = find_object(metadata, planner_action["receptacleObjectId"])
                return picked_up_id in (receptacle["receptacleObjectIds"] or ()) if receptacle else None, 0
            case "ToggleObject":
                return _get_flag(metadata, planner_action, "isToggled"), 0
            case "SliceObject":
                return _get_flag(metadata, planner_action, "isSliced"), 0
            case "CleanObject":
                return picked_up_id in states.clean, 0
            case "HeatObject":
                return picked_up_id in states.hot, 0
        if picked_up_id not in states.cold:
            return False, 0
        is_reopened = metadata["lastAction"] == "OpenObject" and _get_flag(metadata, planner_action, "isOpen")
        for stage, is_reached in (("cold", True), ("reopened", is_reopened)):
            if is_reached and stage not in self._rewarded_cooling_stages:
                self._rewarded_cooling_stages.add(stage)
                return False, _REWARD_RULES["CoolObject"].success_reward
        return metadata["lastAction"] == "PickupObject" and held_id == picked_up_id, 0


def _remove_slice_suffix(object_id: str) -> str:
    return object_id.partition("Sliced")[0]


def _get_flag(metadata: Metadata, planner_action: ApiAction, name: str) -> bool | None:
    entry = find_object(metadata, planner_action["objectId"])
    return entry[name] if entry else None
