"""Implementation of `alfred-ext ground predict`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path
from alfred_ext.core.output_files import check_output, check_unmodified, write_output
from alfred_ext.core.tables import encode_table, select_output_format
from alfred_ext.grounding.images import IMAGE_SUFFIXES, list_image_files
from alfred_ext.grounding.objects import CLASS_TABLE_FILE
from alfred_ext.grounding.storage import load_model
from alfred_ext.grounding.training import WORDS_FILE


def predict_words(
    run: PathLike, images: PathLike, output: PathLike, resnet: str | None = None, *, overwrite: bool = False
) -> NDArray[np.float32]:
    """Score `images`, a file or a directory, and write `output`. Return probabilities, [images, words]."""
    run, images, output = Path(run), Path(images), Path(output)
    model = load_model(run)
    root, paths = (images, list_image_files(images)) if images.is_dir() else (images.parent, [images])
    if not paths:
        raise UserError(f"--images {images} contains no images ({', '.join(IMAGE_SUFFIXES)})")
    weights_path = to_optional_path(resnet or model.resnet)
    check_output(output, [*paths, run, run / WORDS_FILE, run / CLASS_TABLE_FILE, weights_path])
    output_format = select_output_format(output, "csv")
    if not overwrite:
        check_unmodified(output)
    with show_progress("Scoring images", len(paths)) as advance:
        probabilities = model.predict(paths, resnet, advance)
    rows = (
        (path.relative_to(root).as_posix(), word, round(probability, 6))
        for path, row in zip(paths, probabilities, strict=True)
        for word, probability in zip(model.vocabulary, row.tolist(), strict=True)
    )
    write_output(output, encode_table(["image", "word", "probability"], rows, output_format), overwrite)
    return probabilities
