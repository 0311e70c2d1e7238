"""Scores on edited copies of the sample's trajectories, which reproduce irregularities of ALFRED's data."""

import json
import shutil
from pathlib import Path

import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.data.classes import parse_object_type
from alfred_ext.rollout import rollout
from alfred_ext.worlds import goals
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Decision, Sensors
from tests.world_fixtures import list_expert_decisions


@pytest.fixture
def edit_episode(small_sample):
    """Return a function that edits the first trajectory of `task_type` and returns (env, episode)."""

    def edit_episode(task_type, edit_content):
        shutil.copytree(small_sample, "data", ignore=shutil.ignore_patterns("train", "raw_images"))
        env = AlfredEnv("data", sensors=Sensors(frame=False))
        episode = next(episode for episode in env.episodes if episode.trajectory.task_type == task_type)
        env.reset(options={"episode": episode})
        content = json.loads(episode.trajectory.path.read_text())
        edit_content(content, env.simulation.metadata)
        episode.trajectory.path.write_text(json.dumps(content))
        env = AlfredEnv("data", sensors=Sensors(frame=False))
        return env, next(edited_episode for edited_episode in env.episodes if edited_episode.id == episode.id)

    return edit_episode


def run_episode(env, episode, decisions, subgoal=None):
    env.reset(options={"episode": episode, "subgoal": subgoal})
    for decision in (*decisions, Decision(STOP)):
        if any(env.step(decision)[2:4]):
            break
    return env.record


def list_failed_subgoals(env, episode):
    """Return the types of the subgoals that the expert's own actions do not pass."""
    decisions = list_expert_decisions(episode)
    return [
        subgoal.type
        for index, subgoal in enumerate(episode.trajectory.planned_subgoals)
        if not run_episode(env, episode, decisions[: subgoal.end], index).success
    ]


def list_planner_actions(content, name):
    actions = (subgoal["planner_action"] for subgoal in content["plan"]["high_pddl"])
    return [action for action in actions if action["action"] == name]


def test_goal_satisfied_at_reset_requires_a_pickup(edit_episode):
    def accept_every_receptacle(content, metadata):
        content["pddl_params"] |= {"parent_target": "|", "object_sliced": False}

    env, episode = edit_episode(goals.SIMPLE_TASK, accept_every_receptacle)
    idle_record = run_episode(env, episode, [Decision("RotateLeft_90")])
    assert (idle_record.success, idle_record.conditions_met) == (False, 0)
    assert idle_record.reward < 5
    assert run_episode(env, episode, list_expert_decisions(episode)).success


@pytest.mark.parametrize(
    "task_type", [goals.HEAT_TASK, goals.COOL_TASK, goals.CLEAN_TASK, goals.TWO_OBJECT_TASK]
)
def test_subgoals_test_the_picked_up_object(edit_episode, task_type):
    def set_other_slice_ids(content, metadata):
        for name, key in (("PutObject", "objectId"), ("CleanObject", "cleanObjectId")):
            for action in list_planner_actions(content, name):
                action[key] += "|AppleSliced_9"

    assert list_failed_subgoals(*edit_episode(task_type, set_other_slice_ids)) == []


def test_subgoals_pass_after_the_goal_is_satisfied(edit_episode):
    def end_goal_at_the_basin(content, metadata):
        content["task_type"], content["pddl_params"]["parent_target"] = goals.SIMPLE_TASK, "SinkBasin"

    assert list_failed_subgoals(*edit_episode(goals.CLEAN_TASK, end_goal_at_the_basin)) == []


def test_unsatisfiable_subgoal_does_not_fail_later_subgoals(edit_episode):
    def set_missing_object_id(content, metadata):
        list_planner_actions(content, "PickupObject")[0]["objectId"] = "Mug|9|9|9"

    assert list_failed_subgoals(*edit_episode(goals.HEAT_TASK, set_missing_object_id)) == ["PickupObject"]


def test_expert_prefix_does_not_pass_the_subgoal(edit_episode):
    def put_into_the_microwave_after_heating(content, metadata):
        planned_subgoals = content["plan"]["high_pddl"]
        actions = [subgoal["planner_action"] for subgoal in planned_subgoals]
        (microwave_id,) = {
            entry["objectId"]
            for entry in metadata["objects"]
            if parse_object_type(entry["objectId"]) == "Microwave"
        }
        index = actions.index(list_planner_actions(content, "HeatObject")[0]) + 1
        planned_subgoals[index]["planner_action"] = actions[index + 1] | {"receptacleObjectId": microwave_id}

    env, episode = edit_episode(goals.HEAT_TASK, put_into_the_microwave_after_heating)
    subgoals = episode.trajectory.planned_subgoals
    index = [subgoal.type for subgoal in subgoals].index("HeatObject") + 1
    prefix = list_expert_decisions(episode)[: subgoals[index].start]
    assert not run_episode(env, episode, [*prefix, Decision("RotateLeft_90")], index).success


@pytest.mark.parametrize("name", ["RotateLeft", "stop", "Pickup", 3, None])
def test_unknown_action_aborts_the_run_without_metrics(small_sample, name):
    class ConstantPolicy:
        sensors = Sensors(frame=False)

        def start(self, slot, instruction):
            pass

        def act(self, slots, observations):
            return [Decision(name)] * len(slots)

    with pytest.raises(UserError, match=f"{name!r} is not one of ALFRED's actions: .*RotateLeft_90"):
        rollout(ConstantPolicy(), data=small_sample, limit=2, out="out")
    assert not Path("out/metrics.json").exists()
