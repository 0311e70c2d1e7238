"""`alfred-ext download` against a server on loopback."""

import gc
import io
import random
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import py7zr
import pytest

from alfred_ext.core.file_io import lock_path
from alfred_ext.data import download

ARCHIVE_URL_PATH = "/json_2.1.0.7z"
TRAJECTORY_PATH = "json_2.1.0/train/task/trial/traj_data.json"
FILE_CONTENT = random.Random(0).randbytes(400_000)
ALL_LAYOUT_FILES = download.LAYOUT_FILES


def create_archive(members):
    buffer = io.BytesIO()
    with py7zr.SevenZipFile(buffer, "w") as archive:
        for index, (name, content) in enumerate(members.items()):
            archive.writestr(content, f"member{index}")
            archive.header.files_info.files[-1]["filename"] = name  # The writer rejects invalid names.
    return buffer.getvalue()


class MirrorRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        if self.path not in mirror.files:
            self.send_error(404)
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if mirror.supports_ranges else 0
        mirror.requests.append((self.path, start))
        body = mirror.files[self.path][start:]
        if start and not body:
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.path == ARCHIVE_URL_PATH and mirror.truncates_archive:
            self.wfile.write(body[: len(body) // 2])
            mirror.disconnect.wait(30)
        else:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "LAYOUT_FILES", ALL_LAYOUT_FILES[:3])
    layout_buffer = io.BytesIO()
    np.save(layout_buffer, np.zeros((2, 2)))
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorRequestHandler) as server:
        server.files = {
            ARCHIVE_URL_PATH: create_archive({TRAJECTORY_PATH: FILE_CONTENT}),
            "/oct21.json": b'{"train": []}',
        }
        for name in ALL_LAYOUT_FILES:
            server.files[f"/layouts/{name}"] = layout_buffer.getvalue() if name.endswith(".npy") else b"[]"
        server.requests, server.supports_ranges, server.truncates_archive = [], True, False
        server.disconnect = threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        server.command = ["download", "--archive-url", url, "--splits-url", f"{url}/"]
        server.command += ["--layouts-url", f"{url}/layouts"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.disconnect.set()
        server.shutdown()


def test_download_extracts_the_data_and_removes_the_archive(cli, mirror):
    output = cli(*mirror.command)
    assert Path("data", TRAJECTORY_PATH).read_bytes() == FILE_CONTENT
    assert Path("data/oct21.json").read_bytes() == b'{"train": []}'
    assert np.load("data/layouts/FloorPlan1-layout.npy").shape == (2, 2)
    assert not any(Path("data/.download").iterdir())
    assert "--data data/json_2.1.0 --splits data/oct21.json" in output


def test_each_archive_has_its_own_directory(cli, mirror):
    mirror.files["/json_feat_2.1.0.7z"] = create_archive(
        {"json_feat_2.1.0/train/a/b/feat_conv.pt": b"features"}
    )
    cli(*mirror.command, "--archive", "json_feat", "--out", "mes données")
    assert Path("mes données/json_feat_2.1.0/train/a/b/feat_conv.pt").read_bytes() == b"features"


def test_existing_data_is_preserved_and_only_missing_files_are_fetched(cli, mirror):
    cli(*mirror.command)
    Path("data", TRAJECTORY_PATH).write_bytes(b"annotated")
    Path("data/layouts/FloorPlan1-objects.json").unlink()
    mirror.requests.clear()
    assert "was not modified" in cli(*mirror.command)
    assert Path("data", TRAJECTORY_PATH).read_bytes() == b"annotated"
    assert mirror.requests == [("/layouts/FloorPlan1-objects.json", 0)]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_after_a_dropped_connection(cli, mirror, supports_ranges):
    mirror.truncates_archive, mirror.supports_ranges = True, supports_ranges
    mirror.disconnect.set()
    assert "again to continue" in cli(*mirror.command, status=1)
    assert not Path("data/json_2.1.0").exists()
    mirror.truncates_archive = False
    cli(*mirror.command)
    assert Path("data", TRAJECTORY_PATH).read_bytes() == FILE_CONTENT
    assert (mirror.requests[-1][1] > 100_000) == supports_ranges


def test_download_resumes_after_sigkill(cli, mirror):
    mirror.truncates_archive = True
    partial_path = Path("data/.download/json_2.1.0.part")
    with subprocess.Popen([sys.executable, "-m", "alfred_ext", *mirror.command]) as process:
        while process.poll() is None and not (
            partial_path.exists() and partial_path.stat().st_size > 100_000
        ):
            time.sleep(0.02)
        process.kill()
    mirror.truncates_archive = False
    cli(*mirror.command)
    assert Path("data", TRAJECTORY_PATH).read_bytes() == FILE_CONTENT
    assert mirror.requests[-1][1] >= 100_000
    assert len(list(Path("data/layouts").iterdir())) == 360


@pytest.mark.parametrize("stale_name", ["json_2.1.0.part", "json_2.1.0.7z"])
def test_download_resumes_after_a_completed_transfer(cli, mirror, stale_name):
    stale_directory = Path("data/.download/json_2.1.0.unpacking/json_2.1.0/half-written")
    stale_directory.mkdir(parents=True)
    Path("data/.download", stale_name).write_bytes(mirror.files[ARCHIVE_URL_PATH])
    cli(*mirror.command)
    assert [path.name for path in Path("data/json_2.1.0").iterdir()] == ["train"]
    assert (ARCHIVE_URL_PATH, 0) not in mirror.requests


def test_oversized_partial_file_is_discarded(cli, mirror):
    Path("data/.download").mkdir(parents=True)
    Path("data/.download/json_2.1.0.part").write_bytes(2 * FILE_CONTENT)
    cli(*mirror.command, status=1)
    cli(*mirror.command)
    assert Path("data", TRAJECTORY_PATH).read_bytes() == FILE_CONTENT


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[:1000],
        lambda content: content[:5000] + bytes(50) + content[5050:],
        lambda _: b"<html>Please sign in</html>",
        lambda _: b"",
    ],
)
def test_corrupt_archive_is_downloaded_again(cli, mirror, corrupt_content):
    content = mirror.files[ARCHIVE_URL_PATH]
    mirror.files[ARCHIVE_URL_PATH] = corrupt_content(content)
    assert "corrupt" in cli(*mirror.command, status=1)
    assert Path("data/.download/json_2.1.0.damaged.7z").read_bytes() == mirror.files[ARCHIVE_URL_PATH]
    assert not Path("data/json_2.1.0").exists()
    mirror.files[ARCHIVE_URL_PATH] = content
    cli(*mirror.command)
    assert Path("data", TRAJECTORY_PATH).read_bytes() == FILE_CONTENT


@pytest.mark.parametrize(
    "name", ["../../../escaped", "json_2.1.0/../../escaped", "{root}/escaped", "escaped"]
)
def test_archive_member_outside_the_directory_is_rejected(cli, mirror, tmp_path, name):
    mirror.files[ARCHIVE_URL_PATH] = create_archive(
        {TRAJECTORY_PATH: b"{}", name.format(root=tmp_path): b"x"}
    )
    assert "is outside json_2.1.0/" in cli(*mirror.command, status=1)
    assert not list(tmp_path.rglob("escaped"))


def test_archive_with_a_symlink_is_rejected(cli, mirror, tmp_path):
    Path("link").symlink_to(tmp_path)
    with py7zr.SevenZipFile("linked.7z", "w") as archive:
        archive.write("link", "json_2.1.0/link")
    mirror.files[ARCHIVE_URL_PATH] = Path("linked.7z").read_bytes()
    assert "is a link" in cli(*mirror.command, status=1)


def test_unsupported_archive_is_preserved(cli, mirror):
    archive_path = Path("data/.download/json_2.1.0.7z")
    mirror.files[ARCHIVE_URL_PATH] = create_archive({TRAJECTORY_PATH: FILE_CONTENT, "README": b"unexpected"})
    assert "README is outside" in cli(*mirror.command, status=1)
    assert archive_path.read_bytes() == mirror.files[ARCHIVE_URL_PATH]

    with py7zr.SevenZipFile(archive_path, "w") as archive:
        archive.writestr(FILE_CONTENT, TRAJECTORY_PATH)
        archive.header.main_streams.unpackinfo.folders[0].coders[0]["method"] = b"\x03\x03\x01\x1b"  # BCJ2
    content = archive_path.read_bytes()
    assert "7z x" in cli(*mirror.command, status=1)
    Path("data", TRAJECTORY_PATH).parent.mkdir(parents=True)  # Simulate a manual extraction in progress.
    cli(*mirror.command)
    assert archive_path.read_bytes() == content


def test_proxy_error_page_does_not_truncate_the_partial_file(cli, mirror):
    partial_path = Path("data/.download/json_2.1.0.part")
    partial_path.parent.mkdir(parents=True)
    partial_path.write_bytes(mirror.files[ARCHIVE_URL_PATH][:9000])
    mirror.files[ARCHIVE_URL_PATH], mirror.supports_ranges = b"<html>Please sign in</html>", False
    cli(*mirror.command, status=1)
    assert partial_path.stat().st_size == 9000


def test_disk_space_is_checked_before_the_transfer(cli, mirror, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    assert "500.0 kB is free" in cli(*mirror.command, status=1)
    assert Path("data/.download/json_2.1.0.part").stat().st_size == 0


def test_disk_space_is_checked_before_unpacking(cli, mirror, monkeypatch):
    mirror.files[ARCHIVE_URL_PATH] = create_archive({TRAJECTORY_PATH: bytes(10**6)})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    assert "unpacking json_2.1.0.7z needs about 1.0 MB" in cli(*mirror.command, status=1)
    assert Path("data/.download/json_2.1.0.7z").exists()


@pytest.mark.parametrize("name", ["/oct21.json", "/layouts/FloorPlan1-layout.npy"])
def test_error_names_an_invalid_or_missing_small_file(cli, mirror, name):
    mirror.files[name] = b"<html>Please sign in</html>"
    assert f"{name} sent invalid content" in cli(*mirror.command, status=1)
    del mirror.files[name]
    assert "404" in cli(*mirror.command, status=1)
    assert not Path(f"data{name}").exists()


def test_concurrent_download_is_rejected(cli, mirror):
    Path("data/.download").mkdir(parents=True)
    with lock_path(Path("data/.download")):
        assert "another command" in cli(*mirror.command, status=1)


def test_layout_file_names_match_alfred(real_data):
    assert set(ALL_LAYOUT_FILES) == {path.name for path in (real_data / "layouts").glob("FloorPlan*")}


def test_unpacking_does_not_retain_a_path_per_member(tmp_path, monkeypatch):
    member_count, frames_directory, path_counts = 300, "full_2.1.0/train/task/trial_1/raw_images", []
    with py7zr.SevenZipFile(tmp_path / "full_2.1.0.7z", "w") as archive:
        for index in range(member_count):
            archive.writestr(str(index), f"{frames_directory}/{index:09}.jpg")

    def count_paths(archive, close=py7zr.SevenZipFile.close):
        gc.collect()
        paths = (value for value in gc.get_objects() if type(value) is type(tmp_path))
        path_counts.append(sum(path.suffix == ".jpg" and path.is_relative_to(tmp_path) for path in paths))
        close(archive)

    monkeypatch.setattr(py7zr.SevenZipFile, "close", count_paths)
    download._unpack_archive(tmp_path / "full_2.1.0.7z", tmp_path / "full_2.1.0")
    with py7zr.SevenZipFile(tmp_path / "full_2.1.0.7z") as archive:
        archive.extractall(tmp_path / "plain")
    assert (tmp_path / frames_directory / "000000299.jpg").read_text() == "299"
    assert path_counts[0] < 10 and path_counts[1] >= member_count
