"""Changed inputs invalidate stored features and the runs that were trained on them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from alfred_ext import FrameExtractor, UserError, build_store, read_corpus
from alfred_ext.perception.feature_sources import open_features
from alfred_ext.worlds.settings import WorldSettings
from tests.factories import edit_json, write_feat_conv


def create_extractor(seed):
    weights = np.random.default_rng(seed).normal(size=(300, 8))
    return FrameExtractor("projection", lambda frames: frames[:, :, :, 0].mean(2) / 255 @ weights)


@pytest.fixture
def trajectory_path(small_sample):
    ignore_filter = shutil.ignore_patterns("train", "tests_*", "valid_unseen", "raw_images")
    first_path, *other_paths = sorted(
        shutil.copytree(small_sample, Path("data"), ignore=ignore_filter).rglob("traj_data.json")
    )
    for path in other_paths:
        shutil.rmtree(path.parent)
    return first_path


def test_scene_change_invalidates_replayed_features(trajectory_path):
    def count_replayed_trajectories():
        return build_store("data", extractor=create_extractor(0), replay=WorldSettings()).added

    assert (count_replayed_trajectories(), count_replayed_trajectories()) == (1, 0)
    edit_json(trajectory_path, lambda content: content["scene"]["object_poses"].reverse())
    with pytest.raises(UserError, match="scene or plan has changed"):
        open_features(read_corpus("data"))
    assert count_replayed_trajectories() == 1
    assert open_features(read_corpus("data")) is not None


def test_extractor_with_the_same_name_and_other_weights_is_rejected(trajectory_path):
    build_store("data", extractor=create_extractor(0), replay=WorldSettings())
    with pytest.raises(UserError, match="with other weights"):
        build_store("data", extractor=create_extractor(1), replay=WorldSettings())


def test_resume_rejects_a_changed_frame_of_any_trajectory(cli, train, data, files):
    write_feat_conv(files)
    train("--pm", "time", "--vision", "resnet", "--max-steps", 1, "--out", "run")
    path = read_corpus(data).trajectories["train"][-1].directory / "feat_conv.pt"
    torch.save(torch.load(path) + 1, path)
    assert "(other frame features)" in cli("train", "--resume", "--out", "run", status=1)
