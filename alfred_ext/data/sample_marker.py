"""The file that marks a data directory as a generated sample."""

from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_json, wrap_read_errors

SAMPLE_FORMAT_VERSION = 2
MARKER_FILE = "generated_sample.json"
MARKER_FILES = (MARKER_FILE, "sandbox.json")
"""`sandbox.json` marks format 1, whose rooms no simulator supports."""
MARKER_DESCRIPTION = "a sample's marker"
SAMPLE_CAVEAT = "generated sample, not ALFRED"


class SampleMarker(Struct):
    format: int
    size: int = 0
    seed: int = 0
    generator: str = ""
    """The digest of the generator's and the simulator's code and data. Empty in format 1."""
    spans: dict[str, msgspec.Raw] = {}
    """The true phrase spans of each annotation, by task id."""


def find_marker(root: Path) -> Path | None:
    return next((root / name for name in MARKER_FILES if (root / name).is_file()), None)


def is_sample(root: Path) -> bool:
    return find_marker(root) is not None


def is_replica_sample(root: Path) -> bool:
    """Return whether `root` is a sample that was generated in the replica, and so can be simulated."""
    return (root / MARKER_FILE).is_file()


def read_marker(root: Path) -> SampleMarker:
    path = find_marker(root) or root / MARKER_FILE
    with wrap_read_errors(path, MARKER_DESCRIPTION):
        return _read_marker(path.absolute(), path.stat().st_mtime_ns)


@lru_cache(maxsize=4)
def _read_marker(path: Path, _modification_time: int) -> SampleMarker:
    marker = read_json(path, SampleMarker, MARKER_DESCRIPTION)
    if not 1 <= marker.format <= SAMPLE_FORMAT_VERSION:
        raise UserError(
            f"{path}: the sample has format {marker.format}, expected 1 to {SAMPLE_FORMAT_VERSION}. "
            "Generate a new one with `alfred-ext sample`"
        )
    return marker


def check_sample_format(root: Path) -> None:
    """Raise `UserError` if `root` is a sample of format 1, whose rooms the replica does not have."""
    if is_sample(root) and read_marker(root).format == 1:
        raise UserError(
            f"{root} is a sample of format 1, "
            f"expected {SAMPLE_FORMAT_VERSION}: no simulator has its sandbox rooms. "
            "Make a new sample with `alfred-ext sample --out DIR` and pass --data DIR"
        )
