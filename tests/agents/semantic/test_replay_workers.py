import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.factories import edit_json

# Replays after the first file's block on a pipe, so that the workers are busy when the signal arrives.
SCRIPT = """
import os, sys, torch
from alfred_ext import read_corpus
from alfred_ext.agents.imitation import replay_cache

torch.set_num_threads(2)
trajectories = read_corpus("data").trajectories["train"]
write_steps = replay_cache.write_steps

def write_steps_and_block_others(path, steps):
    write_steps(path, steps)
    for trajectory in trajectories:
        trajectory.path.unlink()
        os.mkfifo(trajectory.path)

replay_cache.write_steps = write_steps_and_block_others
replay_cache.load_recordings(trajectories)
"""


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_sigterm_during_a_replay_leaves_no_worker(task_data, tmp_path):
    psutil = pytest.importorskip("psutil")
    for index, trial in enumerate(sorted(task_data.glob("train/*/*"))[:5]):
        path = Path(shutil.copytree(trial, "data" / trial.relative_to(task_data))) / "traj_data.json"
        edit_json(
            path, lambda content, index=index: content["scene"].update(scene_num=(7, 1, 1, 2, 2)[index])
        )
    process = psutil.Popen(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | {"ALFRED_EXT_CACHE": str(tmp_path / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    workers = []
    try:
        wait_until(lambda: process.poll() is not None or len(process.children()) == 2)
        assert process.poll() is None, process.communicate()[0]
        workers = process.children()
        time.sleep(0.5)
        process.terminate()
        # The pipe closes only when every worker has exited too.
        assert "Traceback" not in process.communicate(timeout=10)[0]
    finally:
        for started_process in (process, *workers):
            if started_process.is_running():
                started_process.kill()
