"""A sample on disk: its directory, its true spans, and its frames, which are rendered on first use."""

import shutil
from pathlib import Path

import msgspec
from PIL import Image

from a2lctc.records import Subtask
from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import get_cache_directory, lock_path, wrap_read_errors
from alfred_ext.core.provenance import hash_json, hash_sources
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.sample_marker import (
    MARKER_DESCRIPTION,
    MARKER_FILE,
    SAMPLE_FORMAT_VERSION,
    SampleMarker,
    find_marker,
    is_replica_sample,
    is_sample,
    read_marker,
)
from alfred_ext.data.trajectory import Trajectory, format_frame_name
from alfred_ext.worlds import open_world
from alfred_ext.worlds.factory import fingerprint_simulator
from alfred_ext.worlds.settings import WorldSettings
from alfred_ext.worlds.simulation import replay_frames

DEFAULT_SIZE = 280
SAMPLE_WORLD = WorldSettings(world="replica", room_geometry="box")
_FRAMES_DIRECTORY = "raw_images"

_Span = tuple[int, tuple[int, int], int, int]
"""A phrase's step index, character range, and start and end action indices."""


def built_in_sample() -> Path:
    """Return the path of the default sample, generating it in the cache directory on first use."""
    root = get_cache_directory() / f"sample-{_hash_generator()}"
    if not is_sample(root):
        log_message(f"Generating the built-in sample in {root}; this happens once.")
        write_sample(root)
    return root


def write_sample(output_directory: Path, size: int = DEFAULT_SIZE, seed: int = 0) -> None:
    """Write `size` training trajectories and the four other splits, without frames, atomically.

    `output_directory` must be absent or empty. If it already contains the same sample, do nothing.
    """
    target_directory = output_directory.resolve()
    target_directory.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = target_directory.with_name(f".{target_directory.name}.partial")
    marker = SampleMarker(SAMPLE_FORMAT_VERSION, size, seed, _hash_generator())
    with lock_path(target_directory.with_name(f".{target_directory.name}.lock")):
        existing_marker = read_marker(output_directory) if is_sample(output_directory) else None
        if existing_marker and msgspec.structs.replace(existing_marker, spans={}) == marker:
            return
        if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
            content = "a sample of another size, seed or release" if existing_marker else "other files"
            raise UserError(f"--out {output_directory} contains {content}, expected a new or empty directory")
        if target_directory == Path.cwd():
            raise UserError(f"--out {output_directory} is the working directory, which cannot be replaced")
        # Imported lazily, since numba is slow to load and the sample usually exists already.
        from alfred_ext.sample.generator import write_splits

        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            write_splits(staging_directory, marker)
            staging_directory.replace(target_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _hash_generator() -> str:
    return hash_json([fingerprint_simulator(SAMPLE_WORLD), hash_sources(["alfred_ext/sample"])])


def true_spans(trajectory: Trajectory) -> list[list[Subtask]]:
    """Return each annotation's phrases, without separators. Their spans partition the actions.

    An unmentioned action belongs to the phrase before it or, if it opens a door or begins the step,
    to the phrase after it.
    """
    root = trajectory.path.parents[3]
    with wrap_read_errors(find_marker(root) or root, MARKER_DESCRIPTION):
        encoded_spans = read_marker(root).spans.get(trajectory.task_id, b"[]")
        alignments = msgspec.json.decode(encoded_spans, type=list[list[_Span]])
    step_counts = [len(annotation.steps) for annotation in trajectory.annotations]
    expected_step_counts = [spans[-1][0] + 1 for spans in alignments]
    if step_counts != expected_step_counts:
        raise UserError(
            f"{trajectory.path}: its annotations have {step_counts} steps, "
            f"expected {expected_step_counts} as generated"
        )
    return [
        [
            Subtask(annotation.steps[step][slice(*chars)], step, chars, start, end)
            for step, chars, start, end in spans
        ]
        for annotation, spans in zip(trajectory.annotations, alignments, strict=True)
    ]


def render_missing_frames(corpus: Corpus) -> None:
    """Write the frame before each action and after the last. Do nothing unless `corpus` is a replica sample.

    Each trajectory's directory of frames appears atomically, so an interrupted call can be repeated.
    """
    if not (is_replica_sample(corpus.root) and _list_frameless_trajectories(corpus)):
        return
    with lock_path(corpus.root / MARKER_FILE), open_world(SAMPLE_WORLD) as world:
        trajectories = _list_frameless_trajectories(corpus)
        log_message(
            f"Rendering the frames of {len(trajectories):,} trajectories of the sample; this happens once."
        )
        with show_progress("Rendering", len(trajectories)) as advance:
            for trajectory in trajectories:
                frames, staging_directory = (
                    replay_frames(world, trajectory),
                    trajectory.directory / ".frames.partial",
                )
                shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.mkdir()
                for index, frame in enumerate(frames):
                    Image.fromarray(frame).save(
                        staging_directory / format_frame_name(index), compress_level=1
                    )
                staging_directory.rename(trajectory.directory / _FRAMES_DIRECTORY)
                advance(1)


def _list_frameless_trajectories(corpus: Corpus) -> list[Trajectory]:
    return [
        trajectory
        for trajectory in corpus.list_trajectories()
        if trajectory.actions and not (trajectory.directory / _FRAMES_DIRECTORY).is_dir()
    ]
