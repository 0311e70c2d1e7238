import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from seq2seq.checkpoint import load_checkpoint
from tests.factories import edit_json, read_all_files, write_data

NO_VISION = ("--vision", "none", "--pm", "none")
TEXT, HISTORY = "Turn left, stroll on and pick up the mug.", ["LookDown_15", "RotateLeft_90", "MoveAhead_25"]


@pytest.fixture
def other_data():
    def replace_word(content):
        for annotation in content["turk_annotations"]["anns"]:
            annotation["high_descs"] = [step.replace("walk", "stroll") for step in annotation["high_descs"]]

    for path in write_data(Path("other"), train=6):
        edit_json(path, replace_word)
    return "other"


@pytest.mark.parametrize(
    "initial_flags, added_flags",
    [((), ("--pm", "subgoal")), ((), ("--pose", "--pointer")), (("--pointer",), ("--pose",))],
)
def test_init_preserves_the_initial_predictions(train, cli, other_data, initial_flags, added_flags):
    train(*NO_VISION, *initial_flags, "--out", "first")
    cli(
        "train",
        "--init",
        "first",
        "--data",
        other_data,
        *added_flags,
        "--rate",
        1e-12,
        "--max-steps",
        1,
        "--out",
        "next",
    )
    initial_prediction, tuned_prediction = (
        alfred_ext.load_agent(run_directory).predict(TEXT, actions=HISTORY)
        for run_directory in ("first", "next")
    )
    assert np.allclose(initial_prediction.probabilities, tuned_prediction.probabilities, atol=1e-6)
    assert initial_prediction.tokens[4] == "<<unknown>>" and tuned_prediction.tokens[4] == "stroll"
    assert (tuned_prediction.subtask_progress is not None) == ("subgoal" in added_flags)


def test_fine_tuning_learns_new_words_and_resumes_without_the_parent_run(train, cli, other_data):
    train(*NO_VISION, "--out", "first")
    original_files = read_all_files(Path("first"))
    tune_command = ("train", "--init", "first", "--data", other_data, "--pm", "time", "--rate", 0.003)
    cli(*tune_command, "--out", "uninterrupted")
    cli(*tune_command, "--max-steps", 2, "--out", "resumed")
    assert read_all_files(Path("first")) == original_files
    assert "cannot change --init" in cli(
        "train", "--resume", "--init", "uninterrupted", "--out", "resumed", status=1
    )
    shutil.rmtree("first")
    cli("train", "--resume", "--out", "resumed")
    uninterrupted_weights, resumed_weights = (
        load_file(Path(run_directory) / "last.safetensors") for run_directory in ("uninterrupted", "resumed")
    )
    assert all(
        torch.equal(uninterrupted_weights[name], resumed_weights[name]) for name in uninterrupted_weights
    )
    header, agent, _ = load_checkpoint(Path("resumed/last.safetensors"))
    words = agent.language_encoder.embedding.weight
    assert not torch.equal(words[header.vocabulary.word_ids["stroll"]], words[1])
    assert (header.training.rate, header.training.batch_size, header.progress.step) == (0.003, 4, 6)
    assert [Path(parent["run"]).name for parent in header.provenance["earlier"]] == ["first"]


def test_init_inherits_the_data_and_rejects_incompatible_settings(train, cli, data):
    train("--vision", "none", "--pm", "subgoal", "--max-steps", 1, "--out", "first")
    alfred_ext.train(init="first", pm="none", max_steps=1, out="next")
    assert json.loads(Path("next/settings.json").read_text())["data"] == str(data)
    assert read_metrics(Path("next"))["alignment"]["gold_subgoals"]
    message = cli("train", "--init", "first", "--encoder-size", 9, "--out", "wide", status=1)
    assert "--encoder-size 8" in message and not Path("wide").exists()
    assert "another --out" in cli("train", "--init", "first", "--out", "first", "--overwrite", status=1)
    assert "absent/agent.safetensors" in cli("train", "--init", "absent", status=1)


def test_last_checkpoint_can_be_evaluated(train, cli):
    train(*NO_VISION, "--max-steps", 1, "--out", "run")
    shutil.copy("run/agent.safetensors", "early")
    train("--resume", "--epochs", 4, "--out", "run")
    shutil.copy("early", "run/agent.safetensors")
    for checkpoint in ("best", "last"):
        cli("evaluate", "--run", "run", "--checkpoint", checkpoint, "--out", checkpoint)
    best_metrics, last_metrics = read_metrics(Path("best")), read_metrics(Path("last"))
    assert (best_metrics["step"], last_metrics["step"]) == (1, 24)
    assert last_metrics["valid_seen"]["action_accuracy"] > best_metrics["valid_seen"]["action_accuracy"]
    assert "left out" not in cli("report", "--run", "last", "--output", "page.html")
    assert "--overwrite" in cli("evaluate", "--run", "run", "--checkpoint", "last", "--out", "best", status=1)
