"""The report of a `ground train` run: each word's examples, and a word-by-class heat map."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from alfred_ext.core.run_directory import read_metrics
from alfred_ext.grounding.images import THUMBNAIL_SIZE
from alfred_ext.grounding.model import WordModel
from alfred_ext.grounding.objects import average_by_class
from alfred_ext.grounding.storage import load_model
from alfred_ext.report.page import encode_data_url, write_page

_SPRITE_COLUMNS = 64


def write_word_report(run_directory: Path, output: Path) -> None:
    model = load_model(run_directory)
    classes, class_means = average_by_class(model.objects, model.held_out_probabilities)
    examples = [
        # Descending probability lists the hard and the false negatives first.
        sorted(indices, key=lambda index: -probabilities[index])
        for word, probabilities in zip(model.words, model.held_out_probabilities.T.tolist(), strict=True)
        for indices in (word.positives, word.negatives)
    ]
    write_page(
        "words.html",
        output,
        caveats=read_metrics(run_directory).get("caveats", []),
        model=model,
        classes=classes,
        heat_map=(100 * class_means).round().astype(int).tolist(),
        has_labels=all(item.classes for item in model.objects),
        sprite_sheet=encode_data_url(_build_sprite_sheet(model)),
        data={
            "objectNames": [item.name for item in model.objects],
            "examples": examples,
            "spriteColumns": _SPRITE_COLUMNS,
            "spriteSize": THUMBNAIL_SIZE,
        },
    )


def _build_sprite_sheet(model: WordModel) -> Image.Image:
    """Tile all thumbnails into one image, so that an object listed under many words is embedded once."""
    row_count = math.ceil(len(model.objects) / _SPRITE_COLUMNS)
    tiles = np.zeros((row_count * _SPRITE_COLUMNS, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)
    tiles[: len(model.objects)] = [item.thumbnail for item in model.objects]
    return Image.fromarray(np.vstack([np.hstack(list(row)) for row in np.split(tiles, row_count)]))
