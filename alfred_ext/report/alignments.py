"""The alignment report: scores, span lengths, and every episode under each annotation set."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from a2lctc.records import Subtask
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import ACTIONS
from alfred_ext.data.annotations import (
    DEFAULT_NAME,
    SetProvenance,
    list_set_names,
    read_log_likelihood_ratio,
    read_subtasks,
)
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.layout import VALIDATION_SPLITS
from alfred_ext.data.trajectory import Episode
from alfred_ext.report.page import serialize_episode, write_page
from alfred_ext.segmenting.episodes_file import read_aligned
from alfred_ext.segmenting.metrics import assign_gold_indices, find_lowest_fits, score_lines, score_split

_MAX_HISTOGRAM_BIN = 20
_LOWEST_RATIO_COUNT = 10
_FILE_SET_NAME = "aligned"
_METHOD_DEFINITIONS = {
    "a2lctc-plus": "A learned aligner in which each phrase generates its actions.",
    "a2lctc": "The published learned aligner, in which each action chooses among the phrases.",
    "uniform": "A baseline that gives each phrase equally many actions.",
    "bpe": "A baseline that merges frequent pairs of actions until there is one chunk for each phrase.",
    "kind": "A baseline in which each run of navigation or of interaction is one step.",
}


class _AnnotationSet(NamedTuple):
    provenance: SetProvenance
    alignments_by_split: dict[str, list[list[Subtask]]]


def write_alignment_report(
    corpus: Corpus, output: Path, splits: Sequence[str] = (), set_names: Sequence[str] = ()
) -> None:
    """Write the report of the annotation sets `set_names`, by default all that match the data.

    `splits` defaults to the validation splits, or to all if there are none. `corpus` must have been read
    after the annotations were written.
    """
    splits = (
        splits or [split for split in VALIDATION_SPLITS if split in corpus.episodes] or [*corpus.episodes]
    )
    episodes_by_split = {split: corpus.require_episodes(split) for split in splits}
    annotation_sets, warnings = _read_annotation_sets(episodes_by_split, set_names, corpus.root)
    for warning in warnings:
        log_message(warning)
    scores = [
        {"name": name, "split": split}
        | score_split(episodes, alignments[split], corpus, provenance.within_subgoals)
        for split, episodes in episodes_by_split.items()
        for name, (provenance, alignments) in annotation_sets.items()
    ]
    records = [
        serialize_episode(split, episode)
        | {
            "alignments": [alignments[split][index] for _, alignments in annotation_sets.values()],
            "fits": [read_log_likelihood_ratio(episode, name) for name in annotation_sets],
        }
        for split, episodes in episodes_by_split.items()
        for index, episode in enumerate(episodes)
    ]
    provenances = [(name, annotation_set.provenance) for name, annotation_set in annotation_sets.items()]
    write_page(
        "alignments.html",
        output,
        **_build_episode_context(records, list(annotation_sets), ACTIONS, "gold subgoals"),
        scores=scores,
        origin=f"the directory {corpus.root.resolve().name}",
        is_alfred=True,
        is_sample=corpus.is_sample,
        caveats=corpus.caveats,
        warnings=warnings,
        sets_within_subgoals=[name for name, provenance in provenances if provenance.within_subgoals],
        edited_sets=[name for name, provenance in provenances if provenance.edited],
        methods={
            name: _METHOD_DEFINITIONS.get(provenance.method, f"Made by {provenance.method}.")
            for name, provenance in provenances
        },
    )


def write_aligned_file_report(path: Path, output: Path) -> None:
    """Write the report of the JSON Lines file `path`, an output of `align`."""
    entries, results = read_aligned(path)
    action_names = dict.fromkeys(action for entry in entries for action in entry.episode.actions)
    action_ids, id_counts = {action: index for index, action in enumerate(action_names)}, Counter[str]()
    records = []
    for entry, result in zip(entries, results, strict=True):
        episode = entry.episode
        id_counts[episode.id] += 1
        records.append(
            {
                "key": episode.id + f" ({id_counts[episode.id]})" * (id_counts[episode.id] > 1),
                "split": path.name,
                "goal": episode.phrases[0].text,
                "steps": entry.steps,
                "actions": [action_ids[action] for action in episode.actions],
                "objects": {index: name for index, name in enumerate(episode.objects) if name},
                "gold": [("", *span) for span in entry.gold or []],
                "alignments": [assign_gold_indices(entry, result.subtasks)],
                "fits": [result.fit],
            }
        )
    scores = score_lines(entries, [result.subtasks for result in results])
    write_page(
        "alignments.html",
        output,
        **_build_episode_context(records, [_FILE_SET_NAME], list(action_ids), "gold"),
        scores=[{"name": _FILE_SET_NAME, "split": path.name} | scores] if scores else [],
        origin=f"the file {path.name}",
        is_alfred=False,
        is_sample=False,
        caveats=[],
        warnings=[],
    )


def _read_annotation_sets(
    episodes_by_split: dict[str, list[Episode]], set_names: Sequence[str], root: Path
) -> tuple[dict[str, _AnnotationSet], list[str]]:
    """Return the sets by name, and a warning per invalid set. An invalid set in `set_names` is an error."""
    all_episodes = list(chain(*episodes_by_split.values()))
    trajectories = {episode.trajectory.path: episode.trajectory for episode in all_episodes}
    available_names = {name for trajectory in trajectories.values() for name in list_set_names(trajectory)}
    default_names = sorted(available_names or {DEFAULT_NAME}, key=lambda name: (name != DEFAULT_NAME, name))
    annotation_sets, errors = {}, {}
    for name in dict.fromkeys(set_names or default_names):
        try:
            alignments, provenance = read_subtasks(all_episodes, name, root)
        except UserError as error:
            errors[name] = error
            continue
        iterator = iter(alignments)
        alignments_by_split = {
            split: list(islice(iterator, len(group))) for split, group in episodes_by_split.items()
        }
        annotation_sets[name] = _AnnotationSet(provenance, alignments_by_split)
    if errors and (set_names or not annotation_sets):
        raise next(iter(errors.values()))
    return annotation_sets, [f"Skipped {name}: {error}" for name, error in errors.items()]


def _build_episode_context(
    records: list[dict[str, Any]], set_names: list[str], actions: Sequence[str], gold_label: str
) -> dict[str, Any]:
    """Return the length histograms, the lowest log-likelihood ratios and the data of alignments.js.

    Each of `records` has `alignments` and `fits` in the order of `set_names`.
    """
    lengths = [(gold_label, [end - start for record in records for _, start, end in record["gold"]])]
    lowest_ratios_by_set = {}
    for index, name in enumerate(set_names):
        rows = [(record["key"], record["fits"][index], record["alignments"][index]) for record in records]
        lengths.append((name, [subtask.end - subtask.start for *_, subtasks in rows for subtask in subtasks]))
        if lowest_entries := find_lowest_fits(rows)[:_LOWEST_RATIO_COUNT]:
            lowest_ratios_by_set[name] = lowest_entries
    phrase_ids: dict[str, int] = {}

    def encode_subtask(subtask: Subtask) -> tuple[object, ...]:
        phrase_id = phrase_ids.setdefault(subtask.text, len(phrase_ids))
        return phrase_id, subtask.step, subtask.start, subtask.end, subtask.confidence

    episodes = [
        record | {"alignments": [list(map(encode_subtask, subtasks)) for subtasks in record["alignments"]]}
        for record in records
    ]
    return {
        "histograms": [_build_histogram(name, values) for name, values in lengths if values],
        "lowest_fits": lowest_ratios_by_set,
        "data": {
            "actions": actions,
            "setNames": set_names,
            "phrases": list(phrase_ids),
            "episodes": episodes,
        },
    }


def _build_histogram(name: str, lengths: Sequence[int]) -> dict[str, Any]:
    counts = Counter(min(length, _MAX_HISTOGRAM_BIN) for length in lengths)
    percentages = [100 * counts[length] / len(lengths) for length in range(_MAX_HISTOGRAM_BIN + 1)]
    return {"name": name, "span_count": len(lengths), "mean": fmean(lengths), "percentages": percentages}
