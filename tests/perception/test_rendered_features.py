"""Features of frames that the replica renders: from `render`'s directory, and on demand for training."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18

import alfred_ext
from alfred_ext.core.run_directory import read_metrics, read_settings
from alfred_ext.data.trajectory import Episode
from alfred_ext.perception.feature_store import FeatureStore
from alfred_ext.worlds.alfred_env import AlfredEnv

RESNET = ("--resnet", "resnet.safetensors")

pytestmark = pytest.mark.usefixtures("imported_scenes")


@pytest.fixture
def trajectories(two_room_data):
    """Copy the three shortest demonstrations to data/, and write random ResNet-18 weights."""
    torch.manual_seed(0)
    save_file(resnet18().state_dict(), RESNET[1])
    candidates = alfred_ext.read_corpus(two_room_data).trajectories["train"]
    selected = sorted(candidates, key=lambda item: (len(item.actions), item.path))[:3]
    for split, trajectory in zip(("train", "train", "valid_seen"), selected, strict=True):
        shutil.copytree(trajectory.directory, Path("data", split, *trajectory.directory.parts[-2:]))
    return alfred_ext.read_corpus("data").list_trajectories()


def test_a_render_directory_gives_the_features_of_a_replay(cli, trajectories):
    command = ("features", "--data", "data", *RESNET)
    cli("render", "--data", "data", "--room-geometry", "mesh", "--out", "frames", "--limit", 1)
    assert "without --limit" in cli(*command, "--rendered", "frames", "--features", "read", status=1)
    cli("render", "--data", "data", "--room-geometry", "mesh", "--out", "frames")
    cli(*command, "--rendered", "frames", "--features", "read")
    cli(*command, "--room-geometry", "mesh", "--features", "replayed")
    read_store, replayed_store = FeatureStore(Path("read")), FeatureStore(Path("replayed"))
    assert read_store.world == "replica-mesh"
    for trajectory in trajectories:
        np.testing.assert_allclose(
            read_store.get_loader(trajectory)(), replayed_store.get_loader(trajectory)(), atol=0.01, rtol=0.01
        )
    assert "added 0 trajectories" in cli(*command, "--room-geometry", "mesh", "--features", "read")
    assert "settings of `alfred-ext render`" in cli(*command, "--rendered", "data", status=1)


def test_train_renders_json_only_data_and_completes_a_partial_store(cli, trajectories):
    command = ("train", "--data", "data", "--vision", "resnet", "--pm", "time", "--max-steps", 1, *RESNET)
    sizes = ("--encoder-size", 8, "--vision-size", 8)
    shutil.move("data/valid_seen", "valid_seen")
    output = cli(*command, *sizes, "--out", "first")
    assert "rendered in the replica" in output and " GB" in output
    assert not read_settings(Path("first"))["model"]["advice"]
    shutil.move("valid_seen", "data/valid_seen")
    assert "added 1 trajectories to the 2" in cli(*command, *sizes, "--out", "second")
    assert "mesh geometry" in read_metrics(Path("second"))["caveats"]


def test_an_agent_acts_on_frames_of_the_size_that_it_trained_on(cli, trajectories):
    options = ("--data", "data", "--vision", "resnet", "--max-steps", 1, "--encoder-size", 8, *RESNET)
    output = cli(
        "compare", *options, "--frame-size", 64, "--conditions", "none", "--seeds", 1, "--out", "study"
    )
    assert "rendered in the replica" in output
    stored_features = FeatureStore(Path("data/features")).get_loader(trajectories[0])()[0]
    assert stored_features.shape == (512, 2, 2)
    agent = alfred_ext.load_agent("study/agents/none-0")
    with AlfredEnv("data", "train", room_geometry="mesh", sensors=agent.sensors) as env:
        observation, _ = env.reset(options={"episode": Episode(trajectories[0], 0)})
    assert observation["frame"].shape == (64, 64, 3)
    (features,) = agent.extract_features([observation["frame"]])
    np.testing.assert_allclose(features, stored_features, atol=0.01, rtol=0.01)

    assert "at --frame-size 64, not of" in cli(
        "train", *options, "--pm", "time", "--frame-size", 96, status=1
    )
    assert "multiple of 32" in cli("train", *options, "--frame-size", 100, status=1)
    cli("features", "--data", "data", "--room-geometry", "mesh", "--features", "full", *RESNET)
    assert "--frame-size 64" in cli(
        "evaluate", "--run", "study/agents/none-0", "--features", "full", status=1
    )
