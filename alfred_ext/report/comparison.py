"""Paired comparison of two runs on their common episodes, with confidence intervals."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from boltons.iterutils import bucketize
from scipy.stats import t as student_t

from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.data.trajectory import hash_trajectory
from alfred_ext.report.page import write_page
from alfred_ext.report.scored_run import (
    ScoredEpisode,
    ScoredRun,
    build_page_context,
    compute_percentage,
    sum_ratios,
)

_Pair = tuple[ScoredEpisode, ScoredEpisode]


class Difference(NamedTuple):
    """One metric of both runs, in percent. `difference` is `run` minus `against`."""

    run: float
    against: float
    difference: float
    interval: tuple[float, float] | None
    """The 95% confidence interval, or None if the difference has no variance across trajectories."""
    episode_count: int
    trajectory_count: int

    @property
    def is_significant(self) -> bool:
        """Whether `interval` excludes 0."""
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]

    def format_significance(self) -> str:
        if self.is_significant:
            return f"{'A' if self.difference > 0 else 'B'} is better"
        return "no" if self.interval else "unknown"

    def format_interval(self) -> str:
        return "{:+.1f} to {:+.1f}".format(*self.interval) if self.interval else "none"


class Comparison(NamedTuple):
    page: Path
    differences: dict[str, dict[str, Difference]]
    """Keyed by split, then by the metric's name in `metrics.json`."""
    caveats: list[str]


def write_comparison_page(run: ScoredRun, against: ScoredRun, output: Path) -> Comparison:
    runs, pairs = (run, against), _pair_episodes(run, against)
    for scored_run in runs:
        if (unpaired_count := len(scored_run.episodes) - len(pairs)) > 0:
            log_message(f"Skipped {unpaired_count:,} episodes that only {scored_run.directory} has.")
    pairs_by_split = bucketize(pairs, lambda pair: pair[0].split)
    differences = {
        split: {metric: result for metric in group[0][0].scores if (result := _compare_metric(group, metric))}
        for split, group in pairs_by_split.items()
    }
    labelled_caveats = (
        caveat if caveat in run.caveats and caveat in against.caveats else f"{label}: {caveat}"
        for label, scored_run in zip("AB", runs, strict=True)
        for caveat in scored_run.caveats
    )
    caveats = list(dict.fromkeys(labelled_caveats))
    solved_counts = {
        split: Counter(
            (run_episode.is_solved, against_episode.is_solved) for run_episode, against_episode in group
        )
        for split, group in pairs_by_split.items()
    }
    context = build_page_context(runs, pairs) | {"solved_counts": solved_counts}
    write_page("comparison.html", output, **context, caveats=caveats, differences=differences)
    return Comparison(output, differences, caveats)


def compute_clustered_interval(totals: Sequence[float], sizes: Sequence[float]) -> tuple[float, float] | None:
    """Return the cluster-robust 95% t interval of `sum(totals) / sum(sizes)`, given one entry per cluster."""
    cluster_count, ratio = len(totals), sum(totals) / sum(sizes)
    residuals = np.asarray(totals) - ratio * np.asarray(sizes)
    if np.allclose(residuals, 0):
        return None
    standard_error = np.sqrt(cluster_count / (cluster_count - 1) * (residuals**2).sum()) / sum(sizes)
    margin = float(student_t.ppf(0.975, cluster_count - 1) * standard_error)
    return ratio - margin, ratio + margin


def _pair_episodes(run: ScoredRun, against: ScoredRun) -> list[_Pair]:
    if run.category != against.category:
        raise UserError(
            f"--against {against.directory} contains {against.category}, "
            f"expected {run.category} as in --run {run.directory}"
        )
    episodes_by_key = {
        _get_pairing_key(scored_episode): scored_episode for scored_episode in against.episodes
    }
    pairs = [
        (scored_episode, episodes_by_key[key])
        for scored_episode in run.episodes
        if (key := _get_pairing_key(scored_episode)) in episodes_by_key
    ]
    if not pairs:
        raise UserError(f"--run {run.directory} and --against {against.directory} have no episode in common")
    return pairs


def _get_pairing_key(scored_episode: ScoredEpisode) -> object:
    """Include the episode's content, because two generated samples reuse ids for different tasks."""
    episode = scored_episode.episode
    trajectory_hash = hash_trajectory(episode.trajectory)
    return scored_episode.split, episode.id, scored_episode.subgoal_index, episode.annotation, trajectory_hash


def _compare_metric(pairs: Sequence[_Pair], metric: str) -> Difference | None:
    """Cluster by trajectory, because its episodes share a room, a goal and a route."""
    pairs = [pair for pair in pairs if pair[0].scores[metric].denominator]
    clusters = [
        [sum_ratios(pair[index].scores[metric] for pair in group) for index in (0, 1)]
        for group in bucketize(pairs, lambda pair: pair[0].episode.trajectory.task_id).values()
    ]
    run_score, against_score = (
        compute_percentage(pair[index].scores[metric] for pair in pairs) for index in (0, 1)
    )
    if run_score is None or against_score is None:
        return None
    interval = compute_clustered_interval(
        [100 * (run_ratio.numerator - against_ratio.numerator) for run_ratio, against_ratio in clusters],
        [run_ratio.denominator for run_ratio, _ in clusters],
    )
    return Difference(
        run_score, against_score, run_score - against_score, interval, len(pairs), len(clusters)
    )
