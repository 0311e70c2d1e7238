import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.masks import decode_mask
from alfred_ext.sample.dataset import render_missing_frames
from alfred_ext.worlds import frame_export
from tests.world_fixtures import SAMPLE_CAVEATS, copy_shortest_lamp_task


@pytest.fixture
def data(small_sample):
    shutil.copytree(small_sample, "data", ignore=shutil.ignore_patterns("train", "valid_unseen"))
    return Path("data")


@pytest.fixture
def render(cli, data):
    return lambda *options, status=0: cli("render", "--data", data, "--out", "out", *options, status=status)


def read_first_trial(data):
    path = min(data.glob("valid_seen/*/*/traj_data.json"))
    return path, json.loads(path.read_text()), "out" / path.parent.relative_to(data)


def test_images_match_the_recorded_frames_and_masks(cli, small_sample):
    data = Path("data")
    copy_shortest_lamp_task(small_sample, data, "valid_seen")
    render_missing_frames(read_corpus(data))
    assert "Note: generated sample, not ALFRED" in cli("render", "--data", data, "--out", "out")
    path, content, directory = read_first_trial(data)
    names, actions = json.loads(Path("out/classes.json").read_text()), content["plan"]["low_actions"]
    frames = sorted(path.parent.glob("raw_images/*"))
    assert len(frames) == len(actions) + 1
    for image_type in ("classes", "depth", "rgb"):
        assert sorted(entry.stem for entry in (directory / image_type).iterdir()) == [
            f"{i:03d}" for i in range(len(frames))
        ]
    for step, frame in enumerate(frames):
        assert np.array_equal(Image.open(directory / f"rgb/{step:03d}.png"), Image.open(frame).convert("RGB"))
    last_action = actions[-1]
    mask, name = decode_mask(last_action["discrete_action"]["args"]["mask"]), f"{len(actions) - 1:03d}.png"
    classes, depth = (Image.open(directory / image_type / name) for image_type in ("classes", "depth"))
    assert {names[entry] for entry in np.asarray(classes)[mask]} == {
        last_action["api_action"]["objectId"].split("|")[0]
    }
    assert 100 < np.asarray(depth)[mask].min() < 2500
    assert (classes.mode, classes.info["Comment"]) == ("L", "; ".join(SAMPLE_CAVEATS))


def test_interrupted_export_keeps_complete_demonstrations_and_resumes(render, data, monkeypatch):
    render("--limit", 1, "--size", 16)
    with monkeypatch.context() as patch:
        patch.setattr(frame_export.Path, "rename", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        render("--size", 16, status=130)
    assert len(list(Path("out").glob("*/*/trial*"))) == 1
    assert "6 demonstrations added, 1 existing" in render("--size", 16)
    assert not list(Path("out").rglob("*.part"))
    assert Image.open(read_first_trial(data)[2] / "rgb/000.png").size == (16, 16)


def test_failed_action_is_reported_and_all_frames_are_exported(render, data):
    path, content, directory = read_first_trial(data)
    content["plan"]["low_actions"][1]["api_action"] = {"action": "PickupObject", "objectId": "Ghost|0|0|0"}
    path.write_text(json.dumps(content))
    for _ in range(2):
        assert f"{path}: action 1 (" in render("--limit", 1, "--size", 8)
    assert len(list(directory.glob("classes/*"))) == len(content["plan"]["low_actions"]) + 1


def test_output_directory_with_other_content_or_settings_is_rejected(render, cli, data):
    assert "is not empty" in cli("render", "--data", data, "--out", data, status=1)
    render("--limit", 1, "--size", 8)
    assert "--size 8, not 300" in render("--limit", 1, status=1)
    assert "a run of `alfred-ext render`" in cli(
        "rollout", "--expert", "--data", data, "--out", "out", status=1
    )
    path, content, _ = read_first_trial(data)
    content["scene"]["init_action"]["horizon"] += 15
    path.write_text(json.dumps(content))
    assert "other scene" in render("--limit", 1, "--size", 8, status=1)
