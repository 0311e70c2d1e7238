"""Revisions of a stored annotation set: identifiers, ancestry and three-way merge."""

from collections.abc import Sequence
from typing import NamedTuple

from a2lctc.records import Alignment, Subtask
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import hash_json
from alfred_ext.data.annotations import (
    CORRECTED_NAME,
    DEFAULT_NAME,
    decode_history,
    decode_provenance,
    decode_spans,
    decode_subtasks,
    list_set_names,
)
from alfred_ext.data.trajectory import Trajectory

REVISION_COLUMN = "revision"

TrajectoryAlignments = list[list[Subtask]]
"""One alignment for each annotation of a trajectory."""


class SetHistory(NamedTuple):
    """The versions of one set in one trajectory."""

    versions: list[TrajectoryAlignments]
    """Oldest first. The last is the current one."""
    original: TrajectoryAlignments | None
    """The version that `segment` wrote, if the trajectory still stores it."""

    @property
    def current(self) -> TrajectoryAlignments:
        return self.versions[-1]

    def get_revision(self, index: int) -> str:
        """Return the revision id of annotation `index`: `model-` or `edited-`, then its alignment's hash."""
        is_original = self.original is not None and self.original[index] == self.current[index]
        return f"{'model' if is_original else 'edited'}-{_hash_alignment(self.current[index])}"

    def find_version(self, index: int, revision: str) -> list[Subtask] | None:
        """Return the alignment of annotation `index` that `revision` identifies, or None."""
        alignments = (version[index] for version in reversed(self.versions))
        expected_hash = revision.partition("-")[2]
        return next((match for match in alignments if _hash_alignment(match) == expected_hash), None)


def read_set_history(trajectory: Trajectory, name: str) -> SetHistory:
    path = trajectory.path
    stored_subtasks = decode_subtasks(trajectory.stored_subtasks, path)
    versions = [*decode_history(stored_subtasks, name, path), decode_spans(stored_subtasks, name, path)]
    provenance = decode_provenance(stored_subtasks, name, path)
    # A set without `spans_fingerprint` has never been processed by `correct`.
    original_hash = (provenance and provenance.spans_fingerprint) or hash_json(versions[0])
    if hash_json(versions[0]) == original_hash:
        return SetHistory(versions, versions[0])
    # The set was edited with no record in `history`, but the set that it was copied from may be intact.
    for other_name in stored_subtasks.methods:
        other_provenance = decode_provenance(stored_subtasks, other_name, path)
        if other_provenance and other_provenance.spans_fingerprint == original_hash:
            original_alignments = decode_spans(stored_subtasks, other_name, path)
            if hash_json(original_alignments) == original_hash:
                return SetHistory([original_alignments, *versions], original_alignments)
    return SetHistory(versions, None)


def is_derived(trajectory: Trajectory, name: str, ancestor_name: str) -> bool:
    """Return whether the set `name` is a copy or a correction of the current set `ancestor_name`."""
    path = trajectory.path
    stored_subtasks = decode_subtasks(trajectory.stored_subtasks, path)
    provenance, ancestor_provenance = (
        decode_provenance(stored_subtasks, key, path) for key in (name, ancestor_name)
    )
    if not (provenance and ancestor_provenance) or provenance.fingerprint != ancestor_provenance.fingerprint:
        return False
    if provenance.strip_trajectory_fields() != ancestor_provenance.strip_trajectory_fields():
        return False
    return (
        stored_subtasks.methods[name] == stored_subtasks.methods[ancestor_name]
        or decode_spans(stored_subtasks, ancestor_name, path) in read_set_history(trajectory, name).versions
    )


def select_set_name(trajectories: Sequence[Trajectory], name: str | None) -> str:
    """Return `name` or, if it is None, the default set of `correct` if present, else that of `segment`."""
    if name is not None:
        return name
    corrected_trajectories = [
        trajectory for trajectory in trajectories if CORRECTED_NAME in list_set_names(trajectory)
    ]
    if not corrected_trajectories:
        return DEFAULT_NAME
    for trajectory in corrected_trajectories:
        if DEFAULT_NAME in list_set_names(trajectory) and not is_derived(
            trajectory, CORRECTED_NAME, DEFAULT_NAME
        ):
            raise UserError(
                f"{trajectory.path}: the set {CORRECTED_NAME!r} does not derive from {DEFAULT_NAME!r}, "
                "so neither is the default. Select one with --segments, or with --name in `export`"
            )
    log_message(f"Using the set {CORRECTED_NAME!r}, which `alfred-ext correct` wrote.")
    return CORRECTED_NAME


def is_model_revision(revision: str, alignment: Alignment) -> bool:
    """Return whether `revision` identifies `alignment` as unedited model output."""
    return revision == f"model-{_hash_alignment(alignment)}"


def _hash_alignment(alignment: Alignment) -> str:
    """Hash the spans, with confidences rounded to the two decimals that a spreadsheet preserves."""
    rows = [
        (span.step, span.chars, span.start, span.end, span.confidence and round(span.confidence, 2))
        for span in alignment
    ]
    return hash_json(rows)[:10]


def get_text_order(subtask: Subtask) -> tuple[int, tuple[int, int], int]:
    return subtask.step, subtask.chars, subtask.start


def merge_alignments(
    base_alignment: Sequence[Subtask], current_alignment: Alignment, edited_alignment: Alignment
) -> list[Subtask]:
    """Apply the difference between `base_alignment` and `edited_alignment` to `current_alignment`.

    If both change one sub-task differently, the result has overlapping spans, which indicates the conflict.
    """
    removed_subtasks, added_subtasks = (
        set(base_alignment) - set(edited_alignment),
        set(edited_alignment) - set(base_alignment),
    )
    return sorted((set(current_alignment) - removed_subtasks) | added_subtasks, key=get_text_order)
