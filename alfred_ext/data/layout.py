"""Locate the trajectory files in a data directory, in the layouts of ALFRED and of related projects."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from alfred_ext.core.errors import UserError
from alfred_ext.data.trajectory import FILE_NAME, PREPROCESSED_DIRECTORY

TRAIN = "train"
VALIDATION_SPLITS = ("valid_seen", "valid_unseen")
DEMONSTRATED_SPLITS = (TRAIN, *VALIDATION_SPLITS)
TEST_SPLITS = ("tests_seen", "tests_unseen")
SPLITS = DEMONSTRATED_SPLITS + TEST_SPLITS
FALLBACK_SPLIT = "all"
"""The split name for a data directory that has no split subdirectories."""

_PREPROCESSED_FILE_PATTERN = re.compile(r"ann_(\d+)\.json")
_TRIAL_DEPTH, _MAX_DEPTH = 2, 5
"""The number of path components in `task/trial`, and the maximum search depth."""

_PathParts = tuple[str, ...]


class TrajectoryFile(NamedTuple):
    path: Path
    split: str
    """Derived from the path. The `split` key of a preprocessed file overrides it."""
    task: str
    """The trial's directory, in the form that a split file uses."""
    repeat_idx: int | None = None
    """The annotation index of a preprocessed file."""


class Layout(NamedTuple):
    files: list[TrajectoryFile]
    skipped: list[tuple[str, Path, str]]
    """The split, the path and the reason of each skipped directory."""


def find_files(root: Path) -> Layout:
    """Return the trajectory files of all splits under `root`, sorted by name."""
    _check_root_level(root)
    skip_reasons: list[tuple[_PathParts, str]] = []
    trials = dict(_walk_trials(os.fspath(root), (), (os.path.realpath(root),), skip_reasons))
    # The official preprocessing writes copies to `task/trial/pp/`, beside the split directories.
    original_names = {parts[-1:] for parts, indices in trials.items() if not indices}
    trials = {
        parts: indices for parts, indices in trials.items() if not (indices and parts[-1:] in original_names)
    }
    if not trials and not _has_splits(root):
        raise UserError(
            f"{root}: not an ALFRED directory: expected {FILE_NAME} or one of {', '.join(SPLITS)}"
        )
    has_splits = _has_splits(root) or all(len(parts) > _TRIAL_DEPTH for parts in trials)

    def parse_path(parts: _PathParts) -> tuple[str, str]:
        return (parts[0], "/".join(parts[1:])) if has_splits and parts else (FALLBACK_SPLIT, "/".join(parts))

    files, skipped_directories = [], []
    for parts, indices in trials.items():
        split, task = parse_path(parts)
        if not indices:
            files.append(TrajectoryFile(root.joinpath(*parts, FILE_NAME), split, task))
        elif has_splits and len(parts) <= _TRIAL_DEPTH and split not in SPLITS:
            skipped_directories.append(
                (FALLBACK_SPLIT, root.joinpath(*parts), "preprocessed, but in no split directory")
            )
        else:
            directory = root.joinpath(*parts, PREPROCESSED_DIRECTORY)
            files += [
                TrajectoryFile(directory / f"ann_{index}.json", split, task, index) for index in indices
            ]
    splits = {file.split for file in files} | set(SPLITS)
    top_directories = {parts[:1] for parts in trials}
    for parts, reason in skip_reasons:
        # Directories such as features/ and runs/ are not splits, so they need no trajectory.
        if parts[:1] in top_directories or (has_splits and parts[0] in splits):
            skipped_directories.append((parse_path(parts)[0], root.joinpath(*parts), reason))
    return Layout(files, skipped_directories)


def _has_splits(directory: Path) -> bool:
    return any(os.path.isdir(directory / split) for split in SPLITS)  # noqa: PTH112  (Path.is_dir can raise)


def _check_root_level(root: Path) -> None:
    """Raise if `root` is missing, has a broken split link, or is one level above or below the data."""
    if not root.is_dir():
        raise UserError(f"{root}: no such directory. `alfred-ext download` fetches ALFRED")
    for split in SPLITS:
        if (root / split).is_symlink() and not (root / split).exists():
            raise UserError(f"{root / split} is a link to {(root / split).readlink()}, which does not exist")
    if _has_splits(root):
        return
    parents = [root.resolve().parent] if root.resolve().name in SPLITS else []
    if suggestion := next(filter(_has_splits, (*sorted(root.iterdir()), *parents)), None):
        raise UserError(
            f"{root}: not an ALFRED directory: expected one of {', '.join(SPLITS)}. "
            f"Did you mean --data {suggestion}?"
        )


def _walk_trials(
    directory: str, parts: _PathParts, ancestors: tuple[str, ...], skip_reasons: list[tuple[_PathParts, str]]
) -> Iterator[tuple[_PathParts, list[int]]]:
    """Yield each trial's relative path and, if it has only preprocessed files, their annotation indices.

    `ancestors` are resolved paths. Paths are strings, since creating `Path` objects would dominate the time.
    """
    if os.path.lexists(f"{directory}/{FILE_NAME}"):
        yield parts, []
        return
    try:
        with os.scandir(directory) as entry_iterator:
            entries = sorted(
                (entry for entry in entry_iterator if entry.name[0] != "."), key=lambda entry: entry.name
            )
    except PermissionError:
        if not parts or parts[0] in SPLITS:
            raise
        skip_reasons.append((parts, "not readable"))
        return
    subdirectories = [entry for entry in entries if entry.is_dir()]
    if any(entry.name == PREPROCESSED_DIRECTORY for entry in subdirectories):
        matches = (
            _PREPROCESSED_FILE_PATTERN.fullmatch(path.name)
            for path in Path(directory, PREPROCESSED_DIRECTORY).iterdir()
        )
        if indices := sorted(int(match[1]) for match in matches if match):
            yield parts, indices
            return
    if len(parts) > 1 and (not subdirectories or parts[-1].startswith("trial_") or len(parts) == _MAX_DEPTH):
        skip_reasons.append((parts, f"no {FILE_NAME}"))
        return
    for entry in entries:
        if entry.is_symlink() and not Path(entry.path).exists():
            skip_reasons.append(((*parts, entry.name), "broken symbolic link"))
    for entry in subdirectories:
        resolved_path = (
            os.path.realpath(entry.path) if entry.is_symlink() else f"{ancestors[-1]}/{entry.name}"
        )
        # A link to an ancestor directory forms a cycle or includes unrelated data.
        if not (entry.is_symlink() and any(Path(path).is_relative_to(resolved_path) for path in ancestors)):
            yield from _walk_trials(
                entry.path, (*parts, entry.name), (*ancestors, resolved_path), skip_reasons
            )
