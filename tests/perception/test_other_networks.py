"""Frame features of networks other than ResNet-18."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.perception.feature_store import FeatureStore
from alfred_ext.perception.frames import list_frame_files, read_frame
from tests.factories import write_data
from tests.world_fixtures import copy_shortest_lamp_task

SHAPES = {"dino": (768, 16, 16), "clip": (512,)}


def write_features(paths, shape, file="feat_conv.pt"):
    generator = torch.Generator().manual_seed(0)
    for path in paths:
        row_count = len(json.loads(path.read_bytes())["plan"]["low_actions"]) + 1
        torch.save(torch.rand(row_count, *shape, generator=generator).half(), path.with_name(file))


def test_maps_and_vectors_train_and_resume_and_reject_other_stores(cli, tiny):
    paths = write_data(Path("data"), train=2, valid=1)
    for name, shape in SHAPES.items():
        write_features(paths, shape, f"{name}.pt")
        cli(*f"features --data data --file {name}.pt --name {name} --features {name}-store".split())
        train_command = (
            "train",
            "--data",
            "data",
            "--config",
            tiny,
            "--pm",
            "time",
            "--features",
            f"{name}-store",
        )
        cli(*train_command, "--out", "uninterrupted", "--overwrite")
        cli(*train_command, "--max-steps", 1, "--out", name)
        cli("train", "--resume", "--out", name)
        uninterrupted_weights, resumed_weights = (
            load_file(Path(run_directory) / "last.safetensors") for run_directory in ("uninterrupted", name)
        )
        assert all(
            torch.equal(uninterrupted_weights[key], resumed_weights[key]) for key in uninterrupted_weights
        )
        assert json.loads(Path(name, "settings.json").read_text())["model"]["vision"] == "features"
    assert [read_metrics(Path(name))["features"] for name in SHAPES] == ["dino (768 x 16 x 16)", "clip (512)"]
    for name, other_name in (("dino", "clip"), ("clip", "dino")):
        for command in (("evaluate", "--run"), ("train", "--resume", "--out"), ("train", "--init")):
            message = cli(*command, name, "--features", f"{other_name}-store", status=1)
            assert "dino (768 x 16 x 16)" in message and "clip (512)" in message


@pytest.mark.parametrize("shape", [(6, 2, 3), (5, 6), (6,)])
def test_store_preserves_values_and_tracks_its_source_files(cli, data, files, shape):
    write_features(files, shape, "custom.pt")
    cli("features", "--data", data, "--file", "custom.pt")
    trajectory = next(
        item for item in alfred_ext.read_corpus(data).list_trajectories() if item.path == files[0]
    )
    torch.save(changed_features := torch.load(path := files[0].with_name("custom.pt")) + 1, path)
    assert "added 1 trajectories" in cli("features", "--data", data)
    stored_features = FeatureStore(data / "features").get_loader(trajectory)()
    assert np.array_equal(
        stored_features.squeeze(), changed_features.mT if len(shape) == 2 else changed_features
    )
    assert "not of other" in cli(
        "features", "--data", data, "--file", "custom.pt", "--name", "other", status=1
    )


def test_files_train_without_a_store_unless_shapes_differ(train, cli, data, files):
    write_features(files, (5, 6))
    train("--pm", "none", "--max-steps", 1, "--out", "run")
    assert read_metrics(Path("run"))["features"] == "feat_conv.pt (5 x 6)"
    write_features(files[-1:], (6,))
    assert "rows of shape 6, expected 5 x 6" in cli("evaluate", "--run", "run", status=1)
    write_features(files, (512, 7, 7))
    assert "trained on feat_conv.pt (5 x 6)" in cli("evaluate", "--run", "run", status=1)
    assert "no trial directory contains absent.pt" in cli(
        "features", "--data", data, "--file", "absent.pt", status=1
    )


def compute_thumbnails(frames):
    """Pool each frame to 5 x 5 pixels, and return [frames, 75]."""
    return F.adaptive_avg_pool2d(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255, 5).flatten(1)


def test_custom_extractor_is_used_for_the_store_and_for_acting(cli, small_sample):
    copy_shortest_lamp_task(small_sample, "sample")
    extractor = alfred_ext.FrameExtractor("thumbnails", compute_thumbnails)
    alfred_ext.build_store("sample", "store", extractor=extractor)
    (trajectory,) = alfred_ext.read_corpus("sample").list_trajectories()
    frames = np.array([read_frame(item) for item in list_frame_files(trajectory)])
    assert np.array_equal(
        FeatureStore(Path("store")).get_loader(trajectory)().squeeze(), compute_thumbnails(frames).half()
    )
    sizes = {"embedding_size": 16, "encoder_size": 16, "vision_channels": (8, 4), "vision_size": 16}
    alfred_ext.train(
        "sample", features="store", pm="time", class_targets=True, epochs=60, rate=0.02, out="run", **sizes
    )
    options = {"data": "sample", "split": "train", "max_steps": 45}
    assert (
        alfred_ext.rollout(alfred_ext.load_agent("run", extractor=extractor), **options)["train"][
            "success_rate"
        ]
        == 100
    )

    assert "extractor=" in cli("rollout", "--run", "run", "--split", "train", "--workers", 1, status=1)
    with pytest.raises(alfred_ext.UserError, match=r"got others \(75\), but .* thumbnails \(75\)"):
        alfred_ext.load_agent("run", extractor=alfred_ext.FrameExtractor("others", compute_thumbnails))
    mismatched_extractor = alfred_ext.FrameExtractor(
        "thumbnails", lambda frames: 1 - compute_thumbnails(frames)
    )
    with pytest.raises(alfred_ext.UserError, match="with other weights"):
        alfred_ext.load_agent("run", extractor=mismatched_extractor)
    # This one differs only on single frames, so it passes the probe, which is a batch of two.
    mismatched_extractor = alfred_ext.FrameExtractor(
        "thumbnails", lambda frames: (-1) ** len(frames) * compute_thumbnails(frames)
    )
    with pytest.raises(alfred_ext.UserError, match="not those of the world's first frame"):
        alfred_ext.rollout(alfred_ext.load_agent("run", extractor=mismatched_extractor), **options)


@pytest.mark.parametrize(
    "extract, cause",
    [
        (lambda frames: {"pooled": frames}, "returned a dict"),
        (lambda frames: np.ones(8), r"returned shape \[8\], expected 2 rows"),
        (lambda frames: np.ones(len(frames)), r"expected \[frames, channels\]"),
        (lambda frames: np.full((len(frames), 3), 1e6), "not all finite in float16"),
    ],
)
def test_invalid_extractor_output_is_reported(extract, cause):
    with pytest.raises(alfred_ext.UserError, match=cause):
        alfred_ext.FrameExtractor("custom", extract)([np.zeros((9, 9, 3), np.uint8)] * 2)
