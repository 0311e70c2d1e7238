"""Implementation of `alfred-ext ground train`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path
from alfred_ext.core.provenance import hash_json
from alfred_ext.core.run_directory import (
    Mode,
    check_run_directory,
    open_run_directory,
    read_metrics,
    write_metrics,
)
from alfred_ext.core.tables import write_csv
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import TRAIN
from alfred_ext.grounding.folders import read_objects
from alfred_ext.grounding.model import Word, WordModel, learn_words
from alfred_ext.grounding.objects import CLASS_TABLE_FILE, fingerprint_objects, write_class_table
from alfred_ext.grounding.percepts import SHADING, SMALL_SHADING, Perceiver
from alfred_ext.grounding.pickups import PickupReader
from alfred_ext.grounding.settings import Settings
from alfred_ext.grounding.source import Source
from alfred_ext.grounding.storage import MODEL_FILE, load_model, save_model

WORDS_FILE = "words.csv"
WORD_COLUMNS = ("word", "kind", "tf-idf", "positives", "negatives", "agreement")
_COMMAND = "ground train"


class TrainingResult(NamedTuple):
    model: WordModel
    run_directory: Path
    caveats: list[str]


def train_words(
    source: Source,
    settings: Settings | None = None,
    *,
    extend: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> TrainingResult:
    """Train a word model and save it in `out`. `extend` is a previous run to add to, and may equal `out`."""
    extend, out = to_optional_path(extend), to_optional_path(out)
    input_paths = {Path(path).resolve() for path in (source.descriptions, source.truth) if path}
    if out and (
        conflicts := input_paths & {(out / name).resolve() for name in (WORDS_FILE, CLASS_TABLE_FILE)}
    ):
        raise UserError(f"--out {out} would replace the input {conflicts.pop()}; pass another directory")
    previous_model = load_model(extend) if extend else None
    settings = settings or (previous_model.settings if previous_model else Settings())
    record = source.to_run_settings() | {"learning": settings, "extend": extend and extend.resolve()}
    mode: Mode = "overwrite" if overwrite else "repeat"
    with ExitStack() as stack:
        directory = None
        if extend and out and extend.resolve() == out.resolve():
            directory = stack.enter_context(
                open_run_directory(_COMMAND, out, record, "extend", checkpoint_name=MODEL_FILE)
            )
            previous_model = load_model(directory)  # Reload under the lock, so that no update is lost.
        else:
            check_run_directory(_COMMAND, out, record, mode)
        model, caveats = _train_model(source, settings, previous_model)
        caveats = sorted({*caveats, *(read_metrics(extend).get("caveats", []) if extend else [])})
        if directory is None:
            inputs = hash_json([fingerprint_objects(model.objects), model.resnet_sha256])
            directory = stack.enter_context(open_run_directory(_COMMAND, out, record, mode, inputs=inputs))
        save_model(model, directory)
        write_class_table(directory, model.vocabulary, model.objects, model.held_out_probabilities)
        write_csv(directory / WORDS_FILE, WORD_COLUMNS, map(format_word_row, model.words))
        counts = {"objects": len(model.objects), "words": len(model.words)}
        write_metrics(directory, {"train": counts, "caveats": caveats})
    return TrainingResult(model, directory, caveats)


def _train_model(
    source: Source, settings: Settings, previous_model: WordModel | None
) -> tuple[WordModel, list[str]]:
    """Return the model and the caveats of its data."""
    perceiver = (
        previous_model.create_perceiver(source.resnet)
        if previous_model
        else Perceiver.for_images(source.resnet, SMALL_SHADING if source.data else SHADING)
    )
    caveats = []
    if source.data:
        corpus = read_corpus(source.data, source.splits, [TRAIN])
        reader = PickupReader(corpus, perceiver)
        objects, caveats = reader.described(TRAIN, source.segments, settings.seed), reader.caveats
    else:
        existing_objects = previous_model.objects if previous_model else []
        objects = read_objects(
            source.descriptions or "", source.images, source.truth, perceiver, existing_objects
        )
    if previous_model:
        return previous_model.extended(objects, settings), caveats
    model = learn_words(objects, settings, source.resolve_resnet())
    return replace(model, resnet_sha256=perceiver.sha256), caveats


def format_word_row(word: Word) -> tuple[object, ...]:
    """Return the values of `WORD_COLUMNS`."""
    counts = len(word.positives), len(word.negatives)
    return word.text, word.percept_type, round(word.tfidf, 1), *counts, round(word.agreement, 1)
