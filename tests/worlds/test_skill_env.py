"""Skills in a synthetic room with known geometry, and the environment on the sample and on ALFRED."""

import copy
import json
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from alfred_ext.core.errors import UserError
from alfred_ext.worlds.goals import TASK_TYPES
from alfred_ext.worlds.sensors import find_object, get_held_id
from alfred_ext.worlds.settings import REPLICA_CAVEAT, WorldSettings
from alfred_ext.worlds.simulation import Simulation
from alfred_ext.worlds.skill_env import SkillEnv
from alfred_ext.worlds.skill_executor import SkillExecutor
from alfred_ext.worlds.skills import ObjectNames, Skill, SkillError, parse_skill
from tests.worlds.replica.scenes import (
    FRIDGE_ID,
    SHELF_ID,
    TABLE_ID,
    create_model,
    create_room,
    create_scene,
    create_world,
)

APPLE_ON_TABLE, APPLE_IN_FRIDGE = ("Apple", 0.0, 0.8, 0.9), ("Apple", 1.2, 1.0, 0.0)


def create_executor(*items, room=None):
    return SkillExecutor(Simulation(create_world(room), create_scene(*items, cell=(0, -6), yaw=180)))


def execute_skills(executor, *texts):
    return [executor.execute(parse_skill(text)) for text in texts][-1]


def list_contents(executor, receptacle_id):
    return find_object(executor.simulation.metadata, receptacle_id)["receptacleObjectIds"]


def run_expert(env, episode):
    env.reset(options={"episode": episode})
    steps = []
    for skill in env.unwrapped.iterate_expert_skills():
        steps.append((skill, *env.step(skill)[1:]))
        if steps[-1][2] or steps[-1][3]:
            break
    return steps


@pytest.fixture
def env(small_sample):
    with gymnasium.make("alfred_ext:AlfredSkills-v0", data=small_sample, frame_size=None) as env:
        yield env


def test_vocabulary_has_eb_alfreds_counts():
    skills = ObjectNames({"objects": []}).list_skills()
    assert [str(parse_skill(text)) for text in skills] == skills
    expected = {"find": 80, "pick up": 53, "put down": 1, "drop": 1, "open": 7, "close": 7, "slice": 5}
    assert Counter(parse_skill(text).verb for text in skills) == expected | {"turn on": 4, "turn off": 4}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Find an alarm clock.\n", Skill("find", "AlarmClock")),
        ("find apple", Skill("find", "Apple")),
        ("open the Cabinet_12", Skill("open", "Cabinet", 12)),
        ("go to SinkBasin (2)", Skill("find", "Sink", 2)),
        ("put down the mug", Skill("put down", "Mug")),
        ("drop", Skill("drop")),
    ],
)
def test_parser_accepts_variants(text, expected):
    assert parse_skill(text) == expected


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("find a mugg", "Did you mean 'find a Mug'"),
        ("pik up the mug", "Did you mean 'pick up the Mug'"),
        ("open the cabnet 2", "Did you mean 'open the Cabinet_2'"),
        ("open", "needs an object"),
        ("find a 東京", "'東京' is not an object type"),
        ("", "Start with one of"),
        pytest.param("find " * 10_000, "is not a skill", id="long"),
    ],
)
def test_invalid_text_is_a_failed_skill_with_a_hint(env, text, hint):
    env.reset(seed=0)
    observation, reward, terminated, _, info = env.step(text)
    assert (observation["skill_succeeded"], reward, terminated) == (0, 0, False)
    assert hint in info["feedback"] and len(info["feedback"]) < 400


def test_find_faces_the_object_from_the_nearest_cell():
    executor = create_executor(("Apple", 0.3, 0.8, 0.75))
    execute_skills(executor, "find an apple")
    agent = executor.simulation.metadata["agent"]
    assert (agent["position"]["x"], agent["position"]["z"]) == (0.25, 0.25)
    assert agent["rotation"]["y"] == round(np.degrees(np.arctan2(0.05, 0.5)))


def test_failures_state_the_cause():
    executor = create_executor(APPLE_ON_TABLE, APPLE_IN_FRIDGE)
    for setup, text, cause in [
        ((), "pick up the apple", "not in view"),
        ((), "put down", "Nothing is held"),
        ((), "find a mug", "This room has no Mug"),
        ((), "find a Apple_3", "It has Apple, Apple_2"),
        ((), "find a Apple_2", "inside a closed receptacle"),
        ((), "pick up the Apple_2", "is in Fridge, which is closed"),
        (("find a fridge",), "close the fridge", "already closed"),
        ((), "slice the fridge", "cannot be sliced"),
        (("find an apple", "pick up the apple"), "pick up the apple", "already holds Apple"),
        (("find a fridge",), "put down", "Fridge is closed"),
        ((), "put down the knife", "is Apple, not Knife"),
        ((), "put down", "Fridge is closed"),
        ((), "put down", "dropped instead"),
    ]:
        execute_skills(executor, *setup) if setup else None
        with pytest.raises(SkillError, match=cause):
            execute_skills(executor, text)
    assert get_held_id(executor.simulation.metadata) is None


def test_put_goes_to_the_last_receptacle_found_and_cools():
    executor = create_executor(APPLE_ON_TABLE)
    execute_skills(executor, "find an apple", "pick up the apple", "find a fridge")
    apple_id = get_held_id(executor.simulation.metadata)
    assert "put down the object in hand" not in executor.list_admissible_skills()
    execute_skills(executor, "open the fridge", "put down the object in hand", "close the fridge")
    assert list_contents(executor, FRIDGE_ID) == [apple_id] and not list_contents(executor, TABLE_ID)
    assert executor.simulation.object_states.cold == {apple_id}


def test_dropped_item_lands_on_the_floor_below_the_hand():
    executor = create_executor(APPLE_ON_TABLE)
    execute_skills(executor, "find an apple", "pick up the apple")
    apple_id = get_held_id(executor.simulation.metadata)
    executor.simulation.execute({"action": "TeleportFull", "x": 0, "z": -1, "rotation": 180, "horizon": 0})
    assert "Dropped" in execute_skills(executor, "put down the object in hand")
    position = find_object(executor.simulation.metadata, apple_id)["position"]
    assert [position[axis] for axis in "xyz"] == pytest.approx([0, 0, -1.38], abs=1e-6)
    assert execute_skills(executor, "find an apple", "pick up the apple") == "Picked up Apple."


def test_whole_name_selects_a_slice_after_slicing():
    executor = create_executor(APPLE_ON_TABLE)
    execute_skills(executor, "find an apple", "slice the apple", "find an apple", "pick up the apple")
    assert "AppleSliced" in get_held_id(executor.simulation.metadata)
    assert "find a AppleSliced_8" in executor.names.list_skills()


def test_oversized_item_is_rejected_only_by_the_skill():
    room = create_room()
    room.items[0].model = create_model(((-0.095, 0.095), (0, 0.05), (-0.095, 0.095)))
    executor = create_executor(APPLE_ON_TABLE, room=room)
    execute_skills(executor, "find an apple", "pick up the apple", "find a shelf")
    with pytest.raises(SkillError, match="Shelf has no room"):  # The shelf is 0.17 m wide, the item 0.19 m.
        execute_skills(executor, "put down")
    action = {"action": "PutObject", "objectId": get_held_id(executor.simulation.metadata)}
    assert executor.simulation.replay(action | {"receptacleObjectId": SHELF_ID}).success


def test_admissible_skills_are_those_that_succeed():
    executor = create_executor(APPLE_ON_TABLE, APPLE_IN_FRIDGE, ("Knife", 0.2, 0.8, 0.95))
    for text in ("find an apple", "pick up the apple", "find a fridge", "open the fridge"):
        execute_skills(executor, text)
        succeeding = set()
        for skill in executor.names.list_skills():
            if parse_skill(skill).object_type in ("", *executor.names.ids_by_type):
                try:
                    feedback = execute_skills(copy.deepcopy(executor), skill)
                except SkillError:
                    continue
                succeeding |= set() if "no receptacle" in feedback else {skill}
        assert set(executor.list_admissible_skills()) == succeeding


def test_expert_skills_solve_every_task_type(env, small_corpus):
    solved_types = set()
    for episode in {episode.trajectory.path: episode for episode in small_corpus.episodes["train"]}.values():
        *earlier, (_, reward, terminated, _, info) = run_expert(env, episode)
        assert all(step[1] == 0 and step[0] in info["skills"] for step in earlier)
        assert REPLICA_CAVEAT in info["caveats"] and reward == info["success"]
        if info["success"] and terminated:
            solved_types.add(episode.trajectory.task_type)
    assert solved_types == set(TASK_TYPES)


def test_episode_ends_at_eb_alfreds_limits(env):
    _, info = env.reset(seed=0)
    valid_index = info["skills"].index(next(text for text in info["admissible_skills"] if "find" in text))
    assert [env.step(valid_index)[2:4] for _ in range(30)] == [(False, False)] * 29 + [(False, True)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("done")
    env.reset(seed=0)
    assert [env.step(action)[2] for action in [valid_index, "fly"] * 10] == [False] * 19 + [True]
    env.reset(seed=0)
    with pytest.raises(UserError, match="action is None"):
        env.step(None)
    assert env.step("done")[1:3] == (0, True)


def test_eb_alfred_split_file_supplies_the_instruction(small_sample, small_corpus):
    directory = small_corpus.trajectories["valid_seen"][2].directory.relative_to(small_sample / "valid_seen")
    entry = {"task": str(directory), "repeat_idx": 0, "instruction": "Räume {0} auf."}
    Path("splits.json").write_text(json.dumps({"base": [], "common_sense": [entry]}))
    with SkillEnv(small_sample, splits="splits.json", split="common_sense") as env:
        observation, info = env.reset()
    assert (info["instruction"], observation["frame"].shape) == ("Räume {0} auf.", (500, 500, 3))


def test_gymnasium_checker_passes(small_sample):
    with gymnasium.make("alfred_ext:AlfredSkills-v0", data=small_sample, frame_size=16) as env:
        check_env(env.unwrapped)
    with pytest.raises(UserError, match="max_steps is 0"):
        SkillEnv(small_sample, max_steps=0)


def test_thor_client_gives_the_same_feedback(env, small_sample, thor_client):
    with SkillEnv(small_sample, world=WorldSettings(world="thor", player="stand-in"), frame_size=8) as other:
        assert run_expert(other, 0) == run_expert(env, 0)


def test_alfreds_plans_succeed(real_data):
    with SkillEnv(real_data / "json_2.1.0", room_geometry="box", frame_size=None) as env:
        assert np.mean([run_expert(env, episode)[-1][-1]["success"] for episode in env.episodes[::41]]) >= 0.9
