"""Serialisation of sub-tasks as JSON Lines or as a table, for `align` and `export`."""

from collections.abc import Iterable, Sequence

import msgspec

from a2lctc.records import Alignment, Explanation
from alfred_ext.core.tables import OutputFormat, encode_table
from alfred_ext.segmenting.episodes_file import EpisodeEntry

_COLUMNS = (
    "id",
    "subtask",
    "step",
    "text",
    "char_start",
    "char_end",
    "start",
    "end",
    "confidence",
    "actions",
)


def encode_alignments(
    entries: Sequence[EpisodeEntry], explanations: Sequence[Explanation], output_format: OutputFormat
) -> bytes:
    """Encode each input line with `subtasks` and `fit` added, or a table with one row per sub-task."""
    pairs = list(zip(entries, explanations, strict=True))
    if output_format == "jsonl":
        decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
        lines = [decode(entry.line) | msgspec.structs.asdict(explanation) for entry, explanation in pairs]
        return msgspec.json.Encoder().encode_lines(lines)
    episodes = (
        (entry.episode.id, entry.episode.actions, explanation.subtasks, explanation.fit)
        for entry, explanation in pairs
    )
    return encode_subtask_table(episodes, "fit", output_format)


def encode_subtask_table(
    episodes: Iterable[tuple[str, Sequence[str], Alignment, object]],
    last_column: str,
    output_format: OutputFormat,
) -> bytes:
    """Encode one row per sub-task. Each episode is its id, actions, sub-tasks and value of `last_column`."""
    rows = (
        [
            episode_id,
            index,
            subtask.step,
            subtask.text,
            *subtask.chars,
            subtask.start,
            subtask.end,
            subtask.confidence,
            " ".join(actions[subtask.start : subtask.end]),
            last_value,
        ]
        for episode_id, actions, alignment, last_value in episodes
        for index, subtask in enumerate(alignment)
    )
    return encode_table([*_COLUMNS, last_column], rows, output_format)
