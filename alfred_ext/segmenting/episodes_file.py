"""Reading and validation of JSON Lines episode files, the input and output of `align`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

import a2lctc
from a2lctc.records import Explanation, Span
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_text, wrap_read_errors
from alfred_ext.data.annotations import find_span_error

_DESCRIPTION = "an episode in JSON Lines (one object on each line)"


class _EpisodeLine(Struct):
    actions: list[str | int]
    id: str | int | float | None = None
    instruction: str | list[str] | None = None
    phrases: list[str] | None = None
    objects: list[str | None] = []
    gold: Raw = Raw()


class EpisodeEntry(NamedTuple):
    line: str
    episode: a2lctc.Episode
    steps: list[str]
    gold: list[Span] | None
    """The gold span of each step or phrase. Empty if the line's `gold` is not a list of valid spans."""


class _AlignedLine(Struct):
    subtasks: list[a2lctc.Subtask]
    fit: float | None = None


def read_episodes(path: Path) -> list[EpisodeEntry]:
    """Read one episode per line. A missing `id` defaults to the line number."""
    entries = []
    # Not splitlines: it also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(path, _DESCRIPTION, allow_pipe=True).split("\n"), start=1):
        if not line.strip():
            continue
        with wrap_read_errors(f"{path}, line {number}", _DESCRIPTION):
            fields = msgspec.json.decode(line, type=_EpisodeLine)
        try:
            episode = a2lctc.make_episode(
                # `phrases` takes precedence: it was usually derived from `instruction`.
                fields.instruction if fields.phrases is None else None,
                fields.actions,
                phrases=fields.phrases,
                objects=fields.objects,
                id=str(number if fields.id is None else fields.id),
            )
        except a2lctc.AlignmentError as error:
            raise UserError(f"{path}, line {number}: {error}") from error
        text = fields.phrases or fields.instruction or ""
        steps = [text] if isinstance(text, str) else text
        entries.append(
            EpisodeEntry(line, episode, steps, _parse_gold_spans(fields.gold, len(episode.actions)))
        )
    return entries


def _parse_gold_spans(gold: Raw, num_actions: int) -> list[Span] | None:
    """Parse `gold`. A value of another type is not an error, since lines may hold user-defined fields."""
    if bytes(gold) in (b"", b"null"):
        return None
    with suppress(msgspec.ValidationError):
        spans = msgspec.json.decode(gold, type=list[Span], strict=False)  # Accepts 2.0 for 2.
        if all(0 <= start <= end <= num_actions for start, end in spans):
            return spans
    return []


def read_aligned(path: Path) -> tuple[list[EpisodeEntry], list[Explanation]]:
    """Read and validate a file that `align` wrote."""
    entries, explanations = read_episodes(path), []
    if not entries:
        raise UserError(f"{path} has no episodes")
    for entry in entries:
        location = f"{path}, {entry.episode.label}"
        with wrap_read_errors(location, "a line of the output of `alfred-ext align`"):
            aligned = msgspec.json.decode(entry.line, type=_AlignedLine)
        if not aligned.subtasks:
            raise UserError(f"{location} has no `subtasks`")
        if violation := find_span_error(aligned.subtasks, entry.steps, len(entry.episode.actions)):
            raise UserError(f"{location}: span {violation[0]} {violation[1]}")
        explanations.append(Explanation(aligned.subtasks, aligned.fit))
    return entries, explanations


def check_in_place(path: Path, entries: Sequence[EpisodeEntry], explanations: Sequence[Explanation]) -> None:
    """Raise if `path` changed since `entries` were read, or holds different `subtasks` or `fit`."""
    if [entry.line for entry in read_episodes(path)] != [entry.line for entry in entries]:
        raise UserError(f"{path} was modified while it was being aligned; run the command again")
    for entry, explanation in zip(entries, explanations, strict=True):
        stored_fields = msgspec.json.decode(entry.line)
        for key, value in msgspec.json.decode(msgspec.json.encode(explanation)).items():
            if stored_fields.get(key) not in (None, value):
                raise UserError(
                    f"{path}: {entry.episode.label} already has a different `{key}`. "
                    "Pass --overwrite to replace it, or another --output"
                )
