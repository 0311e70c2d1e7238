"""Shared parts of multi-run experiments: the result cache, rollout invalidation and statistics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from msgspec import Struct

from a2lctc import SPLITTER
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import FingerprintMismatchError, UserError
from alfred_ext.core.file_io import read_json, to_json_value, write_json
from alfred_ext.core.provenance import Fingerprint, check_fingerprint
from alfred_ext.core.run_directory import NEW_DIRECTORY_HINT
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.layout import TRAIN
from alfred_ext.data.trajectory import fingerprint_episodes
from alfred_ext.rollout import RolloutSettings, run_rollouts
from alfred_ext.rollout.jobs import interleave_episodes


class _CacheEntry(Struct):
    result: dict[str, Any]
    fingerprint: Fingerprint = {}


class ResultCache:
    """Stores each result of a study when it is computed, so that an interrupted study can be resumed."""

    def __init__(self, run_directory: Path, corpus: Corpus) -> None:
        self._directory = run_directory / "results"
        self._fingerprint = fingerprint_episodes(corpus.episodes) | {"phrase splitter": SPLITTER}

    def load_or_compute(
        self, name: str, inputs: Fingerprint, compute: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Return the result `name`. `inputs` must cover everything that it depends on besides the corpus."""
        path, fingerprint = self._directory / f"{name}.json", to_json_value(self._fingerprint | inputs)
        if not path.exists():
            write_json(path, _CacheEntry(compute(), fingerprint))
        entry = read_json(path, _CacheEntry, "a study result")
        check_fingerprint(path, entry.fingerprint, fingerprint, NEW_DIRECTORY_HINT, require_all=True)
        return entry.result


def select_demonstrations(corpus: Corpus, share: float) -> Corpus:
    """Keep `share` of the training trajectories. A smaller share is a subset of a larger one."""
    if not 0 < share <= 1:
        raise UserError(f"--demonstration-share is {share}, expected more than 0 and at most 1")
    if share == 1:
        return corpus
    episodes = corpus.require_episodes(TRAIN)
    paths = list(dict.fromkeys(episode.trajectory.path for episode in interleave_episodes(episodes)))
    selected_paths = set(paths[: max(round(share * len(paths)), 1)])
    return replace(
        corpus,
        trajectories={
            split: [item for item in items if split != TRAIN or item.path in selected_paths]
            for split, items in corpus.trajectories.items()
        },
        episodes=corpus.episodes
        | {TRAIN: [episode for episode in episodes if episode.trajectory.path in selected_paths]},
        split_caveats=(
            *corpus.split_caveats,
            f"trained on {len(selected_paths):,} of {len(paths):,} demonstrations",
        ),
    )


def refresh_rollouts(settings: RolloutSettings, directory: Path) -> dict[str, Any]:
    """Resume the run in `directory`, or archive it and start again if its fingerprint differs."""
    try:
        return run_rollouts(settings, directory)
    except FingerprintMismatchError:
        archive_rollouts(directory)
        return run_rollouts(settings, directory)


def archive_rollouts(directory: Path) -> None:
    """Rename `directory`, if it exists. Rollouts can take days, so they are never deleted."""
    if directory.exists():
        candidates = (directory.with_name(f"{directory.name}-earlier-{number}") for number in count(1))
        archive = directory.rename(next(path for path in candidates if not path.exists()))
        log_message(f"The rollouts in {directory} have other settings or data, and were moved to {archive}.")


def summarize_runs(
    runs: Sequence[dict[str, Any]], splits: Sequence[str], score_names: Sequence[str]
) -> dict[str, Any]:
    """Return the statistics over `runs` by split and score name, or None for a score that no run has."""
    return {
        split: {name: _compute_statistics([run[split].get(name) for run in runs]) for name in score_names}
        for split in splits
    }


def _compute_statistics(scores: Sequence[float | None]) -> dict[str, Any] | None:
    if not (values := [score for score in scores if score is not None]):
        return None
    deviation = stdev(values) if len(values) > 1 else None
    return {"mean": fmean(values), "deviation": deviation, "best": max(values), "runs": values}


def format_statistics(statistics: dict[str, Any] | None) -> str | None:
    """Format the mean and, for several runs, the sample standard deviation."""
    if statistics is None:
        return None
    mean, deviation = statistics["mean"], statistics["deviation"]
    return f"{mean:.1f}" if deviation is None else f"{mean:.1f} ± {deviation:.1f}"
