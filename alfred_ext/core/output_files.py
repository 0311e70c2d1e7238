"""Files named by --output, which must replace neither an input nor a user's edits."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import (
    get_cache_directory,
    is_read_only,
    is_stream,
    read_bytes,
    wrap_read_errors,
    write_bytes,
)

_RESULT_SUFFIXES = (".csv", ".tsv", ".html", ".htm")


def check_output(output: Path, inputs: Iterable[Path | None]) -> None:
    """Raise if `output` is not writable or is one of `inputs`, including through a link.

    A directory in `inputs` protects every file under it, except those with `_RESULT_SUFFIXES`.
    """
    if not output.exists() or is_stream(output):
        return
    if output.is_dir():
        raise UserError(f"--output {output} is a directory; expected a file path")
    if is_read_only(output):
        raise UserError(f"--output {output} is read-only; pass another path")
    target = output.resolve()
    for path in filter(Path.exists, filter(None, inputs)):
        contains_output = path.is_dir() and (
            target.is_relative_to(path.resolve()) or output.absolute().is_relative_to(path.absolute())
        )
        if path.samefile(output) or (contains_output and target.suffix.lower() not in _RESULT_SUFFIXES):
            raise UserError(f"--output {output} would replace the input {path}; pass another path")


def check_unmodified(output: Path) -> None:
    """Raise if `output` is a non-empty file that differs from what `write_output` last wrote there."""
    if not output.is_file() or is_stream(output) or not output.stat().st_size:
        return
    with wrap_read_errors(output, "the existing output"):
        if _get_marker_path(output, read_bytes(output)).exists():
            return
    raise UserError(
        f"{output} exists and may contain edits: it differs from what alfred-ext last wrote to that path. "
        "Pass another --output, or --overwrite to replace it"
    )


def write_output(output: Path, content: bytes, overwrite: bool = False) -> None:
    """Write `content` to `output`. Replacing a file that the user has edited requires `overwrite`."""
    if is_stream(output):
        write_bytes(output, content)
        return
    if not (overwrite or (output.is_file() and read_bytes(output) == content)):
        check_unmodified(output)
    write_bytes(output, content)
    marker = _get_marker_path(output, content)
    with suppress(OSError):  # With a read-only cache, replacing `output` requires `overwrite`.
        marker.parent.mkdir(parents=True, exist_ok=True)
        for stale_marker in marker.parent.iterdir():
            stale_marker.unlink()
        marker.touch()


def _get_marker_path(output: Path, content: bytes) -> Path:
    """Return the cache file whose existence records that `content` was written to `output`."""
    path_hash = hashlib.sha256(os.fsencode(output.resolve())).hexdigest()
    return get_cache_directory() / "outputs" / path_hash / hashlib.sha256(content).hexdigest()
