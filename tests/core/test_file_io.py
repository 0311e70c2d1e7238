import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from alfred_ext.core.errors import BusyError, UserError
from alfred_ext.core.file_io import lock_path, write_bytes
from alfred_ext.core.output_files import check_output
from tests.factories import build_command_line


def test_write_bytes_does_not_replace_a_pipe():
    os.mkfifo("pipe")
    read_descriptor = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_bytes(Path("pipe"), b"rows")
    assert os.read(read_descriptor, 10) == b"rows" and Path("pipe").is_fifo()
    os.close(read_descriptor)


def test_stdout_output_is_appended_and_excludes_log_messages(segment, data):
    segment("--method", "uniform")
    command = build_command_line("export", "--data", data, "--name", "uniform", "--output")
    subprocess.run([*command, "table.csv"], check=True, capture_output=True)
    table = Path("table.csv").read_bytes()
    piped_result = subprocess.run([*command, "/dev/stdout"], check=True, capture_output=True)
    assert piped_result.stdout == table and b"Wrote" in piped_result.stderr
    Path("log").write_bytes(b"previous\n")
    with Path("log").open("ab") as log:
        subprocess.run([*command, "/dev/stdout"], check=True, stdout=log, stderr=subprocess.PIPE)
    assert Path("log").read_bytes() == b"previous\n" + table


def test_read_only_file_is_not_replaced():
    Path("original").write_text("old")
    Path("original").chmod(0o444)
    with pytest.raises(UserError, match="original: cannot write: it is read-only"):
        write_bytes(Path("original"), b"new")
    assert Path("original").read_text() == "old"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_write_bytes_preserves_the_owner():
    Path("owned").write_text("old")
    os.chown("owned", 1234, 5678)
    write_bytes(Path("owned"), b"new")
    assert (Path("owned").stat().st_uid, Path("owned").stat().st_gid) == (1234, 5678)


def test_check_output_detects_links_to_an_input():
    Path("directory").mkdir()
    for name in ("directory/input.json", "directory/previous.csv"):
        Path(name).write_text("x")
    Path("soft").symlink_to("directory/input.json")
    Path("hard").hardlink_to("directory/input.json")
    for output, input_path in (
        ("soft", "directory/input.json"),
        ("hard", "directory/input.json"),
        ("soft", "directory"),
    ):
        with pytest.raises(UserError, match="would replace the input"):
            check_output(Path(output), [None, Path(input_path)])
    check_output(Path("directory/previous.csv"), [Path("directory")])


@pytest.mark.parametrize("name", [".", "locks/one"])
def test_lock_is_exclusive(name):
    def acquire_lock():
        with lock_path(Path(name), wait=False):
            return True

    with ThreadPoolExecutor() as pool:
        with lock_path(Path(name)), pytest.raises(BusyError):
            pool.submit(acquire_lock).result()
        assert pool.submit(acquire_lock).result()


def test_symlink_at_the_temporary_path_is_not_followed():
    Path("other").write_text("original")
    Path("file.part").symlink_to("other")
    write_bytes(Path("file"), b"new")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"other": "original", "file": "new"}
