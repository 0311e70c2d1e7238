"""A semantic run of 0.2.0 on the synthetic tasks, stopped in its second epoch. Never regenerate it.

A second archive has its inputs: the trajectories, and valid_seen's recordings in that release's rooms.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import alfred_ext
from alfred_ext.agents.imitation import replay_cache
from alfred_ext.core.run_directory import read_metrics
from tests.factories import read_all_files

ARCHIVES = [Path(__file__).with_name(f"{name}-of-0.2.0.tar.xz") for name in ("run", "inputs")]
RUN_DIRECTORY, DATA_DIRECTORY = Path("semantic"), Path("errands")
"""The directory names within the archives."""


@pytest.fixture(autouse=True)
def _extract_archives(_temporary_working_directory):
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            archive.extractall(filter="data")
    settings = RUN_DIRECTORY / "settings.json"
    settings.write_text(
        settings.read_text().replace(f"/tmp/example/{DATA_DIRECTORY}", str(DATA_DIRECTORY.resolve()))
    )


def load_stored_recordings(trajectories, room_geometry):
    assert room_geometry == "box"
    return {
        trajectory.path: np.load(trajectory.path.with_name("recording.npy")) for trajectory in trajectories
    }


def test_stored_agent_reproduces_predictions_and_rolls_out(monkeypatch):
    monkeypatch.setattr(replay_cache, "load_recordings", load_stored_recordings)
    alfred_ext.evaluate(RUN_DIRECTORY, out="now")
    assert Path("now/predictions.jsonl").read_text() == Path("scores/predictions.jsonl").read_text()
    assert alfred_ext.rollout(RUN_DIRECTORY, limit=2, workers=1, max_steps=20)["valid_seen"]["episodes"] == 2


def test_resume_loads_stored_dagger_rounds(cli):
    stored_rounds = read_all_files(RUN_DIRECTORY / "advised")
    assert "steps 6 to 12" in cli(
        "train", "--resume", "--out", RUN_DIRECTORY, "--epochs", 3, "--max-steps", 12
    )
    assert read_metrics(RUN_DIRECTORY)["train"]["steps"] == 12
    assert stored_rounds.items() < read_all_files(RUN_DIRECTORY / "advised").items()
