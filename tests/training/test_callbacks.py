"""The TensorBoard output of training."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alfred_ext
from alfred_ext.data.annotations import read_subtasks
from seq2seq.trainer import Updater
from tests.factories import edit_json, write_feat_conv


def read_events(run_directory):
    return EventAccumulator(run_directory).Reload()


def test_validation_curves_match_the_loaded_agent(segment, train, data):
    segment()
    train("--vision", "none", "--pointer", "--epochs", 1, "--out", "run")
    agent, episodes = alfred_ext.load_agent("run"), alfred_ext.read_corpus(data).episodes["valid_seen"]
    steps = []
    for episode, subtasks in zip(episodes, read_subtasks(episodes, "a2lctc-plus", data)[0], strict=True):
        actions = [*episode.trajectory.actions, "<<stop>>"]
        prediction = agent.predict(episode.annotation, actions=actions[:-1])
        for step, action in enumerate(actions):
            completed_count = sum(subtask.end <= step for subtask in subtasks)
            loss = -np.log(prediction.probabilities[step, agent.action_names.index(action)])
            time_error = abs(prediction.time_progress[step] - (step + 1) / len(actions))
            error = abs(prediction.subtask_progress[step] - completed_count / len(subtasks))
            steps.append(
                [loss, time_error, error, 100 * (prediction.pointer[step].argmax() == completed_count)]
            )
    events, tags = (
        read_events("run"),
        ("loss/action", "monitor_error/time", "monitor_error/segments", "pointer_accuracy"),
    )
    values = [events.Scalars(f"valid_seen/{tag}")[-1].value for tag in tags]
    assert values == pytest.approx(np.mean(steps, 0), rel=1e-4)
    assert {"attention/valid_seen/0", "pointer/valid_unseen/1"} <= set(events.Tags()["images"])
    text = events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]
    assert json.loads(text.strip(b"`"))["model"]["pointer"]
    assert events.PluginTagToContent("hparams")


def test_logged_gradient_norm_is_before_clipping(train, monkeypatch):
    norms, backpropagate = [], Updater.backpropagate

    def record_gradient_norm(self, shard):
        totals = backpropagate(self, shard)
        norms.append(
            float(torch.cat([parameter.grad.flatten() for parameter in self.agent.parameters()]).norm())
        )
        return totals

    monkeypatch.setattr(Updater, "backpropagate", record_gradient_norm)
    train("--vision", "none", "--pm", "none", "--epochs", 1, "--max-gradient-norm", 1e-3, "--out", "run")
    assert read_events("run").Scalars("train/gradient_norm")[0].value == pytest.approx(
        np.mean(norms), rel=1e-4
    )


def test_validation_logging_does_not_change_the_weights(train, files, monkeypatch):
    write_feat_conv(files)
    options = ("--pm", "subgoal", "--pointer", "--batch-size", 12)
    train(*options, "--out", "logged")
    assert "valid_seen/loss/mask" in read_events("logged").Tags()["scalars"]
    monkeypatch.setattr("alfred_ext.training.callbacks.ValidationLogger.log", lambda *_: None)
    train(*options, "--out", "unlogged")
    logged_weights, unlogged_weights = (
        load_file(Path(run_directory) / "last.safetensors") for run_directory in ("logged", "unlogged")
    )
    assert all(torch.equal(logged_weights[name], unlogged_weights[name]) for name in unlogged_weights)


def test_missing_validation_labels_disable_only_their_curves(segment, train, files):
    segment()
    write_feat_conv(files)
    edit_json(files[12], lambda content: content.pop("subtasks"))
    edit_json(
        files[-1], lambda content: content["plan"]["low_actions"][-1]["discrete_action"]["args"].clear()
    )
    assert "will not show the validation losses" in train("--max-steps", 1, "--out", "run")
    tags = read_events("run").Tags()
    assert "valid_seen/monitor_error/time" in tags["scalars"] and tags["images"]
    assert "valid_seen/monitor_error/segments" not in tags["scalars"]
