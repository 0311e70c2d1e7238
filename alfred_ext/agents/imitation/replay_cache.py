"""A cache of the demonstrations as an agent with a map observes them in the replica."""

import io
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
import torch

from alfred_ext.agents.imitation.oracle_episode import STEP_TYPE, record_demonstration
from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.file_io import get_cache_directory, write_bytes
from alfred_ext.core.parallel import JobQueue, run_workers
from alfred_ext.core.provenance import Fingerprint, hash_json, hash_sources
from alfred_ext.data.trajectory import Trajectory, hash_trajectory, read_scene_number
from alfred_ext.worlds.factory import fingerprint_simulator
from alfred_ext.worlds.settings import RoomGeometryName, WorldSettings
from seq2seq.records import NO_LABEL, Array

_SOURCES = (
    "alfred_ext/navigation",
    "alfred_ext/agents/imitation/oracle.py",
    "alfred_ext/agents/imitation/oracle_episode.py",
    "alfred_ext/perception/simulated_errors.py",
    "seq2seq/observation_schema.py",
)
"""The source files that, with the simulator, determine a recording."""
_MAX_WORKERS = 16
"""Each worker imports torch, which costs memory."""


class _CacheFile(NamedTuple):
    path: Path
    trajectories: list[Trajectory]
    room_geometry: RoomGeometryName


def fingerprint_replay(room_geometry: RoomGeometryName) -> Fingerprint:
    """Hash the simulator, and the map and the oracle that turn its images into recordings."""
    code_hash = hash_json([hash_sources(_SOURCES), str(STEP_TYPE), NO_LABEL])
    return fingerprint_simulator(WorldSettings(world="replica", room_geometry=room_geometry)) | {
        "map or oracle code": code_hash
    }


def load_recordings(
    trajectories: Sequence[Trajectory], room_geometry: RoomGeometryName = "box"
) -> dict[Path, Array]:
    """Return [actions + 1] of `STEP_TYPE` by trajectory path. Each cache file holds one room and split."""
    directory = (
        get_cache_directory() / f"replica-{room_geometry}-{hash_json(fingerprint_replay(room_geometry))}"
    )
    rooms = defaultdict(list)
    for trajectory in trajectories:
        rooms[read_scene_number(trajectory.path)].append(trajectory)
    files = [
        _CacheFile(
            directory / f"{room}-{hash_json(list(map(hash_trajectory, group)))}.npy", group, room_geometry
        )
        for room, group in rooms.items()
    ]
    if missing_files := [file for file in files if not _is_cached(file)]:
        _fill_cache(missing_files)
    recordings: dict[Path, Array] = {}
    for path, group, _ in files:
        ends = np.cumsum([len(trajectory.actions) + 1 for trajectory in group])
        steps = np.split(np.asarray(np.load(path, "r")), ends[:-1])
        recordings |= {trajectory.path: rows for trajectory, rows in zip(group, steps, strict=True)}
    return recordings


def _is_cached(file: _CacheFile) -> bool:
    steps = map_steps(file.path)
    return steps is not None and len(steps) == sum(
        len(trajectory.actions) + 1 for trajectory in file.trajectories
    )


def _fill_cache(files: list[_CacheFile]) -> None:
    trajectory_count = sum(len(file.trajectories) for file in files)
    log_message(f"Replaying {trajectory_count:,} demonstrations in the replica, into {files[0].path.parent}.")
    pending_files = deque(sorted(files, key=lambda file: -len(file.trajectories)))
    pending_files.rotate()  # The smallest file comes first, and the longest jobs start next.
    worker_count = min(torch.get_num_threads(), len(files) - 1, _MAX_WORKERS)
    with show_progress("Replaying", trajectory_count) as advance:

        def is_complete() -> bool:
            while pending_files and _is_cached(pending_files[0]):
                advance(len(pending_files.popleft().trajectories))
            return not pending_files

        _record_files([pending_files[0]])  # Fills numba's cache, so that the workers compile nothing.
        if worker_count > 1 and not is_complete():
            run_workers(partial(_record_files, list(pending_files)), worker_count, is_complete)
        while not is_complete():
            _record_files([pending_files[0]])


def _record_files(files: list[_CacheFile]) -> None:
    with closing(JobQueue(files, _is_cached, lambda file: file.path.with_suffix(".lock"))) as queue:
        while file := queue.acquire_job(wait=True):
            steps = [record_demonstration(trajectory, file.room_geometry) for trajectory in file.trajectories]
            write_steps(file.path, np.concatenate(steps))
            queue.release_job(file)


def map_steps(path: Path) -> Array | None:
    """Memory-map a file of `write_steps`. Return None if it is absent, truncated or not an array."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (FileNotFoundError, ValueError, TokenError):
        return None


def write_steps(path: Path, steps: Array) -> None:
    content = io.BytesIO()
    np.save(content, steps)
    write_bytes(path, content.getvalue())
