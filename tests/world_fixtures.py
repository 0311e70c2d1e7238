"""Fixtures and helpers shared by the world, rollout and sample tests."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from alfred_ext.data.corpus import read_corpus
from alfred_ext.sample import write_sample
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.goals import LOOK_TASK
from alfred_ext.worlds.simulation import decode_recorded_mask

SAMPLE_CAVEATS = ["generated sample, not ALFRED", "replica of ALFRED's rooms, not AI2-THOR", "box geometry"]


def list_expert_decisions(episode):
    """Return the demonstration's decisions, without a final stop."""
    actions = episode.trajectory.read_details().plan.low_actions
    return [Decision(action.discrete_action.action, decode_recorded_mask(action)) for action in actions]


def copy_shortest_lamp_task(sample, destination, split="train"):
    """Copy `sample` with a single trajectory, and return that trajectory."""
    candidates = [item for item in read_corpus(sample).trajectories[split] if item.task_type == LOOK_TASK]
    source_directory = min(candidates, key=lambda item: len(item.actions)).directory
    shutil.copytree(sample, destination, ignore=shutil.ignore_patterns("train", "valid_*", "tests_*"))
    shutil.copytree(source_directory, Path(destination, source_directory.relative_to(sample)))
    return read_corpus(destination).trajectories[split][0]


@pytest.fixture(scope="session")
def small_sample(tmp_path_factory):
    """A read-only sample without frames, with seven trajectories in each validation and test split."""
    root = tmp_path_factory.mktemp("worlds") / "sample"
    write_sample(root, size=21)
    return root


@pytest.fixture(scope="session")
def small_corpus(small_sample):
    return read_corpus(small_sample)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Return a function that writes a shell or Python executable into a directory on PATH."""
    directory = tmp_path / "some programs"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")

    def write_executable(name, *, shell=None, python=None):
        if python:
            (directory / f"{name}.py").write_text(python)
            shell = f'exec "{sys.executable}" "$0.py"'
        (directory / name).write_text(f"#!/bin/sh\n{shell}\n")
        (directory / name).chmod(0o755)
        return directory / name

    return write_executable


@pytest.fixture
def faulty_player(script, tmp_path):
    """Return a factory of mock players that raise `signal_name` at the first `failure_count` `action_name`s.

    The factory returns the player's path, and a function that lists the ids of the processes started so far.
    """
    script("xdpyinfo", shell="exit 0")

    def create_player(signal_name, action_name, failure_count):
        source = (Path(__file__).parent / "worlds" / "faulty_player.py").read_text()
        call = f"\nmain({str(tmp_path)!r}, {signal_name!r}, {action_name!r}, {failure_count})\n"
        return script("player", python=source + call), lambda: [
            int(path.name[8:]) for path in tmp_path.glob("started-*")
        ]

    return create_player
