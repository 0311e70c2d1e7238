"""A stored annotation set as a Parquet table with one row per sub-task, optionally with images."""

import io
import json
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from a2lctc.records import Alignment
from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, is_stream
from alfred_ext.core.output_files import check_output, check_unmodified, write_output
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.revisions import select_set_name
from alfred_ext.data.trajectory import Episode, Trajectory
from alfred_ext.training.demonstration_frames import FrameReader
from alfred_ext.worlds.settings import WorldSettings
from alfred_ext.worlds.simulation import ReplayError

Row = dict[str, Any]
_EncodedFrames = tuple[list[Row] | None, bool]
"""A trajectory's images, or None if its scene could not be restored, and whether its replay failed."""

_COLUMNS = {
    **dict.fromkeys(("split", "id", "task_type", "goal"), pa.string()),
    **dict.fromkeys(("subtask", "step"), pa.int32()),
    "text": pa.string(),
    **dict.fromkeys(("char_start", "char_end", "start", "end"), pa.int32()),
    "confidence": pa.float64(),
    **dict.fromkeys(("actions", "objects"), pa.list_(pa.string())),
}
_FRAME_COLUMNS = {
    "frames": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),
    "replay_failed": pa.bool_(),
}
_HUGGING_FACE_INFO = {"info": {"features": {"frames": {"_type": "Sequence", "feature": {"_type": "Image"}}}}}
"""Makes `datasets` decode `frames` as images."""
_JPEG_QUALITY = 95
_ROW_GROUP_BYTES = 2**26
_ROW_GROUP_ROWS = 20_000


def export_parquet(
    data: PathLike,
    output: PathLike,
    *,
    splits: PathLike | None = None,
    split: str | Sequence[str] | None = None,
    name: str | None = None,
    frames: bool = False,
    frame_size: int = FRAME_SIZE,
    simulator: WorldSettings | None = None,
    overwrite: bool = False,
) -> dict[str, int]:
    """Write the annotation set `name`, and return the counts. `simulator` renders the frames by replay."""
    split_names = [split] if isinstance(split, str) else split
    corpus, output = read_corpus(data, splits, split_names or None), Path(output)
    check_output(output, corpus.list_input_paths())
    if frames and not overwrite:  # `write_output` checks this too, but only after the slow part.
        check_unmodified(output)
    name = select_set_name(corpus.list_trajectories(), name)
    entries = [
        (key, episode) for key in split_names or corpus.episodes for episode in corpus.require_episodes(key)
    ]
    alignments, _ = read_subtasks([episode for _, episode in entries], name, corpus.root)
    with ExitStack() as resources:
        reader = None
        if frames:
            trajectories = (episode.trajectory for _, episode in entries)
            reader = FrameReader(corpus, trajectories, simulator or WorldSettings(), frame_size)
            resources.enter_context(closing(reader))
        caveats = list(dict.fromkeys([*corpus.caveats, *(reader.caveats if reader else ())]))
        metadata = {"alfred_ext": json.dumps({"name": name, "caveats": caveats})}
        if frames:
            metadata["huggingface"] = json.dumps(_HUGGING_FACE_INFO)
        schema = pa.schema(_COLUMNS | (_FRAME_COLUMNS if frames else {}), metadata)
        try:
            # The table may exceed the memory, so it is staged on the file system of `output`.
            output.parent.mkdir(parents=True, exist_ok=True)
            staging = resources.enter_context(TemporaryFile(dir=None if is_stream(output) else output.parent))
            _write_rows(staging, schema, _generate_rows(entries, alignments, reader))
        except OSError as error:
            raise UserError(f"{output}: cannot write: {error.strerror or error}") from error
        with mmap.mmap(staging.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as content:
            write_output(output, cast(bytes, content), overwrite)
    for caveat in caveats:
        log_message(f"Note: {caveat}.")
    return {"episodes": len(entries), "subtasks": sum(map(len, alignments))}


def _generate_rows(
    entries: Sequence[tuple[str, Episode]], alignments: Sequence[Alignment], reader: FrameReader | None
) -> Iterator[Row]:
    encode_frames = _create_frame_encoder(reader) if reader else None
    with show_progress("Exporting", len(entries)) as advance:
        for (split, episode), alignment in zip(entries, alignments, strict=True):
            trajectory = episode.trajectory
            for index, subtask in enumerate(alignment):
                row: Row = {
                    "split": split,
                    "id": episode.id,
                    "task_type": trajectory.task_type,
                    "goal": episode.annotation.goal,
                    "subtask": index,
                    "step": subtask.step,
                    "text": subtask.text,
                    "char_start": subtask.chars[0],
                    "char_end": subtask.chars[1],
                    "start": subtask.start,
                    "end": subtask.end,
                    "confidence": subtask.confidence,
                    "actions": trajectory.actions[subtask.start : subtask.end],
                    "objects": [name or None for name in trajectory.objects[subtask.start : subtask.end]],
                }
                if encode_frames:
                    images, row["replay_failed"] = encode_frames(trajectory)
                    row["frames"] = images and images[subtask.start : subtask.end + 1]
                yield row
            advance(1)


def _create_frame_encoder(reader: FrameReader) -> Callable[[Trajectory], _EncodedFrames]:
    @lru_cache(maxsize=1)  # The annotations of a trajectory are consecutive.
    def encode_frames(trajectory: Trajectory) -> _EncodedFrames:
        try:
            images, replay_failed = reader.read_frames(trajectory)
        except ReplayError as error:
            log_message(f"Exported without frames: {error}")
            return None, True
        if replay_failed:
            log_message(f"Exported with `replay_failed`: {trajectory.path}")
        return [{"bytes": _encode_jpeg(image), "path": None} for image in images], replay_failed

    return encode_frames


def _encode_jpeg(image: NDArray[np.uint8]) -> bytes:
    content = io.BytesIO()
    Image.fromarray(image).save(content, "JPEG", quality=_JPEG_QUALITY)
    return content.getvalue()


def _write_rows(file: IO[bytes], schema: pa.Schema, rows: Iterator[Row]) -> None:
    """Write `rows` in row groups of bounded size."""
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        group: list[Row] = []
        byte_count = 0
        for row in rows:
            if byte_count >= _ROW_GROUP_BYTES or len(group) >= _ROW_GROUP_ROWS:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group, byte_count = [], 0
            group.append(row)
            byte_count += sum(len(image["bytes"]) for image in row.get("frames") or ())
        writer.write_table(pa.Table.from_pylist(group, schema))
    file.flush()
