"""Read a data directory into trajectories and episodes, and validate it against its split file."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec import Struct

from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, read_json, to_optional_path
from alfred_ext.data.layout import (
    DEMONSTRATED_SPLITS,
    SPLITS,
    TEST_SPLITS,
    TRAIN,
    Layout,
    TrajectoryFile,
    find_files,
)
from alfred_ext.data.sample_marker import SAMPLE_CAVEAT, is_sample
from alfred_ext.data.splits import SplitEntry, check_held_out_splits, describe_moved_episodes, read_split_file
from alfred_ext.data.trajectory import FILE_NAME, TRAJECTORY_DESCRIPTION, Episode, Trajectory, read_trajectory

_FilesByTask = dict[str, list[TrajectoryFile]]


class _PreprocessedHeader(Struct):
    split: str = ""


@dataclass(frozen=True)
class Corpus:
    root: Path
    trajectories: dict[str, list[Trajectory]]
    """Every trajectory on disk, by split. Splits that are absent have no key."""
    episodes: dict[str, list[Episode]]
    """The split file's entries or, without one, every annotation on disk. Empty splits have no key."""
    split_file: Path | None = None
    split_caveats: tuple[str, ...] = ()
    """The differences between the split file and the split directories."""

    @property
    def is_sample(self) -> bool:
        return is_sample(self.root)

    @property
    def caveats(self) -> list[str]:
        """The notes to report with any score on this data."""
        return [SAMPLE_CAVEAT] * self.is_sample + list(self.split_caveats)

    def list_trajectories(self) -> list[Trajectory]:
        return [trajectory for split in self.trajectories.values() for trajectory in split]

    def list_episodes(self) -> list[Episode]:
        return [episode for split in self.episodes.values() for episode in split]

    def list_input_paths(self) -> list[Path | None]:
        """Return the paths that were read, which an output must not overwrite."""
        return [self.root, self.split_file, *(trajectory.path for trajectory in self.list_trajectories())]

    def require_episodes(self, split: str) -> list[Episode]:
        """Return the episodes of `split`, or raise `UserError` if it has none."""
        if split not in self.episodes:
            available_note = f" (available: {', '.join(self.episodes)})" if self.episodes else ""
            raise UserError(f"{self.root}: no annotated episodes in the {split} split{available_note}")
        return self.episodes[split]


def read_corpus(
    root: PathLike, split_file: PathLike | None = None, splits: Sequence[str] | None = None
) -> Corpus:
    """Read those of `splits` that exist under `root`; by default, all except the test splits.

    Raise `UserError` for invalid data. Log the number of skipped trials for each reason.
    """
    root, splits = Path(root), [splits] if isinstance(splits, str) else splits
    return build_corpus(root, find_files(root), to_optional_path(split_file), splits)


def build_corpus(
    root: Path,
    layout: Layout,
    split_file: Path | None,
    splits: Sequence[str] | None = None,
    already_read: Mapping[Path, Trajectory] | None = None,
) -> Corpus:
    """Read the files of `layout` as `read_corpus` does, reusing the trajectories in `already_read`."""

    def is_selected(split: str) -> bool:
        return split not in TEST_SPLITS if splits is None else split in splits

    files = sorted(map(_apply_stored_split, layout.files), key=lambda file: _get_split_order(file.split))
    training_files = [file for file in files if file.split == TRAIN]
    entries_with_paths = {}
    if split_file:
        entries, files_by_task = read_split_file(split_file), _index_by_task(files)
        entries_with_paths = _resolve_entries(split_file, entries, root, files_by_task, is_selected)
        if entries.get(TRAIN):
            matches = (
                file for entry in entries[TRAIN] for file in _find_matches(entry, TRAIN, files_by_task)
            )
            training_files = list(dict.fromkeys(matches))
    listed_paths = {path for pairs in entries_with_paths.values() for path, _ in pairs}
    load_trajectory = cache(lambda path: (already_read or {}).get(path) or read_trajectory(path))
    trajectories: dict[str, list[Trajectory]] = defaultdict(list)
    episodes: dict[str, list[Episode]] = defaultdict(list)
    skipped_trials = [(path, reason) for split, path, reason in layout.skipped if is_selected(split)]
    for path, split, _, repeat_idx in files:
        if not (is_selected(split) or path in listed_paths):
            continue
        trajectory = load_trajectory(path)
        if not trajectory.actions and split not in TEST_SPLITS:
            if split in DEMONSTRATED_SPLITS or path in listed_paths:
                raise UserError(f"{path}: no actions under plan.low_actions")
            skipped_trials.append((path, "no actions under plan.low_actions"))
            continue
        trajectories[split].append(trajectory)
        if not trajectory.annotations:
            skipped_trials.append((path, "no instructions under turk_annotations or template"))
        elif not split_file:
            indices = range(len(trajectory.annotations)) if repeat_idx is None else [repeat_idx]
            episodes[split] += [_create_episode(trajectory, index, "the file name") for index in indices]
    for split, pairs in entries_with_paths.items():
        for path, entry in pairs:
            episode = _create_episode(load_trajectory(path), entry.repeat_idx, str(split_file))
            override = entry.override_annotation(episode.annotation)
            episodes[split].append(Episode(episode.trajectory, entry.repeat_idx, override))
    check_held_out_splits(episodes, files, training_files, load_trajectory, split_file or root)
    caveats = tuple(describe_moved_episodes(episodes, files))
    corpus = Corpus(root, dict(trajectories), dict(episodes), split_file, caveats)
    _log_notices(corpus, skipped_trials)
    if not trajectories:
        directories = ", ".join(f"{split}/" for split in splits or DEMONSTRATED_SPLITS)
        raise UserError(f"{root}: no {FILE_NAME} under {directories}")
    return corpus


def _apply_stored_split(file: TrajectoryFile) -> TrajectoryFile:
    if file.repeat_idx is None:
        return file
    header = read_json(file.path, _PreprocessedHeader, TRAJECTORY_DESCRIPTION)
    return file._replace(split=header.split or file.split)


def _get_split_order(split: str) -> tuple[int, str]:
    return SPLITS.index(split) if split in SPLITS else len(SPLITS), split


def _create_episode(trajectory: Trajectory, repeat_idx: int, reference_source: str) -> Episode:
    if not 0 <= repeat_idx < len(trajectory.annotations):
        raise UserError(
            f"{reference_source} refers to annotation {repeat_idx} of {trajectory.path}, "
            f"expected 0 <= repeat_idx < {len(trajectory.annotations)}"
        )
    return Episode(trajectory, repeat_idx)


def _index_by_task(files: list[TrajectoryFile]) -> _FilesByTask:
    files_by_task = defaultdict(list)
    for file in files:
        for task in {file.task, f"{file.split}/{file.task}"}:
            files_by_task[task].append(file)
    return files_by_task


def _find_matches(entry: SplitEntry, split: str, files_by_task: _FilesByTask) -> list[TrajectoryFile]:
    """Return the files that match `entry`. Those in the directory of `split` take precedence."""
    matches = [file for file in files_by_task[entry.task] if file.repeat_idx in (None, entry.repeat_idx)]
    return [file for file in matches if file.split == split] or matches


def _resolve_entries(
    split_file: Path,
    entries: dict[str, list[SplitEntry]],
    root: Path,
    files_by_task: _FilesByTask,
    is_selected: Callable[[str], bool],
) -> dict[str, list[tuple[Path, SplitEntry]]]:
    """Pair each entry with its file, by split. Entries of a top-level list take their directory's split."""

    def find_file(entry: SplitEntry, split: str) -> TrajectoryFile | None:
        matches = _find_matches(entry, split, files_by_task)
        if len(matches) > 1 and not matches[0].path.samefile(matches[1].path):
            raise UserError(
                f"{split_file} lists {entry.task}, which matches both {matches[0].path} and {matches[1].path}"
            )
        return matches[0] if matches else None

    splits_on_disk, entries_with_paths = (
        {file.split for files in files_by_task.values() for file in files},
        defaultdict(list),
    )
    for split in sorted((name for name in entries if not name or is_selected(name)), key=_get_split_order):
        pairs = [(find_file(entry, split), entry) for entry in entries[split]]
        # A data directory may contain only some of ALFRED's splits.
        if split in SPLITS and split not in splits_on_disk and not any(file for file, _ in pairs):
            continue
        if missing_tasks := list(dict.fromkeys(entry.task for file, entry in pairs if file is None)):
            suffix = f" (and {len(missing_tasks) - 1:,} more)" if len(missing_tasks) > 1 else ""
            path = (root / split if (root / split).is_dir() else root) / missing_tasks[0] / FILE_NAME
            raise UserError(f"{split_file} lists {path}, which does not exist{suffix}")
        for file, entry in pairs:
            if file and is_selected(split or file.split):
                entries_with_paths[split or file.split].append((file.path, entry))
    return entries_with_paths


def _log_notices(corpus: Corpus, skipped_trials: list[tuple[Path, str]]) -> None:
    paths_by_reason = defaultdict(list)
    for path, reason in skipped_trials:
        paths_by_reason[reason].append(path)
    for reason, paths in paths_by_reason.items():
        count_text = f"{len(paths):,} trials, such as" if len(paths) > 1 else "1 trial,"
        log_message(f"Skipping {count_text} {paths[0]}: {reason}.")
    if template_count := sum(trajectory.from_template for trajectory in corpus.list_trajectories()):
        log_message(
            f"Using the `template` instructions of {template_count:,} trajectories without turk_annotations."
        )
