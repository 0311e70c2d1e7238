"""Batched policies, their sensors, the episode runner and the `rollout` function."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

import alfred_ext.rollout
from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.rollout import rollout
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Decision, Sensors
from alfred_ext.worlds.episode_runner import run_episodes
from tests.rollout.test_pinned import MODES, NoisyExpert, collect_outcomes, iter_noisy_decisions


class BatchedNoisyExpert:
    sensors = Sensors(frame=False)

    def __init__(self, data):
        self.episodes, self.decisions, self.batch_sizes = NoisyExpert(data).episodes, {}, []

    def start(self, slot, instruction):
        self.decisions[slot] = iter_noisy_decisions(self.episodes[instruction])

    def act(self, slots, observations):
        assert all(set(observation) == {"previous_action"} for observation in observations)
        self.batch_sizes.append(len(slots))
        return [next(self.decisions[slot], Decision(STOP)) for slot in slots]


class PickupPolicy:
    def __init__(self, sensors):
        self.sensors = sensors

    def start(self, slot, instruction):
        pass

    def act(self, slots, observations):
        return [Decision("PickupObject", target_class="Mug") for _ in slots]


@pytest.mark.parametrize("mode", MODES)
def test_batched_episodes_equal_sequential_episodes(small_sample, mode):
    policy = BatchedNoisyExpert(small_sample)
    batched_outcomes = collect_outcomes(small_sample, mode, Path("batched"), policy, limit=9, batch_size=4)
    assert batched_outcomes == collect_outcomes(
        small_sample, mode, Path("sequential"), NoisyExpert(small_sample), limit=9
    )
    assert max(policy.batch_sizes) == 4


def test_run_episodes_returns_records_in_order_for_any_slot_count(small_sample, small_corpus):
    episodes = small_corpus.episodes["train"][:5]

    def collect_records(env_count):
        policy = BatchedNoisyExpert(small_sample)
        with ExitStack() as stack:
            envs = [
                stack.enter_context(AlfredEnv(small_sample, sensors=policy.sensors)) for _ in range(env_count)
            ]
            return run_episodes(envs, policy, episodes)

    records = collect_records(2)
    assert records == collect_records(5)
    assert len({record.steps for record in records}) > 1


def test_run_episodes_propagates_a_policy_error(small_sample, small_corpus):
    policy = PickupPolicy(Sensors(frame=False))
    policy.act = lambda *_: 1 / 0
    with AlfredEnv(small_sample, sensors=policy.sensors) as env, pytest.raises(ZeroDivisionError):
        run_episodes([env], policy, small_corpus.episodes["train"][:1])


def test_single_episode_policy_receives_only_the_annotation(small_sample):
    class RecordingPolicy:
        def reset(self, episode):
            self.received_attributes = vars(episode)

        def act(self, frame, previous_action):
            return Decision(STOP)

    rollout(policy := RecordingPolicy(), data=small_sample, limit=1)
    assert list(policy.received_attributes) == ["annotation"]


@pytest.mark.parametrize(
    ("sensors", "caveat"),
    [(Sensors(semantic_size=8), "true classes and depth"), (Sensors(), "chosen by their true classes")],
)
def test_privileged_policy_gets_a_caveat_and_is_rejected_for_the_leaderboard(small_sample, sensors, caveat):
    rollout(PickupPolicy(sensors), data=small_sample, split="valid_seen", limit=1, out="out")
    for path in (Path("out/metrics.json"), *Path("out").glob("task_results_*")):
        assert caveat in " ".join(json.loads(path.read_text())["caveats"])
    with pytest.raises(UserError, match="leaderboard allows only"):
        rollout(PickupPolicy(sensors), data=small_sample, leaderboard=True, limit=1, out="board")
    assert not list(Path("board").glob("rehearsal*"))


def test_batched_policy_error_aborts_the_run_and_records_no_failure(small_sample):
    policy = PickupPolicy(Sensors(frame=False))
    policy.act = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rollout(policy, data=small_sample, out="out")
    assert not list(Path("out/episodes").glob("*/*.json"))


def test_rollout_function_accepts_the_command_options_as_strings(cli, small_sample):
    cli("rollout", "--expert", "--data", small_sample, "--limit", 2, "--split", "valid_seen", "--out", "a")
    options = {"data": str(small_sample), "limit": 2, "split": "valid_seen", "world": "replica"}
    assert alfred_ext.rollout(expert=True, **options) == json.loads(Path("a/metrics.json").read_text())
    for invalid_options in ({"limit": 0}, {"wrold": "replica"}):
        with pytest.raises(UserError, match=next(iter(invalid_options))):
            rollout(expert=True, **options | invalid_options)
