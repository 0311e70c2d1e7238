"""The results of a `segment` run: scores, counts, lowest fits and heat maps."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from a2lctc import Explanation
from a2lctc.aligner import Aligner
from alfred_ext.data.layout import TRAIN
from alfred_ext.data.trajectory import Episode, Trajectory
from alfred_ext.segmenting.event_log import draw_heat_map
from alfred_ext.segmenting.metrics import find_lowest_fits, score_split
from alfred_ext.segmenting.segmenter import Segmenter

_HEAT_MAPS_PER_SPLIT = 3

Explanations = Mapping[Path, Sequence[Explanation]]
"""Maps a trajectory file to the sub-tasks and fit of each of its annotations."""


class RunSummary(NamedTuple):
    scores: dict[str, Any]
    counts: dict[str, int]
    worst_fits: list[dict[str, Any]]
    heat_maps: dict[str, np.ndarray]


def summarize_run(
    segmenter: Segmenter, aligner: Aligner, explanations: Explanations, known_subgoals: bool
) -> RunSummary:
    # Each preprocessed file of a trial repeats all its annotations, which must count once.
    trials = list(
        {trajectory.directory: trajectory for trajectory in segmenter.annotated_trajectories}.values()
    )
    scores = _score_splits(segmenter, aligner, explanations, known_subgoals)
    lowest_fits = find_lowest_fits(
        (Episode(trial, index).id, explanation.fit, explanation.subtasks)
        for trial in trials
        for index, explanation in enumerate(explanations[trial.path])
    )
    heat_maps = _draw_heat_maps(segmenter, aligner, scores) if aligner.settings.learns else {}
    return RunSummary(scores, _count_results(trials, explanations), lowest_fits, heat_maps)


def _score_splits(
    segmenter: Segmenter, aligner: Aligner, explanations: Explanations, known_subgoals: bool
) -> dict[str, Any]:
    """Score every split except the training split, or that one if there is no other."""
    corpus, scores = segmenter.corpus, {}
    for split in [name for name in corpus.episodes if name != TRAIN] or corpus.episodes:
        episodes = corpus.episodes[split]
        # `explanations` describes the trajectories' own text, which a split entry may override.
        overridden = [episode for episode in episodes if episode.overrides_steps]
        realigned = iter(segmenter.align(aligner, overridden, known_subgoals) if overridden else ())
        alignments = [
            next(realigned)
            if episode.overrides_steps
            else explanations[episode.trajectory.path][episode.repeat_idx].subtasks
            for episode in episodes
        ]
        scores[split] = score_split(episodes, alignments, corpus, known_subgoals)
    return scores


def _count_results(trials: list[Trajectory], explanations: Explanations) -> dict[str, int]:
    alignments = [explanation.subtasks for trial in trials for explanation in explanations[trial.path]]
    subtasks = [subtask for alignment in alignments for subtask in alignment]
    paths_with_extra_subgoal = {
        trial.path
        for trial in trials
        for index, annotation in enumerate(trial.annotations)
        if len(annotation.steps) < len(trial.planned_subgoals) and Episode(trial, index).subgoals
    }
    return {
        "trajectories": len(trials),
        "annotations": len(alignments),
        "subtasks": len(subtasks),
        "subtasks_without_actions": sum(subtask.start == subtask.end for subtask in subtasks),
        "plans_with_a_subgoal_too_many": len(paths_with_extra_subgoal),
    }


def _draw_heat_maps(segmenter: Segmenter, aligner: Aligner, splits: Iterable[str]) -> dict[str, np.ndarray]:
    images = {}
    for split in splits:
        episodes = segmenter.corpus.episodes[split]
        sample = map(segmenter.strip_labels, episodes[:: len(episodes) // _HEAT_MAPS_PER_SPLIT + 1])
        for index, episode in enumerate(sample):
            images[f"alignments/{split}/{index}"] = draw_heat_map(episode, aligner.ownership(episode))
    return images
