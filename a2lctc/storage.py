"""The model file: safetensors weights, with the settings and vocabulary as JSON in the header."""

from pathlib import Path

import msgspec
from boltons.fileutils import atomic_save
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from a2lctc.calibration import Calibration
from a2lctc.errors import AlignmentError
from a2lctc.migrations import FORMAT, Arrays, migrate_model
from a2lctc.settings import Settings
from a2lctc.vocabulary import Vocabulary

FILE_NAME = "aligner.safetensors"
_HEADER_KEY = "a2lctc"


class Header(Struct):
    settings: Settings
    vocabulary: Vocabulary
    calibration: Calibration | None = None
    """If None, a confidence is the uncalibrated posterior."""
    format: int = FORMAT


def write_model(directory: Path, header: Header, weights: Arrays) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with atomic_save(str(directory / FILE_NAME), overwrite_part=True) as file:
        file.write(save(weights, metadata={_HEADER_KEY: msgspec.json.encode(header).decode()}))


def read_model(directory: Path) -> tuple[Header, Arrays]:
    path = directory / FILE_NAME
    if not path.is_file():
        raise AlignmentError(f"{directory}: not a saved aligner: it has no {FILE_NAME}")
    try:
        with safe_open(path, "numpy") as file:
            raw_header = msgspec.json.decode((file.metadata() or {}).get(_HEADER_KEY, "{}"), type=dict)
            if raw_header.get("format", FORMAT) not in range(1, FORMAT + 1):
                raise AlignmentError(f"{path}: format {raw_header['format']}; expected 1 to {FORMAT}")
            header = msgspec.convert(raw_header, Header)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, msgspec.DecodeError, TypeError) as error:  # TypeError: a dtype such as bfloat16.
        raise AlignmentError(f"{path}: not a saved aligner: {error}") from error
    settings, weights = migrate_model(header.format, header.settings, header.vocabulary, weights)
    return Header(settings, header.vocabulary, header.calibration), weights
