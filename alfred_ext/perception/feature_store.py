"""Frame features in one float16 memory map, with identical frames stored once. Torch is not imported.

The index is an append-only log. A trajectory's line is written after its rows are on disk, so an interrupted
store is valid up to its last complete line. A later line for the same trajectory replaces the previous one.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_json, wrap_read_errors, write_json
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.perception.extractor import FEAT_CONV_FILE, Extractor, Features
from alfred_ext.perception.frames import FRAME_DIRECTORIES

FORMAT = 2
HEADER_FILE, INDEX_FILE, ROWS_FILE = "store.json", "index.jsonl", "rows.f16"

Origin = Literal["feat_conv", "frames", "replay"]


class _Header(Struct):
    format: int
    extractor: Extractor
    world: str | None = None
    file: str = FEAT_CONV_FILE
    """The file name in each trial directory, for rows whose origin is `feat_conv`."""


class _Entry(Struct, gc=False):
    key: str
    rows: list[int]
    """A row index for each action and for the stop. Empty if the replay failed."""
    new_frames: list[str]
    """The hashes of the frames whose rows this entry appended."""
    origin: Origin | None = None
    stamp: str = ""


class StoreUpdate(NamedTuple):
    trajectory: Trajectory
    frame_hashes: Sequence[str]
    origin: Origin
    stamp: str
    """A hash of the source files' metadata or, for a replay, of the trajectory and the simulator."""


def hash_frame(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def get_store_key(trajectory: Trajectory) -> str:
    """Combine the task id with a hash of the actions, so that editing the actions invalidates the entry."""
    return f"{trajectory.task_id}:{hashlib.sha256(' '.join(trajectory.actions).encode()).hexdigest()[:12]}"


class FeatureStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        header = read_json(directory / HEADER_FILE, _Header, "a feature store")
        if header.format not in (1, FORMAT):  # Format 1 has no `shape`, and the default is correct for it.
            raise UserError(f"{directory} has feature store format {header.format}, expected 1 to {FORMAT}")
        self.extractor, self.world, self.file = header.extractor, header.world, header.file
        with wrap_read_errors(directory / INDEX_FILE, "a feature store's index"):
            index = (directory / INDEX_FILE).read_bytes()
            self._index_size = index.rfind(b"\n") + 1
            entries = msgspec.json.Decoder(_Entry).decode_lines(index[: self._index_size])
        self._entries = {entry.key: entry for entry in entries}
        self._frame_hashes = [frame_hash for entry in entries for frame_hash in entry.new_frames]
        self._row_indices = {frame_hash: row for row, frame_hash in enumerate(self._frame_hashes)}
        if (size := (directory / ROWS_FILE).stat().st_size) < (
            expected_size := self.row_count * self.extractor.row_bytes
        ):
            raise UserError(
                f"{directory / ROWS_FILE} has {size:,} bytes, expected {expected_size:,}. Rebuild the store"
            )
        self._memory_map: Features | None = None

    @classmethod
    def create(cls, directory: Path, extractor: Extractor, world: str | None, file: str) -> "FeatureStore":
        """Create a store in `directory`, which must be empty or contain a store without rows."""
        if not (directory / HEADER_FILE).exists():
            if unexpected_names := {path.name for path in directory.iterdir()} - {
                INDEX_FILE,
                ROWS_FILE,
                f"{HEADER_FILE}.part",
            }:
                raise UserError(
                    f"{directory} contains {min(unexpected_names)}, expected a feature store or no files"
                )
            if any(
                (directory / name).exists() and (directory / name).stat().st_size
                for name in (INDEX_FILE, ROWS_FILE)
            ):
                raise UserError(f"{directory / HEADER_FILE} is missing. Delete {directory} and rebuild it")
        (directory / INDEX_FILE).touch()
        (directory / ROWS_FILE).touch()
        write_json(directory / HEADER_FILE, _Header(FORMAT, extractor, world, file))
        return cls(directory)

    @property
    def origins(self) -> set[Origin]:
        """The origins that the entries record. Entries of format 1 may have none."""
        return {entry.origin for entry in self._entries.values() if entry.origin}

    @property
    def row_count(self) -> int:
        return len(self._frame_hashes)

    def has_trajectory(self, trajectory: Trajectory) -> bool:
        return bool(self._get_rows(trajectory))

    def has_replay_failed(self, trajectory: Trajectory) -> bool:
        return self._get_rows(trajectory) == []

    def has_frame(self, frame_hash: str) -> bool:
        return frame_hash in self._row_indices

    def get_origin(self, trajectory: Trajectory) -> tuple[Origin | None, str]:
        """Return the origin and the source fingerprint of the entry for `trajectory`."""
        entry = self._entries[get_store_key(trajectory)]
        return entry.origin, entry.stamp

    def hash_frames(self, trajectory: Trajectory) -> list[str]:
        """Return each step's frame hash, or an empty list if the store has no rows for `trajectory`."""
        return [self._frame_hashes[row] for row in self._get_rows(trajectory) or ()]

    def get_loader(self, trajectory: Trajectory) -> Callable[[], Features]:
        if not (rows := self._get_rows(trajectory)):
            raise UserError(
                f"{self.directory} has no features for {trajectory.path}. Run `alfred-ext features`"
            )
        if self._memory_map is None:
            shape = (self.row_count, *self.extractor.row_shape)
            self._memory_map = np.asarray(np.memmap(self.directory / ROWS_FILE, np.float16, "r", shape=shape))
        features = self._memory_map
        return lambda: features[rows].transpose(0, 3, 1, 2)

    def append(self, updates: Sequence[StoreUpdate], new_frames: dict[str, Features]) -> None:
        """Log `updates`. `new_frames` maps each new frame hash to its channels-first features."""
        content = b"".join(features.transpose(1, 2, 0).tobytes() for features in new_frames.values())
        self._write_at_offset(ROWS_FILE, self.row_count * self.extractor.row_bytes, content)
        self._row_indices |= {frame_hash: row for row, frame_hash in enumerate(new_frames, self.row_count)}
        self._frame_hashes += new_frames
        entries = [
            _Entry(get_store_key(trajectory), [self._row_indices[key] for key in hashes], [], origin, stamp)
            for trajectory, hashes, origin, stamp in updates
        ]
        entries[0].new_frames = list(new_frames)
        lines = msgspec.json.Encoder().encode_lines(entries)
        self._write_at_offset(INDEX_FILE, self._index_size, lines)
        self._index_size += len(lines)
        self._entries |= {entry.key: entry for entry in entries}
        self._memory_map = None

    def _get_rows(self, trajectory: Trajectory) -> list[int] | None:
        entry = self._entries.get(get_store_key(trajectory))
        return entry.rows if entry else None

    def _write_at_offset(self, name: str, offset: int, content: bytes) -> None:
        try:
            with (self.directory / name).open("r+b") as file:
                file.truncate(offset)
                file.seek(offset)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise UserError(
                f"{self.directory / name}: cannot write: {error.strerror}. Rerun to resume"
            ) from error


def open_store(directory: Path) -> FeatureStore | None:
    """Return the store in `directory`, or None if it is absent or empty, as after a failed extraction."""
    return (
        store if (directory / HEADER_FILE).exists() and (store := FeatureStore(directory)).row_count else None
    )


def get_default_store(data_directory: Path) -> Path:
    return data_directory / "features"


def has_visual_data(data_directory: Path) -> bool:
    """Return whether `data_directory` contains features, or frames to extract them from."""
    rows_path = get_default_store(data_directory) / ROWS_FILE
    if rows_path.is_file() and rows_path.stat().st_size:
        return True
    for directory, subdirectories, files in os.walk(data_directory, followlinks=True):
        if FEAT_CONV_FILE in files or any(name in subdirectories for name in FRAME_DIRECTORIES):
            return True
        if len(Path(directory).relative_to(data_directory).parts) == 3:  # split/task/trial
            subdirectories.clear()
    return False
