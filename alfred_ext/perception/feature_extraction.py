"""Building the feature store from `feat_conv.pt` files, from frames on disk, or by replay in a world."""

import shlex
import shutil
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from boltons.iterutils import chunked
from numpy.typing import NDArray

from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, lock_path, to_optional_path
from alfred_ext.core.provenance import hash_json
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.perception.extractor import (
    FEAT_CONV,
    FEAT_CONV_FILE,
    IMAGENET,
    Extractor,
    Features,
    FrameExtractor,
)
from alfred_ext.perception.feat_conv import FeatConvFiles, get_feat_conv_path
from alfred_ext.perception.feature_sources import (
    FeatureSource,
    compute_file_stamp,
    find_changed_stamps,
    get_frame_world,
    has_changed_since_replay,
    has_same_content,
    hash_demonstration,
    hash_frame_file,
    list_used_trajectories,
    open_features,
)
from alfred_ext.perception.feature_store import (
    FeatureStore,
    Origin,
    StoreUpdate,
    get_default_store,
    get_store_key,
    hash_frame,
    open_store,
)
from alfred_ext.perception.frames import has_frames, list_frame_files, read_frame
from alfred_ext.sample.dataset import render_missing_frames
from alfred_ext.worlds import get_world_spec, open_world, resolve_world
from alfred_ext.worlds.factory import fingerprint_simulator
from alfred_ext.worlds.frame_export import ExportedFrames
from alfred_ext.worlds.settings import (
    MESH_REPLICA,
    THOR,
    WorldSettings,
    get_room_geometry,
    has_imported_scenes,
)
from alfred_ext.worlds.simulation import ReplayError, replay_frames
from seq2seq.batching import prefetch
from seq2seq.devices import choose_device

if TYPE_CHECKING:
    from alfred_ext.perception.resnet import ResNet

    _Source = ResNet | FrameExtractor | FeatConvFiles

_Replay = WorldSettings | ExportedFrames
_Loader = Callable[[], Any]
_Steps = list[tuple[str, _Loader]]
"""Each step's frame hash, and a function that loads its pixels or, for `FeatConvFiles`, its features."""
_FRAMES_PER_COMMIT, _TRAJECTORIES_PER_COMMIT = 256, 32


@dataclass
class ExtractionSummary:
    directory: Path
    added: int = 0
    """The number of trajectories that were new, or whose frames had changed."""
    unchanged: int = 0
    rows: int = 0
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = f"added {self.added:,} trajectories to the {self.unchanged:,} already stored"
        failure_lines = [f"Skipped: {failure}" for failure in self.failures]
        return "\n".join([*failure_lines, f"{self.directory}: {counts}; {self.rows:,} distinct frames."])


def require_features(
    corpus: Corpus,
    store: Path | None,
    resnet: str | None = None,
    device: str = "auto",
    *,
    frame_size: int | None = None,
    may_render: bool = False,
) -> FeatureSource:
    """Open the features of `corpus`. Extract them first for a sample, or if `resnet` is given.

    Existing features must have `frame_size`, if it is given. With `may_render`, data without frames and
    features is replayed among the imported meshes.
    """
    extract = partial(build_store, corpus, store, resnet=resnet, device=device, frame_size=frame_size)
    if may_render and _needs_rendering(corpus, store):
        log_message(f"{corpus.root} has no frames, so the demonstrations are rendered in the replica.")
        log_message(str(extract(replay=MESH_REPLICA.create_settings())))
    elif (resnet or frame_size) and (
        corpus.is_sample or any(map(has_frames, list_used_trajectories(corpus)))
    ):
        extract()
    elif resnet:
        log_message(f"{corpus.root} has no frames for --resnet to read, so its existing features are used.")
    elif corpus.is_sample and store is None:
        extract()
    if (features := open_features(corpus, store)) is not None:
        _check_frame_size(features.extractor, frame_size, store or corpus.root)
        return features
    command = shlex.join(["alfred-ext", "features", "--data", str(corpus.root)])
    raise UserError(
        f"{corpus.root} has no frame features. Choose one:\n"
        "  --config replica    train on ground-truth classes and depth, in the replica\n"
        "  --vision none    train on language and action history only\n"
        "  alfred-ext download --archive json_feat    download ALFRED's features (17 GB)\n"
        f"  {command}    extract them from raw_images/\n"
        f"  {command} --replay    render the frames in AI2-THOR\n"
        f"  {command} --replay --room-geometry mesh    render them in the replica, without Unity, "
        "after `alfred-ext download --scenes` and `alfred-ext rooms`"
    )


def _check_frame_size(extractor: Extractor, frame_size: int | None, directory: Path) -> None:
    if frame_size and not (extractor.is_resnet and extractor.input_size == frame_size):
        raise UserError(
            f"{directory} has features of {extractor}, not of ResNet-18 at --frame-size {frame_size}. "
            "Pass another directory to --features"
        )


def _needs_rendering(corpus: Corpus, store_directory: Path | None) -> bool:
    """Return whether the features are absent, or an unfinished replay among the meshes."""
    if corpus.is_sample or not has_imported_scenes():
        return False
    trajectories = list_used_trajectories(corpus)
    if store := open_store(store_directory or get_default_store(corpus.root)):
        return (
            store.world == MESH_REPLICA.name
            and store.extractor.is_resnet
            and not all(store.has_trajectory(item) or store.has_replay_failed(item) for item in trajectories)
        )
    return not any(has_frames(item) or get_feat_conv_path(item).is_file() for item in trajectories)


def build_store(
    corpus: Corpus | PathLike,
    directory: PathLike | None = None,
    *,
    resnet: str | None = None,
    extractor: FrameExtractor | None = None,
    file: str | None = None,
    name: str | None = None,
    device: str = "auto",
    replay: WorldSettings | None = None,
    rendered: PathLike | None = None,
    frame_size: int | None = None,
) -> ExtractionSummary:
    """Add the new and changed trajectories of `corpus` to the store in `directory`.

    With `resnet` or `extractor`, `feat_conv.pt` is ignored. `file` is read instead of `feat_conv.pt`, and
    `name` is the network that computed those files. `rendered` is a directory of `alfred-ext render`.
    `frame_size` is the side of ResNet's input: by default the store's, or 224.
    """
    source_count = bool(resnet or frame_size) + bool(extractor) + bool(file or name)
    if source_count > 1 or (replay and (file or name)):
        raise UserError(
            "expected one of --resnet/--frame-size, `extractor` and --file/--name, "
            "and no --replay with the last"
        )
    if rendered and (replay or file or name):
        raise UserError("--rendered excludes --replay, the simulator's options, --file and --name")
    corpus = corpus if isinstance(corpus, Corpus) else read_corpus(corpus)
    store_directory, trajectories = (
        to_optional_path(directory) or get_default_store(corpus.root),
        list_used_trajectories(corpus),
    )
    replay = replay and resolve_world(replay, corpus.root)
    world = get_world_spec(replay, corpus.root).name if replay else get_frame_world(corpus)
    simulator, replay_source = fingerprint_simulator(replay) if replay else None, cast(_Replay | None, replay)
    if rendered:
        replay_source = ExportedFrames(Path(rendered), corpus)
        world, simulator = replay_source.world, replay_source.fingerprint
    replay_stamps = {}
    if replay_source:
        simulator_hash = hash_json(simulator)
        replay_stamps = {
            trajectory.path: hash_demonstration(trajectory) + simulator_hash for trajectory in trajectories
        }
    if (store := open_store(store_directory)) and replay_source:
        _check_world(store, corpus, world)
    if store and not source_count:
        if not any(
            _needs_rows(store, trajectory, replay_stamps) or find_changed_stamps(store, trajectory)
            for trajectory in trajectories
        ):
            return ExtractionSummary(store_directory, 0, len(trajectories), store.row_count)
        if not store.extractor.is_resnet:
            if replay_source or store.origins != {"feat_conv"}:
                raise UserError(
                    f"{store_directory} has features of {store.extractor}. "
                    "Pass that `extractor` to `build_store`"
                )
            file, name = store.file, store.extractor.name
    origin: Origin = "feat_conv"
    if not (file or name):
        origin = (
            "replay"
            if replay_source
            else _select_file_origin(corpus, store, bool(resnet or frame_size or extractor))
        )
    source: _Source
    if origin == "feat_conv":
        source = FeatConvFiles(trajectories, file or FEAT_CONV_FILE, name)
    else:
        default = store.extractor.presumed if store and store.extractor.is_resnet else IMAGENET
        source = extractor or _load_resnet(resnet or default.name, device, frame_size or default.input_size)
    store_directory.mkdir(parents=True, exist_ok=True)
    with lock_path(store_directory):
        store = open_store(store_directory) or FeatureStore.create(
            store_directory, source.extractor, world, file or FEAT_CONV_FILE
        )
        _check_source(store, source.extractor, file)
        if pending_trajectories := _find_pending(store, trajectories, replay_stamps):
            _check_world(store, corpus, world)
            _check_disk_space(store_directory, pending_trajectories, source.extractor)
        # Compute the stamps before reading the files, so that a concurrent change is detected later.
        stamps = [
            replay_stamps.get(trajectory.path) or compute_file_stamp(store, trajectory, origin)
            for trajectory in pending_trajectories
        ]
        failures: list[str] = []
        _fill_store(
            store,
            pending_trajectories,
            origin,
            stamps,
            _generate_steps(pending_trajectories, source, replay_source, failures),
            source,
        )
    added_count, unchanged_count = (
        len(pending_trajectories) - len(failures),
        len(trajectories) - len(pending_trajectories),
    )
    return ExtractionSummary(store_directory, added_count, unchanged_count, store.row_count, failures)


def _load_resnet(weights: str, device: str, input_size: int) -> "ResNet":
    from alfred_ext.perception.resnet import ResNet  # Importing torchvision takes seconds.

    # The store records the name, so a path must be absolute.
    return ResNet(
        str(Path(weights).resolve()) if Path(weights).is_file() else weights,
        choose_device(device),
        input_size,
    )


def _select_file_origin(corpus: Corpus, store: FeatureStore | None, has_network: bool) -> Origin:
    trajectories = list_used_trajectories(corpus)
    needs_frames = has_network or (store and not _accepts_feat_conv(store))
    if not needs_frames and any(get_feat_conv_path(trajectory).is_file() for trajectory in trajectories):
        return "feat_conv"
    render_missing_frames(corpus)
    if any(map(has_frames, trajectories)):
        return "frames"
    missing_description = "neither feat_conv.pt nor raw_images/"
    if needs_frames:
        missing_description = (
            f"no raw_images/, which {'the network needs' if has_network else 'this store is built from'}"
        )
    raise UserError(
        f"{corpus.root} has {missing_description}. Render the frames with `alfred-ext features --replay`, "
        f"or download them with `alfred-ext download --archive {'full' if needs_frames else 'json_feat'}`"
    )


def _accepts_feat_conv(store: FeatureStore) -> bool:
    """Compare with `IMAGENET`, which is what format 1 records for `feat_conv.pt`."""
    return store.extractor.presumed.matches(IMAGENET) and store.origins <= {"feat_conv"}


def _check_source(store: FeatureStore, extractor: Extractor, file: str | None) -> None:
    if not (_accepts_feat_conv(store) if extractor == FEAT_CONV else store.extractor.matches(extractor)):
        raise UserError(
            f"{store.directory} has features of {store.extractor}, not of "
            f"{extractor.describe_against(store.extractor)}. Pass another directory to --features"
        )
    if file not in (None, store.file):
        raise UserError(f"--file is {file}, but {store.directory} was built from {store.file}")


def _check_world(store: FeatureStore, corpus: Corpus, world: str | None) -> None:
    stored_world, current_world = get_frame_world(corpus, store) or THOR.name, world or THOR.name
    if stored_world != current_world:
        geometry = get_room_geometry(current_world) and get_room_geometry(stored_world)
        alternative = f", or pass --room-geometry {geometry}" if geometry else ""
        raise UserError(
            f"{store.directory} has frames of the world {stored_world}, not of {current_world}. "
            f"Pass another directory to --features{alternative}"
        )


def _check_disk_space(directory: Path, trajectories: Sequence[Trajectory], extractor: Extractor) -> None:
    frame_count = sum(len(trajectory.actions) + 1 for trajectory in trajectories)
    required_bytes, free_bytes = frame_count * extractor.row_bytes, shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"{directory}: {frame_count:,} frames need up to {required_bytes / 1e9:.1f} GB, and "
            f"{free_bytes / 1e9:.1f} GB are free. Pass a directory on another disk to --features"
        )
    log_message(
        f"Storing features of {frame_count:,} frames in {directory}: at most {required_bytes / 1e9:.2f} GB."
    )


def _needs_rows(store: FeatureStore, trajectory: Trajectory, replay_stamps: dict[Path, str]) -> bool:
    """Return whether the rows are absent or stale. `replay_stamps` is empty without --replay."""
    if not store.has_trajectory(trajectory):
        return True
    origin, stamp = store.get_origin(trajectory)
    if origin == "replay" and replay_stamps:
        return stamp != replay_stamps[trajectory.path]
    return has_changed_since_replay(store, trajectory)


def _find_pending(
    store: FeatureStore, trajectories: Sequence[Trajectory], replay_stamps: dict[Path, str]
) -> list[Trajectory]:
    """Return the new and changed trajectories, and update the stamps of those with unchanged content."""
    pending_trajectories, updates = [], []
    for trajectory in trajectories:
        if _needs_rows(store, trajectory, replay_stamps):
            pending_trajectories.append(trajectory)
        elif stamps := find_changed_stamps(store, trajectory):
            if origin := next(filter(partial(has_same_content, store, trajectory), stamps), None):
                updates.append(StoreUpdate(trajectory, store.hash_frames(trajectory), origin, stamps[origin]))
            else:
                pending_trajectories.append(trajectory)
    if updates:
        store.append(updates, {})
    return pending_trajectories


def _generate_steps(
    trajectories: Sequence[Trajectory], source: "_Source", replay: _Replay | None, failures: list[str]
) -> Generator[_Steps, None, None]:
    # List all files first, so that an incomplete trajectory is reported before the extraction starts.
    if isinstance(source, FeatConvFiles):
        for loader in list(map(source.get_loader, trajectories)):
            yield [(hash_frame(row.tobytes()), row.view) for row in loader()]
    elif replay is None:
        for paths in list(map(list_frame_files, trajectories)):
            yield [(hash_frame_file(path), partial(read_frame, path)) for path in paths]
    else:
        with _open_replay(replay, source.extractor.frame_size) as load_frames:
            for trajectory in trajectories:
                try:
                    yield [(hash_frame(frame.tobytes()), frame.copy) for frame in load_frames(trajectory)]
                except ReplayError as error:
                    failures.append(str(error))
                    yield []


@contextmanager
def _open_replay(
    replay: _Replay, frame_size: int
) -> Iterator[Callable[[Trajectory], Iterable[NDArray[np.uint8]]]]:
    if isinstance(replay, ExportedFrames):
        yield lambda trajectory: map(read_frame, replay.list_frame_files(trajectory))
    else:
        with open_world(replay) as world:
            yield partial(replay_frames, world, size=frame_size)


def _fill_store(
    store: FeatureStore,
    trajectories: Sequence[Trajectory],
    origin: Origin,
    stamps: Sequence[str],
    step_lists: Generator[_Steps, None, None],
    source: "_Source",
) -> None:
    updates: list[StoreUpdate] = []
    loaders: dict[str, _Loader] = {}
    updates_by_key: dict[str, StoreUpdate] = {}
    commits: list[tuple[float, int]] = []
    step_count, total_step_count = 0, sum(len(trajectory.actions) + 1 for trajectory in trajectories)
    with show_progress("Extracting features", len(trajectories)) as advance, closing(step_lists):
        for trajectory, stamp, steps in zip(trajectories, stamps, step_lists, strict=True):
            updates.append(StoreUpdate(trajectory, [frame_hash for frame_hash, _ in steps], origin, stamp))
            first_update = updates_by_key.setdefault(get_store_key(trajectory), updates[-1])
            if origin != "replay" and first_update.frame_hashes != updates[-1].frame_hashes:
                raise UserError(
                    f"{trajectory.path} and {first_update.trajectory.path} have different frames but the "
                    f"same task_id {trajectory.task_id}, expected unique ids"
                )
            loaders |= {frame_hash: loader for frame_hash, loader in steps if not store.has_frame(frame_hash)}
            is_full = len(loaders) >= _FRAMES_PER_COMMIT or len(updates) >= _TRAJECTORIES_PER_COMMIT
            if is_full or trajectory is trajectories[-1]:
                store.append(
                    updates, dict(zip(loaders, _extract_rows(source, [*loaders.values()]), strict=True))
                )
                advance(len(updates))
                step_count += sum(len(update.trajectory.actions) + 1 for update in updates)
                updates, loaders = [], {}
                commits.append((time.monotonic(), step_count))
                if (
                    len(commits) == 2 and step_count < total_step_count
                ):  # The first commit includes the startup.
                    seconds, timed_step_count = np.subtract(commits[1], commits[0])
                    minutes = seconds / 60 * (total_step_count - step_count) / timed_step_count
                    log_message(
                        f"The rest takes about {minutes:,.0f} min. After Ctrl-C, the same command resumes."
                    )


def _extract_rows(source: "_Source", loaders: list[_Loader]) -> list[Features]:
    if isinstance(source, FeatConvFiles):
        return [loader() for loader in loaders]
    batches = prefetch(lambda batch: [loader() for loader in batch], chunked(loaders, source.batch_size))
    return [row for frames in batches for row in source(frames)]
