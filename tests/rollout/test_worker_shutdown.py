"""Termination of rollout workers, and the error message for a corrupt numba cache."""

import os
from pathlib import Path

from tests.package_copy import SOURCE_ROOT, run_python

# Imported at interpreter startup. Blocks one worker in a finalizer, to simulate a machine under load.
SITE_CUSTOMIZATION = """
import os, time
from alfred_ext.worlds.episode_runner import EpisodeRunner

class SlowFinalizer:
    def __del__(self):
        time.sleep(8)

def run(self, run=EpisodeRunner.run_episodes):
    try:
        os.mkdir("stalled")
    except FileExistsError:
        return run(self)
    SlowFinalizer()

EpisodeRunner.run_episodes = run
"""
NUMBA_SCRIPT = """
import numba
from alfred_ext.cli import doctor, main

@numba.njit(cache=True)
def get_status():
    return 0

doctor.run = lambda options: get_status()
main.main(["doctor"])
"""


def test_stalled_worker_is_terminated_without_a_traceback(small_sample, tmp_path):
    Path("sitecustomize.py").write_text(SITE_CUSTOMIZATION)
    command = ("rollout", "--expert", "--data", small_sample, "--limit", 1, "--workers", 2)
    output = run_python(f"{tmp_path}{os.pathsep}{SOURCE_ROOT}", "-m", "alfred_ext", *command)
    assert Path("stalled").exists()
    assert "Results are in" in output and "Traceback" not in output


def test_truncated_numba_cache_is_named_in_the_error(tmp_path):
    Path("script.py").write_text(NUMBA_SCRIPT)
    assert run_python(SOURCE_ROOT, "script.py", NUMBA_CACHE_DIR=str(tmp_path / "numba")) == ""
    (path,) = tmp_path.glob("numba/*/*.nbc")
    os.truncate(path, 100)
    output = run_python(SOURCE_ROOT, "script.py", NUMBA_CACHE_DIR=str(tmp_path / "numba"))
    assert output.startswith(f"error: {path.parent}: numba's cache is corrupt")
