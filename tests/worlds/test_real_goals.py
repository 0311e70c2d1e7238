"""ALFRED's validation demonstrations, applied to a symbolic state that models only containment."""

from types import SimpleNamespace

import pytest

from alfred_ext.data.classes import parse_object_type
from alfred_ext.data.corpus import read_corpus
from alfred_ext.worlds.goals import Goal
from alfred_ext.worlds.simulation import Simulation


class SymbolicWorld:
    """The objects that a plan refers to, with affordances inferred from their use. No action fails."""

    def __init__(self, plan):
        actions = [low_action.api_action for low_action in plan.low_actions]
        self.targets_by_action = {
            name: {action["objectId"] for action in actions if action["action"] == name}
            for name in ("PickupObject", "ToggleObjectOn", "SliceObject")
        }
        self.referenced_ids = {
            action[key] for action in actions for key in ("objectId", "receptacleObjectId") if key in action
        }
        self.present_ids = {object_id for object_id in self.referenced_ids if "Sliced" not in object_id}
        self.parents, self.held_id, self.toggled_ids = {}, None, set()

    def reset(self, scene_name):
        return self.step({"action": "Reset"})

    def step(self, action):
        name, target = action["action"], action.get("objectId")
        if name == "PickupObject":
            self.held_id, self.parents[target] = target, None
        elif name == "PutObject":
            self.held_id, self.parents[target] = None, action["receptacleObjectId"]
        elif name == "SliceObject":
            for slice_id in (f"{target}|{parse_object_type(target)}Sliced_1", *self.referenced_ids):
                if slice_id.startswith(f"{target}|"):
                    self.present_ids.add(slice_id)
                    self.parents[slice_id] = self.parents.get(target)
        elif name.startswith("Toggle"):
            self.toggled_ids ^= {target}
        metadata = {
            "lastActionSuccess": True,
            "errorMessage": "",
            "agent": {"position": dict.fromkeys("xyz", 0), "rotation": {"y": 0}, "cameraHorizon": 0},
            "inventoryObjects": [{"objectId": self.held_id}] if self.held_id else [],
            "objects": [self._describe_object(object_id) for object_id in sorted(self.present_ids)],
        }
        return SimpleNamespace(metadata=metadata)

    def _describe_object(self, object_id):
        contents = [child_id for child_id, parent in self.parents.items() if parent == object_id]
        return {
            "objectId": object_id,
            "objectType": parse_object_type(object_id),
            "position": dict.fromkeys("xyz", 0),
            "pickupable": object_id
            in self.targets_by_action["PickupObject"] | self.targets_by_action["SliceObject"]
            or "Sliced" in object_id,
            "receptacle": bool(contents),
            "toggleable": object_id in self.targets_by_action["ToggleObjectOn"],
            "isToggled": object_id in self.toggled_ids,
            "visible": True,
            "dirtyable": False,
            "receptacleObjectIds": contents,
            "parentReceptacles": [self.parents[object_id]] if self.parents.get(object_id) else None,
        }


def evaluate_trajectory(trajectory):
    """Return whether the goal holds before the last subgoal and at the end, and its condition count."""
    details = trajectory.read_details()
    simulation = Simulation(SymbolicWorld(details.plan), details.scene)
    goal, satisfied_by_step = Goal(trajectory.task_type, details.pddl_params), []
    for low_action in details.plan.low_actions:
        satisfied_by_step.append(goal.is_satisfied(simulation.metadata, simulation.object_states))
        simulation.replay(low_action.api_action)
    satisfied_before_last_subgoal = satisfied_by_step[trajectory.planned_subgoals[-1].start]
    return (
        satisfied_before_last_subgoal,
        goal.is_satisfied(simulation.metadata, simulation.object_states),
        goal.num_conditions,
    )


@pytest.mark.parametrize(
    ("split", "episode_count", "num_conditions"), [("valid_seen", 820, 2109), ("valid_unseen", 821, 2120)]
)
def test_real_demonstrations_reach_their_goals(real_data, split, episode_count, num_conditions):
    corpus = read_corpus(real_data / "json_2.1.0", real_data / "oct21.json", [split])
    results = {
        trajectory.task_id: evaluate_trajectory(trajectory) for trajectory in corpus.trajectories[split]
    }
    satisfied_before_last_subgoal, satisfied_at_end, condition_counts = zip(
        *(results[episode.trajectory.task_id] for episode in corpus.episodes[split]), strict=True
    )
    print(
        f"{split}: {sum(satisfied_at_end)} of {len(satisfied_at_end)} reached, "
        f"{sum(satisfied_before_last_subgoal)} before the last subgoal"
    )
    assert (len(satisfied_at_end), sum(condition_counts)) == (episode_count, num_conditions)
    assert sum(satisfied_at_end) >= 0.99 * episode_count
    assert sum(satisfied_before_last_subgoal) <= 0.02 * episode_count
