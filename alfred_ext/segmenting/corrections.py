"""`alfred-ext correct`: merging the edits in an exported table into a stored annotation set."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from a2lctc.records import Subtask
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, lock_path
from alfred_ext.core.tables import read_table
from alfred_ext.data.annotation_writer import Correction, check_writable, write_corrections
from alfred_ext.data.annotations import (
    CORRECTED_NAME,
    DEFAULT_NAME,
    check_alignments,
    find_span_error,
    list_set_names,
    read_subtasks,
)
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.revisions import (
    REVISION_COLUMN,
    SetHistory,
    get_text_order,
    is_derived,
    is_model_revision,
    merge_alignments,
    read_set_history,
)
from alfred_ext.data.trajectory import Episode, Trajectory

_COLUMNS = ("id", "step", "text", "start", "end")
_INTEGER_PATTERN = re.compile(r"([0-9]{1,9})([.,]0+)?")
_ROUNDING_TOLERANCE = 0.0051
"""Spreadsheets may round a confidence to the two decimals that they display."""


@lru_cache(maxsize=1024)
def _parse_integer(cell: str) -> int | None:
    return int(match[1]) if (match := _INTEGER_PATTERN.fullmatch(cell)) else None


class _Row(NamedTuple):
    location: str
    cells: dict[str, str]

    def make_error(self, message: str) -> UserError:
        return UserError(f"{self.location}: {message}")

    def parse_integer(self, column: str) -> int:
        if (number := _parse_integer(cell := self.cells.get(column, ""))) is None:
            raise self.make_error(f"`{column}` is {cell!r}, expected a non-negative integer")
        return number

    def parse_confidence(self, exported: float | None) -> float | None:
        """Parse the `confidence` cell. Return `exported` if the cell equals it after rounding."""
        if "confidence" not in self.cells:
            return exported
        if not (cell := self.cells["confidence"]):
            return None
        try:
            confidence = float(cell.replace(",", "."))
        except ValueError:
            raise self.make_error(f"`confidence` is {cell!r}, expected a number from 0 to 1") from None
        return (
            exported
            if exported is not None and abs(confidence - exported) < _ROUNDING_TOLERANCE
            else confidence
        )


def correct(
    data: PathLike,
    table: PathLike,
    *,
    splits: PathLike | None = None,
    name: str = DEFAULT_NAME,
    save_as: str = CORRECTED_NAME,
    overwrite: bool = False,
) -> dict[str, int]:
    """Merge the edits in `table` into the annotation set `save_as`, initially a copy of the set `name`.

    With `overwrite`, `save_as` is reset to `name`, and conflicts are resolved in favour of the table. Nothing
    is written unless every row is valid. Return the counts `episodes` (in the table), `corrected` and
    `files_changed`.
    """
    rows, corpus = _read_rows(Path(table)), read_corpus(data, splits)
    trajectories = [trajectory for trajectory in corpus.list_trajectories() if trajectory.annotations]
    # Each preprocessed file of a trial repeats all its annotations, so an id may be in several files.
    episodes = [
        Episode(trajectory, index)
        for trajectory in trajectories
        for index in range(len(trajectory.annotations))
    ]
    if unknown_ids := rows.keys() - {episode.id for episode in episodes}:
        raise rows[min(unknown_ids)][0].make_error(f"{corpus.root} has no episode {min(unknown_ids)!r}")
    read_subtasks(episodes, name, corpus.root)  # Raises if the set is missing, stale or invalid.
    corrections, corrected_ids = {}, set()
    for trajectory in trajectories:
        base_name = name if overwrite else _select_base_name(trajectory, name, save_as)
        history = read_set_history(trajectory, base_name)
        alignments = list(history.current)
        for index, current in enumerate(history.current):
            if (episode := Episode(trajectory, index)).id in rows:
                alignments[index] = _merge_rows(rows[episode.id], episode, history, base_name, overwrite)
                if alignments[index] != current:
                    corrected_ids.add(episode.id)
        corrections[trajectory.path] = Correction(base_name, alignments)
    check_writable(trajectories)
    with lock_path(corpus.root):
        file_count = write_corrections(trajectories, corrections, save_as)
    return {"episodes": len(rows), "corrected": len(corrected_ids), "files_changed": file_count}


def _select_base_name(trajectory: Trajectory, name: str, save_as: str) -> str:
    """Return `save_as` if that set exists and derives from `name`, or `name` if it does not exist."""
    if save_as == name or save_as not in list_set_names(trajectory):
        return name
    if is_derived(trajectory, save_as, name):
        check_alignments(read_set_history(trajectory, save_as).current, trajectory, save_as)
        return save_as
    raise UserError(
        f"{trajectory.path}: the set {save_as!r} does not derive from the set {name!r}. Pass --name "
        f"{save_as} to add to it, another --save-as, or --overwrite to replace it"
    )


def _merge_rows(
    rows: list[_Row], episode: Episode, history: SetHistory, name: str, overwrite: bool
) -> list[Subtask]:
    """Apply the edits in `rows` to the current alignment of `episode` in the set `name`."""
    revisions = {row.cells.get(REVISION_COLUMN, "").casefold() for row in rows} - {""}
    if len(revisions) > 1:
        raise rows[0].make_error(
            f"the rows of {episode.id} have different `revision` values; use those of one export"
        )
    index, revision = episode.repeat_idx, next(iter(revisions), "")
    current, base = history.current[index], history.find_version(index, revision)
    if base is None:
        if is_model_revision(revision, _parse_subtasks(rows, episode)):
            return current
        # The revision is unknown: its set was removed or is stored elsewhere, or the column is missing.
        base = history.original[index] if history.original else None
    edited = _parse_alignment(rows, episode, base or current)
    merged = merge_alignments(base or [], current, edited)
    if not find_span_error(merged, episode.annotation.steps, len(episode.trajectory.actions)):
        return merged
    if overwrite:
        return edited
    raise rows[0].make_error(
        f"conflict in {episode.id}: both the table and the set {name!r} changed the same sub-tasks since the "
        "export. Delete that episode's rows to keep the set's version, or pass "
        f"--name {name} --save-as {name} --overwrite to take the table's"
    )


def _read_rows(path: Path) -> dict[str, list[_Row]]:
    header, lines = read_table(path, _COLUMNS, lambda cell: re.sub(r"[\s-]+", "_", cell.strip().casefold()))
    repeated = [(index, name) for index, name in enumerate(header) if name and header.count(name) > 1]
    rows_by_id = defaultdict(list)
    for line, cells in lines:
        row = _Row(f"{path}, line {line}", dict(zip_longest(header, cells[: len(header)], fillvalue="")))
        if any(cells[len(header) :]):
            raise row.make_error(f"{len(cells)} cells, expected {len(header)}; put the text in double quotes")
        for index, column in repeated:
            if "".join(cells[index : index + 1]) != row.cells[column]:
                raise row.make_error(f"its two columns `{column}` differ")
        rows_by_id[row.cells["id"].removeprefix("'")].append(row)
    return dict(rows_by_id)


def _parse_subtasks(rows: list[_Row], episode: Episode) -> list[Subtask]:
    """Parse `rows` into sub-tasks in text order, with the confidences as written."""
    steps = episode.annotation.steps
    subtasks = (replace(_parse_subtask(row, steps), confidence=row.parse_confidence(None)) for row in rows)
    return sorted(subtasks, key=get_text_order)


def _parse_alignment(rows: list[_Row], episode: Episode, base: Sequence[Subtask]) -> list[Subtask]:
    """Parse and validate `rows`, which may be in any order. `base` is the exported alignment."""
    exported = {replace(subtask, confidence=None): subtask.confidence for subtask in base}
    actions, parsed_rows = episode.trajectory.actions, []
    for row in rows:
        subtask = _parse_subtask(row, episode.annotation.steps)
        is_unchanged = subtask in exported
        # In a changed row, `actions` may still show the range that was exported.
        ranges = [subtask] if is_unchanged else [subtask, *base]
        listed_actions = tuple(row.cells.get("actions", "").split())
        if listed_actions and all(listed_actions != actions[span.start : span.end] for span in ranges):
            raise row.make_error(
                "`actions` was changed, but it is derived from the range. "
                "Change `start` and `end`, and empty `actions`"
            )
        confidence = row.parse_confidence(exported[subtask]) if is_unchanged else None
        parsed_rows.append((replace(subtask, confidence=confidence), row))
    parsed_rows.sort(key=lambda pair: get_text_order(pair[0]))
    subtasks = [subtask for subtask, _ in parsed_rows]
    if violation := find_span_error(subtasks, episode.annotation.steps, len(actions)):
        index, reason = violation
        subtask, row = parsed_rows[index]
        raise row.make_error(f"in {episode.id}, {subtask.text!r} {reason}")
    return subtasks


def _parse_subtask(row: _Row, steps: Sequence[str]) -> Subtask:
    """Parse `row`, taking the text from `steps`, since spreadsheets alter whitespace and case."""
    step, cell_text = row.parse_integer("step"), row.cells["text"]
    if step >= len(steps):
        raise row.make_error(f"`step` is {step}, but the steps are 0 to {len(steps) - 1}")
    text = steps[step]
    if row.cells.get("char_start") or row.cells.get("char_end"):
        first, last = row.parse_integer("char_start"), row.parse_integer("char_end")
        # Compare directly first: compiling a pattern for every row would dominate the run time.
        if text[first:last] != cell_text and not _compile_text_pattern(cell_text).fullmatch(
            text[first:last].strip()
        ):
            raise row.make_error(
                f"characters {first} to {last} of step {step} are {text[first:last]!r}, not {cell_text!r}. "
                "Empty `char_start` and `char_end` to search for the text"
            )
    elif len(matches := list(_compile_text_pattern(cell_text).finditer(text))) == 1:
        first, last = matches[0].span()
    else:
        raise row.make_error(
            f"{cell_text!r} occurs {len(matches)} times in step {step}, {text!r}; expected once. "
            "Fill in `char_start` and `char_end`"
        )
    return Subtask(
        text[first:last], step, (first, last), row.parse_integer("start"), row.parse_integer("end")
    )


def _compile_text_pattern(cell_text: str) -> re.Pattern[str]:
    words = r"\s+".join(map(re.escape, cell_text.split()))
    return re.compile(rf"(?<!\w){words}(?!\w)", re.IGNORECASE)
