"""Changed inputs invalidate the semantic agent's runs and replay cache."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import alfred_ext
from alfred_ext.agents.imitation.replay_cache import load_recordings
from tests.factories import edit_json
from tests.package_copy import append_source, copy_packages, run_python

OPTIONS = {"pm": "time", "advised_episodes": 1, "encoder_size": 16, "batch_size": 2, "optimizer": "adam"}


@pytest.fixture
def data(task_data, tmp_path, monkeypatch):
    monkeypatch.setenv("ALFRED_EXT_CACHE", str(tmp_path / "cache"))
    for split, count in (("train", 2), ("valid_seen", 1)):
        for trial in sorted(task_data.glob(f"{split}/*/*"))[:count]:
            shutil.copytree(trial, "data" / trial.relative_to(task_data))
    return Path("data")


def rotate_initial_pose(data, split):
    path = min(data.glob(f"{split}/*/*/traj_data.json"))
    edit_json(path, lambda content: content["scene"]["init_action"].update(rotation=270))


@pytest.mark.parametrize("split", ["train", "valid_seen"])
def test_resume_refuses_a_changed_scene(cli, data, split):
    alfred_ext.train(data, out="run", max_steps=1, **OPTIONS)
    rotate_initial_pose(data, split)
    assert "(other scenes)" in cli("train", "--resume", "--out", "run", status=1)


def test_offline_scores_are_not_shown_or_replaced_for_a_changed_scene(cli, data):
    command = ("evaluate", "--run", "alfred", "--data", data, "--out", "scores")
    cli(*command)
    rotate_initial_pose(data, "valid_seen")
    assert "(other scenes)" in cli("report", "--run", "scores", status=1)
    assert "(other scenes)" in cli(*command, status=1)


def test_compare_refuses_a_changed_scene(cli, data):
    flags = [word for name, value in OPTIONS.items() for word in (f"--{name.replace('_', '-')}", value)]
    command = ("compare", "--data", data, "--conditions", "none", "--seeds", 1, "--epochs", 1, *flags[2:])
    cli(*command)
    rotate_initial_pose(data, "train")
    assert "(other scenes)" in cli(*command, status=1)


def test_rollout_refuses_weights_that_changed_in_memory(data):
    agent, options = alfred_ext.load_agent("alfred"), {"data": data, "max_steps": 3, "out": "out"}
    metrics = alfred_ext.rollout(agent, **options)
    assert alfred_ext.rollout(alfred_ext.load_agent("alfred"), **options) == metrics
    next(agent.model.parameters()).data.zero_()
    with pytest.raises(alfred_ext.UserError, match="other policy code or weights"):
        alfred_ext.rollout(agent, **options)


def test_a_source_change_invalidates_the_replay_cache(data, tmp_path):
    load_recordings(alfred_ext.read_corpus(data).trajectories["valid_seen"])
    source_root = copy_packages(tmp_path / "source")
    append_source(source_root / "alfred_ext/agents/imitation/oracle.py", "CHANGED = True")
    script = (
        "from alfred_ext import read_corpus;"
        "from alfred_ext.agents.imitation.replay_cache import load_recordings;"
        "load_recordings(read_corpus('data').trajectories['valid_seen'])"
    )
    assert "Replaying 1 demonstrations" in run_python(source_root, "-c", script)


@pytest.mark.parametrize("kept_bytes", [slice(0), slice(20), slice(-1)])
def test_a_truncated_cache_file_is_rebuilt(data, kept_bytes):
    (trajectory,) = alfred_ext.read_corpus(data).trajectories["valid_seen"]
    expected = np.array(load_recordings([trajectory])[trajectory.path])
    (path,) = Path("cache").glob("replica-*/*.npy")
    path.write_bytes(path.read_bytes()[kept_bytes])
    assert np.array_equal(load_recordings([trajectory])[trajectory.path], expected)


def test_a_truncated_dagger_round_is_reported(cli, data):
    alfred_ext.train(data, out="run", max_steps=1, **OPTIONS)
    os.truncate("run/advised/0.npy", 2000)
    assert "0.npy: this DAgger round is truncated" in cli("train", "--resume", "--out", "run", status=1)
