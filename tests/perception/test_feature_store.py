import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms
from torchvision.models import resnet18

from alfred_ext.agents.trained_runs import read_training_world
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import to_builtins
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.masks import decode_mask, encode_mask
from alfred_ext.data.trajectory import read_trajectory
from alfred_ext.perception.extractor import IMAGENET
from alfred_ext.perception.feat_conv import read_feat_conv
from alfred_ext.perception.feature_store import FeatureStore
from alfred_ext.perception.frames import list_frame_files, read_frame
from alfred_ext.perception.resnet import ResNet
from tests.factories import IMAGES_PER_ACTION, edit_json, write_data, write_feat_conv
from tests.world_fixtures import copy_shortest_lamp_task


@given(st.lists(st.tuples(st.integers(0, 89_999), st.integers(1, 700)), max_size=6))
def test_mask_codec_round_trips(runs):
    pixels = {index for start, length in runs for index in range(start, min(start + length, 90_000))}
    mask = decode_mask(runs)
    assert {300 * row + column for row, column in np.argwhere(mask).tolist()} == pixels
    encoded_mask = encode_mask(mask)
    assert sum(length for _, length in encoded_mask) == len(pixels)
    assert np.array_equal(decode_mask(encoded_mask), mask)


def test_each_layout_yields_the_frame_before_each_action(files):
    trajectory = read_trajectory(files[0])
    action_count, path = len(trajectory.actions), files[0].with_name("feat_conv.pt")
    frame_count = IMAGES_PER_ACTION * action_count + 10
    expected = {
        action_count + 1: range(action_count + 1),
        action_count: [*range(action_count), action_count - 1],
        frame_count - 10: [*range(0, frame_count - 10, IMAGES_PER_ACTION), frame_count - 11],
        frame_count: [*range(0, frame_count - 10, IMAGES_PER_ACTION), frame_count - 1],
    }
    for image_count, rows in expected.items():
        maps = torch.arange(image_count).float().view(-1, 1, 1, 1).expand(-1, 512, 7, 7)
        torch.save(
            maps, path, _use_new_zipfile_serialization=image_count == action_count
        )  # ALFRED's files have the legacy format.
        assert read_feat_conv(trajectory)[0][:, 3, 2, 1].tolist() == list(rows)
    torch.save(torch.zeros(action_count + 2, 512, 7, 7), path)
    with pytest.raises(UserError, match="fit no known layout"):
        read_feat_conv(trajectory)


def test_pickled_code_is_not_executed(files):
    class MaliciousPickle:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    torch.save(MaliciousPickle(), files[0].with_name("feat_conv.pt"))
    with pytest.raises(UserError, match=r"feat_conv\.pt: cannot read"):
        read_feat_conv(read_trajectory(files[0]))
    assert not Path("executed").exists()


def test_truncated_store_is_completed_by_rerunning(cli, data, files):
    write_feat_conv(files)
    shutil.move(data / "valid_unseen", "later")
    assert "one for the stop" in cli("features", "--data", data)
    shutil.move("later", data / "valid_unseen")
    directory = data / "features"
    (directory / "index.jsonl").write_bytes((directory / "index.jsonl").read_bytes()[:-7])
    with (directory / "rows.f16").open("ab") as rows:
        rows.write(b"half a row")
    assert "added 4 trajectories to the 14" in cli("features", "--data", data)
    store = FeatureStore(directory)
    for trajectory in read_corpus(data).list_trajectories():
        assert np.array_equal(store.get_loader(trajectory)(), read_feat_conv(trajectory)[0])


def test_insufficient_disk_space_is_reported_first(cli, data, files, monkeypatch):
    write_feat_conv(files)
    usage = shutil.disk_usage(data)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "GB are free" in cli("features", "--data", data, status=1)


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    torch.manual_seed(0)
    network, path = resnet18(), tmp_path_factory.mktemp("resnet") / "model.safetensors"
    network(torch.randn(2, 3, 64, 64))  # Moves the batch statistics off their initial values.
    save_file(network.state_dict(), path)
    return network.eval(), path


def test_resnet_features_match_torchvision(other_weights):
    network, path = other_weights
    frame = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    preprocess = transforms.Compose(
        [
            transforms.Resize((224, 224)),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    expected = torch.nn.Sequential(*list(network.children())[:-2])(preprocess(Image.fromarray(frame))[None])
    np.testing.assert_allclose(ResNet(str(path))([frame]), expected.detach(), rtol=2e-3, atol=2e-3)


def write_frames(path, suffix, mode):
    directory = path.with_name("raw_images")
    directory.mkdir()
    for number in range(IMAGES_PER_ACTION * len(read_trajectory(path).actions) + 10):
        Image.new("RGB", (30, 30), (number % 3 * 90, 0, 0)).convert(mode).save(
            directory / f"{number:09}{suffix}"
        )


def test_all_image_formats_are_read_and_missing_frames_reported(cli, train, data, files, other_weights):
    assert "--replay" in cli("features", "--data", data, status=1)
    formats = [(".png", "RGBA"), (".jpg", "RGB"), (".JPEG", "L")]
    for index, path in enumerate(files):
        write_frames(path, *formats[index % 3])
    frames = list_frame_files(read_trajectory(files[0]))
    assert [int(file.stem) for file in frames[:2] + frames[-1:]] == [0, 2, 2 * len(frames) + 7]
    moved_path = shutil.move(frames[1], "hidden")
    command = ("features", "--data", data, "--resnet", other_weights[1])
    assert f"{frames[1].parent} is incomplete" in cli(*command, status=1)
    shutil.move(moved_path, frames[1])
    cli(*command)
    store = FeatureStore(data / "features")
    assert store.row_count == 9
    expected = ResNet(str(other_weights[1]))([read_frame(file) for file in frames[:3]])
    np.testing.assert_allclose(
        store.get_loader(read_trajectory(files[0]))()[:3], expected, rtol=2e-3, atol=2e-3
    )

    train("--pm", "none", "--out", "run", "--max-steps", 1)
    shutil.rmtree(data / "features")
    write_feat_conv(files)
    assert "but the agent was trained on" in cli("evaluate", "--run", "run", status=1)


def test_replayed_features_match_those_of_frames_on_disk(cli, other_weights, small_sample):
    copy_shortest_lamp_task(small_sample, "sample")
    command = ("features", "--data", "sample", "--resnet", other_weights[1])
    cli(*command, "--features", "from-disk")
    cli(*command, "--features", "replayed", "--replay")
    trajectory = read_corpus(Path("sample")).list_trajectories()[0]
    assert np.array_equal(
        *(FeatureStore(Path(name)).get_loader(trajectory)() for name in ("from-disk", "replayed"))
    )


def test_empty_store_does_not_shadow_feat_conv(cli, train, data, files):
    write_feat_conv(files[1:])
    assert "feat_conv.pt is missing" in cli("features", "--data", data, status=1)
    task = str(files[1].parent.relative_to(data / "train"))
    Path("splits.json").write_text(json.dumps({"train": [{"task": task, "repeat_idx": 0}]}))
    assert "Found feat_conv.pt" in train("--pm", "none", "--splits", "splits.json", "--max-steps", 1)
    assert "added 1 trajectories" in cli("features", "--data", data, "--splits", "splits.json")


def test_changed_frames_are_rejected_until_extracted_again(cli, train, data, files, other_weights):
    for path in files:
        write_frames(path, ".png", "RGB")
    assert "Storing features" in train("--pm", "none", "--max-steps", 1, "--resnet", other_weights[1])
    trajectory = read_trajectory(files[3])
    frames = list_frame_files(trajectory)
    os.utime(frames[0], (0, 0))  # Simulates a copy.
    shutil.rmtree(files[4].with_name("raw_images"))  # Simulates freeing disk space.
    assert "added 0 trajectories" in cli("features", "--data", data)
    Image.new("RGB", (30, 30), "blue").save(frames[2])
    assert f"{trajectory.directory}: its frames or features have changed" in train("--pm", "none", status=1)
    assert "added 1 trajectories" in cli("features", "--data", data)
    expected = ResNet(str(other_weights[1]))([read_frame(file) for file in frames[:4]])
    np.testing.assert_allclose(
        FeatureStore(data / "features").get_loader(trajectory)()[:4], expected, rtol=2e-3, atol=2e-3
    )


@pytest.mark.parametrize("release", ["0.1.0", "current"])
def test_changed_feat_conv_is_converted_again(cli, data, files, release):
    write_feat_conv(files)
    cli("features", "--data", data)
    assert FeatureStore(data / "features").extractor.sha256 == ""
    if release == "0.1.0":
        index = data / "features" / "index.jsonl"
        index.write_text(re.sub(',"origin".*}', "}", index.read_text()))
        edit_json(
            index.with_name("store.json"), lambda header: header.update(extractor=to_builtins(IMAGENET))
        )
    write_feat_conv(files[5:6])
    assert "added 1 trajectories to the 17" in cli("features", "--data", data)
    trajectory = read_trajectory(files[5])
    assert np.array_equal(
        FeatureStore(data / "features").get_loader(trajectory)(), read_feat_conv(trajectory)[0]
    )


@pytest.mark.parametrize(("images_per_action", "first_views"), [(3, [0, 3, 6, 9]), (1, [0, 0, 1, 2])])
def test_high_res_images_use_the_augmented_image_list(
    cli, data, other_weights, images_per_action, first_views
):
    """With one frame for each action, ALFRED's script has saved it after the action."""
    (path,) = write_data(data, train=1, valid=0)
    image_count = images_per_action * len(read_trajectory(path).actions)
    images = [
        {"image_name": f"{number:09}.png", "low_idx": number // images_per_action}
        for number in range(image_count)
    ]
    edit_json(
        shutil.copy(path, path.with_name("augmented_traj_data.json")),
        lambda content: content.update(images=images),
    )
    path.with_name("high_res_images").mkdir()
    for number in range(image_count + 10):
        Image.new("RGB", (8, 8), (number % 2 * 90, 0, 0)).save(
            path.with_name("high_res_images") / f"{number:09}.png"
        )
    numbers = [int(file.stem) for file in list_frame_files(read_trajectory(path))]
    assert numbers[:4] == first_views and numbers[-1] == image_count + 9
    assert "added 1 trajectories" in cli("features", "--data", data, "--resnet", other_weights[1])


def test_store_records_the_world_of_its_frames(cli, train, data, files):
    write_feat_conv(files)
    cli("features", "--data", data)
    assert "frames of the world thor, not of replica" in cli(
        "features", "--data", data, "--world", "replica", status=1
    )
    edit_json(data / "features" / "store.json", lambda header: header.update(world="replica"))
    assert "replica of ALFRED's rooms" in train("--pm", "none", "--max-steps", 1, "--out", "run")
    assert read_training_world(Path("run")) == "replica"
    shutil.rmtree(data / "features")
    assert "trained in the replica" in cli("evaluate", "--run", "run")
