"""The baseline agent, overfitted to one task of the sample."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alfred_ext
from alfred_ext.perception.frames import list_frame_files, read_frame
from alfred_ext.perception.resnet import ResNet
from alfred_ext.worlds.alfred_env import TRUE_TARGETS_CAVEAT
from alfred_ext.worlds.simulation import decode_recorded_mask
from tests.world_fixtures import copy_shortest_lamp_task

EPOCHS = 80
SMALL_MODEL_OPTIONS = {
    "embedding_size": 16,
    "encoder_size": 16,
    "vision_channels": (8, 4),
    "vision_size": 16,
    "pm": "time",
}
SMALL_MODEL_OPTIONS |= {"vision": "resnet"}
MAX_STEPS = 45


@pytest.fixture(scope="module")
def sample(small_sample, tmp_path_factory):
    root = tmp_path_factory.mktemp("acting") / "sample"
    copy_shortest_lamp_task(small_sample, root)
    return root


@pytest.fixture(scope="module")
def run_directory(sample):
    return alfred_ext.train(
        sample, out=sample.with_name("run"), epochs=EPOCHS, rate=0.02, **SMALL_MODEL_OPTIONS
    )["run"]


def test_trained_agent_succeeds_and_untrained_agent_fails(sample, run_directory):
    scores = alfred_ext.rollout(
        alfred_ext.load_agent(run_directory), data=sample, split="train", max_steps=MAX_STEPS
    )
    assert scores["train"]["success_rate"] == 100 and "trained in the replica" in scores["caveats"]
    alfred_ext.train(sample, out="untrained", max_steps=1, **SMALL_MODEL_OPTIONS)
    assert (
        alfred_ext.rollout("untrained", split="train", max_steps=MAX_STEPS, workers=1)["train"][
            "success_rate"
        ]
        == 0
    )


def test_class_targets_agent_acts_and_needs_a_detector_for_the_leaderboard(
    sample, run_directory, cli, monkeypatch
):
    alfred_ext.train(
        sample, out="class-targets", class_targets=True, epochs=EPOCHS, rate=0.02, **SMALL_MODEL_OPTIONS
    )
    options = {"split": "train", "max_steps": MAX_STEPS, "workers": 1}
    scores = alfred_ext.rollout("class-targets", **options)
    assert scores["train"]["success_rate"] == 100 and TRUE_TARGETS_CAVEAT in scores["caveats"]
    leaderboard_command = (
        "rollout",
        "--run",
        "class-targets",
        "--split",
        "train",
        "--limit",
        1,
        "--workers",
        1,
        "--leaderboard",
    )
    assert "only colour frames and masks" in cli(*leaderboard_command, status=1)

    (trajectory,) = alfred_ext.read_corpus(sample).list_trajectories()
    steps = zip(
        list_frame_files(trajectory),
        trajectory.objects,
        trajectory.read_details().plan.low_actions,
        strict=False,
    )
    recorded_masks = {
        (read_frame(file).tobytes(), name): decode_recorded_mask(low_action)
        for file, name, low_action in steps
        if name
    }

    class MockDetector:
        """Returns the demonstration's recorded mask for each of its frames."""

        def __init__(self, file, device):
            self.is_empty = file.name == "empty.pt"

        def predict_mask(self, frame, name):
            return np.zeros((300, 300), bool) if self.is_empty else recorded_masks[frame.tobytes(), name]

    monkeypatch.setattr("alfred_ext.perception.detector.Detector", MockDetector)
    for name in ("recorded.pt", "empty.pt"):
        Path(name).write_text(name)
    scores = alfred_ext.rollout("class-targets", detector="recorded.pt", **options)
    assert scores["train"]["success_rate"] == 100 and TRUE_TARGETS_CAVEAT not in scores["caveats"]
    empty_scores = alfred_ext.rollout("class-targets", detector="empty.pt", limit=1, **options)["train"]
    assert (empty_scores["success_rate"], empty_scores["errors"]) == (0, 0)
    cli(*leaderboard_command, "--detector", "recorded.pt", "--out", "entry")
    assert "PickupObject" in next(Path("entry").glob("rehearsal_*")).read_text()
    Path("recorded.pt").write_text("retrained")
    assert "(other detector weights)" in cli(
        *leaderboard_command, "--detector", "recorded.pt", "--out", "entry", status=1
    )
    with pytest.raises(alfred_ext.UserError, match="--detector is for agents with --class-targets"):
        alfred_ext.load_agent(run_directory, detector="recorded.pt")


def test_validation_rollouts_use_only_valid_seen(sample, run_directory):
    copied_sample = shutil.copytree(sample, Path("copy"))
    for split in ("valid_seen", "valid_unseen"):
        shutil.copytree(copied_sample / "train", copied_sample / split, dirs_exist_ok=True)
    for path in copied_sample.glob("valid_*/*/*/traj_data.json"):  # A training trial may not be held out.
        path.write_text(path.read_text().replace('"trial_train', '"trial_copy'))
    alfred_ext.train(copied_sample, init=run_directory, rate=1e-9, epochs=1, play_share=1e6, out="tuned")
    events = EventAccumulator("tuned").Reload()
    logged_scores = {
        tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"] if "success" in tag
    }
    assert logged_scores == {
        f"valid_seen_in_replica/{name}success_rate": 100 for name in ("", "goal_condition_")
    }


def test_predict_accepts_frames_as_paths_or_arrays(sample, run_directory):
    agent, episode = alfred_ext.load_agent(run_directory), alfred_ext.read_corpus(sample).episodes["train"][0]
    files = list_frame_files(episode.trajectory)
    prediction = agent.predict(episode.annotation, frames=[*files[:3], *map(read_frame, files[3:])])
    assert tuple(prediction.actions[:-1]) == episode.trajectory.actions
    assert [mask is not None for mask in prediction.masks[:-1]] == list(map(bool, episode.trajectory.objects))
    with pytest.raises(alfred_ext.UserError, match="needs `frames`"):
        agent.predict("Turn on the lamp.")


@pytest.mark.parametrize("feature_source", ["ImageNet's ResNet, from JPEG", "another network"])
def test_feat_conv_is_checked_against_the_first_rendered_frame(sample, cli, feature_source):
    copied_sample = shutil.copytree(sample, Path("copy"), ignore=shutil.ignore_patterns("features"))
    (trajectory,) = alfred_ext.read_corpus(copied_sample).list_trajectories()
    frames = []
    for file in list_frame_files(trajectory):
        Image.open(file).convert("RGB").save("frame.jpg")
        frames.append(read_frame(Path("frame.jpg")))
    maps = torch.from_numpy(ResNet()(frames)).float()
    torch.save(
        maps.flip(1) if feature_source == "another network" else maps, trajectory.directory / "feat_conv.pt"
    )
    alfred_ext.train(copied_sample, out="run", max_steps=1, **SMALL_MODEL_OPTIONS)
    command = shlex.split("rollout --run run --split train --max-steps 1 --workers 1 --out rollout")
    if feature_source == "another network":
        assert "not those of the world's first frame" in cli(*command, status=1)
        assert not list(Path("rollout/episodes").glob("*/*.json"))
    else:
        assert "no stored features" not in cli(*command)
