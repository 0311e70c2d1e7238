"""Read a rollout run for its report: scores, failure causes, and each episode's trace on its floor plan."""

import base64
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from boltons.iterutils import bucketize
from msgspec.structs import replace

from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import check_fingerprint
from alfred_ext.core.run_directory import METRICS_FILE, read_metrics
from alfred_ext.data.actions import ACTIONS, STOP
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.report.page import encode_data_url
from alfred_ext.report.scored_run import (
    Ratio,
    ScoredEpisode,
    ScoredRun,
    Scores,
    build_score_row,
    require_data_directory,
)
from alfred_ext.rollout.failure_analysis import CAUSES, diagnose_failure
from alfred_ext.rollout.fingerprints import fingerprint_format_1_jobs, fingerprint_jobs
from alfred_ext.rollout.floor_plan import FloorPlan, create_floor_plan
from alfred_ext.rollout.jobs import Job, list_jobs
from alfred_ext.rollout.metrics import build_subgoal_entry, build_task_entry
from alfred_ext.rollout.result_store import ResultStore
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.rollout.trace import AgentPose, TracedRecord, compute_expert_path
from alfred_ext.worlds import get_world_spec, open_world
from alfred_ext.worlds.alfred_env import MAX_FAILURES
from alfred_ext.worlds.layouts import find_layouts
from alfred_ext.worlds.settings import REPLICA

_ACTION_NAMES = (*ACTIONS, STOP, "no such action")
_ACTION_IDS = {name: index for index, name in enumerate(_ACTION_NAMES)}


def read_rollouts(
    run_directory: Path, data: Path | None, splits: Path | None, split: Sequence[str]
) -> ScoredRun:
    """Read a finished `rollout` run. `data` and `splits` override the paths that it recorded."""
    store = ResultStore(run_directory)
    settings = store.manifest.rollout
    if settings.leaderboard:
        raise UserError(f"--run {run_directory} is a leaderboard run, which has no scores")
    if missing_splits := set(split) - set(settings.split):
        raise UserError(
            f"--split {min(missing_splits)} has no rollouts in {run_directory}, "
            f"expected one of {', '.join(settings.split)}"
        )
    data = require_data_directory(run_directory, data or settings.data)
    settings = replace(settings, data=data, splits=splits or settings.splits)
    if not (settings.layouts and settings.layouts.is_dir()):
        settings = replace(settings, layouts=find_layouts(data.resolve(), required=False))
    jobs = list_jobs(settings)
    check_fingerprint(
        run_directory,
        store.manifest.fingerprint,
        fingerprint_jobs(jobs) | fingerprint_format_1_jobs(jobs),
        f"{data} does not have the episodes of this run; pass --data with the run's data",
    )
    if not ((run_directory / METRICS_FILE).exists() and all(map(store.has_record, jobs))):
        raise UserError(f"--run {run_directory} is not finished; repeat its `alfred-ext rollout` command")
    get_floor_plan = cache(partial(_load_scene_plan, settings, data))
    episodes = [
        _score_episode(job, store.read_record(job), store.read_views(job), get_floor_plan)
        for job in jobs
        if not split or job.split in split
    ]
    scenes = dict.fromkeys(
        paths["scene"] for scored_episode in episodes if (paths := scored_episode.outcome["paths"])
    )
    plan_images = {
        scene: encode_data_url(floor_plan.background)
        for scene in scenes
        if (floor_plan := get_floor_plan(scene))
    }
    return ScoredRun(
        run_directory,
        "subgoal rollouts" if settings.subgoals else "task rollouts",
        read_metrics(run_directory).get("caveats", []),
        episodes,
        _build_tables,
        {"actions": _ACTION_NAMES, "floorPlans": plan_images, "causes": CAUSES},
    )


def _build_tables(episodes: Sequence[ScoredEpisode]) -> dict[str, Any]:
    groups = [
        *sorted(bucketize(episodes, lambda scored_episode: scored_episode.outcome["type"]).items()),
        ("all", episodes),
    ]
    failures = [scored_episode.outcome for scored_episode in episodes if scored_episode.outcome["cause"]]
    return {
        "by_type": [
            build_score_row(name, [scored_episode.scores for scored_episode in group])
            for name, group in groups
        ],
        "causes": Counter(outcome["cause"] for outcome in failures).most_common(),
        "failure_count": len(failures),
        "milestone_counts": Counter(
            (outcome["cause"], milestone[0])
            for outcome in failures
            if (milestone := outcome["missedMilestone"])
        ),
    }


def _load_scene_plan(settings: RolloutSettings, data: Path, scene_number: int) -> FloorPlan | None:
    world_type = get_world_spec(settings.simulator, data)
    if not world_type.is_in_process:
        return create_floor_plan(None, scene_number, settings.layouts, FRAME_SIZE)
    # Both geometries have the same floor plans, and the box geometry requires no scene cache.
    with open_world((REPLICA if world_type.room_geometry else world_type).create_settings()) as world:
        try:
            world.reset(f"FloorPlan{scene_number}")
        except UserError:  # `world` lacks the scene, which its episode records already report.
            return None
        return create_floor_plan(world, scene_number, None, FRAME_SIZE)


def _serialize_views(views: list[bytes | None]) -> dict[str, Any]:
    """Store each distinct image once. `indices` has an index into `images` for each step."""
    indices_by_image = {image: index for index, image in enumerate(dict.fromkeys(views))}
    return {
        "images": [image and base64.b64encode(image).decode() for image in indices_by_image],
        "indices": [indices_by_image[image] for image in views],
    }


def _project_path(floor_plan: FloorPlan, poses: Sequence[AgentPose]) -> list[int]:
    """Return the pixel coordinates `x, y, x, y, ...` of `poses`, without consecutive duplicates."""
    points = [point for point, _ in groupby((pose.x, pose.z) for pose in poses)]
    return [round(value) for point in floor_plan.to_pixels(points) for value in point] if points else []


def _score_episode(
    job: Job,
    record: TracedRecord,
    views: list[bytes | None] | None,
    get_floor_plan: Callable[[int], FloorPlan | None],
) -> ScoredEpisode:
    trajectory = job.episode.trajectory
    details = trajectory.read_details()
    expert_poses, type_name = compute_expert_path(details), trajectory.task_type
    if job.subgoal is not None:
        subgoal = trajectory.planned_subgoals[job.subgoal]
        expert_poses, type_name = expert_poses[subgoal.start : subgoal.end + 1], subgoal.type
    diagnosis = None if record.success or job.subgoal is not None else diagnose_failure(trajectory, record)
    milestone = diagnosis and diagnosis.missed
    agent_poses = [expert_poses[0], *(step.pose for step in record.trace or [])]
    floor_plan = get_floor_plan(details.scene.scene_num)
    paths = floor_plan and {
        "scene": details.scene.scene_num,
        "agent": _project_path(floor_plan, agent_poses),
        "expert": _project_path(floor_plan, expert_poses),
        "milestone": _project_path(floor_plan, [milestone.pose] if milestone else []),
        "finalYaw": agent_poses[-1].yaw,
        "initialYaw": agent_poses[0].yaw,
        # The page derives each step's pose from these, which take far less space than the poses.
        "moveSteps": [
            index
            for index, (before, after) in enumerate(pairwise(agent_poses))
            if before.compute_distance(after)
        ],
        "yaws": {
            index: after.yaw
            for index, (before, after) in enumerate(pairwise(agent_poses))
            if before.yaw != after.yaw
        },
    }
    outcome = {
        "type": type_name,
        "success": record.success,
        "conditions": None if job.subgoal is not None else (record.conditions_met, record.num_conditions),
        "termination": _describe_termination(record),
        "cause": diagnosis and diagnosis.cause,
        "missedMilestone": milestone and (milestone.action, milestone.target),
        "mistakeIndex": diagnosis and diagnosis.step,
        "paths": paths,
        "views": views and _serialize_views(views),
        **_serialize_trace(record),
    }
    return ScoredEpisode(job.split, job.episode, _build_scores(job, record), outcome, job.subgoal)


def _describe_termination(record: TracedRecord) -> str:
    if record.error:
        return f"The episode ended in an error: {record.error}"
    action_count = record.steps if record.trace is None else len(record.trace)
    summary = f"{action_count} action{'s' * (action_count != 1)}, of which {record.failed_actions} failed"
    if not record.trace:
        return f"The agent took {summary}. No trace was recorded."
    if record.trace[-1].action == STOP:
        return f"The agent stopped after {summary}."
    if record.failed_actions == MAX_FAILURES:
        return f"The agent reached the failure limit after {summary}."
    return f"The agent took {summary}." if record.success else f"The agent reached the limit of {summary}."


def _serialize_trace(record: TracedRecord) -> dict[str, Any]:
    """Encode the trace by column, sparsely where possible, because a page may contain a million steps."""
    trace = record.trace or []
    phrase_spans, start = [], 0
    for phrase_index, steps in groupby(step.phrase for step in trace):
        end = start + len(list(steps))
        phrase_spans += [] if phrase_index is None else [(phrase_index, start, end)]
        start = end
    monitors = {
        "sub-task": [step.subtask_progress for step in trace],
        "time": [step.time_progress for step in trace],
    }
    return {
        "actions": [_ACTION_IDS.get(step.action, len(_ACTION_NAMES) - 1) for step in trace],
        "objects": {index: step.target for index, step in enumerate(trace) if step.target},
        "errors": {index: step.error for index, step in enumerate(trace) if step.error},
        "phrases": record.phrases,
        "phraseSpans": phrase_spans,
        "monitors": {
            label: [round(100 * (value or 0)) for value in values]
            for label, values in monitors.items()
            if any(value is not None for value in values)
        },
    }


def _build_scores(job: Job, record: TracedRecord) -> Scores:
    if job.subgoal is not None:
        entry = build_subgoal_entry(job, record)
        weighted_success = Ratio(
            entry["subgoal_path_len_weighted_success_spl"], entry["subgoal_path_len_weight"]
        )
        return {
            "subgoal_success_rate": Ratio(record.success, 1),
            "path_weighted_subgoal_success_rate": weighted_success,
        }
    entry = build_task_entry(job, record)
    weight = entry["path_len_weight"]
    return {
        "success_rate": Ratio(record.success, 1),
        "goal_condition_success_rate": Ratio(record.conditions_met, record.num_conditions),
        "path_weighted_success_rate": Ratio(entry["path_len_weighted_success_spl"], weight),
        "path_weighted_goal_condition_success_rate": Ratio(
            entry["path_len_weighted_goal_condition_spl"], weight
        ),
    }
