"""The TensorBoard events of `segment`, including heat maps of alignments.

Both torch's writer and tensorboardX import torch, which takes longer than training the aligner.
"""

import io
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_tensor_proto

from a2lctc.arrays import FloatArray
from a2lctc.records import Episode

_CELL_SIZE, _PHRASE_MARGIN, _ACTION_MARGIN = 16, 300, 110
_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 60, 240, 48
_FULL_COLOUR = np.array([20, 70, 160])


def write_events(
    run_directory: Path,
    scores: Mapping[str, Mapping[str, Any]],
    history: Sequence[float],
    caveats: Sequence[str],
    images: Mapping[str, NDArray[np.uint8]],
) -> None:
    """Write an event file. `scores` is keyed by split, and `images`, each [height, width, 3], by tag."""
    values = [
        Summary.Value(tag=f"{split}/{name}", simple_value=value)
        for split, split_scores in scores.items()
        for name, value in split_scores.items()
        if isinstance(value, float)
    ]
    values += [_encode_image(*pair) for pair in images.items()]
    if caveats:
        values.append(_encode_text("caveats/text_summary", "; ".join(caveats)))
    curve = [Summary.Value(tag="train/log_likelihood_per_action", simple_value=value) for value in history]
    with closing(EventFileWriter(str(run_directory), max_queue_size=0)) as writer:
        for step, value in [*((0, value) for value in values), *enumerate(curve)]:
            writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=[value])))


def _encode_image(tag: str, pixels: NDArray[np.uint8]) -> Any:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    height, width, _ = pixels.shape
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=file.getvalue())
    return Summary.Value(tag=tag, image=image)


def _encode_text(tag: str, text: str) -> Any:
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=tag, metadata=metadata, tensor=make_tensor_proto([text]))


def draw_heat_map(episode: Episode, ownership: FloatArray) -> NDArray[np.uint8]:
    """Draw `ownership`, probabilities of [phrases, actions], as an RGB image of [height, width, 3]."""
    probabilities = ownership[:_MAX_ROWS, :_MAX_COLUMNS].clip(0, 1)
    colors = (255 - probabilities[..., None] * (255 - _FULL_COLOUR)).astype(np.uint8)
    cells = colors.repeat(_CELL_SIZE, 0).repeat(_CELL_SIZE, 1)
    cells[::_CELL_SIZE] = cells[:, ::_CELL_SIZE] = 225
    height, width = cells.shape[:2]
    image = Image.new("RGB", (_PHRASE_MARGIN + width, height + _ACTION_MARGIN), "white")
    image.paste(Image.fromarray(cells), (_PHRASE_MARGIN, 0))
    phrases = [" ".join(phrase.text.split())[:_MAX_CHARACTERS] for phrase in episode.phrases[:_MAX_ROWS]]
    image.paste(_draw_labels(phrases, _PHRASE_MARGIN), (0, 0))
    actions = _draw_labels(list(episode.actions[:_MAX_COLUMNS]), _ACTION_MARGIN)
    image.paste(actions.transpose(Image.Transpose.ROTATE_90), (_PHRASE_MARGIN, height))
    return np.array(image)


def _draw_labels(texts: list[str], width: int) -> Image.Image:
    strip = Image.new("RGB", (width, _CELL_SIZE * len(texts)), "white")
    draw, font = ImageDraw.Draw(strip), ImageFont.load_default(12)
    for row, text in enumerate(texts):
        draw.text((width - 4, (row + 0.5) * _CELL_SIZE), text, fill="black", font=font, anchor="rm")
    return strip
