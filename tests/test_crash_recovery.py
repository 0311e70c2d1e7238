"""Commands that are killed, interrupted, out of disk space or run concurrently."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from alfred_ext.core.file_io import lock_path
from alfred_ext.data.corpus import read_corpus
from alfred_ext.perception.feat_conv import read_feat_conv
from alfred_ext.perception.feature_store import FeatureStore
from tests.factories import build_command_line, read_all_files, write_data, write_feat_conv


def start_command(*arguments):
    def restore_sigint():  # A background job inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(build_command_line(*arguments), text=True, preexec_fn=restore_sigint, **pipes)


def send_signal_when(process, condition, signal_number, delay=0.0):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.001)
    time.sleep(delay)
    process.send_signal(signal_number)
    return process.communicate(timeout=120)[0]


@contextmanager
def limit_file_size(byte_count):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_segment_recovers_from_a_signal_during_writing(cli, data, signal_number):
    files, command = write_data(data, train=400), ("segment", "--data", data, "--method", "uniform")
    cli("segment", "--data", data, "--method", "kind")
    shutil.copytree(data, "reference")
    cli(*command, "--data", "reference")
    watched_path = sorted(files[:400])[random.Random(signal_number).randrange(50)]
    byte_count = watched_path.stat().st_size
    output = send_signal_when(
        start_command(*command), lambda: watched_path.stat().st_size != byte_count, signal_number
    )
    assert "Traceback" not in output
    assert all("kind" in json.loads(path.read_bytes())["subtasks"]["methods"] for path in files)
    cli(*command)
    assert read_all_files(data) == read_all_files(Path("reference"))


def test_concurrent_segment_commands_keep_both_annotation_sets(data, files):
    with lock_path(data):
        processes = [
            start_command("segment", "--data", data, "--method", method) for method in ("uniform", "kind")
        ]
        # Both have read the files before either writes.
        assert all(any("Waiting" in line for line in process.stdout) for process in processes)
    for process in processes:
        process.communicate(timeout=120)
        assert process.returncode == 0
    assert all(
        json.loads(path.read_bytes())["subtasks"]["methods"].keys() == {"uniform", "kind"} for path in files
    )


def test_full_disk_corrupts_no_trajectory(segment, data, files):
    original_files = read_all_files(data)
    with limit_file_size(max(map(len, original_files.values()))):
        assert "traj_data.json: cannot write" in segment("--method", "uniform", status=1)
    segment("--remove")
    assert read_all_files(data) == original_files


def test_features_resumes_after_a_kill_and_a_full_disk(cli, data):
    write_feat_conv(write_data(data, train=60))
    rows_path = data / "features" / "rows.f16"
    send_signal_when(
        start_command("features", "--data", data),
        lambda: rows_path.exists() and rows_path.stat().st_size,
        signal.SIGKILL,
    )
    with limit_file_size(40_000_000):
        assert "rows.f16: cannot write" in cli("features", "--data", data, status=1)
    cli("features", "--data", data)
    store = FeatureStore(rows_path.parent)
    assert all(
        np.array_equal(store.get_loader(trajectory)(), read_feat_conv(trajectory)[0])
        for trajectory in read_corpus(data).list_trajectories()
    )


def test_interrupted_training_resumes_to_identical_weights(train, cli, data, tiny):
    options = ("--vision", "none", "--pm", "subgoal", "--epochs", 15, "--device", "cpu")
    train(*options, "--out", "reference")
    command = ("train", "--data", data, "--config", tiny, *options, "--out", "interrupted", "--resume")
    last_checkpoint = Path("interrupted/last.safetensors")
    send_signal_when(
        start_command(*command), Path("interrupted/agent.safetensors").exists, signal.SIGKILL, delay=0.03
    )
    saved_mtime = last_checkpoint.stat().st_mtime_ns
    process = start_command(*command)
    output = send_signal_when(
        process, lambda: last_checkpoint.stat().st_mtime_ns != saved_mtime, signal.SIGINT
    )
    assert process.returncode == 130 and "--resume" in output and "Traceback" not in output
    original_checkpoint = last_checkpoint.read_bytes()
    with limit_file_size(len(original_checkpoint) // 2):
        assert "cannot write the checkpoint" in cli(*command, status=1)
    assert last_checkpoint.read_bytes() == original_checkpoint
    cli(*command)
    torch.testing.assert_close(
        load_file(last_checkpoint), load_file("reference/last.safetensors"), rtol=0, atol=0
    )
