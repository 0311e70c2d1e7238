import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from alfred_ext.cli.main import main
from alfred_ext.data.corpus import read_corpus
from alfred_ext.grounding import pickups, scoring
from alfred_ext.grounding.percepts import Perceiver
from alfred_ext.grounding.rendered_views import render_pickup_views
from alfred_ext.grounding.storage import load_model
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.simulation import decode_recorded_mask


@pytest.fixture(scope="module")
def segmented_sample(small_sample, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pickups")
    shutil.copytree(small_sample, directory / "data")
    assert main(["segment", "--data", str(directory / "data"), "--out", str(directory / "run")]) == 0
    return directory / "data"


def test_train_learns_object_words_from_sample(cli, segmented_sample):
    assert "generated sample, not ALFRED" in cli(
        "ground", "train", "--data", segmented_sample, "--out", "run"
    )
    model = load_model(Path("run"))
    words = {word.text: word for word in model.words}
    names = {item.classes[0] for item in model.objects if item.classes[0].lower() in words}
    assert names
    for name in names:
        classes = [model.objects[index].classes[0] for index in words[name.lower()].positives]
        assert sum(name.lower() in class_name.lower() for class_name in classes) >= len(classes) / 2
    assert max(words[name.lower()].agreement or 0 for name in names) > 90
    assert set(model.objects[0].percepts) == {"silhouette", "colour", "small_shading"}
    assert json.loads(Path("run/metrics.json").read_text())["caveats"] == ["generated sample, not ALFRED"]


def test_evaluate_scores_validation_pickups(cli, segmented_sample, monkeypatch):
    monkeypatch.setattr(scoring, "MIN_PICKUP_COUNT", 1)
    cli("ground", "evaluate", "--data", segmented_sample, "--num-seeds", 1, "--out", "run")
    assert json.loads(Path("run/metrics.json").read_text())["valid_unseen"]["auc"] > 85


def test_percepts_fall_back_to_features_then_silhouette(segmented_sample):
    shutil.copytree(
        segmented_sample, "no_frames", ignore=shutil.ignore_patterns("raw_images", "generated_sample.json")
    )
    corpus = read_corpus(Path("no_frames"))
    assert set(pickups.PickupReader(corpus).read_test_objects("valid_seen")[0].percepts) == {"silhouette"}

    for trajectory in corpus.trajectories["valid_seen"]:
        is_pickup = torch.tensor([action == "PickupObject" for action in (*trajectory.actions, "stop")])
        torch.save(
            is_pickup.view(-1, 1, 1, 1) * torch.ones(512, 7, 7), trajectory.path.with_name("feat_conv.pt")
        )
    for item in pickups.PickupReader(corpus).read_test_objects("valid_seen"):
        np.testing.assert_allclose(item.percepts["features"], 1, atol=1e-4)


def test_missing_annotations_error_names_segment_command(cli, segmented_sample):
    assert "alfred-ext segment" in cli(
        "ground", "train", "--data", segmented_sample, "--segments", "bpe", status=1
    )


def test_real_pickups_have_finite_percepts(real_data):
    corpus = read_corpus(real_data / "json_2.1.0", splits=["valid_unseen"])
    objects = pickups.PickupReader(corpus).read_test_objects("valid_unseen")
    assert (len(objects), sum(item.view_count for item in objects)) == (49, 459)
    assert all(np.isfinite(item.percepts["silhouette"]).all() for item in objects)


@pytest.mark.usefixtures("imported_scenes")
def test_rendered_pickups_show_the_recorded_masks(two_room_data):
    corpus, world, overlaps = read_corpus(two_room_data), Replica("mesh"), []
    for trajectory in corpus.trajectories["train"][::10]:
        index = trajectory.actions.index("PickupObject")
        expected_mask = decode_recorded_mask(trajectory.read_details().plan.low_actions[index])
        (view,) = render_pickup_views(world, trajectory, [index]).values()
        assert view.pixels.shape == (300, 300, 3)
        overlaps.append((view.mask & expected_mask).sum() / (view.mask | expected_mask).sum())
    assert np.median(overlaps) > 0.8
    reader = pickups.PickupReader(corpus, Perceiver.for_images("none"))
    assert "mesh geometry" in reader.caveats
    assert set(reader.read_test_objects("train")[0].percepts) == {"silhouette", "colour"}
