"""Scoring: the content of ALFRED's official result files, and the percentages in `metrics.json`."""

from collections.abc import Sequence
from typing import Any

from alfred_ext.data.layout import TEST_SPLITS
from alfred_ext.data.splits import encode_file_name, get_metrics_key
from alfred_ext.rollout.caveats import MOCK_PLAYER_CAVEAT, is_leaderboard_dry_run, list_run_caveats
from alfred_ext.rollout.failure_analysis import count_causes
from alfred_ext.rollout.jobs import Job
from alfred_ext.rollout.result_store import PolicyMetadata
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.rollout.trace import TracedRecord
from alfred_ext.worlds import get_world_spec
from alfred_ext.worlds.alfred_env import Record
from alfred_ext.worlds.goals import TASK_TYPES
from alfred_ext.worlds.rewards import SUBGOAL_TYPES
from alfred_ext.worlds.settings import MOCK_PLAYER

JobRecords = Sequence[tuple[Job, TracedRecord]]
Json = dict[str, Any]

_GOTO_RULE = "fewer than 3 actions from the expert's end pose (the rule of December 2020)"


def score_run(
    settings: RolloutSettings, records: JobRecords, policy_metadata: PolicyMetadata
) -> tuple[Json, dict[str, Json]]:
    """Return the metrics, and the content of each official file by its file name stem."""
    assert settings.data
    metrics: Json = {}
    caveats = list_run_caveats(settings, policy_metadata.caveats, [record for _, record in records])
    # A dry run's file name must not match a glob pattern for submissions.
    dump_stem = "rehearsal_not_for_submission" if is_leaderboard_dry_run(settings) else "tests_actseqs_dump"
    files = {dump_stem: _build_leaderboard_dump(records)} if settings.leaderboard else {}
    for split in settings.split:
        split_records = [(job, record) for job, record in records if job.split == split]
        if settings.leaderboard:
            scores: Json = {"episodes": len(split_records)}
        else:
            subgoal_types = settings.subgoals
            content, scores = (
                _score_subgoals(split_records, subgoal_types)
                if subgoal_types
                else _score_tasks(split_records)
            )
            stem = f"{'subgoal' if subgoal_types else 'task'}_results_{encode_file_name(split)}"
            files[stem] = content | ({"caveats": caveats} if caveats else {})
        error_count = sum(record.error is not None for _, record in split_records)
        metrics[get_metrics_key(split)] = scores | {"errors": error_count}
    return metrics | {
        "world": settings.simulator.world,
        "room_geometry": get_world_spec(settings.simulator, settings.data).room_geometry,
        "alignment": policy_metadata.alignment,
        "caveats": caveats + [MOCK_PLAYER_CAVEAT] * (settings.simulator.player == MOCK_PLAYER),
    }, files


def _build_leaderboard_dump(records: JobRecords) -> Json:
    dump: Json = {split: [] for split in TEST_SPLITS}
    for job, record in records:
        dump.setdefault(job.split, []).append({job.episode.trajectory.task_id: record.actions})
    return dump


def _build_common_entry(job: Job, record: Record) -> Json:
    trajectory = job.episode.trajectory
    return {
        "trial": trajectory.task_id,
        "type": trajectory.task_type,
        "repeat_idx": job.episode.repeat_idx,
        "reward": record.reward,
    } | ({"error": record.error} if record.error else {})


def _compute_path_efficiency(expert_step_count: int, record: Record) -> float:
    return min(1.0, expert_step_count / max(record.steps, 1))


def build_task_entry(job: Job, record: Record) -> Json:
    path_length = len(job.episode.trajectory.actions)
    met_fraction = record.conditions_met / record.num_conditions
    efficiency = _compute_path_efficiency(path_length, record)
    return _build_common_entry(job, record) | {
        "goal_instr": job.episode.annotation.goal,
        "completed_goal_conditions": record.conditions_met,
        "total_goal_conditions": record.num_conditions,
        "goal_condition_success": met_fraction,
        "success_spl": record.success * efficiency,
        "goal_condition_spl": met_fraction * efficiency,
        "path_len_weighted_success_spl": record.success * efficiency * path_length,
        "path_len_weighted_goal_condition_spl": met_fraction * efficiency * path_length,
        "path_len_weight": path_length,
    }


def _score_tasks(records: JobRecords) -> tuple[Json, Json]:
    """Return the official file's content and the metrics of one split."""
    entries = [(build_task_entry(job, record), record.success) for job, record in records]
    totals: Json = {name: {} for name in TASK_TYPES}
    scores = {}
    for name in ("all", *TASK_TYPES):
        if group := [(entry, success) for entry, success in entries if name in ("all", entry["type"])]:
            totals[name], scores[name] = _aggregate_tasks(group)
    content = {
        "successes": [entry for entry, success in entries if success],
        "failures": [entry for entry, success in entries if not success],
        "results": totals,
    }
    causes = count_causes((job.episode.trajectory, record) for job, record in records)
    return content, scores.pop("all") | {"by_type": scores, "failures_by_cause": causes}


def _aggregate_tasks(entries: Sequence[tuple[Json, bool]]) -> tuple[Json, Json]:
    """Return the official totals and the percentages of (entry, success) pairs."""

    def sum_field(key: str) -> Any:
        return sum(entry[key] for entry, _ in entries)

    success_count, path_length = sum(success for _, success in entries), sum_field("path_len_weight")
    met_count, condition_count = sum_field("completed_goal_conditions"), sum_field("total_goal_conditions")
    success_rate, condition_rate = success_count / len(entries), met_count / condition_count
    weighted_success_rate = sum_field("path_len_weighted_success_spl") / path_length
    weighted_condition_rate = sum_field("path_len_weighted_goal_condition_spl") / path_length
    totals = {
        "success": {"num_successes": success_count, "num_evals": len(entries), "success_rate": success_rate},
        "goal_condition_success": {
            "completed_goal_conditions": met_count,
            "total_goal_conditions": condition_count,
            "goal_condition_success_rate": condition_rate,
        },
        "path_length_weighted_success_rate": weighted_success_rate,
        "path_length_weighted_goal_condition_success_rate": weighted_condition_rate,
    }
    return totals, {
        "success_rate": 100 * success_rate,
        "goal_condition_success_rate": 100 * condition_rate,
        "path_weighted_success_rate": 100 * weighted_success_rate,
        "path_weighted_goal_condition_success_rate": 100 * weighted_condition_rate,
        "episodes": len(entries),
    }


def build_subgoal_entry(job: Job, record: Record) -> Json:
    assert job.subgoal is not None
    subgoal, steps = job.episode.trajectory.planned_subgoals[job.subgoal], job.episode.annotation.steps
    path_length = subgoal.end - subgoal.start
    spl = record.success * _compute_path_efficiency(path_length, record)
    return _build_common_entry(job, record) | {
        "subgoal_idx": job.subgoal,
        "subgoal_type": subgoal.type,
        # A few plans end with two slice subgoals under one instruction.
        "subgoal_instr": steps[min(job.subgoal, len(steps) - 1)],
        "subgoal_success_spl": spl,
        "subgoal_path_len_weighted_success_spl": spl * path_length,
        "subgoal_path_len_weight": float(path_length),
    }


def _score_subgoals(records: JobRecords, subgoal_types: Sequence[str]) -> tuple[Json, Json]:
    """Return the official file's content and the metrics of one split."""
    successes: dict[str, list[Json]] = {name: [] for name in subgoal_types}
    failures: dict[str, list[Json]] = {name: [] for name in subgoal_types}
    for job, record in records:
        entry = build_subgoal_entry(job, record)
        (successes if record.success else failures)[entry["subgoal_type"]].append(entry)

    def aggregate_types(*names: str) -> Json:
        successful_entries = [entry for name in names for entry in successes.get(name, [])]
        entries = successful_entries + [entry for name in names for entry in failures.get(name, [])]
        path_length = sum(entry["subgoal_path_len_weight"] for entry in entries)
        return {
            "sr": len(successful_entries) / max(len(entries), 1),
            "successes": len(successful_entries),
            "evals": len(entries),
            "sr_plw": sum(entry["subgoal_path_len_weighted_success_spl"] for entry in successful_entries)
            / max(path_length, 1),
        }

    totals = {name: aggregate_types(name) for name in SUBGOAL_TYPES}
    scores_by_type = {name: _to_percentages(row) for name, row in totals.items() if row["evals"]}
    scores = _to_percentages(aggregate_types(*subgoal_types)) | {
        "by_type": scores_by_type,
        "goto_rule": _GOTO_RULE,
    }
    return {"successes": successes, "failures": failures, "results": totals}, scores


def _to_percentages(totals: Json) -> Json:
    return {
        "subgoal_success_rate": 100 * totals["sr"],
        "path_weighted_subgoal_success_rate": 100 * totals["sr_plw"],
        "subgoals": totals["evals"],
    }
