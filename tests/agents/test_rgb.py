"""`--vision rgb` on the synthetic tasks, with plug-in perception models and a random network."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import alfred_ext
from alfred_ext.agents.trained_runs import find_run
from alfred_ext.data.classes import CLASS_IDS, CLASSES
from alfred_ext.data.layout import TEST_SPLITS
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.perception.detector import LABELS
from alfred_ext.perception.model import CellPrediction, save_network
from alfred_ext.perception.segmentation_network import SegmentationNetwork
from alfred_ext.perception.settings import MODEL_FILE
from alfred_ext.worlds.alfred_env import TRUE_SENSORS_CAVEAT, AlfredEnv
from alfred_ext.worlds.contract import Decision, Sensors
from alfred_ext.worlds.replica.event import ReplicaEvent
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, load_checkpoint, save_checkpoint

CLASS_IMAGES, DEPTH_IMAGES = np.zeros((1, 100, 100), np.uint8), np.ones((1, 100, 100), np.float32)
OBSERVATION = {"previous_action": None, "frame": np.zeros((300, 300, 3), np.uint8)}


class ConstantPerception:
    def __init__(self, classes=CLASS_IMAGES, depth=DEPTH_IMAGES):
        self._images = classes, depth

    def predict(self, frames):
        return self._images


class LookupPerception:
    """Returns the true images of the frames that the replica has rendered in this process."""

    def __init__(self):
        self.images_by_hash = {}

    def get_fingerprint_state(self):
        return type(self)

    def predict(self, frames):
        images = [self.images_by_hash[hashlib.sha256(frame.tobytes()).digest()] for frame in frames]
        return tuple(zip(*images, strict=True))


@pytest.fixture
def true_perception(monkeypatch):
    perception, render_color = LookupPerception(), ReplicaEvent.render_color

    def render_and_record(event, size):
        frame = render_color(event, size)
        perception.images_by_hash[hashlib.sha256(frame.tobytes()).digest()] = event.render_semantics(
            VIEW_SIZE
        )
        return frame

    monkeypatch.setattr(ReplicaEvent, "render_color", render_and_record)
    return perception


@pytest.fixture(scope="module")
def rgb_run(tmp_path_factory):
    """An RGB agent with the weights of the bundled agent, and without a perception network."""
    run_directory, (header, model, _) = (
        tmp_path_factory.mktemp("rgb"),
        load_checkpoint(find_run(Path("alfred")) / BEST_CHECKPOINT_FILE),
    )
    save_checkpoint(
        run_directory / BEST_CHECKPOINT_FILE,
        replace(header, model=replace(header.model, vision="rgb")),
        model,
    )
    return run_directory


def test_the_commands_train_and_roll_out_with_a_network(cli, task_data):
    options = ("--pm", "subtask", "--encoder-size", 16, "--advised-episodes", 2, "--max-steps", 2)
    output = cli("train", "--data", task_data, "--vision", "rgb", *options, "--out", "run")
    assert "acts from colour frames" in output
    command = ("rollout", "--run", "run", "--limit", 1, "--max-steps", 3, "--workers", 1)
    assert "needs --perception" in cli(*command, status=1)
    assert f"has no {MODEL_FILE}" in cli(*command, "--perception", "run", status=1)

    torch.manual_seed(0)
    save_network(Path("network", MODEL_FILE), SegmentationNetwork("mobilenetv4_conv_small"))
    assert "needs imported scenes" in cli(*command, "--perception", "network", status=1)
    command += ("--room-geometry", "box")
    cli(*command, "--perception", "network", "--out", "out")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert (metrics["valid_seen"]["episodes"], metrics["valid_seen"]["errors"]) == (1, 0)
    assert TRUE_SENSORS_CAVEAT not in metrics["caveats"]
    assert "trained on mesh geometry but run on box geometry" in metrics["caveats"]

    save_network(Path("run", MODEL_FILE), SegmentationNetwork("mobilenetv4_conv_small"))
    assert "other perception weights" in cli(*command, "--out", "out", status=1)
    cli(*command, "--out", "default")


def test_the_network_gets_the_pitch_that_the_successful_looks_give(rgb_run, task_data, monkeypatch):
    save_network(Path(MODEL_FILE), SegmentationNetwork("mobilenetv4_conv_small"))
    agent, env = alfred_ext.load_agent(rgb_run, perception="."), AlfredEnv(task_data, world="replica")
    predict = Mock(return_value=[CellPrediction(CLASS_IMAGES[0], DEPTH_IMAGES[0], DEPTH_IMAGES[0])])
    monkeypatch.setattr("alfred_ext.perception.model.NetworkPerception.predict_cells", predict)
    actions = ["LookDown_15", "RotateLeft_90", "LookUp_15", "LookUp_15"]
    frames = [env.reset()[0]["frame"], *(env.step(Decision(action))[0]["frame"] for action in actions)]
    # The last look leaves the frame unchanged, as a failed one does.
    agent.predict("Take the mug.", actions=[*actions, "LookUp_15"], frames=[*frames, frames[-1]])
    assert [call.args[1] for call in predict.call_args_list] == [[30], [45], [45], [30], [15], [15]]


def test_another_agent_rejects_a_perception_model():
    with pytest.raises(alfred_ext.UserError, match="accepts no `perception`"):
        alfred_ext.load_agent("alfred", perception=ConstantPerception())


def test_rgb_agent_with_custom_model_succeeds_from_frames_and_actions(rgb_run, task_data, true_perception):
    agent, received_keys = alfred_ext.load_agent(rgb_run, perception=true_perception), set()
    select_actions = agent.select_actions
    agent.select_actions = lambda slots, observations: (
        received_keys.update(*observations) or select_actions(slots, observations)
    )
    metrics = alfred_ext.rollout(agent, data=task_data, max_steps=150)
    assert received_keys == {"frame", "previous_action"}
    assert metrics["valid_seen"]["success_rate"] > 60
    assert TRUE_SENSORS_CAVEAT not in metrics["caveats"]


def test_true_classes_and_depth_in_an_observation_are_ignored(rgb_run, task_data, true_perception):
    env = AlfredEnv(task_data, world="replica", sensors=Sensors(semantic_size=VIEW_SIZE))
    observations, actions = [env.reset()[0]], ["RotateLeft_90"] * 3
    observations += [env.step(Decision(action))[0] for action in actions]
    assert any(observation["classes"].any() for observation in observations)
    frames = [observation["frame"] for observation in observations]

    def predict_probabilities(perception, views):
        agent = alfred_ext.load_agent(rgb_run, perception=perception)
        return agent.predict(env.episodes[0].annotation, actions=actions, frames=views).probabilities

    expected = predict_probabilities(ConstantPerception(), frames)
    assert np.array_equal(predict_probabilities(ConstantPerception(), observations), expected)
    assert not np.allclose(predict_probabilities(true_perception, frames), expected)


@pytest.mark.parametrize(
    ("classes", "depth", "message"),
    [
        (CLASS_IMAGES[0], DEPTH_IMAGES, r"classes of shape \[100, 100\], expected \[1, side, side\]"),
        (CLASS_IMAGES, DEPTH_IMAGES.repeat(2, 0), r"depth of shape \[2, 100, 100\]"),
        (CLASS_IMAGES[:, :50], DEPTH_IMAGES, r"classes of shape \[1, 50, 100\]"),
        (DEPTH_IMAGES, DEPTH_IMAGES, "float32 classes .* expected integers"),
        (CLASS_IMAGES + len(CLASSES), DEPTH_IMAGES, f"expected integers from 0 to {len(CLASSES) - 1}"),
        (CLASS_IMAGES, 1000 * DEPTH_IMAGES, "1000.0, expected metres"),
        (CLASS_IMAGES, -DEPTH_IMAGES, "-1.0, expected metres"),
        (CLASS_IMAGES, np.nan * DEPTH_IMAGES, "nan, expected metres"),
    ],
    ids=["unbatched", "count", "not-square", "float", "class-range", "millimetres", "negative", "nan"],
)
def test_invalid_perception_output_is_reported(rgb_run, classes, depth, message):
    agent = alfred_ext.load_agent(rgb_run, perception=ConstantPerception(classes, depth))
    with pytest.raises(alfred_ext.UserError, match=f"`perception.predict` returned .*{message}"):
        agent.predict("Take the mug.", frames=[OBSERVATION["frame"]])


@pytest.mark.parametrize(
    ("label_count", "basin_class"), [(89, "SinkBasin"), (119, "Sink")], ids=["et", "moca"]
)
def test_the_detectors_classes_replace_those_of_the_model(rgb_run, monkeypatch, label_count, basin_class):
    masks, names = torch.zeros(3, 1, 300, 300), ("Sink", "Mug", "Apple")
    masks[0, 0, 90:240, 60:240] = masks[1, 0, 150:180, 150:180] = masks[2, 0, :30, :30] = 1
    labels = torch.tensor([LABELS[label_count].index(name) for name in names])
    network = Mock(return_value=[{"labels": labels, "scores": torch.tensor([0.9, 0.6, 0.3]), "masks": masks}])
    monkeypatch.setattr("alfred_ext.perception.detector.MaskRCNN", lambda *_: network)
    monkeypatch.setattr("alfred_ext.perception.detector.resnet_fpn_backbone", Mock())
    torch.save({"roi_heads.box_predictor.cls_score.weight": torch.ones(label_count, 1)}, "detector.pt")
    model_classes, expected = CLASS_IMAGES.copy(), CLASS_IMAGES[0].copy()
    model_classes[0, 40:70, 30:90], model_classes[0, 90:] = CLASS_IDS["SinkBasin"], CLASS_IDS["Fridge"]
    expected[30:80, 20:80], expected[40:70, 30:80] = CLASS_IDS["Sink"], CLASS_IDS[basin_class]
    expected[50:60, 50:60] = CLASS_IDS["Mug"]

    agent = alfred_ext.load_agent(
        rgb_run, perception=ConstantPerception(model_classes), detector="detector.pt"
    )
    (observation,) = agent.predict_classes_and_depth([OBSERVATION])
    assert np.array_equal(observation["classes"], expected)
    assert np.array_equal(observation["depth"], DEPTH_IMAGES[0])
    assert len(agent.predict("Take the mug.", frames=[OBSERVATION["frame"]]).actions) == 1


@pytest.mark.usefixtures("thor_client")
def test_leaderboard_dry_run_via_client_matches_replica(rgb_run, task_data, true_perception, capsys):
    for split, trial in zip(TEST_SPLITS, sorted(task_data.glob("valid_seen/*/*")), strict=False):
        shutil.copytree(trial, Path("data", split, trial.name))
    agent, entries = alfred_ext.load_agent(rgb_run, perception=true_perception), []
    # The first rollout gives `true_perception` the frames that the mock player's process then renders.
    for output_directory, simulator in (("replica", {"world": "replica"}), ("thor", {"player": "stand-in"})):
        metrics = alfred_ext.rollout(
            agent, data="data", leaderboard=True, batch_size=1, out=output_directory, **simulator
        )
        (path,) = Path(output_directory).glob("rehearsal_not_for_submission_*.json")
        assert f"{path} is a rehearsal. Do not submit it" in capsys.readouterr().out
        assert metrics["world"] == output_directory and not list(
            Path(output_directory).glob("tests_actseqs*")
        )
        assert any(caveat.startswith("rehearsal, not a submission") for caveat in metrics["caveats"])
        entries.append(json.loads(path.read_text()))
    assert entries[0] == entries[1] and list(entries[1]) == list(TEST_SPLITS)
    names = {
        action["action"]
        for (entry,) in entries[1].values()
        for actions in entry.values()
        for action in actions
    }
    assert {"MoveAhead", "PickupObject", "PutObject"} <= names


def test_a_semantic_agent_initializes_an_rgb_agent(task_data):
    alfred_ext.train(
        task_data, init="alfred", vision="rgb", out="run", advised_episodes=0, max_steps=1, rate=1e-12
    )
    tuned_checkpoint, initial_checkpoint = (
        load_checkpoint(run_directory / BEST_CHECKPOINT_FILE)
        for run_directory in (Path("run"), find_run(Path("alfred")))
    )
    assert tuned_checkpoint.header.model.vision == "rgb"
    torch.testing.assert_close(
        tuned_checkpoint.agent.state_dict(), initial_checkpoint.agent.state_dict(), rtol=0, atol=1e-6
    )
