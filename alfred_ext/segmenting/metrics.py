"""Alignment metrics: exact match, F1, cue accuracy, accuracy by confidence, and the lowest fits."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from a2lctc.action_runs import find_run_boundaries
from a2lctc.records import Alignment, Span, Subtask
from alfred_ext.core.console import log_message
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.trajectory import Episode
from alfred_ext.segmenting.cues import evaluate_cues
from alfred_ext.segmenting.episodes_file import EpisodeEntry

_BAND_EDGES = (0.0, 0.5, 0.7, 0.9, 0.99, 1.0)
_STORED_FIT_COUNT, _PRINTED_FIT_COUNT, _MAX_PRINTED_LENGTH = 20, 5, 60


def score_split(
    episodes: Sequence[Episode], alignments: Sequence[Alignment], corpus: Corpus, known_subgoals: bool = False
) -> dict[str, Any]:
    """Compute `em`, `f1`, `cue_accuracy` and, on the sample, `phrase_accuracy`, in percent or None.

    `confidence_bands` lists `low`, `high`, `subtasks`, `mean_confidence`, `step_accuracy` (the sub-task's
    step matches its gold span), `cue_accuracy` and, on the sample, `phrase_accuracy`. With `known_subgoals`,
    EM and F1 are None, since they would be 100 by construction. Episodes whose steps cannot be paired with
    gold subgoals are skipped and counted in `unscored`.
    """
    pairs = [
        (episode, alignment)
        for episode, alignment in zip(episodes, alignments, strict=True)
        if episode.has_subgoal_per_step
    ]
    exact = [_match_steps(*pair) for pair in pairs]
    outcomes = {
        "step_accuracy": [
            (subtask, steps[subtask.step])
            for (_, alignment), steps in zip(pairs, exact, strict=True)
            for subtask in alignment
        ],
        "cue_accuracy": [outcome for pair in pairs for outcome in evaluate_cues(*pair)],
    }
    if corpus.is_sample:
        outcomes["phrase_accuracy"] = [
            outcome for pair in pairs if not pair[0].overrides_steps for outcome in _match_phrases(*pair)
        ]
    return {
        "em": None if known_subgoals else _compute_percentage(list(chain.from_iterable(exact))),
        "f1": None if known_subgoals else compute_subgoal_f1(episodes, alignments),
        **{name: _compute_accuracy(outcomes[name]) for name in outcomes if name != "step_accuracy"},
        "episodes": len(pairs),
        "unscored": len(episodes) - len(pairs),
        "confidence_bands": _compute_confidence_bands(outcomes),
    }


def score_lines(entries: Sequence[EpisodeEntry], alignments: Sequence[Alignment]) -> dict[str, Any] | None:
    """Compute `em`, `f1` and `confidence_bands` of the entries with `gold`, or None if there are none.

    `miscut` counts the entries whose number of gold spans matches neither their steps nor their phrases.
    There, each gold span is compared with the phrase that overlaps it most.
    """
    pairs = [(entry, alignment) for entry, alignment in zip(entries, alignments, strict=True) if entry.gold]
    overlaps, outcomes, mismatch_count = [], [], 0
    for entry, alignment in pairs:
        gold, boundaries = entry.gold or [], range(len(entry.episode.actions) + 1)
        numbered = assign_gold_indices(entry, alignment)
        spans = compute_step_spans(numbered, max(len(gold), numbered[-1].step + 1))
        if len(gold) in (len(entry.steps), len(alignment)):
            candidates = [[span] for span in spans]
            outcomes += [(subtask, spans[subtask.step] == gold[subtask.step]) for subtask in numbered]
        else:
            mismatch_count += 1
            candidates = [[(subtask.start, subtask.end) for subtask in alignment]] * len(gold)
            outcomes += [(subtask, (subtask.start, subtask.end) in gold) for subtask in alignment]
        overlaps += [_compute_best_overlap(*pair, boundaries) for pair in zip(gold, candidates, strict=True)]
    if not pairs:
        return None
    return {
        "em": _compute_percentage([overlap == 1 for overlap in overlaps]),
        "f1": _compute_percentage(overlaps),
        "episodes": len(pairs),
        "unscored": len(entries) - len(pairs),
        "miscut": mismatch_count,
        "confidence_bands": _compute_confidence_bands({"step_accuracy": outcomes}),
    }


def assign_gold_indices(entry: EpisodeEntry, alignment: Alignment) -> Alignment:
    """Set each sub-task's `step` to the index of its gold span, of which there is one per step or phrase."""
    if not entry.gold or len(entry.gold) == len(entry.steps):
        return alignment
    return [replace(subtask, step=index) for index, subtask in enumerate(alignment)]


def _compute_best_overlap(gold: Span, candidates: Sequence[Span], boundaries: Sequence[int]) -> float:
    return (
        1.0 if gold in candidates else max(compute_overlap_f1(span, gold, boundaries) for span in candidates)
    )


def compute_subgoal_f1(episodes: Sequence[Episode], alignments: Sequence[Alignment]) -> float | None:
    scores = []
    for episode, alignment in zip(episodes, alignments, strict=True):
        runs = find_run_boundaries(episode.trajectory.actions, episode.trajectory.objects)
        subgoals = episode.subgoals if episode.has_subgoal_per_step else ()
        for span, gold in zip(compute_step_spans(alignment, len(subgoals)), subgoals, strict=True):
            scores.append(compute_overlap_f1(span, (gold.start, gold.end), runs))
    return _compute_percentage(scores)


def _match_steps(episode: Episode, alignment: Alignment) -> list[bool]:
    spans = compute_step_spans(alignment, len(episode.subgoals))
    return [span == (gold.start, gold.end) for span, gold in zip(spans, episode.subgoals, strict=True)]


def _match_phrases(episode: Episode, alignment: Alignment) -> list[tuple[Subtask, bool]]:
    """For each gold phrase, return the sub-task that contains its end, and whether their spans match."""
    from alfred_ext.sample import true_spans

    starts = [(subtask.step, subtask.chars[0]) for subtask in alignment]
    outcomes = []
    for gold in true_spans(episode.trajectory)[episode.repeat_idx]:
        subtask = alignment[max(bisect_right(starts, (gold.step, gold.chars[1] - 1)) - 1, 0)]
        outcomes.append((subtask, (subtask.start, subtask.end) == (gold.start, gold.end)))
    return outcomes


def _compute_confidence_bands(outcomes: dict[str, list[tuple[Subtask, bool]]]) -> list[dict[str, Any]]:
    bands = []
    for low, high in pairwise(_BAND_EDGES):
        band_outcomes = {
            name: [
                (subtask.confidence, is_correct)
                for subtask, is_correct in named_outcomes
                if subtask.confidence is not None and low <= min(subtask.confidence, 0.999) < high
            ]
            for name, named_outcomes in outcomes.items()
        }
        if confidences := [confidence for confidence, _ in band_outcomes["step_accuracy"]]:
            accuracies = {name: _compute_accuracy(pairs) for name, pairs in band_outcomes.items()}
            summary = {"subtasks": len(confidences), "mean_confidence": fmean(confidences)}
            bands.append({"low": low, "high": high, **summary, **accuracies})
    return bands


def _compute_accuracy(outcomes: Iterable[tuple[object, bool]]) -> float | None:
    return _compute_percentage([is_correct for _, is_correct in outcomes])


def _compute_percentage(values: Sequence[float]) -> float | None:
    return 100 * fmean(values) if values else None


def find_lowest_fits(episodes: Iterable[tuple[str, float | None, Alignment]]) -> list[dict[str, Any]]:
    """Return `episode`, `fit` and `text` of the lowest-fit episodes, whose instructions may be wrong.

    Each item of `episodes` is an id, a fit and the sub-tasks.
    """
    scored_episodes = ((fit, name, subtasks) for name, fit, subtasks in episodes if fit is not None)
    return [
        {"episode": name, "fit": fit, "text": " / ".join(subtask.text for subtask in subtasks)}
        for fit, name, subtasks in heapq.nsmallest(
            _STORED_FIT_COUNT, scored_episodes, key=lambda record: record[:2]
        )
    ]


def print_lowest_fits(records: Sequence[dict[str, Any]]) -> None:
    if records:
        log_message("Episodes with the lowest fit (log-likelihood ratio per action):")
    for record in records[:_PRINTED_FIT_COUNT]:
        text = record["text"][:_MAX_PRINTED_LENGTH] + "..." * (len(record["text"]) > _MAX_PRINTED_LENGTH)
        line = f"{record['fit']:7.2f}  {record['episode']}: {text}"
        log_message("".join(character if character.isprintable() else " " for character in line))


def compute_step_spans(alignment: Alignment, num_steps: int) -> list[Span]:
    """Merge the sub-tasks of each step into one action span. A step with no phrase gets (0, 0)."""
    spans: dict[int, Span] = {}
    for subtask in alignment:
        spans[subtask.step] = (spans.get(subtask.step, (subtask.start,))[0], subtask.end)
    return [spans.get(step, (0, 0)) for step in range(num_steps)]


def compute_overlap_f1(predicted: Span, gold: Span, token_boundaries: Sequence[int]) -> float:
    """Compute the F1 of two action spans, counting each merged run once."""
    start, end, gold_start, gold_end = (
        bisect_left(token_boundaries, boundary) for boundary in (*predicted, *gold)
    )
    overlap = min(end, gold_end) - max(start, gold_start)
    return 2 * overlap / (end - start + gold_end - gold_start) if overlap > 0 else 0.0
