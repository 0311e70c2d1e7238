"""Download the files of AI2-THOR's Unity project that the manifest lists."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from http import HTTPStatus
from pathlib import Path
from threading import Event
from urllib.parse import quote

import requests

from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, lock_path, read_bytes, wrap_read_errors, write_bytes
from alfred_ext.data import SCENES_URL
from alfred_ext.data.download import TIMEOUT_SECONDS, join_url, require_disk_space
from alfred_ext.worlds.replica.scene_import.project import ManifestEntry, compute_blob_id, load_manifest

ASSET_DIRECTORY = "ai2thor"
LICENSE_ENTRY = ManifestEntry("LICENSE", "", ("8dada3edaf50dbc082c9a125058f25def75e625a",))

_TOTAL_BYTES = 530_000_000
"""An estimate for all files together, since the manifest has no sizes."""
_CONNECTION_COUNT = 4
_RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16, 32)
_MAX_RETRY_AFTER_SECONDS = 300
_TRANSIENT_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)


def download_scenes(out: PathLike = "data", scenes_url: str = SCENES_URL) -> Path:
    """Fetch each file that is missing or corrupt in `out`/ai2thor, and return that directory.

    `scenes_url` is the URL of the repository's root.
    """
    directory, entries = Path(out) / ASSET_DIRECTORY, [LICENSE_ENTRY, *load_manifest().files]
    directory.mkdir(parents=True, exist_ok=True)
    with lock_path(directory, wait=False):
        pending_entries = [entry for entry in entries if not _is_verified(directory, entry)]
        if not pending_entries:
            log_message(f"All {len(entries):,} scene files in {directory} match their checksums.")
            return directory
        stored_paths = [directory / entry.path for entry in entries if (directory / entry.path).is_file()]
        stored_bytes = sum(path.stat().st_size for path in stored_paths)
        require_disk_space(directory, _TOTAL_BYTES - stored_bytes, "fetching the scene files")
        if corrupt_count := len(stored_paths) + len(pending_entries) - len(entries):
            log_message(
                f"Replacing {corrupt_count:,} files in {directory} that do not match their checksums."
            )
        log_message(f"Fetching {len(pending_entries):,} of {len(entries):,} scene files from {scenes_url}")
        _fetch_files(scenes_url, pending_entries, directory)
    return directory


def _is_verified(directory: Path, entry: ManifestEntry) -> bool:
    path = directory / entry.path
    with wrap_read_errors(path, "a scene asset"):
        return path.exists() and compute_blob_id(read_bytes(path)) in entry.blob_ids


def _fetch_files(scenes_url: str, entries: list[ManifestEntry], directory: Path) -> None:
    """Fetch `entries` concurrently. The first error or interrupt cancels the pending requests."""
    cancel_event = Event()

    def fetch_file(entry: ManifestEntry) -> None:
        url = join_url(scenes_url, quote(entry.path))
        content = _fetch_with_retries(session, url, cancel_event)
        if (blob_id := compute_blob_id(content)) not in entry.blob_ids:
            raise UserError(
                f"{url} sent content with git blob id {blob_id}, expected {entry.blob_ids[0]}, "
                f"so {directory / entry.path} was not written. Check --scenes-url and any proxy"
            )
        write_bytes(directory / entry.path, content)

    with requests.Session() as session, show_progress("Fetching scene files", len(entries)) as advance:
        executor = ThreadPoolExecutor(_CONNECTION_COUNT)
        try:
            for future in as_completed([executor.submit(fetch_file, entry) for entry in entries]):
                future.result()
                advance(1)
        finally:
            cancel_event.set()
            executor.shutdown(cancel_futures=True)


def _fetch_with_retries(session: requests.Session, url: str, cancel_event: Event) -> bytes:
    """Fetch `url` with backoff. urllib3's `Retry` ignores truncated bodies and cannot be cancelled."""
    delays = iter(_RETRY_DELAYS_SECONDS)
    while True:
        try:
            response = session.get(url, timeout=TIMEOUT_SECONDS)
            response.raise_for_status()
            return response.content
        except requests.RequestException as error:
            delay = next(delays, None) if _is_transient(error) else None
            if delay is None or cancel_event.wait(max(delay, _parse_retry_after(error))):
                raise UserError(
                    f"cannot fetch {url}: {error}\nRun the command again to fetch the remaining files."
                ) from error


def _is_transient(error: requests.RequestException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, _TRANSIENT_ERRORS)


def _parse_retry_after(error: requests.RequestException) -> int:
    """Return the delay in seconds of the response's Retry-After header, or 0."""
    value = "" if error.response is None else error.response.headers.get("Retry-After", "")
    return min(int(value), _MAX_RETRY_AFTER_SECONDS) if value.isdecimal() else 0
