"""Read an agent's offline predictions, and aggregate accuracies and the confusion matrix for its report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from msgspec import Struct

from alfred_ext.agents.trained_runs import read_input_paths
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_text, wrap_read_errors
from alfred_ext.core.provenance import check_fingerprint
from alfred_ext.core.run_directory import METRICS_FILE, read_fingerprint, read_metrics
from alfred_ext.data.actions import ACTIONS, STOP
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.trajectory import Episode, fingerprint_episodes
from alfred_ext.report.attention import add_attention
from alfred_ext.report.scored_run import (
    Ratio,
    ScoredEpisode,
    ScoredRun,
    Scores,
    build_score_row,
    require_data_directory,
)
from alfred_ext.training.evaluation import PREDICTIONS, evaluate
from alfred_ext.worlds.settings import RoomGeometryName

_ACTION_NAMES = (*ACTIONS, STOP)
_FILE_DESCRIPTION = "an agent's predictions"
_MAX_SUBGOAL_POSITION = 10
_ACTION_POSITIONS = ("only action", "first", "middle", "last", "final stop")


class _PredictionRecord(Struct):
    id: str
    split: str
    actions: list[str]
    predicted: list[str]


def score_agent(
    run_directory: Path,
    data: Path | None,
    splits: Path | None,
    split: Sequence[str],
    episode_ids: Sequence[str],
    room_geometry: RoomGeometryName | None,
) -> ScoredRun:
    """Evaluate the agent of a `train` run into a temporary directory, and read the predictions."""
    data = require_data_directory(run_directory, data or read_input_paths(run_directory).get("data"))
    with TemporaryDirectory() as directory:
        evaluate(run_directory, data, splits=splits, split=split, room_geometry=room_geometry, out=directory)
        return read_predictions(run_directory, None, None, (), episode_ids, Path(directory))


def read_predictions(
    run_directory: Path,
    data: Path | None,
    splits: Path | None,
    split: Sequence[str],
    episode_ids: Sequence[str],
    evaluation_directory: Path | None = None,
) -> ScoredRun:
    """Read the `evaluate` run in `evaluation_directory`, by default `run_directory`.

    `episode_ids` are episodes whose attention is computed in addition to the default sample.
    """
    evaluation_directory = evaluation_directory or run_directory
    path = evaluation_directory / PREDICTIONS
    if not (path.exists() and (evaluation_directory / METRICS_FILE).exists()):
        raise UserError(
            f"--run {run_directory} lacks {PREDICTIONS} or {METRICS_FILE}: it is unfinished, or from "
            "version 0.1.0. Run `alfred-ext evaluate` again, or pass the agent's directory as --run"
        )
    with wrap_read_errors(path, _FILE_DESCRIPTION):
        records = msgspec.json.Decoder(_PredictionRecord).decode_lines(read_text(path, _FILE_DESCRIPTION))
    episodes_by_split: dict[str, list[Episode]] = {record.split: [] for record in records}
    if missing_splits := set(split) - episodes_by_split.keys():
        raise UserError(
            f"--split {min(missing_splits)} has no predictions in {run_directory}, "
            f"expected one of {', '.join(episodes_by_split)}"
        )
    inputs = read_input_paths(evaluation_directory, data)
    data = require_data_directory(run_directory, data or inputs.get("data"))
    corpus = read_corpus(data, splits or inputs.get("splits"), list(episodes_by_split))
    episodes_by_key = {
        (name, episode.id): episode for name, group in corpus.episodes.items() for episode in group
    }
    scored_episodes = []
    for record in records:
        episode = episodes_by_key.get((record.split, record.id))
        if episode is None or record.actions != [*episode.trajectory.actions, STOP]:
            raise UserError(
                f"{data} does not have {record.id} as scored in {run_directory}; "
                "pass --data with the run's data"
            )
        if len(record.predicted) != len(record.actions) or set(record.predicted) - set(_ACTION_NAMES):
            raise UserError(f"{path}: `predicted` of {record.id} must be {len(record.actions)} action names")
        episodes_by_split[record.split].append(episode)
        if not split or record.split in split:
            scored_episodes.append(_score_episode(episode, record))
    check_fingerprint(
        run_directory,
        read_fingerprint(evaluation_directory),
        fingerprint_episodes(episodes_by_split),
        f"{data} does not have the episodes of this run; pass --data with the run's data",
    )
    warnings = add_attention(
        evaluation_directory, corpus, inputs.get("features"), episodes_by_split, scored_episodes, episode_ids
    )
    caveats = read_metrics(evaluation_directory).get("caveats", [])
    script_data = {"actions": _ACTION_NAMES, "hasAttention": not warnings}
    return ScoredRun(
        run_directory, "offline scores", caveats, scored_episodes, _build_tables, script_data, warnings
    )


def _score_episode(episode: Episode, record: _PredictionRecord) -> ScoredEpisode:
    outcome = {
        "expertActions": list(map(_ACTION_NAMES.index, record.actions)),
        "actions": list(map(_ACTION_NAMES.index, record.predicted)),
    }
    matches = _compare_actions(outcome)
    subgoal_matches = [all(matches[subgoal.start : subgoal.end]) for subgoal in episode.subgoals]
    return ScoredEpisode(record.split, episode, _build_scores(subgoal_matches, matches), outcome)


def _compare_actions(outcome: dict[str, Any]) -> list[bool]:
    pairs = zip(outcome["expertActions"], outcome["actions"], strict=True)
    return [expected == predicted for expected, predicted in pairs]


def _build_scores(subgoal_matches: Sequence[bool], action_matches: Sequence[bool]) -> Scores:
    return {
        "subgoal_sequence_accuracy": Ratio(sum(subgoal_matches), len(subgoal_matches)),
        "action_accuracy": Ratio(sum(action_matches), len(action_matches)),
    }


def _build_tables(episodes: Sequence[ScoredEpisode]) -> dict[str, Any]:
    scores_by_type, scores_by_subgoal_position, scores_by_action_position = (
        defaultdict(list),
        defaultdict(list),
        defaultdict(list),
    )
    confusion: Counter[tuple[str, str]] = Counter()
    only_label, first_label, middle_label, last_label, stop_label = _ACTION_POSITIONS
    for scored_episode in episodes:
        matches = _compare_actions(scored_episode.outcome)
        positioned_matches = [(stop_label, matches[-1])]
        for position, subgoal in enumerate(scored_episode.episode.subgoals, 1):
            span = matches[subgoal.start : subgoal.end]
            scores = _build_scores([all(span)], span)
            scores_by_type[subgoal.type].append(scores)
            scores_by_subgoal_position[min(position, _MAX_SUBGOAL_POSITION)].append(scores)
            labels = (
                [only_label]
                if len(span) == 1
                else [first_label, *[middle_label] * (len(span) - 2), last_label]
            )
            positioned_matches += zip(labels, span, strict=True)
        for label, is_match in positioned_matches:
            scores_by_action_position[label].append({"action_accuracy": Ratio(is_match, 1)})
        for expected, predicted in zip(
            scored_episode.outcome["expertActions"], scored_episode.outcome["actions"], strict=True
        ):
            confusion[_ACTION_NAMES[expected], _ACTION_NAMES[predicted]] += 1
    return {
        "overall": build_score_row("all", [scored_episode.scores for scored_episode in episodes]),
        "by_type": [build_score_row(name, scores_by_type[name]) for name in sorted(scores_by_type)],
        "by_subgoal_position": [
            build_score_row(
                f"{position} or later" if position == _MAX_SUBGOAL_POSITION else position, samples
            )
            for position, samples in scores_by_subgoal_position.items()
        ],
        "by_action_position": [
            build_score_row(label, samples)
            for label in _ACTION_POSITIONS
            if (samples := scores_by_action_position[label])
        ],
        "confusion": {row: [confusion[row, column] for column in _ACTION_NAMES] for row in _ACTION_NAMES},
        "errors": [(*pair, count) for pair, count in confusion.most_common() if pair[0] != pair[1]],
    }
