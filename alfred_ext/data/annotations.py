"""Decode and validate the annotation sets under the `subtasks` key of a trajectory."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from a2lctc.records import Subtask
from a2lctc.settings import METHODS
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors
from alfred_ext.core.provenance import hash_json
from alfred_ext.data.trajectory import Episode, Trajectory

FORMAT_VERSION = 1
DEFAULT_NAME = "a2lctc-plus"
CORRECTED_NAME = "corrected"
_ANNOTATIONS_DESCRIPTION = "valid `subtasks` annotations"


class SetProvenance(Struct, frozen=True):
    """The method, settings and data that produced an annotation set. Stored under `sources`."""

    method: str
    seed: int
    settings: dict[str, Any]
    fitted_on: list[str]
    saw_gold_subgoals: bool
    fitted_fingerprint: str = ""
    """The hash of the text and actions that the model was fitted on, or of a saved model's file."""
    model: str = ""
    """`alfred` for the bundled model, `adapted` for a fit from it, `saved` for a model file, else empty."""
    fingerprint: str = ""
    """The hash of this trajectory's instructions and actions."""
    spans_fingerprint: str = ""
    """The hash of this trajectory's sub-tasks as `segment` wrote them. Empty in files of version 0.1."""
    edited: bool = False
    """Whether any sub-task that `read_subtasks` returned differs from what `segment` wrote."""
    edits_fingerprint: str = ""
    """The hash of the edited sub-tasks."""

    @property
    def within_subgoals(self) -> bool:
        """Whether the set was aligned inside the gold subgoals, which makes its EM meaningless."""
        return bool(self.settings.get("known_subgoals"))

    @property
    def splitter(self) -> int:
        """The version of the phrase splitter. Version 1 is not stored."""
        return self.settings.get("splitter", 1)

    def strip_trajectory_fields(self) -> "SetProvenance":
        """Return a copy with only the fields that are equal for all trajectories of one set."""
        return msgspec.structs.replace(
            self, fingerprint="", spans_fingerprint="", edited=False, edits_fingerprint=""
        )


StoredAlignments = tuple[list[list[Subtask]], SetProvenance]
"""One alignment per episode or annotation, and their provenance."""


class StoredSubtasks(Struct):
    """The `subtasks` value. Sets stay encoded, so that writing one preserves the bytes of the settings."""

    format: int = FORMAT_VERSION
    methods: dict[str, msgspec.Raw] = {}
    sources: dict[str, msgspec.Raw] = {}


class _FormatHeader(Struct):
    format: int


class _StoredRatios(Struct):
    """The provenance field that stores each annotation's log-likelihood ratio."""

    fits: list[float] = []


class _StoredHistory(Struct):
    """The provenance field that stores the versions replaced by `correct`, oldest first."""

    history: list[list[list[Subtask]]] = []


def decode_subtasks(content: bytes, path: Path) -> StoredSubtasks:
    if not content:
        return StoredSubtasks()
    with wrap_read_errors(path, _ANNOTATIONS_DESCRIPTION):
        if (version := msgspec.json.decode(content, type=_FormatHeader).format) != FORMAT_VERSION:
            raise UserError(f"{path}: `subtasks` has format {version}, expected {FORMAT_VERSION}")
        return msgspec.json.decode(content, type=StoredSubtasks)


def list_set_names(trajectory: Trajectory) -> list[str]:
    return list(decode_subtasks(trajectory.stored_subtasks, trajectory.path).methods)


def read_provenance(trajectory: Trajectory, name: str) -> SetProvenance | None:
    return decode_provenance(
        decode_subtasks(trajectory.stored_subtasks, trajectory.path), name, trajectory.path
    )


def read_log_likelihood_ratio(episode: Episode, name: str) -> float | None:
    """Return the episode's log-likelihood ratio in the valid set `name`, or None if none is stored."""
    trajectory = episode.trajectory
    provenance = decode_subtasks(trajectory.stored_subtasks, trajectory.path).sources[name]
    with wrap_read_errors(trajectory.path, _ANNOTATIONS_DESCRIPTION):
        ratios = msgspec.json.decode(provenance, type=_StoredRatios).fits
    return ratios[episode.repeat_idx] if episode.repeat_idx < len(ratios) else None


def decode_provenance(stored: StoredSubtasks, name: str, path: Path) -> SetProvenance | None:
    if name not in stored.sources:
        return None
    with wrap_read_errors(path, _ANNOTATIONS_DESCRIPTION):
        return msgspec.json.decode(stored.sources[name], type=SetProvenance)


def decode_spans(stored: StoredSubtasks, name: str, path: Path) -> list[list[Subtask]]:
    with wrap_read_errors(f"{path}, subtasks.methods.{name}", "a list of sub-tasks for each annotation"):
        return msgspec.json.decode(stored.methods[name], type=list[list[Subtask]])


def decode_history(stored: StoredSubtasks, name: str, path: Path) -> list[list[list[Subtask]]]:
    with wrap_read_errors(path, _ANNOTATIONS_DESCRIPTION):
        return msgspec.json.decode(stored.sources[name], type=_StoredHistory).history


def is_edited(stored: StoredSubtasks, name: str, path: Path) -> bool:
    """Return whether the set `name` is known to differ from what `segment` wrote, ignoring formatting."""
    provenance = decode_provenance(stored, name, path)
    if provenance is None or not provenance.spans_fingerprint:
        return provenance is None
    try:
        return hash_json(decode_spans(stored, name, path)) != provenance.spans_fingerprint
    except UserError:
        return True


def read_subtasks(episodes: Sequence[Episode], name: str, root: Path) -> StoredAlignments:
    """Return each episode's sub-tasks in the set `name`, and their common provenance.

    Raise `UserError` if the set is missing, stale, invalid or mixed from several runs. Valid edits are
    accepted and flagged in the provenance. `root` is the data directory, for the command in error messages.
    """
    alignments_by_path: dict[Path, list[list[Subtask]]] = {}
    common_provenance: SetProvenance | None = None
    edits = {}
    for episode in episodes:
        trajectory = episode.trajectory
        if episode.overrides_steps:
            raise UserError(
                f"{trajectory.path}: the split file gives annotation {episode.repeat_idx} its own "
                f"`instruction`, and the set {name!r} describes the trajectory's text. Put the instruction "
                "into turk_annotations and run `alfred-ext segment`, or use a split file without it"
            )
        if trajectory.path in alignments_by_path:
            continue
        alignments_by_path[trajectory.path], provenance = _read_set(trajectory, name, root)
        if provenance.edited:
            edits[trajectory.task_id, trajectory.path.name] = alignments_by_path[trajectory.path]
        common_provenance = common_provenance or provenance.strip_trajectory_fields()
        if provenance.strip_trajectory_fields() != common_provenance:
            raise UserError(
                f"{trajectory.path}: its {name!r} annotations come from another run than those of "
                f"{episodes[0].trajectory.path}. {_format_hint(name, root, provenance)}"
            )
    if common_provenance is None:
        raise UserError(f"{root}: no episodes to read annotations for")
    if edits:
        common_provenance = msgspec.structs.replace(
            common_provenance, edited=True, edits_fingerprint=hash_json(sorted(edits.items()))
        )
    return [
        alignments_by_path[episode.trajectory.path][episode.repeat_idx] for episode in episodes
    ], common_provenance


def _read_set(trajectory: Trajectory, name: str, root: Path) -> StoredAlignments:
    path, stored = trajectory.path, decode_subtasks(trajectory.stored_subtasks, trajectory.path)
    if name not in stored.methods:
        available_note = f" (available: {', '.join(stored.methods)})" if stored.methods else ""
        raise UserError(f"{path}: no {name!r} annotations{available_note}. {_format_hint(name, root, None)}")
    if (provenance := decode_provenance(stored, name, path)) is None:
        raise UserError(f"{path}: the {name!r} annotations have no entry under subtasks.sources")
    alignments = decode_spans(stored, name, path)
    if provenance.fingerprint != trajectory.fingerprint():
        raise UserError(
            f"{path}: the {name!r} annotations are stale: its instructions or actions have changed. "
            f"{_format_hint(name, root, provenance)}"
        )
    if hash_json(alignments) == provenance.spans_fingerprint:
        return alignments, provenance
    check_alignments(alignments, trajectory, name)
    return alignments, msgspec.structs.replace(provenance, edited=bool(provenance.spans_fingerprint))


def check_alignments(alignments: list[list[Subtask]], trajectory: Trajectory, name: str) -> None:
    """Raise `UserError` for the first invalid span in `alignments`, one per annotation."""
    prefix = f"{trajectory.path}: in the set {name!r},"
    if len(alignments) != len(trajectory.annotations):
        raise UserError(
            f"{prefix} there are {len(alignments)} lists of spans, expected {len(trajectory.annotations)}"
        )
    for index, (subtasks, annotation) in enumerate(zip(alignments, trajectory.annotations, strict=True)):
        if not subtasks:
            raise UserError(f"{prefix} annotation {index} has no spans")
        if error := find_span_error(subtasks, annotation.steps, len(trajectory.actions)):
            span_index, message = error
            raise UserError(
                f"{prefix} annotation {index}, span {span_index} ({subtasks[span_index].text!r}) {message}"
            )


def find_span_error(
    subtasks: list[Subtask], steps: Sequence[str], action_count: int
) -> tuple[int, str] | None:
    """Return the index of the first invalid span and a description of the error, or None."""
    for index in range(len(subtasks)):
        if message := _describe_span_error(subtasks, index, steps, action_count):
            return index, message
    return None


def _describe_span_error(
    subtasks: list[Subtask], index: int, steps: Sequence[str], action_count: int
) -> str | None:
    subtask, previous_subtask = subtasks[index], subtasks[index - 1] if index else None
    if subtask.start != (previous_subtask.end if previous_subtask else 0):
        expected = (
            f"the span before it ends at {previous_subtask.end}"
            if previous_subtask
            else "the first must start at 0"
        )
        return f"starts at {subtask.start}, but {expected}"
    if subtask.end < subtask.start:
        return f"ends at {subtask.end}, before its start at {subtask.start}"
    if subtask.end > action_count or (index == len(subtasks) - 1 and subtask.end < action_count):
        return f"ends at {subtask.end}, but the actions end at {action_count}"
    if not 0 <= subtask.step < len(steps):
        return f"has step {subtask.step}, expected 0 to {len(steps) - 1}"
    (start, end), step = subtask.chars, steps[subtask.step]
    if not 0 <= start <= end <= len(step) or step[start:end] != subtask.text:
        return f"is not characters {start} to {end} of step {subtask.step}, {step!r}"
    if previous_subtask and (subtask.step, start) < (previous_subtask.step, previous_subtask.chars[1]):
        return f"starts at character {start} of step {subtask.step}, before the previous phrase ends"
    if subtask.confidence is not None and not 0 <= subtask.confidence <= 1:
        return f"has confidence {subtask.confidence}, expected 0 to 1"
    return None


def get_default_set_name(method: str, known_subgoals: bool) -> str:
    return f"{method}-known" if known_subgoals else method


def _format_hint(name: str, root: Path, provenance: SetProvenance | None) -> str:
    """Return a sentence with the `segment` command that writes the set `name`."""
    options_by_name: dict[str, tuple[str, bool]] = {
        get_default_set_name(method, known_subgoals): (method, known_subgoals)
        for method in METHODS
        for known_subgoals in (False, True)
    }
    method, known_subgoals = options_by_name.get(name, (DEFAULT_NAME, False))
    if provenance is not None:
        method, known_subgoals = provenance.method, provenance.within_subgoals
    command = ["alfred-ext", "segment", "--data", str(root), "--method", method]
    command += ["--known-subgoals"] if known_subgoals else []
    command += [] if name == get_default_set_name(method, known_subgoals) else ["--name", name]
    if provenance is None:
        return f"Run: {shlex.join(command)}"
    return f"To replace the set, with any edits, run: {shlex.join([*command, '--overwrite'])}"
