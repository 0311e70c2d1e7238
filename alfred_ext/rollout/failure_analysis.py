"""Classifies a failed task episode by matching its trace against the demonstration's milestones."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from alfred_ext.data.actions import NAVIGATION, STOP
from alfred_ext.data.schema import TaskTargets
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.rollout.trace import AgentPose, Step, TracedRecord, compute_expert_path
from alfred_ext.worlds.alfred_env import MAX_FAILURES
from alfred_ext.worlds.goals import CLEAN_TASK, COOL_TASK, HEAT_TASK, create_goal

CAUSES = {
    "error": "The policy or the simulator raised an error.",
    "goal_unmet": "The agent reached every milestone, but the goal conditions did not hold at the end.",
    "skipped_step": "The agent skipped this milestone and reached a later one.",
    "wrong_object": "The agent picked up, sliced or switched on an object of another class.",
    "wrong_receptacle": "The agent put the held object in another receptacle.",
    "never_arrived": "The agent moved as often as the expert, but never came within 0.5 m of the milestone.",
    "wandered": "The agent stopped after far more actions than the expert needed for the milestone.",
    "stopped_early": "The agent chose the stop action.",
    "out_of_tries": f"The agent reached the limit of {MAX_FAILURES} failed actions.",
    "out_of_steps": "The agent reached the step limit.",
    "not_recorded": "The record is from version 0.1.0 and has no trace.",
}
_ARRIVAL_RADIUS_METRES = 0.5
_ACTION_BUDGET_FACTOR, _ACTION_BUDGET_MARGIN = 2, 20
"""The cause is `wandered` if the action count for a milestone exceeds `factor * move_count + margin`."""
_PICKUP_ACTION, _PUT_ACTION = "PickupObject", "PutObject"
_MILESTONE_ACTIONS = (_PICKUP_ACTION, _PUT_ACTION, "SliceObject", "ToggleObjectOn")
_APPLIANCES = {CLEAN_TASK: "SinkBasin", HEAT_TASK: "Microwave", COOL_TASK: "Fridge"}


class Milestone(NamedTuple):
    """A pickup, put, slice or toggle-on in the demonstration. Open, close and toggle-off are excluded."""

    action: str
    target: str
    """Empty if any receptacle is accepted, as for the knife after slicing."""
    pose: AgentPose
    move_count: int
    """The expert's navigation actions since the previous milestone."""


class Diagnosis(NamedTuple):
    cause: str
    missed: Milestone | None = None
    """The first milestone that was not reached."""
    step: int | None = None
    """Index into the trace of the wrong interaction, if one is the cause."""


def diagnose_failure(trajectory: Trajectory, record: TracedRecord) -> Diagnosis:
    """Find the cause of a failure. A wrong interaction counts only if no milestone was reached after it."""
    if record.error or record.trace is None:
        return Diagnosis("error" if record.error else "not_recorded")
    details = trajectory.read_details()
    targets, path = create_goal(trajectory, details).targets, compute_expert_path(details)
    remaining_milestones, trace = _list_milestones(trajectory, targets, path), record.trace
    start_index, holds_wrong_object, last_pickup = 0, False, None
    for index, step in enumerate(trace):
        if (
            remaining_milestones
            and _matches_milestone(step, remaining_milestones[0], targets)
            and not (step.action == _PUT_ACTION and holds_wrong_object)
        ):
            last_pickup = remaining_milestones[0] if step.action == _PICKUP_ACTION else last_pickup
            remaining_milestones, start_index = remaining_milestones[1:], index + 1
        if step.action == _PICKUP_ACTION and not step.error:
            holds_wrong_object = not (last_pickup and _matches_milestone(step, last_pickup, targets))
    if not remaining_milestones:
        return Diagnosis("goal_unmet")
    missed_milestone, *later_milestones = remaining_milestones
    for index, step in enumerate(trace[start_index:], start_index):
        if step.action in _MILESTONE_ACTIONS and not step.error:
            if any(
                milestone.target and _matches_milestone(step, milestone, targets)
                for milestone in later_milestones
            ):
                return Diagnosis("skipped_step", missed_milestone, index)
            return Diagnosis(
                "wrong_receptacle" if step.action == _PUT_ACTION else "wrong_object", missed_milestone, index
            )
    move_poses = [step.pose for step in trace[start_index:] if step.action in NAVIGATION and not step.error]
    visited_poses = [trace[start_index - 1].pose if start_index else path[0], *move_poses]
    if len(move_poses) >= missed_milestone.move_count and all(
        pose.compute_distance(missed_milestone.pose) > _ARRIVAL_RADIUS_METRES for pose in visited_poses
    ):
        return Diagnosis("never_arrived", missed_milestone)
    if trace[-1].action == STOP:
        action_count = len(trace) - 1 - start_index
        exceeds_action_budget = (
            action_count > _ACTION_BUDGET_FACTOR * missed_milestone.move_count + _ACTION_BUDGET_MARGIN
        )
        return Diagnosis("wandered" if exceeds_action_budget else "stopped_early", missed_milestone)
    return Diagnosis(
        "out_of_tries" if record.failed_actions == MAX_FAILURES else "out_of_steps", missed_milestone
    )


def count_causes(episodes: Iterable[tuple[Trajectory, TracedRecord]]) -> dict[str, int]:
    counts = Counter(
        diagnose_failure(trajectory, record).cause for trajectory, record in episodes if not record.success
    )
    return {cause: counts[cause] for cause in CAUSES}


def _list_milestones(
    trajectory: Trajectory, targets: TaskTargets, path: Sequence[AgentPose]
) -> list[Milestone]:
    goal_receptacles = (targets.parent_target, targets.mrecep_target, _APPLIANCES.get(trajectory.task_type))
    milestones, move_count, held_class = [], 0, ""
    for action, target, pose in zip(trajectory.actions, trajectory.objects, path, strict=False):
        move_count += action in NAVIGATION
        if action in _MILESTONE_ACTIONS:
            held_class = target if action == _PICKUP_ACTION else held_class
            is_goal_receptacle = not _is_tool(held_class, targets) and any(
                name and name in target for name in goal_receptacles
            )
            milestones.append(
                Milestone(
                    action, target if action != _PUT_ACTION or is_goal_receptacle else "", pose, move_count
                )
            )
            move_count = 0
    return milestones


def _is_tool(name: str, targets: TaskTargets) -> bool:
    return targets.object_sliced and "Knife" in name


def _matches_milestone(step: Step, milestone: Milestone, targets: TaskTargets) -> bool:
    """Match by class, or by substring where the goal allows it, such as ButterKnife for Knife."""
    if step.error or step.action != milestone.action:
        return False
    if milestone.target in ("", step.target):
        return True
    names = (
        "Knife" if targets.object_sliced else targets.object_target,
        targets.parent_target,
        targets.mrecep_target,
    )
    return any(name and name in step.target and name in milestone.target for name in names)
