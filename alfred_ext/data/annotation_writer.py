"""Add and remove annotation sets in trajectory files, or in copies of them, preserving all other bytes."""

import json
import os
import re
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from boltons.iterutils import chunked_iter, unique_iter

from a2lctc.records import Alignment, Explanation
from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import is_read_only, read_bytes, wrap_read_errors, write_bytes
from alfred_ext.core.provenance import hash_json
from alfred_ext.data.annotations import (
    SetProvenance,
    StoredSubtasks,
    decode_provenance,
    decode_spans,
    decode_subtasks,
    is_edited,
)
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.layout import TEST_SPLITS
from alfred_ext.data.sample_marker import MARKER_FILES
from alfred_ext.data.trajectory import (
    FILE_NAME,
    PREPROCESSED_DIRECTORY,
    TRAJECTORY_DESCRIPTION,
    Trajectory,
    read_trajectory,
)

_WRITER_THREAD_COUNT = 16
"""Exceeds the CPU count, since a writer thread spends most of its time in `fsync`."""
_FILES_PER_CHUNK = 16
_COPY_HINT = "`alfred-ext segment --copy-to DIR` annotates a copy, which other commands take as --data DIR"
_UNLINKED_NAMES = {FILE_NAME, f"{FILE_NAME}.part", PREPROCESSED_DIRECTORY}
"""The official preprocessing writes to these paths, so a symbolic link would modify the original."""
_SUBTASKS_KEY = b'"subtasks"'
_WHITESPACE = b" \t\r\n"
_FIRST_INDENT_PATTERN = re.compile(rb"\{([ \t\r\n]*)")


class WriteResult(NamedTuple):
    files_changed: int
    edited_paths: list[Path]
    """The files whose edited spans were preserved instead of being replaced."""


class EncodedSet(NamedTuple):
    """One trajectory's entries under `methods` and `sources`, as JSON."""

    spans: bytes
    provenance: bytes


def check_replaceable(trajectories: Sequence[Trajectory], name: str, provenance: SetProvenance) -> None:
    """Raise if the stored set `name` has a different provenance, or is stale and may contain edits."""
    for trajectory in trajectories:
        stored_subtasks = decode_subtasks(trajectory.stored_subtasks, trajectory.path)
        _check_replaceable(trajectory, stored_subtasks, name, provenance)


def _is_current(
    existing_provenance: SetProvenance | None, trajectory: Trajectory, provenance: SetProvenance
) -> bool:
    return bool(
        existing_provenance
        and existing_provenance.strip_trajectory_fields() == provenance
        and existing_provenance.fingerprint == trajectory.fingerprint()
    )


def _check_replaceable(
    trajectory: Trajectory, stored_subtasks: StoredSubtasks, name: str, provenance: SetProvenance
) -> None:
    if name not in stored_subtasks.methods:
        return
    existing_provenance = decode_provenance(stored_subtasks, name, trajectory.path)
    if existing_provenance is None or existing_provenance.strip_trajectory_fields() != provenance:
        reason = f"has a different provenance ({_describe_difference(existing_provenance, provenance)})"
    elif existing_provenance.fingerprint == trajectory.fingerprint():
        return
    elif not existing_provenance.spans_fingerprint or is_edited(stored_subtasks, name, trajectory.path):
        reason = "is stale, since its instructions or actions have changed, and may contain edits"
    else:
        return
    raise UserError(
        f"{trajectory.path}: its set {name!r} {reason}. "
        "Pass --name to store an additional set, or --overwrite to replace it"
    )


def _describe_difference(existing_provenance: SetProvenance | None, provenance: SetProvenance) -> str:
    if existing_provenance is None:
        return "no entry under subtasks.sources"
    if existing_provenance.model != provenance.model:
        return (
            f"with the {existing_provenance.model} model"
            if existing_provenance.model
            else "with a model fitted for it"
        )
    stored_fields, expected_fields = (
        {
            "method": compared_provenance.method,
            "seed": compared_provenance.seed,
            **compared_provenance.settings,
            "splitter": compared_provenance.splitter,
        }
        for compared_provenance in (existing_provenance, provenance)
    )
    for key, value in stored_fields.items():
        if key != "training" and expected_fields.get(key) != value:
            return f"with {key} {value}, expected {expected_fields.get(key)}"
    is_same_training = stored_fields.get("training") == expected_fields.get("training")
    return "with other data or settings" if is_same_training else "by another release's training"


def encode_set(
    trajectory: Trajectory, explanations: Sequence[Explanation], provenance: SetProvenance
) -> EncodedSet:
    """Encode the sub-tasks and log-likelihood ratios in `explanations`, one per annotation."""
    spans = msgspec.Raw(msgspec.json.encode([explanation.subtasks for explanation in explanations]))
    fields = msgspec.structs.asdict(provenance)
    del fields["edited"], fields["edits_fingerprint"]  # `read_subtasks` derives both fields.
    fields |= {"fingerprint": trajectory.fingerprint(), "spans_fingerprint": hash_json(spans)}
    if None not in (log_likelihood_ratios := [explanation.fit for explanation in explanations]):
        fields["fits"] = log_likelihood_ratios
    return EncodedSet(_encode_ascii_json(spans), _encode_ascii_json(fields))


def write_subtasks(
    trajectories: Sequence[Trajectory],
    encoded_sets: Iterable[EncodedSet],
    name: str,
    provenance: SetProvenance,
    *,
    overwrite: bool = False,
    replaceable_paths: Collection[Path] = (),
) -> WriteResult:
    """Store the sets under `name` as `encoded_sets` yields them. The caller must hold the lock.

    Without `overwrite`, preserve stored spans of the same provenance, including their edits, and raise for
    a set of another provenance unless its file is in `replaceable_paths`.
    """
    encoded_by_path, edited_paths = {}, []

    def iterate_encoded_trajectories() -> Iterator[Trajectory]:
        for trajectory, encoded_set in zip(trajectories, encoded_sets, strict=True):
            encoded_by_path[trajectory.path] = encoded_set
            yield trajectory

    def add_set(trajectory: Trajectory, stored_subtasks: StoredSubtasks) -> None:
        path = trajectory.path
        spans, encoded_provenance = map(msgspec.Raw, encoded_by_path.pop(path))
        if name in stored_subtasks.methods and not overwrite:
            if path not in replaceable_paths:
                _check_replaceable(trajectory, stored_subtasks, name, provenance)
            existing_provenance = decode_provenance(stored_subtasks, name, path)
            if existing_provenance and _is_current(existing_provenance, trajectory, provenance):
                if (
                    not existing_provenance.spans_fingerprint
                ):  # Version 0.1 lacks it. Add it to detect later edits.
                    stored_subtasks.sources[name] = encoded_provenance
                if is_edited(stored_subtasks, name, path):
                    edited_paths.append(path)
                return
        stored_subtasks.methods[name], stored_subtasks.sources[name] = spans, encoded_provenance

    return WriteResult(
        _update_files(iterate_encoded_trajectories(), len(trajectories), add_set), sorted(edited_paths)
    )


class Correction(NamedTuple):
    base_name: str
    """The set that is corrected, and whose provenance the result inherits."""
    alignments: Sequence[Alignment]


def write_corrections(
    trajectories: Sequence[Trajectory], corrections: Mapping[Path, Correction], new_name: str
) -> int:
    """Store each trajectory's correction as the set `new_name`. The caller must hold the lock.

    The provenance remains that of the model, so corrected spans count as edits. The replaced spans are
    appended to its `history`, as the merge base for tables that were exported from them.
    """

    def store_correction(trajectory: Trajectory, stored_subtasks: StoredSubtasks) -> None:
        path = trajectory.path
        if stored_subtasks != decode_subtasks(trajectory.stored_subtasks, path):
            raise UserError(
                f"{path}: another command changed its annotations concurrently. Run this command again"
            )
        base_name, alignments = corrections[path]
        provenance = msgspec.json.decode(stored_subtasks.sources[base_name])
        previous_alignments = decode_spans(stored_subtasks, base_name, path)
        provenance["spans_fingerprint"] = provenance.get("spans_fingerprint") or hash_json(
            previous_alignments
        )
        spans = stored_subtasks.methods[base_name]
        if alignments != previous_alignments:
            spans = msgspec.Raw(_encode_ascii_json(alignments))
            provenance["history"] = [*provenance.get("history", []), previous_alignments]
        stored_subtasks.methods[new_name] = spans
        stored_subtasks.sources[new_name] = msgspec.Raw(_encode_ascii_json(provenance))

    return _update_files(trajectories, len(trajectories), store_correction)


def remove_subtasks(trajectories: Sequence[Trajectory], name: str | None) -> int:
    """Remove the set `name`, or all sets if it is None. A file with no set left has its original bytes."""

    def remove_sets(_: Trajectory, stored_subtasks: StoredSubtasks) -> None:
        for set_name in [name] if name is not None else list(stored_subtasks.methods):
            stored_subtasks.methods.pop(set_name, None)
            stored_subtasks.sources.pop(set_name, None)

    return _update_files(trajectories, len(trajectories), remove_sets)


def _encode_ascii_json(value: object) -> bytes:
    """Encode `value` as ASCII-only JSON, since other programs read these files in the locale's encoding."""
    content = msgspec.json.encode(value)
    return content if content.isascii() else json.dumps(json.loads(content), separators=(",", ":")).encode()


def check_writable(trajectories: Sequence[Trajectory]) -> None:
    """Raise if a trajectory's file is read-only, or if replacing it would change its owner."""
    allowed_uids = {os.geteuid()}
    for trajectory in trajectories:
        path, status = trajectory.path, trajectory.path.lstat()
        if stat.S_ISLNK(status.st_mode):
            path, status = path.resolve(), path.stat()
        owner_uid = status.st_uid
        for target, target_status in ((path.parent, None), (path, status)):
            if is_read_only(target, target_status):
                raise UserError(f"{target} is read-only. {_COPY_HINT}")
        if owner_uid not in allowed_uids and not _can_keep_owner(path.parent, owner_uid):
            raise UserError(
                f"{path} is owned by uid {owner_uid}, and replacing it would change its owner. {_COPY_HINT}"
            )
        allowed_uids.add(owner_uid)


def _can_keep_owner(directory: Path, owner_uid: int) -> bool:
    """Return whether a new file in `directory` can have `owner_uid`: as root, or on a single-uid mount."""
    with tempfile.TemporaryFile(dir=directory) as file, suppress(OSError):
        if os.fstat(file.fileno()).st_uid != owner_uid:
            os.fchown(file.fileno(), owner_uid, -1)
        return True
    return False


def _get_entry_key(path: Path) -> tuple[int, int, str]:
    """Return a key that is equal for all paths that resolve to the same directory entry."""
    resolved_path = path.resolve() if path.is_symlink() else path
    directory_status = resolved_path.parent.stat()
    return directory_status.st_dev, directory_status.st_ino, resolved_path.name


def _update_files(
    trajectories: Iterable[Trajectory],
    trajectory_count: int,
    modify_subtasks: Callable[[Trajectory, StoredSubtasks], None],
) -> int:
    """Apply the in-place `modify_subtasks` to each file's `subtasks`. Return the modified file count."""

    def update_file(trajectory: Trajectory) -> bool:
        # Read again under the lock: another command may have written since the corpus was read.
        with wrap_read_errors(trajectory.path, TRAJECTORY_DESCRIPTION):
            document = read_bytes(trajectory.path)
            value_range = find_value_range(document, trajectory.stored_subtasks)
        stored_subtasks = decode_subtasks(document[slice(*value_range)], trajectory.path)
        previous_entries = (dict(stored_subtasks.methods), dict(stored_subtasks.sources))
        modify_subtasks(trajectory, stored_subtasks)
        if (stored_subtasks.methods, stored_subtasks.sources) == previous_entries:
            return False
        value = msgspec.json.encode(stored_subtasks) if stored_subtasks.methods else b""
        write_bytes(trajectory.path, splice_value(document, value_range, value))
        return True

    def update_chunk(chunk: list[Trajectory]) -> int:
        changed_count = sum(map(update_file, chunk))
        advance(len(chunk))
        return changed_count

    # Symbolic links can alias a file, and two threads must not write it concurrently.
    distinct_trajectories = unique_iter(trajectories, key=lambda trajectory: _get_entry_key(trajectory.path))
    with show_progress("Writing", trajectory_count) as advance:
        pool = ThreadPoolExecutor(_WRITER_THREAD_COUNT)
        try:
            return sum(pool.map(update_chunk, chunked_iter(distinct_trajectories, _FILES_PER_CHUNK)))
        finally:
            pool.shutdown(cancel_futures=True)


class _SubtasksField(msgspec.Struct):
    subtasks: msgspec.Raw = msgspec.Raw()


def find_value_range(document: bytes, expected_value: bytes = b"") -> tuple[int, int]:
    """Return the byte range of the top-level `subtasks` value, or (0, 0) if the key is absent.

    Skip parsing if the value equals `expected_value` and is at the end, where `splice_value` appends it.
    """
    # Search backwards, since the key is appended, and skip the opening quote, which is a frequent byte.
    if document.rfind(_SUBTASKS_KEY[1:]) < 0:
        return 0, 0
    if expected_value:
        end = _skip_whitespace_backwards(document, max(document.rfind(b"}"), 0))
        entry = _SUBTASKS_KEY + b": " + expected_value
        if document.endswith(entry, 0, end) and document[end - len(entry) - 1] in _WHITESPACE + b",":
            return end - len(expected_value), end
    value = msgspec.json.decode(memoryview(document)[document.index(b"{") :], type=_SubtasksField).subtasks
    if not value:
        return 0, 0
    # A raw value is a view into the document, so the two addresses give its offset.
    start = (
        np.frombuffer(memoryview(value), np.uint8).ctypes.data - np.frombuffer(document, np.uint8).ctypes.data
    )
    return start, start + len(value)


def splice_value(document: bytes, value_range: tuple[int, int], value: bytes) -> bytes:
    """Return `document` with `subtasks` set to `value`, or without the key if `value` is empty.

    `value_range` comes from `find_value_range`. A new key is appended with the first key's indentation.
    """
    start, end = value_range
    view = memoryview(document)
    if end and value:
        return b"".join([view[:start], value, view[end:]])
    if end:
        key_offset = document.rindex(_SUBTASKS_KEY, 0, start)
        previous_token_end = _skip_whitespace_backwards(document, key_offset)
        if document[previous_token_end - 1 : previous_token_end] == b",":
            return b"".join([view[: previous_token_end - 1], view[end:]])
        # Another program has moved the key to the front.
        return document[:key_offset] + document[document.index(b",", end) + 1 :].lstrip(_WHITESPACE)
    if not value:
        return document
    indent = next(_FIRST_INDENT_PATTERN.finditer(document))[1]
    insertion_offset = _skip_whitespace_backwards(document, document.rindex(b"}"))
    return b"".join(
        [view[:insertion_offset], b",", indent, _SUBTASKS_KEY, b": ", value, view[insertion_offset:]]
    )


def _skip_whitespace_backwards(document: bytes, index: int) -> int:
    while document[index - 1] in _WHITESPACE:
        index -= 1
    return index


def plan_copies(corpus: Corpus, destination: Path) -> dict[Path, Trajectory]:
    """Map each trajectory's path to its copy under `destination`. Existing copies keep their annotations."""
    if destination.resolve().is_relative_to(corpus.root.resolve()):
        raise UserError(f"--copy-to {destination} is inside {corpus.root}, expected a directory outside it")
    return {
        original.path: _plan_copy(original, destination / original.path.relative_to(corpus.root))
        for original in corpus.list_trajectories()
    }


def create_copies(corpus: Corpus, copies: dict[Path, Trajectory], destination: Path) -> None:
    """Copy the missing trajectory files and link all other files. The caller must lock `destination`."""
    root = corpus.root.resolve()
    missing_trajectories = [
        original for original in corpus.list_trajectories() if not copies[original.path].path.exists()
    ]
    with show_progress("Copying", len(missing_trajectories)) as advance:
        _link_entries(root, destination, [*MARKER_FILES, "features", "layouts", *TEST_SPLITS])
        _link_entries(root.parent, destination, ["layouts"])  # The location that `download` uses.
        for trajectory in missing_trajectories:
            copy_path, directory = copies[trajectory.path].path, trajectory.directory.resolve()
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            names = [path.name for path in directory.iterdir() if path.name not in _UNLINKED_NAMES]
            _link_entries(directory, copies[trajectory.path].directory, names)
            write_bytes(copy_path, read_bytes(trajectory.path))
            advance(1)


def _plan_copy(original: Trajectory, copy_path: Path) -> Trajectory:
    if not copy_path.exists():
        return msgspec.structs.replace(original, path=copy_path)
    if copy_path.resolve() == original.path.resolve():
        raise UserError(f"{copy_path} is a link to the original. Pass --copy-to with another directory")
    existing_copy = read_trajectory(copy_path)
    if _read_without_subtasks(copy_path) != _read_without_subtasks(original.path):
        raise UserError(
            f"{copy_path} exists and differs from {original.path}. Pass --copy-to with another directory"
        )
    return existing_copy


def _read_without_subtasks(path: Path) -> bytes:
    with wrap_read_errors(path, TRAJECTORY_DESCRIPTION):
        document = read_bytes(path)
        return splice_value(document, find_value_range(document), b"")


def _link_entries(source_directory: Path, destination: Path, names: Sequence[str]) -> None:
    for name in names:
        if (source_directory / name).exists() and not os.path.lexists(destination / name):
            (destination / name).symlink_to(source_directory / name)
