import subprocess
import sys
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.data.masks import decode_mask
from alfred_ext.worlds.contract import Decision, Sensors
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.event import ReplicaEvent
from alfred_ext.worlds.simulation import Simulation
from alfred_ext.worlds.spaces import ACTION_NAMES, NO_ACTION
from tests.world_fixtures import SAMPLE_CAVEATS

SEMANTIC_SENSORS = Sensors(frame=False, semantic_size=20)


@pytest.fixture
def make_env(small_sample):
    return lambda **options: gymnasium.make("alfred_ext:Alfred-v0", data=str(small_sample), **options)


def iterate_expert_actions(episode):
    for low_action in episode.trajectory.read_details().plan.low_actions:
        runs = low_action.discrete_action.args.mask
        yield {
            "action": ACTION_NAMES.index(low_action.discrete_action.action),
            "mask": runs and decode_mask(runs),
        }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options", [{}, {"sensors": SEMANTIC_SENSORS}, {"split": "tests_seen", "world": "replica"}]
)
def test_gymnasium_env_checker_passes(make_env, options):
    check_env(make_env(**options).unwrapped)


def test_package_import_registers_the_env_without_torch_or_numba():
    program = (
        "import sys, alfred_ext, gymnasium\n"
        "assert gymnasium.spec('Alfred-v0') and not {'torch', 'numba'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_info_has_the_instruction_at_reset_and_the_score_at_termination(make_env):
    env = make_env()
    episode = env.unwrapped.episodes[3]
    observation, info = env.reset(options={"episode": 3})
    assert set(observation) == {"frame", "previous_action", "instruction", "goal_words"}
    assert observation["previous_action"] == NO_ACTION
    assert info == {
        "episode_id": episode.id,
        "instruction": episode.annotation,
        "caveats": SAMPLE_CAVEATS,
        "watching": False,
    }
    for action in iterate_expert_actions(episode):
        assert env.step(action)[2:] == (False, False, {"watching": False, "error": ""})
    observation, _, terminated, truncated, info = env.step(Decision(STOP))
    assert (observation["previous_action"], terminated, truncated, info["success"]) == (
        ACTION_NAMES.index(STOP),
        True,
        False,
        True,
    )
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(Decision(STOP))


def test_max_steps_truncates_the_episode(make_env):
    env = make_env(max_steps=2)
    env.reset(seed=0)
    assert [env.step({"action": 1})[2:4] for _ in range(2)] == [(False, False), (False, True)]


def has_unique_targets(trajectory):
    """Return whether it opens a door, and its room has one object of each class that it uses."""
    world = Replica()
    Simulation(world, trajectory.read_details().scene)
    counts = Counter(entity.type for entity in world.objects)
    return "OpenObject" in trajectory.actions and all(
        counts[name] == 1 for name in trajectory.objects if name
    )


def test_class_targets_complete_a_task_without_rendering_rgb(make_env, monkeypatch):
    monkeypatch.setattr(ReplicaEvent, "render_color", lambda *_: pytest.fail("an RGB frame was rendered"))
    env = make_env(sensors=Sensors(frame=False, semantic_size=100), split="train")
    episode = next(episode for episode in env.unwrapped.episodes if has_unique_targets(episode.trajectory))
    observation, _ = env.reset(options={"episode": episode})
    for action, target in zip(episode.trajectory.actions, episode.trajectory.objects, strict=True):
        if target:
            assert 0.1 < observation["depth"][observation["classes"] == CLASS_IDS[target]].min() < 2.5
        observation, *_, info = env.step(Decision(action, target_class=target or None))
        assert not info["error"]
    info = env.step(Decision(STOP))[-1]
    assert info["success"]
    assert "true classes and depth" in info["caveats"]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (Decision("PickupObject", target_class="Unicorn"), "Unicorn"),
        (Decision("PickupObject", target_class=-1), "not in"),
        (Decision("PickupObject", np.ones((300, 300), bool), "Mug"), "both"),
        ({"action": -1}, "from 0 to 12"),
    ],
)
def test_malformed_decisions_are_rejected(make_env, action, message):
    env = make_env().unwrapped
    env.reset(seed=0)
    with pytest.raises(UserError, match=message):
        env.step(action)


def test_unknown_world_and_episode_are_rejected(make_env):
    with pytest.raises(UserError, match="world is 'moon'"):
        make_env(world="moon")
    with pytest.raises(UserError, match="episode is 21, expected 0 to 20"):
        make_env().reset(options={"episode": 21})
