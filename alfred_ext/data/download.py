"""Download ALFRED. Partial files stay in a staging directory, so every final path is complete."""

import lzma
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import msgspec
import numpy as np
import py7zr
import requests
from py7zr.exceptions import ArchiveError, Bad7zFile, CrcError, DecompressionError, PasswordRequired
from rich.filesize import decimal

from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, lock_path, read_text
from alfred_ext.data import ARCHIVE_URL, LAYOUTS_URL, SPLITS_URL

SPLIT_FILE = "oct21.json"
LAYOUTS_DIRECTORY = "layouts"
LAYOUT_FILES = tuple(
    f"FloorPlan{first_room_number + room_offset}-{suffix}"
    for first_room_number in (1, 201, 301, 401)
    for room_offset in range(30)
    for suffix in ("layout.npy", "objects.json", "openable.json")
)
STAGING_DIRECTORY = ".download"
_CORRUPT_SUFFIX = ".damaged.7z"

_UNPACKED_RATIO = {"json": 40, "json_feat": 2, "full": 1}
"""Extracted size over archive size, to check disk space before the transfer. For `full`, a lower bound."""
_MEGABYTE = 10**6
TIMEOUT_SECONDS = 30


def download(
    out: PathLike = "data",
    archive: Literal["json", "json_feat", "full"] = "json",
    archive_url: str = ARCHIVE_URL,
    splits_url: str = SPLITS_URL,
    layouts_url: str = LAYOUTS_URL,
) -> Path:
    """Download the files that `out` lacks and return the data directory. The URLs are base URLs."""
    out = Path(out)
    directory, staging_directory = out / f"{archive}_2.1.0", out / STAGING_DIRECTORY
    staging_directory.mkdir(parents=True, exist_ok=True)
    with lock_path(staging_directory, wait=False):
        _fetch_small_files(splits_url, (SPLIT_FILE,), out, staging_directory)
        _fetch_small_files(layouts_url, LAYOUT_FILES, out / LAYOUTS_DIRECTORY, staging_directory)
        archive_path = staging_directory / f"{directory.name}.7z"
        is_empty = directory.is_dir() and not directory.is_symlink() and not any(directory.iterdir())
        if os.path.lexists(directory) and not is_empty:
            log_message(f"{directory} already exists and was not modified.")
            if archive_path.exists():
                log_message(
                    f"{archive_path} was preserved too. You can delete it if that directory is complete."
                )
            return directory
        if not archive_path.exists():
            _fetch_archive(join_url(archive_url, archive_path.name), archive_path, _UNPACKED_RATIO[archive])
        _unpack_archive(archive_path, directory)
        archive_path.unlink()
        archive_path.with_suffix(_CORRUPT_SUFFIX).unlink(missing_ok=True)
    return directory


def join_url(base_url: str, name: str) -> str:
    return f"{base_url.rstrip('/')}/{name}"


@contextmanager
def _open_url(url: str, headers: dict[str, str] | None = None) -> Iterator[requests.Response]:
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            yield response
    except requests.RequestException as error:
        raise UserError(f"cannot fetch {url}: {error}\nRun the command again to continue.") from error


def _fetch_small_files(
    base_url: str, names: tuple[str, ...], directory: Path, staging_directory: Path
) -> None:
    missing_names = [name for name in names if not (directory / name).exists()]
    with show_progress(f"Fetching into {directory}", len(missing_names)) as advance:
        for name in missing_names:
            url, staged_path = join_url(base_url, name), staging_directory / f"part{Path(name).suffix}"
            with _open_url(url) as response:
                response.raise_for_status()
                staged_path.write_bytes(response.content)
            try:  # A proxy or a wrong mirror can respond with an HTML page.
                if name.endswith(".npy"):
                    np.load(staged_path)
                else:
                    msgspec.json.decode(read_text(staged_path, "JSON"))
            except (ValueError, EOFError, UserError) as error:
                raise UserError(f"{url} sent invalid content, expected ALFRED's {name}") from error
            directory.mkdir(exist_ok=True)
            shutil.move(staged_path, directory / name)
            advance(1)


def require_disk_space(directory: Path, required_bytes: int, purpose: str) -> None:
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise UserError(
            f"{directory}: {purpose} needs about {decimal(required_bytes)}, "
            f"and {decimal(free_bytes)} is free. "
            "Free disk space, or pass --out with a directory on another disk"
        )


class _MegabyteCounter:
    def __init__(self, advance: Callable[[int], None]) -> None:
        self._advance, self._remainder_bytes = advance, 0

    def add(self, byte_count: int) -> None:
        megabytes, self._remainder_bytes = divmod(self._remainder_bytes + byte_count, _MEGABYTE)
        self._advance(megabytes)


def _fetch_archive(url: str, archive_path: Path, unpacked_ratio: int) -> None:
    """Download `url` to `archive_path`. Resume a partial download if the server supports range requests."""
    partial_path = archive_path.with_suffix(".part")
    with partial_path.open("ab") as file:
        # The last byte is requested again, since an empty range is an error.
        start = max(file.tell() - 1, 0)
        with _open_url(url, {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                file.truncate(0)
            response.raise_for_status()
            content_length = int(response.headers.get("content-length", 0))
            offset = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            # A short response, such as a proxy's error page, must not truncate the partial download.
            if start and not offset and content_length <= start:
                raise UserError(
                    f"{url} sent {content_length:,} bytes, "
                    f"expected at least the {start + 1:,} in {partial_path}. "
                    "To restart the download, delete that file"
                )
            file.truncate(offset)
            total_bytes = offset + content_length
            required_bytes = content_length + total_bytes * unpacked_ratio
            purpose = f"fetching and unpacking {archive_path.name}"
            require_disk_space(archive_path.parent.parent, required_bytes, purpose)
            resume_note = f", {decimal(offset)} already downloaded" if offset else ""
            log_message(f"Fetching {url} ({decimal(total_bytes)}{resume_note})")
            with show_progress("Fetching, MB", total_bytes // _MEGABYTE, offset // _MEGABYTE) as advance:
                counter = _MegabyteCounter(advance)
                for chunk in response.iter_content(2**16):
                    counter.add(file.write(chunk))
    partial_path.rename(archive_path)


class _ExtractionSink(_MegabyteCounter):
    """Implements the path table and the event queue of py7zr's worker.

    `extractall` keeps two path objects for every member, which takes gigabytes for millions of frames.
    """

    def __init__(self, archive: py7zr.SevenZipFile, directory: Path, advance: Callable[[int], None]) -> None:
        super().__init__(advance)
        self._members, self._directory = archive.files, directory

    def get(self, index: int, default: None) -> Path | None:
        member = self._members[index]
        if member.is_directory:
            (self._directory / member.filename).mkdir(parents=True, exist_ok=True)
            return default
        return self._directory / member.filename

    def put(self, event: tuple[str, str, str]) -> None:
        if event[0] == "e":  # The worker finished extracting a member.
            self.add(int(event[2]))


def _unpack_archive(archive_path: Path, directory: Path) -> None:
    output_directory = archive_path.with_suffix(".unpacking").resolve()
    shutil.rmtree(output_directory, ignore_errors=True)
    try:
        with archive_path.open("rb") as file, py7zr.SevenZipFile(file) as archive:
            _check_members(archive, directory.name)
            unpacked_bytes = sum(member.uncompressed for member in archive.files)
            require_disk_space(directory.parent, unpacked_bytes, f"unpacking {archive_path.name}")
            log_message(f"Unpacking {decimal(unpacked_bytes)} into {directory}")
            with show_progress("Unpacking, MB", unpacked_bytes // _MEGABYTE) as advance:
                worker: Any = archive.worker
                worker.target_filepath = _ExtractionSink(archive, output_directory, advance)
                worker.extract(file, output_directory, parallel=False, q=worker.target_filepath)
        (output_directory / directory.name).rename(directory)
    except (Bad7zFile, CrcError, DecompressionError, lzma.LZMAError, EOFError) as error:
        # The archive is preserved, since a bug in py7zr would raise the same errors.
        backup_path = archive_path.replace(archive_path.with_suffix(_CORRUPT_SUFFIX))
        raise UserError(
            f"{archive_path.name} seems corrupt ({error}). Run the command again to download a new copy. "
            f"Until that succeeds it is preserved as {backup_path}, which you may delete or try with 7-Zip"
        ) from error
    except (ArchiveError, PasswordRequired, MemoryError) as error:
        manual_command = shlex.join(["7z", "x", str(archive_path), f"-o{directory.parent}"])
        reason = getattr(error, "message", None) or str(error) or "out of memory"
        raise UserError(
            f"cannot unpack {archive_path}: {reason}. The archive is preserved. "
            f"If you trust it, unpack it with `{manual_command}`. To download it again, delete it"
        ) from error
    finally:
        shutil.rmtree(output_directory, ignore_errors=True)


def _check_members(archive: py7zr.SevenZipFile, top_directory: str) -> None:
    if not len(archive.files):
        raise ArchiveError("the archive is empty")
    for member in archive.files:
        parts = PureWindowsPath(member.filename).parts  # Splits at slashes and backslashes.
        if member.is_symlink or member.is_junction:
            raise ArchiveError(f"{member.filename} is a link")
        if parts[:1] != (top_directory,) or ".." in parts:
            raise ArchiveError(f"{member.filename} is outside {top_directory}/")
