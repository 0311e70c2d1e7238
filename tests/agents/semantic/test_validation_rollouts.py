import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alfred_ext
from alfred_ext.core.run_directory import read_metrics

OPTIONS = ("--epochs", 2, "--advised-episodes", 8, "--batch-size", 4)


def test_success_during_training_equals_that_of_a_rollout_and_changes_no_weight(cli, task_data, monkeypatch):
    output = cli("train", "--data", task_data, *OPTIONS, "--play-share", 1e6, "--out", "validated")
    cli("train", "--data", task_data, *OPTIONS, "--play-share", 0, "--out", "plain")
    validated_weights, default_weights = (
        load_file(Path(run_directory) / "last.safetensors") for run_directory in ("validated", "plain")
    )
    assert all(torch.equal(validated_weights[name], default_weights[name]) for name in default_weights)
    assert (
        int(re.search(r"steps 0 to (\d+)", output)[1])
        == read_metrics(Path("validated"))["train"]["steps"]
        == 18
    )

    tag = "valid_seen_in_replica/success_rate"
    assert tag not in EventAccumulator("plain").Reload().Tags()["scalars"]
    curve = EventAccumulator("validated").Reload().Scalars(tag)
    scores = alfred_ext.rollout("validated", split="valid_seen", max_steps=200, workers=1)["valid_seen"]
    assert [event.step for event in curve] == [8, 18]
    assert curve[-1].value == pytest.approx(scores["success_rate"])

    Path("pretrained").mkdir()
    shutil.copy("validated/agent.safetensors", "pretrained")
    monkeypatch.setattr("alfred_ext.agents.trained_runs.files", lambda package: Path.cwd())
    cli("train", "--init", "alfred", "--data", task_data, "--max-steps", 1, "--rate", 1e-12, "--out", "tuned")
    tuned_weights = load_file("tuned/agent.safetensors")
    assert all(
        torch.allclose(tensor, validated_weights[name], atol=1e-6) for name, tensor in tuned_weights.items()
    )
