"""A finished run as per-episode scores, from which all tables and comparisons are aggregated."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from boltons.iterutils import bucketize

from alfred_ext.core.errors import UserError
from alfred_ext.data.trajectory import Episode
from alfred_ext.report.page import serialize_episode, write_page

METRIC_LABELS = {
    "subgoal_sequence_accuracy": (
        "Subgoals right",
        "The percentage of gold subgoals with every action correct, given the expert's history. "
        "It ignores targets, and is not task success.",
    ),
    "action_accuracy": ("Actions right", "The percentage of actions correct, given the expert's history."),
    "success_rate": ("Success", "The percentage of episodes that end with all goal conditions met."),
    "goal_condition_success_rate": ("Conditions", "The percentage of goal conditions met at the end."),
    "path_weighted_success_rate": (
        "Weighted success",
        "Success, reduced where the agent took more steps than the expert. Long tasks weigh more.",
    ),
    "path_weighted_goal_condition_success_rate": ("Weighted conditions", "Conditions, weighted likewise."),
    "subgoal_success_rate": ("Success", "The percentage of subgoals completed, after replaying the expert."),
    "path_weighted_subgoal_success_rate": (
        "Weighted success",
        "Success, reduced where the agent took more steps than the expert. Long subgoals weigh more.",
    ),
}
"""Maps a key of `metrics.json` to its column heading and definition."""


class Ratio(NamedTuple):
    numerator: float
    denominator: float


Scores = dict[str, Ratio]
"""Keyed by metric name, with the primary metric first."""


@dataclass(frozen=True)
class ScoredEpisode:
    split: str
    episode: Episode
    scores: Scores
    outcome: dict[str, Any]
    """The JSON data that the page's script renders."""
    subgoal_index: int | None = None

    @property
    def primary_score(self) -> float | None:
        """The primary metric in percent, or None if it is undefined for this episode."""
        return compute_percentage([next(iter(self.scores.values()))])

    @property
    def is_solved(self) -> bool | None:
        return None if self.primary_score is None else self.primary_score == 100


@dataclass(frozen=True)
class ScoredRun:
    directory: Path
    category: Literal["offline scores", "task rollouts", "subgoal rollouts"]
    caveats: list[str]
    episodes: list[ScoredEpisode]
    build_tables: Callable[[Sequence[ScoredEpisode]], dict[str, Any]]
    """Aggregates the episodes of one split into the page's tables."""
    script_data: dict[str, Any]
    """JSON data shared by the outcomes of all episodes."""
    warnings: list[str] = field(default_factory=list)


def require_data_directory(run_directory: Path, data: Path | None) -> Path:
    if data is None or not data.is_dir():
        reason = f"{data} is not a directory" if data else "records no data directory"
        raise UserError(f"--run {run_directory}: {reason}; pass --data with the run's data")
    return data


def sum_ratios(ratios: Iterable[Ratio]) -> Ratio:
    """Sum the numerators and the denominators separately."""
    return Ratio(*map(sum, zip(Ratio(0, 0), *ratios, strict=True)))


def compute_percentage(ratios: Iterable[Ratio]) -> float | None:
    """Return the micro-average of `ratios` in percent, or None if the total denominator is 0."""
    numerator, denominator = sum_ratios(ratios)
    return 100 * numerator / denominator if denominator else None


def build_score_row(name: object, samples: Sequence[Scores]) -> dict[str, Any]:
    percentages = {metric: compute_percentage(scores[metric] for scores in samples) for metric in samples[0]}
    return {"name": name, "count": len(samples), "scores": percentages}


def write_run_page(run: ScoredRun, output: Path) -> None:
    splits = bucketize(run.episodes, "split")
    write_page(
        "agent.html" if run.category == "offline scores" else "rollouts.html",
        output,
        **build_page_context([run], [(scored_episode,) for scored_episode in run.episodes]),
        caveats=run.caveats,
        tables={split: run.build_tables(episodes) for split, episodes in splits.items()},
    )


def build_page_context(runs: Sequence[ScoredRun], rows: Sequence[Sequence[ScoredEpisode]]) -> dict[str, Any]:
    """Return the context of runs.html. Each of `rows` is one episode, as scored in each of `runs`."""
    metrics = list(rows[0][0].scores)
    episodes = [
        serialize_episode(row[0].split, row[0].episode, row[0].subgoal_index)
        | {
            "subgoalIndex": row[0].subgoal_index,
            "outcomes": [
                scored_episode.outcome | {"score": scored_episode.primary_score} for scored_episode in row
            ],
        }
        for row in rows
    ]
    return {
        "runs": runs,
        "headings": {metric: METRIC_LABELS[metric][0] for metric in metrics},
        "definitions": dict(METRIC_LABELS[metric] for metric in metrics),
        "data": {
            "actions": runs[0].script_data["actions"],
            "runs": [run.script_data | {"caveats": run.caveats} for run in runs],
            "episodes": episodes,
        },
    }
