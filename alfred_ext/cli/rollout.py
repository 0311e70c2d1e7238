"""`alfred-ext rollout`."""

import re
from pathlib import Path
from typing import Any

from msgspec import field

from alfred_ext.cli.options import Options
from alfred_ext.rollout.settings import RolloutSettings

_COLUMN_BY_METRIC = {
    "episodes": "episodes",
    "subgoals": "subgoals",
    "success_rate": "success",
    "subgoal_success_rate": "success",
    "path_weighted_success_rate": "weighted",
    "path_weighted_subgoal_success_rate": "weighted",
    "goal_condition_success_rate": "conditions",
    "path_weighted_goal_condition_success_rate": "weighted",
}


class Command(Options, kw_only=True):
    """Run an agent in AI2-THOR or the replica, and score it with ALFRED's metrics."""

    out: Path | None = None
    """Run directory. An existing run in it is resumed. Default: a new directory under runs/."""
    rollout: RolloutSettings = field(default_factory=RolloutSettings)


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.core.parallel import get_rank
    from alfred_ext.data.splits import get_split_scores
    from alfred_ext.rollout import run_rollouts

    metrics = run_rollouts(options.rollout, options.out)
    if get_rank() == 0:
        if options.rollout.instruction:
            _show_interactions(metrics)
        else:
            for split, scores in get_split_scores(metrics).items():
                _show_scores(f"{split}, in {metrics['world']}", scores)
        for caveat in metrics["caveats"]:
            log_message(f"Note: {caveat}.")


def _show_interactions(metrics: dict[str, Any]) -> None:
    from alfred_ext.core.console import log_message

    outcome = "stopped" if metrics["has_stopped"] else "reached a limit"
    log_message(f"The agent {outcome} after {metrics['steps']} actions.")
    log_message(f"Its interactions: {', '.join(metrics['interactions']) or 'none'}.")
    log_message(f"The room has: {', '.join(metrics['room_objects'])}.")


def _show_scores(title: str, scores: dict[str, Any]) -> None:
    from alfred_ext.core.console import log_message, show_table

    keys = [key for key in _COLUMN_BY_METRIC if key in scores]
    groups = {**scores.get("by_type", {}), "all": scores}
    rows = [[_abbreviate_task_type(name), *(group[key] for key in keys)] for name, group in groups.items()]
    show_table(
        title + " (%; weighted by path length)" * (len(keys) > 1),
        ["", *map(_COLUMN_BY_METRIC.__getitem__, keys)],
        rows,
    )
    causes = sorted(scores.get("failures_by_cause", {}).items(), key=lambda pair: -pair[1])
    if failures := [f"{count:,} {cause.replace('_', ' ')}" for cause, count in causes if count]:
        log_message(f"Failures by cause: {', '.join(failures)}.")
    if "goto_rule" in scores:
        log_message(f"GotoLocation passes at {scores['goto_rule']}.")


def _abbreviate_task_type(task_type: str) -> str:
    return re.sub("_then_place_in_recep|_and_place(_with)?", "", task_type)
