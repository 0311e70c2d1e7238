"""Split files: their entries, their split names, and the checks against training data leakage."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from msgspec import Meta, Raw, Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_json, read_text, wrap_read_errors
from alfred_ext.core.provenance import hash_json
from alfred_ext.data.layout import SPLITS, TEST_SPLITS, TRAIN, VALIDATION_SPLITS, TrajectoryFile
from alfred_ext.data.schema import Annotation
from alfred_ext.data.trajectory import Episode, Trajectory, read_scene_number

_SPLIT_FILE_DESCRIPTION = "a split file"
_TEXT_KEYS = ("instruction", "goal", "step", "task_desc", "high_desc")
"""Unknown keys that match these, ignoring case and a plural s, are rejected so that no text is lost."""

_Text = Annotated[str, Meta(pattern=r"\w")]


class SplitEntry(Struct, omit_defaults=True):
    task: str
    repeat_idx: int
    instruction: _Text | Annotated[tuple[_Text, ...], Meta(min_length=1)] | None = None
    """A string replaces all of the annotation's text. A list replaces its steps."""
    goal: _Text | None = None

    def override_annotation(self, annotation: Annotation) -> Annotation | None:
        """Return `annotation` with this entry's text applied, or None if it is unchanged."""
        if isinstance(self.instruction, str):
            # The original steps would leak information that the new text omits or contradicts.
            override = Annotation(self.goal or self.instruction, (self.instruction,))
        else:
            override = Annotation(self.goal or annotation.goal, self.instruction or annotation.steps)
        return None if override == annotation else override


def read_split_file(path: Path) -> dict[str, list[SplitEntry]]:
    """Return the entries by split name. A top-level list has the empty name."""
    with wrap_read_errors(path, _SPLIT_FILE_DESCRIPTION):
        text = read_text(path, _SPLIT_FILE_DESCRIPTION, allow_pipe=True)
        content = msgspec.json.decode(text, type=dict[str, list[dict[str, Any]]] | list[dict[str, Any]])
    groups = content if isinstance(content, dict) else {"": content}
    if not any(groups.values()):
        raise UserError(f"{path}: not {_SPLIT_FILE_DESCRIPTION}: it lists no episode")
    keys = {key for entries in groups.values() for entry in entries for key in entry}
    for key in sorted(keys - set(SplitEntry.__struct_fields__)):
        if key.strip().casefold().removesuffix("s") in _TEXT_KEYS:
            raise UserError(f"{path}: an entry has the unknown key {key!r}; use `instruction` or `goal`")
    entries_by_split = {}
    for split, entries in groups.items():
        with wrap_read_errors(f"{path}, {split}" if split else path, _SPLIT_FILE_DESCRIPTION):
            entries_by_split[split] = msgspec.convert(entries, list[SplitEntry])
    return entries_by_split


_METRICS_KEYS = ("alignment", "caveats", "features", "room_geometry", "run", "step", "world")
_MAX_FILE_NAME_LENGTH = 80


def select_default_splits(root: Path, split_file: Path | None) -> tuple[str, ...]:
    """Return the available validation splits or, if `split_file` lists none, its non-standard splits."""
    groups = split_file and read_json(split_file, dict[str, list[Raw]] | list[Raw], _SPLIT_FILE_DESCRIPTION)  # type: ignore[arg-type]
    listed_splits: Sequence[str] = VALIDATION_SPLITS
    if isinstance(groups, dict) and not groups.get(""):
        listed_splits = [name for name, entries in groups.items() if entries]
    validation_splits = tuple(name for name in VALIDATION_SPLITS if name in listed_splits)
    return (
        tuple(name for name in validation_splits if (root / name).is_dir())
        or validation_splits
        or tuple(name for name in listed_splits if name not in SPLITS)
        or VALIDATION_SPLITS
    )


def get_metrics_key(split: str) -> str:
    """Return the split's key in `metrics.json`, which must not collide with that file's other keys."""
    return f"split:{split}" if split in _METRICS_KEYS or split.startswith("split:") else split


def get_split_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `metrics` that `get_metrics_key` names, by split."""
    return {key.removeprefix("split:"): value for key, value in metrics.items() if key not in _METRICS_KEYS}


def encode_file_name(split: str) -> str:
    """Return a single path component that is unique to `split`."""
    name = quote(split, safe="", errors="surrogateescape").replace(".", "%2E")
    return name if len(name) <= _MAX_FILE_NAME_LENGTH else f"{name[:_MAX_FILE_NAME_LENGTH]}-{hash_json(name)}"


_HELD_OUT_SPLITS = VALIDATION_SPLITS + TEST_SPLITS
_UNSEEN_SPLITS = ("valid_unseen", "tests_unseen")


def check_held_out_splits(
    episodes: Mapping[str, Sequence[Episode]],
    files: Sequence[TrajectoryFile],
    training_files: Sequence[TrajectoryFile],
    load_trajectory: Callable[[Path], Trajectory],
    source_path: Path,
) -> None:
    """Raise if a held-out split has a training trial, a duplicate or, if unseen, a training room.

    `training_files` are those of `files` that count as training data, whether or not they were read.
    `source_path` is the split file or the directory that defines the splits.
    """
    files_by_path = {file.path: file for file in files}
    training_by_name = defaultdict(list)
    for file in training_files:
        training_by_name[_get_trial_name(file)].append(file.path)
    for episode in episodes.get(TRAIN, ()):
        training_by_name[episode.trajectory.task_id].append(episode.trajectory.path)
    for split in _HELD_OUT_SPLITS:
        held_out_episodes = episodes.get(split, ())
        counts = Counter((episode.trajectory.path, episode.id) for episode in held_out_episodes)
        for (_, episode_id), count in counts.items():
            if count > 1:
                raise UserError(f"{source_path}: {split} lists {episode_id} {count} times, expected once")
        trajectories = {episode.trajectory.path: episode.trajectory for episode in held_out_episodes}
        for path, trajectory in trajectories.items():
            names = (_get_trial_name(files_by_path[path]), trajectory.task_id)
            candidates = (match for name in names for match in training_by_name.get(name, ()))
            for training_trajectory in map(load_trajectory, candidates):
                if (training_trajectory.task_id, training_trajectory.actions) == (
                    trajectory.task_id,
                    trajectory.actions,
                ):
                    raise UserError(
                        f"{source_path}: {split} includes {trajectory.task_id}, which is the training trial "
                        f"{training_trajectory.path}. Remove it from {split}, "
                        "or pass a split file whose `train` omits it"
                    )
        if split in _UNSEEN_SPLITS:
            _check_unseen_rooms(
                split, [files_by_path[path] for path in trajectories], training_files, source_path
            )


def _get_trial_name(file: TrajectoryFile) -> str:
    return file.task.rpartition("/")[2]


def _check_unseen_rooms(
    split: str, files: Sequence[TrajectoryFile], training_files: Sequence[TrajectoryFile], source_path: Path
) -> None:
    """Raise if `files` and `training_files` share a room. Skip this slow check if no trial was moved."""
    if all(file.split == split for file in files) and all(file.split == TRAIN for file in training_files):
        return
    training_rooms = {read_scene_number(file.path) for file in training_files}
    for file in files:
        if (room := read_scene_number(file.path)) in training_rooms:
            raise UserError(
                f"{source_path}: {split} includes {file.path}, whose room {room} is also in training. "
                f"List it under {split.replace('unseen', 'seen')} or a split of another name"
            )


def describe_moved_episodes(
    episodes: Mapping[str, Sequence[Episode]], files: Sequence[TrajectoryFile]
) -> list[str]:
    """Return a caveat for each split that takes episodes from another of ALFRED's split directories.

    A model that was trained on ALFRED's own splits may have seen them, even if `train` excludes them.
    """
    directories = {file.path: file.split for file in files}
    counts = Counter(
        (split, directories[episode.trajectory.path]) for split in episodes for episode in episodes[split]
    )
    return [
        f"{split} has {count:,} episode(s) of {directory}/"
        for (split, directory), count in counts.items()
        if directory != split and directory in SPLITS and (split in SPLITS or directory == TRAIN)
    ]
