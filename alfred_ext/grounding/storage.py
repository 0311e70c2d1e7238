"""Serialize a word model as a single safetensors file, so that writing it is atomic."""

from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from safetensors import SafetensorError
from safetensors.numpy import load, save

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_bytes, wrap_read_errors, write_bytes
from alfred_ext.grounding.model import Word, WordModel
from alfred_ext.grounding.objects import DescribedObject, stack_views
from alfred_ext.grounding.percepts import select_views
from alfred_ext.grounding.settings import Settings

FORMAT_VERSION = 1
MODEL_FILE = "words.safetensors"
_FILE_DESCRIPTION = "a model of `alfred-ext ground train`"


class _Header(Struct):
    format: int


class _ObjectRecord(Struct, rename={"view_count": "num_views"}):
    name: str
    descriptions: tuple[str, ...]
    classes: tuple[str, ...]
    view_count: int


class _Index(_Header, rename={"words_without_negatives": "without_negatives"}):
    settings: Settings
    resnet: str | None
    objects: list[_ObjectRecord]
    words: list[Word]
    words_without_negatives: list[str]
    resnet_sha256: str | None = None


def save_model(model: WordModel, run_directory: Path) -> None:
    records = [
        _ObjectRecord(item.name, item.descriptions, item.classes, item.view_count) for item in model.objects
    ]
    index = _Index(
        FORMAT_VERSION,
        model.settings,
        model.resnet,
        records,
        model.words,
        model.words_without_negatives,
        model.resnet_sha256,
    )
    arrays = {
        "index": np.frombuffer(msgspec.json.encode(index), np.uint8),
        "held_out": model.held_out_probabilities,
        "thumbnails": np.stack([item.thumbnail for item in model.objects]),
        **{f"percepts/{block}": values for block, values in stack_views(model.objects)[0].items()},
        **{f"parameters/{name}": values for name, values in model.parameters.items()},
    }
    content = save({name: np.ascontiguousarray(values) for name, values in arrays.items()})
    write_bytes(run_directory / MODEL_FILE, content)


def load_model(run_directory: Path) -> WordModel:
    path = run_directory / MODEL_FILE
    try:
        with wrap_read_errors(path, _FILE_DESCRIPTION):
            arrays = load(read_bytes(path))
            index_json = arrays["index"].tobytes()
            if (version := msgspec.json.decode(index_json, type=_Header).format) != FORMAT_VERSION:
                raise UserError(f"{path} has format {version}, expected {FORMAT_VERSION}")
            index = msgspec.json.decode(index_json, type=_Index)
        held_out_probabilities, thumbnails = arrays["held_out"], arrays["thumbnails"]
    except (SafetensorError, KeyError) as error:
        raise UserError(f"{path}: not {_FILE_DESCRIPTION}: {error}") from error

    percepts, parameters = (
        {name.removeprefix(prefix): arrays[name] for name in sorted(arrays) if name.startswith(prefix)}
        for prefix in ("percepts/", "parameters/")
    )
    objects, start = [], 0
    for record, thumbnail in zip(index.objects, thumbnails, strict=True):
        views = select_views(percepts, slice(start, start + record.view_count))
        objects.append(DescribedObject(record.name, record.descriptions, views, thumbnail, record.classes))
        start += record.view_count
    return WordModel(
        index.settings,
        objects,
        index.words,
        index.words_without_negatives,
        parameters,
        held_out_probabilities,
        index.resnet,
        index.resnet_sha256,
    )
