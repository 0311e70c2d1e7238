"""Training frames and `alfred-ext perception`, in two imported rooms."""

import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.navigation.class_properties import IS_ITEM
from alfred_ext.perception import training, training_frames
from alfred_ext.perception.settings import MODEL_FILE
from alfred_ext.perception.training_frames import FRAMES_PER_SCENE, render_scene_frames
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.simulation import Simulation

DEMONSTRATION_FRAME_COUNT = 8

pytestmark = pytest.mark.usefixtures("imported_scenes")


@pytest.fixture
def trajectory(two_room_data):
    trajectories = alfred_ext.read_corpus(two_room_data).trajectories["train"]
    return min(trajectories, key=lambda item: (len(item.actions), item.path))


def test_labels_are_the_replicas_and_randomization_changes_only_the_frames(trajectory):
    details = trajectory.read_details()
    simulation = Simulation(Replica("mesh"), details.scene)
    events = [simulation.event]
    for action in details.plan.low_actions:
        simulation.replay(action.api_action)
        events.append(simulation.event)
    events_by_frame = {event.frame.tobytes(): event for event in events}
    default_frames = render_scene_frames(trajectory, (0, 0))
    randomized_frames = render_scene_frames(trajectory, (0, 0), [details.scene.scene_num])
    assert len(default_frames) == len(randomized_frames) == FRAMES_PER_SCENE
    assert len({labelled_frame.frame.tobytes() for labelled_frame in default_frames}) > 0.8 * FRAMES_PER_SCENE
    for labelled_frame, randomized_frame in zip(
        default_frames[:DEMONSTRATION_FRAME_COUNT], randomized_frames, strict=False
    ):
        classes, depth = events_by_frame[labelled_frame.frame.tobytes()].render_semantics(300)
        assert np.mean(labelled_frame.classes == classes[1::3, 1::3]) > 0.98
        assert np.mean(abs(labelled_frame.depth - depth[1::3, 1::3].clip(max=5)) < 0.005) > 0.98
        blocks = classes.reshape(100, 3, 100, 3)
        assert (blocks == labelled_frame.classes[:, None, :, None]).any((1, 3)).all()
        assert abs(labelled_frame.frame.astype(int) - randomized_frame.frame).mean() > 1
        assert all(map(np.array_equal, labelled_frame[1:], randomized_frame[1:]))


@pytest.mark.parametrize("backbone", ["mobilenetv4_conv_small", "resnet18"])
def test_the_command_trains_resumes_and_refuses_to_overwrite(cli, two_room_data, monkeypatch, backbone):
    torch.manual_seed(0)
    save_file(timm.create_model(backbone).state_dict(), "backbone.safetensors")
    command = ("perception", "--data", two_room_data, "--out", "run", "--device", "cpu")
    options = (
        "--backbone",
        "backbone.safetensors",
        "--batch-size",
        2,
        "--buffer-size",
        64,
        "--minutes",
        0.02,
    )
    weights_path, state_path = Path("run", MODEL_FILE), Path("run/training_state.safetensors")
    monkeypatch.setattr(training, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(training, "VALIDATION_ROOMS", (3,))
    output = cli(*command, *options, "--validation-scenes", 1)
    assert "Held-out rooms" in output and "--perception run" in output
    metrics, weights = read_metrics(Path("run")), weights_path.read_bytes()
    assert metrics["samples"] >= 2 and metrics["frames"] >= FRAMES_PER_SCENE
    assert 0 <= metrics["held_out_rooms"]["class_agreement"] <= 1

    assert "already holds" in cli(*command, *options, status=1)
    assert "excludes --overwrite" in cli(*command, "--resume", "--overwrite", status=1)
    assert weights_path.read_bytes() == weights

    if backbone == "resnet18":  # Release 0.7.0 stored this option as `resnet`.
        settings_path = Path("run/settings.json")
        settings_path.write_text(settings_path.read_text().replace('"backbone"', '"resnet"'))
    # The duration of one step depends on the machine's load.
    minutes = load_file(state_path)["progress"][0].item() / 60 + 0.01
    cli(*command, "--resume", "--minutes", minutes, "--validation-scenes", 0)
    resumed_metrics, state = read_metrics(Path("run")), load_file(state_path)
    assert resumed_metrics["samples"] > metrics["samples"] and resumed_metrics["frames"] > metrics["frames"]
    assert 2 * state["positions/step"] == resumed_metrics["samples"]
    assert weights_path.read_bytes() != weights
    _, depth = alfred_ext.load_perception("run").predict([np.zeros((300, 300, 3), np.uint8)])
    assert np.isfinite(depth).all()

    os.truncate(state_path, 1000)
    assert "training_state.safetensors: not the state of a perception run" in cli(
        *command, "--resume", status=1
    )


def test_scattered_items_add_classes_to_random_views(trajectory, monkeypatch):
    def count_item_views():
        frames = render_scene_frames(trajectory, (0, 0), [3, 406])[DEMONSTRATION_FRAME_COUNT:]
        return sum(IS_ITEM[np.unique(labelled_frame.classes)].sum() for labelled_frame in frames)

    view_count = count_item_views()
    monkeypatch.setattr(training_frames, "_MAX_SCATTERED_ITEM_COUNT", 0)
    assert view_count > 1.3 * count_item_views()


def test_weights_of_another_network_are_rejected(cli, two_room_data):
    save_file({"conv1.weight": torch.ones(1, 1, 7, 7)}, "other.safetensors")
    output = cli("perception", "--data", two_room_data, "--backbone", "other.safetensors", status=1)
    assert "other.safetensors: not safetensors weights of timm's mobilenetv4_conv_small or resnet18" in output


def test_data_without_an_imported_room_is_rejected(cli, task_data):
    assert "no trajectory of the train split is in an imported room" in cli(
        "perception", "--data", task_data, status=1
    )
