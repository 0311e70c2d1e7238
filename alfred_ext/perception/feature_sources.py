"""Opening a corpus's frame features, and checking that a store is up to date with its source files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors
from alfred_ext.core.provenance import hash_json
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.trajectory import Trajectory, hash_trajectory
from alfred_ext.perception.extractor import Extractor, Features
from alfred_ext.perception.feat_conv import FeatConvFiles, get_feat_conv_path, read_feat_conv
from alfred_ext.perception.feature_store import (
    FeatureStore,
    Origin,
    get_default_store,
    hash_frame,
    open_store,
)
from alfred_ext.perception.frames import AUGMENTED_FILE, get_frame_directory, list_frame_files
from alfred_ext.worlds import get_world_spec
from alfred_ext.worlds.settings import WorldSettings

_FILE_ORIGINS: tuple[Origin, ...] = ("feat_conv", "frames")


class FeatureSource(Protocol):
    extractor: Extractor
    world: str | None
    """The world that rendered the frames, if it is known."""

    def get_loader(self, trajectory: Trajectory) -> Callable[[], Features]:
        """Return a function that loads [actions + 1, channels, height, width]."""

    def has_replay_failed(self, trajectory: Trajectory) -> bool: ...

    def hash_frames(self, trajectory: Trajectory) -> list[str]:
        """Return each step's frame hash, which is the same for a store and for its source files."""


def open_features(corpus: Corpus, store_directory: Path | None = None) -> FeatureSource | None:
    """Open the store, after checking that it is up to date, or else the `feat_conv.pt` files."""
    trajectories = list_used_trajectories(corpus)
    if store := (
        FeatureStore(store_directory) if store_directory else open_store(get_default_store(corpus.root))
    ):
        _check_up_to_date(
            store, [trajectory for trajectory in trajectories if store.has_trajectory(trajectory)]
        )
        return store
    has_files = any(get_feat_conv_path(trajectory).is_file() for trajectory in trajectories)
    return FeatConvFiles(trajectories) if has_files else None


def list_used_trajectories(corpus: Corpus) -> list[Trajectory]:
    return list({episode.trajectory.path: episode.trajectory for episode in corpus.list_episodes()}.values())


def get_frame_world(corpus: Corpus, features: FeatureSource | None = None) -> str | None:
    """Return the name of the world that rendered the frames, or None for ALFRED's own AI2-THOR frames."""
    if features and features.world:
        return features.world
    return get_world_spec(WorldSettings(), corpus.root).name if corpus.is_sample else None


def hash_frame_file(path: Path) -> str:
    with wrap_read_errors(path, "an image"):
        return hash_frame(path.read_bytes())


def hash_demonstration(trajectory: Trajectory) -> str:
    """Hash the scene and the plan. A replay's stamp starts with this hash."""
    hashes = hash_trajectory(trajectory)
    return hash_json([hashes.scene, hashes.plan])


def has_changed_since_replay(store: FeatureStore, trajectory: Trajectory) -> bool:
    """Return whether the rows were replayed from another scene or plan. An empty stamp matches any."""
    origin, stamp = store.get_origin(trajectory)
    return origin == "replay" and bool(stamp) and not stamp.startswith(hash_demonstration(trajectory))


def compute_file_stamp(store: FeatureStore, trajectory: Trajectory, origin: Origin) -> str:
    """Hash the names, sizes and modification times of the files of `origin`. Return "" if there are none."""
    files: list[Path | os.DirEntry[str]] = []
    if origin == "feat_conv":
        files = [get_feat_conv_path(trajectory, store.file)]
    elif origin == "frames" and (directory := get_frame_directory(trajectory)).is_dir():
        files = [*os.scandir(directory)]
        files += [directory.with_name(AUGMENTED_FILE)] if files else []
    statuses = {file.name: file.stat() for file in files if file.is_file()}
    metadata = sorted((name, status.st_size, status.st_mtime_ns) for name, status in statuses.items())
    return hash_json(metadata) if metadata else ""


def find_changed_stamps(store: FeatureStore, trajectory: Trajectory) -> dict[Origin, str]:
    """Return the current file stamps that differ from the stored one. Deleted files count as unchanged."""
    stored_origin, stored_stamp = store.get_origin(trajectory)
    origins = (stored_origin,) if stored_origin else _FILE_ORIGINS
    stamps = {origin: compute_file_stamp(store, trajectory, origin) for origin in origins}
    return {origin: stamp for origin, stamp in stamps.items() if stamp not in ("", stored_stamp)}


def has_same_content(store: FeatureStore, trajectory: Trajectory, origin: Origin) -> bool:
    """Return whether the files of `origin` contain the frames that `store` has for `trajectory`."""
    if origin == "feat_conv":
        hashes = [hash_frame(row.tobytes()) for row in read_feat_conv(trajectory, store.file)[0]]
    else:
        hashes = list(map(hash_frame_file, list_frame_files(trajectory)))
    return hashes == store.hash_frames(trajectory)


def _check_up_to_date(store: FeatureStore, trajectories: Sequence[Trajectory]) -> None:
    modified_trajectories = []
    for trajectory in trajectories:
        if has_changed_since_replay(store, trajectory):
            raise UserError(
                f"{trajectory.path}: its scene or plan has changed since {store.directory} was built. "
                "Run `alfred-ext features --replay` again"
            )
        if stamps := find_changed_stamps(store, trajectory):
            modified_trajectories.append((trajectory, stamps))
    label = "Comparing the store with modified files (`alfred-ext features` avoids this)"
    with show_progress(label, len(modified_trajectories)) as advance:
        for trajectory, stamps in modified_trajectories:
            if not any(has_same_content(store, trajectory, origin) for origin in stamps):
                raise UserError(
                    f"{trajectory.directory}: its frames or features have changed since {store.directory} "
                    "was built. Run `alfred-ext features` again"
                )
            advance(1)
