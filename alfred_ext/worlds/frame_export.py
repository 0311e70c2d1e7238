"""Export demonstrations as directories of class, depth and RGB images."""

import io
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_json, write_json
from alfred_ext.core.provenance import UNRECORDED_HASH, Fingerprint, check_fingerprint, fingerprint_options
from alfred_ext.core.run_directory import SETTINGS_FILE, open_run_directory
from alfred_ext.data.classes import CLASSES
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.trajectory import Trajectory, hash_trajectory
from alfred_ext.worlds.contract import World
from alfred_ext.worlds.factory import (
    SIMULATOR_FINGERPRINT_KEY,
    fingerprint_simulator,
    get_world_spec,
    open_world,
    resolve_world,
)
from alfred_ext.worlds.sensors import get_color_image, get_semantic_images
from alfred_ext.worlds.settings import WorldSettings, WorldSpec
from alfred_ext.worlds.simulation import ReplayError, replay_demonstration

FORMAT_VERSION = 1
_CLASSES_FILE = "classes.json"
_REPLAY_FILE = "replay.json"
_MAX_MILLIMETRES = 2**16 - 1


class _ReplayRecord(Struct):
    fingerprint: Fingerprint
    failures: list[str]
    caveats: list[str]


@dataclass
class ExportResult:
    caveats: list[str]
    added_count: int = 0
    existing_count: int = 0
    failures: list[str] = field(default_factory=list)
    """One message per failed action. The frames after a failed action are still exported."""
    skipped: list[str] = field(default_factory=list)


class _ExportHeader(Struct):
    command: Literal["render"]
    world: str
    size: int
    fingerprint: Fingerprint = {}


class ExportedFrames:
    """Reads the colour images in a directory of `export_frames`."""

    def __init__(self, directory: Path, corpus: Corpus) -> None:
        self._directory, self._corpus = directory, corpus
        header = read_json(directory / SETTINGS_FILE, _ExportHeader, "the settings of `alfred-ext render`")
        self.world = header.world
        self.fingerprint = header.fingerprint | ({} if header.size == FRAME_SIZE else {"size": header.size})
        """Equal to `fingerprint_simulator` if the images are those that a replay gives."""

    def list_frame_files(self, trajectory: Trajectory) -> list[Path]:
        """Return N + 1 files for N actions. Raise `ReplayError` if an action failed."""
        directory = self._directory / _get_export_name(self._corpus, trajectory)
        if not directory.is_dir():
            raise UserError(
                f"{directory} does not exist. Run `alfred-ext render` without --limit and --split, "
                "or pass --splits with only the rendered demonstrations"
            )
        record = _read_replay_record(directory, trajectory)
        if record.failures:
            raise ReplayError(f"{trajectory.path}: {record.failures[0]}")
        return [directory / "rgb" / f"{step:03d}.png" for step in range(len(trajectory.actions) + 1)]


def export_frames(
    corpus: Corpus, output_directory: Path, settings: WorldSettings, size: int, max_per_split: int | None
) -> ExportResult:
    """Add up to `max_per_split` demonstrations of each split to `output_directory`, each atomically."""
    settings = resolve_world(settings, corpus.root)
    spec = get_world_spec(settings, corpus.root)
    trajectories = _select_demonstrations(corpus, max_per_split)
    result = ExportResult(list(spec.caveats))
    with (
        open_world(settings) as world,
        _open_output_directory(output_directory, settings, spec, size),
        show_progress("Rendering", len(trajectories)) as advance,
    ):
        write_json(output_directory / _CLASSES_FILE, CLASSES)
        for name, trajectory in trajectories.items():
            try:
                record = _export_demonstration(world, trajectory, output_directory / name, size, result)
                result.failures += [f"{trajectory.path}: {message}" for message in record.failures]
            except ReplayError as error:
                result.skipped.append(str(error))
            advance(1)
    if len(result.skipped) == len(trajectories):
        raise UserError(f"no demonstration could be replayed; first error: {result.skipped[0]}")
    return result


def _select_demonstrations(corpus: Corpus, max_per_split: int | None) -> dict[Path, Trajectory]:
    """Return the demonstrations by their directory relative to `corpus.root`."""
    selected_trajectories = {}
    splits = corpus.trajectories
    if corpus.split_file:  # Its split names need not be those of the directories.
        splits = {
            name: sorted({episode.trajectory for episode in episodes}, key=lambda item: item.path)
            for name, episodes in corpus.episodes.items()
        }
    for trajectories in splits.values():
        for trajectory in [item for item in trajectories if item.actions][:max_per_split]:
            selected_trajectories[_get_export_name(corpus, trajectory)] = trajectory
    if not selected_trajectories:
        raise UserError(f"{corpus.root}: no demonstrations to replay in the selected splits")
    return selected_trajectories


def _get_export_name(corpus: Corpus, trajectory: Trajectory) -> Path:
    name = trajectory.directory.relative_to(corpus.root)
    return name if name.parts else Path(corpus.root.resolve().name)


def _fingerprint_demonstration(trajectory: Trajectory) -> Fingerprint:
    hashes = hash_trajectory(trajectory)
    return {"scene": hashes.scene, "plan": hashes.plan}


def _read_replay_record(directory: Path, trajectory: Trajectory) -> _ReplayRecord:
    record = read_json(directory / _REPLAY_FILE, _ReplayRecord, "a replay record")
    check_fingerprint(
        directory, record.fingerprint, _fingerprint_demonstration(trajectory), "Delete it to render it again"
    )
    return record


def _open_output_directory(
    directory: Path, settings: WorldSettings, spec: WorldSpec, size: int
) -> AbstractContextManager[Path]:
    names = {path.name for path in directory.glob("*")} - {f"{SETTINGS_FILE}.part"}
    if names and SETTINGS_FILE not in names:
        raise UserError(f"{directory} is not empty, expected a new or empty directory as --out")
    record: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "world": spec.name,
        "room_geometry": spec.room_geometry,
        "size": size,
    }
    record |= {"caveats": list(spec.caveats), "fingerprint": fingerprint_simulator(settings)}
    return open_run_directory(
        "render",
        directory,
        record,
        "resume",
        result_patterns=[_CLASSES_FILE, f"**/{_REPLAY_FILE}"],
        fingerprint=_fingerprint_settings,
    )


def _fingerprint_settings(record: dict[str, Any]) -> Fingerprint:
    simulator_fingerprint = record.get("fingerprint", {SIMULATOR_FINGERPRINT_KEY: UNRECORDED_HASH})
    return fingerprint_options(record, ["caveats", "fingerprint"]) | simulator_fingerprint


def _export_demonstration(
    world: World, trajectory: Trajectory, directory: Path, size: int, result: ExportResult
) -> _ReplayRecord:
    if directory.exists():
        record = _read_replay_record(directory, trajectory)
        result.existing_count += 1
        return record
    views, failures = replay_demonstration(
        world, trajectory, partial(_encode_images, size=size, caveats=result.caveats)
    )
    record = _ReplayRecord(_fingerprint_demonstration(trajectory), failures, result.caveats)
    staging_directory = directory.with_name(f".{directory.name}.part")
    shutil.rmtree(staging_directory, ignore_errors=True)
    for step, images in enumerate(views):
        for name, content in images.items():
            (staging_directory / name).mkdir(parents=True, exist_ok=True)
            (staging_directory / name / f"{step:03d}.png").write_bytes(content)
    write_json(staging_directory / _REPLAY_FILE, record)
    staging_directory.rename(directory)
    result.added_count += 1
    return record


def _encode_images(event: Any, size: int, caveats: Sequence[str]) -> dict[str, bytes]:
    classes, depth = get_semantic_images(event, size)
    millimetres = np.rint(depth * 1000).clip(0, _MAX_MILLIMETRES).astype(np.uint16)
    images: dict[str, Any] = {"classes": classes, "depth": millimetres, "rgb": get_color_image(event, size)}
    return {name: _encode_png(image, "; ".join(caveats)) for name, image in images.items()}


def _encode_png(image: NDArray[Any], comment: str) -> bytes:
    content, png_info = io.BytesIO(), PngInfo()
    if comment:
        png_info.add_text("Comment", comment)
    Image.fromarray(image).save(content, "PNG", pnginfo=png_info, compress_level=3)
    return content.getvalue()
