import json
import shutil
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.data.corpus import read_corpus
from alfred_ext.rollout import RolloutSettings, run_rollouts
from alfred_ext.rollout.jobs import interleave_episodes
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.episode_runner import iter_expert_decisions
from alfred_ext.worlds.goals import TASK_TYPES, Goal
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.rewards import SUBGOAL_TYPES
from alfred_ext.worlds.simulation import Simulation
from tests.world_fixtures import SAMPLE_CAVEATS

TURN, FAILING_PICKUP = Decision("RotateLeft_90"), Decision("PickupObject")


class ScriptedPolicy:
    """Emits the decisions that `script(episode, expert_decisions)` returns, and then the stop action."""

    episodes = None

    def __init__(self, script):
        self._script, self.previous_actions = script, []

    def reset(self, episode):
        full_episode = self.episodes[episode.annotation]
        expert_decisions = (
            iter_expert_decisions(full_episode.trajectory.read_details().plan, episode.annotation)
            if full_episode
            else ()
        )
        self._decisions = iter(self._script(full_episode, expert_decisions))
        self.previous_actions.append([])

    def act(self, frame, previous_action):
        self.previous_actions[-1].append(previous_action)
        return next(self._decisions, Decision(STOP))


@pytest.fixture(autouse=True)
def _episodes_by_annotation(small_corpus):
    episodes = {episode.annotation: episode for episode in chain(*small_corpus.episodes.values())}
    ScriptedPolicy.episodes = defaultdict(lambda: None, episodes)


@pytest.fixture
def run_script(small_sample):
    def run_scripted_policy(script, **options):
        options = {"data": small_sample, "split": ("valid_seen",), "limit": 7} | options
        policy = script if isinstance(script, ScriptedPolicy) else ScriptedPolicy(script)
        return run_rollouts(RolloutSettings(**options), Path("out"), policy)

    return run_scripted_policy


def read_result(pattern):
    (path,) = Path("out").glob(pattern)
    return json.loads(path.read_text())


def test_expert_scores_100_percent_and_files_have_the_official_keys(cli, small_sample):
    output = cli("rollout", "--expert", "--data", small_sample, "--out", "out")
    assert "Note: generated sample, not ALFRED" in output
    metrics, results = read_result("metrics.json"), read_result("task_results_valid_unseen_*.json")
    assert "generated sample, not ALFRED" in metrics["caveats"]
    for split in ("valid_seen", "valid_unseen"):
        assert [value for key, value in metrics[split].items() if key.endswith("rate")] == [100] * 4
        assert (metrics[split]["episodes"], metrics[split]["errors"]) == (21, 0)
    assert set(results["results"]) == {"all", *TASK_TYPES}
    assert results["results"]["all"]["success"] == {"num_successes": 21, "num_evals": 21, "success_rate": 1}
    assert set(results["successes"][0]) == {
        *("trial", "type", "repeat_idx", "goal_instr", "completed_goal_conditions", "total_goal_conditions"),
        *("goal_condition_success", "success_spl", "goal_condition_spl", "path_len_weight", "reward"),
        *("path_len_weighted_success_spl", "path_len_weighted_goal_condition_spl"),
    }


def test_expert_without_its_last_subgoal_always_fails(run_script):
    def truncate_script(episode, expert_decisions):
        return islice(expert_decisions, episode.trajectory.planned_subgoals[-1].start)

    scores = run_script(truncate_script, split=("train",), limit=21)["train"]
    assert (scores["episodes"], scores["success_rate"], scores["errors"]) == (21, 0, 0)
    assert 0 < scores["goal_condition_success_rate"] < 100


def test_detours_and_failed_actions_lower_only_the_weighted_scores(run_script):
    scores = run_script(
        lambda _, expert_decisions: chain([TURN] * 4, [FAILING_PICKUP] * 9, expert_decisions)
    )["valid_seen"]
    lengths = [entry["path_len_weight"] for entry in read_result("task_results_*")["successes"]]
    assert scores["success_rate"] == 100
    assert scores["path_weighted_success_rate"] == pytest.approx(
        100 * sum(length * length / (length + 13) for length in lengths) / sum(lengths)
    )


@pytest.mark.parametrize(
    ("script", "expected_step_count"),
    [
        (lambda _, expert_decisions: chain([FAILING_PICKUP] * 10, expert_decisions), 9),
        (lambda *_: repeat(TURN), 200),
        (lambda *_: [], 0),
    ],
)
def test_failure_limit_step_limit_and_stop_each_end_an_episode(run_script, script, expected_step_count):
    scores = run_script(script, limit=1)["valid_seen"]
    assert (scores["episodes"], scores["success_rate"], scores["errors"]) == (1, 0, 0)
    assert read_result("episodes/valid_seen/*.json")["steps"] == expected_step_count


def test_episode_that_raises_counts_as_a_failure(run_script):
    metrics = run_script(
        lambda episode, expert_decisions: (
            1 / 0 if "heat" in episode.trajectory.task_type else expert_decisions
        )
    )
    assert (metrics["valid_seen"]["episodes"], metrics["valid_seen"]["errors"]) == (7, 1)
    assert metrics["valid_seen"]["success_rate"] == pytest.approx(100 * 6 / 7)
    assert "ZeroDivisionError" in metrics["caveats"][-1]
    assert read_result("task_results_*")["failures"][0]["total_goal_conditions"] >= 3


def test_expert_passes_every_subgoal_type(cli, small_sample):
    command = ("rollout", "--expert", "--data", small_sample, "--out", "out")
    cli(*command, "--subgoals", "--split", "valid_seen", "--limit", 7)
    results = read_result("subgoal_results_valid_seen_*.json")
    assert {name: totals["sr"] for name, totals in results["results"].items()} == dict.fromkeys(
        SUBGOAL_TYPES, 1
    )
    assert read_result("metrics.json")["valid_seen"]["path_weighted_subgoal_success_rate"] == 100


def test_policy_observes_the_expert_prefix_of_a_subgoal(run_script, small_corpus):
    policy = ScriptedPolicy(lambda *_: [])
    scores = run_script(policy, subgoals=("HeatObject",))["valid_seen"]
    (trajectory,) = [item for item in small_corpus.trajectories["valid_seen"] if "heat" in item.task_type]
    (start,) = [subgoal.start for subgoal in trajectory.planned_subgoals if subgoal.type == "HeatObject"]
    assert policy.previous_actions == [[None, *trajectory.actions[:start]]]
    assert (scores["subgoals"], scores["subgoal_success_rate"], scores["errors"]) == (1, 0, 0)
    assert list(read_result("subgoal_results_*")["failures"]) == ["HeatObject"]


def test_the_leaderboard_file_lists_every_test_episode(run_script, small_sample):
    metrics = run_script(
        lambda *_: [Decision("LookUp_15"), FAILING_PICKUP, *[Decision("MoveAhead_25")] * 20],
        leaderboard=True,
        split=(),
        limit=None,
    )
    dump, entries_by_split = (
        read_result("rehearsal_not_for_submission_*.json"),
        json.loads((small_sample / "splits.json").read_text()),
    )
    assert list(dump) == ["tests_seen", "tests_unseen"]
    for split, entries in dump.items():
        assert sorted(chain(*entries)) == sorted(entry["task"] for entry in entries_by_split[split])
        assert metrics[split] == {"episodes": 21, "errors": 0}
        for look_action, *moves in (actions for entry in entries for actions in entry.values()):
            assert look_action == {"action": "LookUp", "forceAction": True}
            assert moves == [{"action": "MoveAhead", "forceAction": True}] * len(moves)
            assert 8 <= len(moves) <= 20  # Excludes the failed pickup and the tenth failure.
        assert min(len(actions) for entry in entries for actions in entry.values()) < 20


def test_replaying_a_leaderboard_file_reaches_the_goals(cli, small_sample, small_corpus):
    command = ("rollout", "--expert", "--data", small_sample, "--out", "out")
    cli(*command, "--leaderboard", "--split", "valid_seen", "--limit", 7)
    actions_by_task = {
        key: value
        for entry in read_result("rehearsal_not_for_submission_*")["valid_seen"]
        for key, value in entry.items()
    }
    for trajectory in small_corpus.trajectories["valid_seen"]:
        details = trajectory.read_details()
        simulation = Simulation(Replica(), details.scene)
        assert all(simulation.replay(action).success for action in actions_by_task[trajectory.task_id])
        assert Goal(trajectory.task_type, details.pddl_params).is_satisfied(
            simulation.metadata, simulation.object_states
        )


def test_interleaving_is_deterministic_and_stratified(small_corpus):
    episodes = small_corpus.episodes["train"]
    ordered_episodes = interleave_episodes(episodes)
    assert ordered_episodes == interleave_episodes(episodes[::-1])
    assert len({episode.trajectory.task_type for episode in ordered_episodes[:7]}) == 7
    assert len({episode.trajectory.task_id for episode in ordered_episodes[:21]}) == 21


def test_an_animation_shows_each_step_and_the_monitors(run_script):
    def add_monitors(_, expert_decisions):
        return (
            replace(decision, subtask_progress=0.5, time_progress=float("nan"))
            for decision in expert_decisions
        )

    run_script(add_monitors, limit=2, animate=1)
    (path,) = Path("out/animations/valid_seen").iterdir()
    with Image.open(path) as animation:
        assert animation.n_frames == read_result(f"episodes/valid_seen/{path.stem}.json")["steps"] + 2
        bar_pixels = [animation.convert("RGB").getpixel((x, 420)) for x in (370, 385)]
        assert animation.info["comment"].startswith("; ".join(SAMPLE_CAVEATS).encode())
    assert bar_pixels[0][0] < 50 < 200 < bar_pixels[1][0]


def test_trained_run_supplies_data_and_caveats_and_changed_weights_are_rejected(
    cli, small_sample, monkeypatch
):
    class Agent(ScriptedPolicy):
        def __init__(self, run_directory, device, resnet, detector, perception):
            super().__init__(lambda _, expert_decisions: expert_decisions)
            self.caveats, self.alignment = [f"on {device}"], {"method": "uniform"}

    monkeypatch.setitem(sys.modules, "alfred_ext.agents.policy", SimpleNamespace(load_agent=Agent))
    Path("run").mkdir()
    Path("run/settings.json").write_text(
        json.dumps({"command": "train", "data": str(small_sample), "splits": None})
    )
    command = ("rollout", "--run", "run", "--limit", 1, "--workers", 1, "--device", "cpu", "--out")
    assert "agent.safetensors" in cli(*command, "out", status=1)
    Path("run/agent.safetensors").write_text("first")
    cli(*command, "out")
    assert "on cpu" in read_result("metrics.json")["caveats"]
    assert read_result("metrics.json")["alignment"] == {"method": "uniform"}
    assert "holds a run of `alfred-ext train`" in cli(*command, "run", status=1)
    Path("run/agent.safetensors").write_text("second")
    assert "other weights" in cli(*command, "out", status=1)


def test_finished_run_is_reused_and_changed_inputs_are_rejected(run_script, small_sample, tmp_path):
    data = tmp_path / "copy é"
    shutil.copytree(small_sample, data, ignore=shutil.ignore_patterns("train", "raw_images", "layouts"))
    first_metrics, second_policy = (
        run_script(lambda _, expert_decisions: expert_decisions, data=data),
        ScriptedPolicy(lambda _, expert_decisions: expert_decisions),
    )
    assert run_script(second_policy, data=data) == first_metrics
    assert second_policy.previous_actions == []
    assert read_result("task_results_*")["successes"][0]["reward"] is None
    with pytest.raises(UserError, match="--max-steps 200, not 5"):
        run_script(lambda _, expert_decisions: expert_decisions, data=data, max_steps=5)
    with pytest.raises(UserError, match="pass their directory as --layouts"):
        run_script(lambda _, expert_decisions: expert_decisions, data=data, subgoals=())
    path = read_corpus(data).trajectories["valid_seen"][0].path
    path.write_text(
        path.read_text().replace("RotateRight_90", "RotateLeft_90").replace("LookDown_15", "LookUp_15")
    )
    with pytest.raises(UserError, match="other demonstrations"):
        run_script(lambda _, expert_decisions: expert_decisions, data=data)


def test_concurrent_runs_with_different_settings_do_not_mix_records(run_script):
    def start_competing_run(_, expert_decisions):
        run_script(lambda *_: [], limit=1)
        return expert_decisions

    with pytest.raises(UserError, match="has replaced the run"):
        run_script(start_competing_run, split=("valid_unseen",))
    assert [path.parent.name for path in Path("out/episodes").glob("*/*.json")] == ["valid_seen"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either --run"),
        ("--expert --run x", "either --run"),
        ("--expert --world thor", "whose object names AI2-THOR does not have"),
        ("--expert --player nowhere", "not an executable"),
        ("--expert --leaderboard", "no demonstrations"),
        ("--run x --split tests_seen", "--leaderboard writes"),
        ("--run x --leaderboard --subgoals", "separate runs"),
        ("--expert --split valid", "no traj_data.json under valid/"),
        ("--expert --subgoals Pickup", "none of GotoLocation"),
        ("--expert --subgoals HeatObject --limit 1", "no HeatObject subgoal"),
        ("--expert --workers 0", "workers"),
        ("--expert --layouts .", "no FloorPlan"),
        ("--expert --world sandbox", "was removed. Leave it out or pass --world replica"),
        ("--expert --data . --world replica --player stand-in", "--player is for --world thor"),
        ("--expert --data missing --world replica", "missing: no such"),
    ],
)
def test_invalid_options_are_rejected_before_anything_is_written(cli, small_sample, arguments, message):
    assert message in cli("rollout", "--data", small_sample, "--out", "out", *arguments.split(), status=1)
    assert not Path("out").exists()
