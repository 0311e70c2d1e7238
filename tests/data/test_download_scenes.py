"""`alfred-ext download --scenes` against a server on loopback, with a small manifest."""

import shutil
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from alfred_ext.core.file_io import lock_path
from alfred_ext.data import download as alfred_download
from alfred_ext.worlds.replica.scene_import import download
from alfred_ext.worlds.replica.scene_import.project import Manifest, ManifestEntry, compute_blob_id
from tests.data.test_download import TRAJECTORY_PATH, create_archive
from tests.factories import read_all_files

ASSET_DIRECTORY = Path("data/ai2thor")
MODEL_PATH = "unity/Assets/Kitchen Objects/Mug (1) #2.fbx"
ASSET_FILES = {"LICENSE": b"terms", MODEL_PATH: b"model" * 100} | {
    f"unity/{n}.mat": b"%d" % n for n in range(10)
}
LATER_REVISION = b"a later model"


class AssetRequestHandler(BaseHTTPRequestHandler):
    """Each request consumes one of its path's `failures`: a status, "truncate" or "disconnect"."""

    def do_GET(self):
        server, path = self.server, unquote(self.path[1:])
        server.requests.append(path)
        failure = server.failures[path].pop(0) if server.failures[path] else None
        if failure == "disconnect":
            return
        if server.barrier and path in ASSET_FILES:
            server.barrier.wait(10)
        body = server.files.get(path, b"")
        self.send_response(failure if isinstance(failure, int) else 200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if failure == "truncate" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    entries = [
        ManifestEntry(path, "", (compute_blob_id(content), compute_blob_id(LATER_REVISION)))
        for path, content in ASSET_FILES.items()
    ]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(alfred_download, "LAYOUT_FILES", ())
    monkeypatch.setattr(download, "LICENSE_ENTRY", entries[0])
    monkeypatch.setattr(download, "load_manifest", lambda: Manifest(entries[1:], {}))
    monkeypatch.setattr(download, "_RETRY_DELAYS_SECONDS", (0.001, 0.002, 0.004))
    with ThreadingHTTPServer(("127.0.0.1", 0), AssetRequestHandler) as server:
        server.files = ASSET_FILES | {
            "json_2.1.0.7z": create_archive({TRAJECTORY_PATH: b"{}"}),
            "oct21.json": b"{}",
        }
        server.requests, server.failures, server.retry_after, server.barrier = (
            [],
            defaultdict(list),
            "0",
            None,
        )
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.command = ["download", "--scenes"]
        for name in ("archive", "splits", "layouts", "scenes"):
            server.command += [f"--{name}-url", server.url]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read_assets():
    return {str(path): content for path, content in read_all_files(ASSET_DIRECTORY).items()}


def test_fetches_alfred_and_the_scenes_and_prints_the_next_command(cli, server):
    output = cli(*server.command)
    assert read_assets() == ASSET_FILES and Path("data", TRAJECTORY_PATH).exists()
    assert output.endswith("Next: alfred-ext rooms --assets data/ai2thor --data data/json_2.1.0\n")


def test_uses_four_connections(server):
    server.barrier = threading.Barrier(4)
    assert download.download_scenes("data", server.url) == ASSET_DIRECTORY
    assert not server.barrier.broken and read_assets() == ASSET_FILES


def test_rerun_fetches_only_missing_and_corrupt_files(cli, server):
    cli(*server.command)
    (ASSET_DIRECTORY / "LICENSE").unlink()
    (ASSET_DIRECTORY / "unity/1.mat").write_bytes(b"2")
    (ASSET_DIRECTORY / MODEL_PATH).write_bytes(LATER_REVISION)
    server.requests.clear()
    assert "Replacing 1 files" in cli(*server.command)
    assert sorted(server.requests) == ["LICENSE", "unity/1.mat"]
    assert read_assets() == ASSET_FILES | {MODEL_PATH: LATER_REVISION}
    assert "All 12 scene files" in cli(*server.command) and len(server.requests) == 2


@pytest.mark.parametrize("failure", [429, 500, 503, "truncate", "disconnect"])
def test_transient_errors_are_retried(cli, server, failure):
    server.failures[MODEL_PATH] = [failure] * 3
    cli(*server.command)
    assert read_assets() == ASSET_FILES and server.requests.count(MODEL_PATH) == 4


def test_retry_after_is_respected(server):
    server.failures[MODEL_PATH], server.retry_after, start_time = [429], "1", time.monotonic()
    download.download_scenes("data", server.url)
    assert time.monotonic() - start_time >= 1


@pytest.mark.parametrize(
    ("failures", "expected_message"), [([404], "404"), ([503] * 4, "503"), (["truncate"] * 4, "broken")]
)
def test_a_failure_names_the_url_and_a_rerun_resumes(cli, server, failures, expected_message):
    server.failures[MODEL_PATH] = list(failures)
    output = cli(*server.command, status=1)
    assert "Kitchen%20Objects" in output and expected_message in output
    assert server.requests.count(MODEL_PATH) == len(failures)
    downloaded_files = read_assets()
    assert (
        downloaded_files
        and MODEL_PATH not in downloaded_files
        and downloaded_files.items() <= ASSET_FILES.items()
    )
    cli(*server.command)
    assert read_assets() == ASSET_FILES and all(
        Counter(server.requests)[path] == 1 for path in downloaded_files
    )


def test_a_failure_cancels_the_backoff_of_other_requests(cli, server):
    server.failures.update({"LICENSE": [429], MODEL_PATH: [404]})
    server.retry_after, start_time = "60", time.monotonic()
    assert "404" in cli(*server.command, status=1)
    assert time.monotonic() - start_time < 30


def test_content_with_a_wrong_checksum_is_not_written(cli, server):
    server.files[MODEL_PATH] = b"<html>Sign in</html>"
    assert f"expected {compute_blob_id(ASSET_FILES[MODEL_PATH])}, so {ASSET_DIRECTORY / MODEL_PATH}" in cli(
        *server.command, status=1
    )
    assert read_assets().items() <= ASSET_FILES.items()


def test_disk_space_is_checked_before_the_transfer(cli, server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    assert f"{ASSET_DIRECTORY}: fetching the scene files needs about 530" in cli(*server.command, status=1)
    assert not ASSET_FILES.keys() & set(server.requests)


def test_concurrent_download_is_rejected(cli, server):
    ASSET_DIRECTORY.mkdir(parents=True)
    with lock_path(ASSET_DIRECTORY):
        assert f"another command is writing to {ASSET_DIRECTORY}" in cli(*server.command, status=1)


def test_scenes_url_needs_scenes(cli, server):
    server.command.remove("--scenes")
    assert "needs --scenes" in cli(*server.command, status=1)
    assert not server.requests
