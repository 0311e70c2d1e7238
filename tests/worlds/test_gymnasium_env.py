"""Gymnasium's vector environments and wrappers, with their defaults, against single environments."""

import copy
import pickle
import shutil
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector.utils import iterate

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.data.schema import Annotation
from alfred_ext.worlds import open_world, resolve_world, spaces
from alfred_ext.worlds.contract import Decision, Sensors
from alfred_ext.worlds.settings import WorldSettings
from tests.world_fixtures import list_expert_decisions

ENV_ID = "alfred_ext:Alfred-v0"
SEMANTIC_SENSORS = Sensors(frame=False, semantic_size=20)
TURN_LEFT = {"action": spaces.ACTION_NAMES.index("RotateLeft_90")}


@pytest.fixture
def make_env(small_sample):
    return lambda **options: gymnasium.make(
        ENV_ID, **{"data": small_sample, "sensors": SEMANTIC_SENSORS} | options
    )


@pytest.fixture
def world(small_sample):
    with open_world(resolve_world(WorldSettings(), small_sample)) as opened_world:
        yield opened_world


def list_decisions(episode):
    return [*list_expert_decisions(episode), Decision(STOP)]


def assert_vector_matches_single_envs(vector_env, envs):
    """The step limit is 3, so the comparison includes automatic resets."""
    vector_env.action_space.seed(0)
    observations, _ = vector_env.reset(seed=5)
    expected = [(env.reset(seed=5 + index)[0], 0, False, False) for index, env in enumerate(envs)]
    assert data_equivalence(
        list(iterate(vector_env.observation_space, observations)), [row[0] for row in expected]
    )
    for _ in range(9):
        actions = vector_env.action_space.sample()
        expected = [
            (env.reset()[0], 0, False, False) if any(row[2:]) else env.step(action)[:4]
            for env, row, action in zip(
                envs, expected, iterate(vector_env.action_space, actions), strict=True
            )
        ]
        observations, *outcomes, _ = vector_env.step(actions)
        for index, observation in enumerate(iterate(vector_env.observation_space, observations)):
            assert data_equivalence(observation, expected[index][0], exact=True)
            assert tuple(values[index] for values in outcomes) == expected[index][1:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("action_format", ["point", "class", "dict"])
def test_every_action_format_passes_the_checker(make_env, action_format):
    check_env(make_env(action_format=action_format).unwrapped)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_environments_match_single_environments(make_env, small_sample, mode):
    vector_env = gymnasium.make_vec(ENV_ID, 2, mode, data=small_sample, sensors=SEMANTIC_SENSORS, max_steps=3)
    with closing(vector_env):
        assert_vector_matches_single_envs(vector_env, [make_env(max_steps=3) for _ in range(2)])


def test_vector_does_not_share_a_world_object(make_env, small_sample, world):
    envs = [make_env(max_steps=3, world=copy.deepcopy(world)) for _ in range(2)]
    vector_env = gymnasium.make_vec(
        ENV_ID, 2, data=small_sample, sensors=SEMANTIC_SENSORS, max_steps=3, world=world
    )
    assert_vector_matches_single_envs(vector_env, envs)


def test_uncopyable_world_is_exclusive_to_one_environment(make_env, world):
    world.lock = threading.Lock()
    first_env = make_env(world=world)
    with pytest.raises(UserError, match="another open environment uses this"):
        make_env(world=world)
    first_env.close()
    assert make_env(world=world).unwrapped.alfred_env.world is world


@pytest.mark.parametrize(
    "wrap_env",
    [
        lambda env: wrappers.FrameStackObservation(env, 2, padding_type="zero"),
        lambda env: wrappers.DelayObservation(env, 1),
        lambda env: wrappers.FilterObservation(env, ["goal_words", "depth"]),
        lambda env: wrappers.AddRenderObservation(env, render_only=False),
        wrappers.TimeAwareObservation,
        wrappers.FlattenObservation,
        wrappers.RecordEpisodeStatistics,
        wrappers.NormalizeReward,
        wrappers.Autoreset,
    ],
)
def test_wrapped_observations_are_in_the_wrapped_space(make_env, wrap_env):
    env = wrap_env(make_env(max_steps=2, render_mode="rgb_array"))
    observations = [env.reset(seed=0)[0], *(env.step(np.array([1, 0, 0]))[0] for _ in range(2))]
    assert all(observation in env.observation_space for observation in observations)


def test_frame_stack_has_the_latest_observations(make_env):
    unwrapped_env, stacked_env = make_env(), wrappers.FrameStackObservation(make_env(), 3)
    reset_result, _ = unwrapped_env.reset(seed=0), stacked_env.reset(seed=0)
    second_observation, stacked_observation = unwrapped_env.step(TURN_LEFT)[0], stacked_env.step(TURN_LEFT)[0]
    assert stacked_observation["previous_action"].tolist() == [
        spaces.NO_ACTION,
        spaces.NO_ACTION,
        TURN_LEFT["action"],
    ]
    assert np.array_equal(
        stacked_observation["depth"],
        [reset_result[0]["depth"], reset_result[0]["depth"], second_observation["depth"]],
    )


def test_default_spaces_are_box_and_discrete(make_env):
    env = make_env(sensors=Sensors())
    assert type(env.action_space) is gymnasium.spaces.MultiDiscrete
    assert set(map(type, env.observation_space.values())) == {gymnasium.spaces.Box, gymnasium.spaces.Discrete}


def test_every_observation_encodes_the_instruction(make_env):
    env = make_env()
    for index in (0, 5):
        observation, info = env.reset(options={"episode": index})
        assert spaces.decode_instruction(observation["instruction"]) == info["instruction"]
        observation["instruction"][:] = 0
        assert spaces.decode_instruction(env.step(TURN_LEFT)[0]["instruction"]) == info["instruction"]
    with pytest.raises(UserError, match="more than instruction_size=8"):
        make_env(instruction_size=8).reset()


def test_goal_words_ignore_case_and_steps_and_unicode_round_trips():
    instructions = [
        Annotation("Äpfel kühlen", ("冷蔵庫へ",)),
        Annotation("kühlen, äpfel", ()),
        Annotation("Go", ()),
    ]
    first_encoding, reordered_encoding, other_encoding = (
        spaces.encode_instruction(instruction, 64) for instruction in instructions
    )
    assert spaces.decode_instruction(first_encoding["instruction"]) == instructions[0]
    assert np.array_equal(first_encoding["goal_words"], reordered_encoding["goal_words"])
    assert (
        first_encoding["goal_words"].sum(),
        first_encoding["goal_words"] @ other_encoding["goal_words"],
    ) == (2, 0)


@pytest.mark.parametrize("action_format", ["point", "class"])
def test_array_actions_pick_up_their_target(make_env, action_format):
    env = make_env(action_format=action_format)
    episode = env.unwrapped.episodes[0]
    env.reset(options={"episode": episode})
    index, decisions = episode.trajectory.actions.index("PickupObject"), list_decisions(episode)
    for decision in decisions[:index]:
        env.step(decision)
    pixels, name = np.argwhere(decisions[index].mask), episode.trajectory.objects[index]
    target = pixels[len(pixels) // 2] if action_format == "point" else [CLASS_IDS[name]]
    assert not env.step(np.array([spaces.ACTION_NAMES.index("PickupObject"), *target]))[-1]["error"]
    (held_item,) = env.unwrapped.alfred_env.simulation.metadata["inventoryObjects"]
    assert held_item["objectType"] == name


@pytest.mark.parametrize(
    "action", ["RotateLeft_90", 1, [1, 0], [5, 300, 0], [1.5, 0, 0], {"action": 5, "class": 3}]
)
def test_action_outside_the_space_is_rejected(make_env, action):
    env = make_env().unwrapped
    env.reset(seed=0)
    with pytest.raises(UserError, match="action"):
        env.step(action)


@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("player", [None, "stand-in"])
def test_copy_continues_the_episode_independently(make_env, copy_env, player, request):
    if player:
        request.getfixturevalue("thor_client")
    with make_env(world=WorldSettings(player=player)) as original_env:
        original_env.reset(options={"episode": 0})
        decisions = list_decisions(original_env.unwrapped.episodes[0])
        middle_index = len(decisions) // 2
        for decision in decisions[:middle_index]:
            original_env.step(decision)
        with copy_env(original_env) as copied_env:
            copy_results = [copied_env.step(decision) for decision in decisions[middle_index:]]
        original_results = [original_env.step(decision) for decision in decisions[middle_index:]]
    assert data_equivalence(copy_results, original_results, exact=True)
    assert copy_results[-1][-1]["success"]


def test_goal_is_rewarded_without_floor_layouts(make_env, small_sample):
    shutil.copytree(small_sample / "valid_seen", "data/valid_seen")
    for path in small_sample.glob("*.json"):
        shutil.copy(path, "data")
    env = make_env(data="data")
    _, info = env.reset(options={"episode": 0})
    rewards = [env.step(decision)[1] for decision in list_decisions(env.unwrapped.episodes[0])]
    assert [reward for reward in rewards if reward] == [5]
    assert "no floor layouts" in info["caveats"][-1]
