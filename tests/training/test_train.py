import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alfred_ext.agents.examples import ExampleBuilder, build_vocabulary
from alfred_ext.cli.options import parse
from alfred_ext.cli.train import Command
from alfred_ext.core.file_io import lock_path
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import read_corpus
from seq2seq.checkpoint import load_checkpoint
from seq2seq.settings import ModelSettings
from seq2seq.trainer import Updater
from tests.factories import edit_json, read_all_files, write_data, write_feat_conv

METRIC = "subgoal_sequence_accuracy"
NO_VISION = ("--vision", "none", "--pm", "subgoal")


def load_weights(run_directory):
    return load_file(Path(run_directory) / "last.safetensors")


def train_in_two_processes(*arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *torchrun, "-m", "alfred_ext", "train", *map(str, arguments)]
    subprocess.run(command, check=True, timeout=300)


def test_agent_learns_and_its_checkpoint_is_self_contained(segment, train, cli, data):
    shutil.rmtree(data)
    write_data(data, train=100)
    segment("--min-steps", 60)
    flags = "--vision none --epochs 6 --batch-size 8 --state-dropout 0 --encoder-size 16 --pointer --pose"
    output = train(*flags.split(), "--out", "run")
    training_metrics = read_metrics(Path("run"))
    assert "agent without images" in output and training_metrics["caveats"] == ["agent without images"]
    assert (
        training_metrics["valid_unseen"][METRIC] > 80 and training_metrics["train"]["actions_per_second"] > 0
    )
    assert training_metrics["alignment"]["source"]["method"] == "a2lctc-plus"
    events = EventAccumulator("run").Reload()
    losses = {f"loss/{name}" for name in ("action", "time_monitor", "segments_monitor", "pointer")}
    assert losses | {f"valid_unseen/{METRIC}", "train/actions_per_second"} <= set(events.Tags()["scalars"])
    assert max(event.value for event in events.Scalars(f"valid_seen/{METRIC}")) == pytest.approx(
        training_metrics["valid_seen"][METRIC]
    )

    segment("--remove")  # Scoring needs no alignment.
    Path("moved").mkdir()
    shutil.move("run/agent.safetensors", "moved")
    cli("evaluate", "--run", "moved", "--data", data, "--out", "scores")
    assert all(
        read_metrics(Path("scores"))[split] == training_metrics[split]
        for split in ("valid_seen", "valid_unseen")
    )
    assert "holds a run of `alfred-ext train`" in cli(
        "evaluate", "--run", "moved", "--data", data, "--out", "run", status=1
    )


def test_training_targets_match_the_subtask_spans(segment, data):
    segment("--method", "kind")
    episode = read_corpus(data).episodes["train"][0]
    (subtasks,), _ = read_subtasks([episode], "kind", data)
    vocabulary = build_vocabulary([episode] * 2)
    example = ExampleBuilder(vocabulary, ModelSettings(), None).build_training_example(
        episode, subtasks, guided=True
    )
    for index, subtask in enumerate(subtasks):
        assert set(example.phrases[subtask.start : subtask.end]) == {index}
        completed_fractions = example.progress["segments"][subtask.start : subtask.end]
        assert completed_fractions == pytest.approx(index / len(subtasks))
        tokens = example.instruction.tokens[example.instruction.token_phrases == index]
        assert " ".join(vocabulary.words[token] for token in tokens) == subtask.text.lower()
    assert example.progress["segments"][-1] == example.progress["time"][-1] == 1


def test_mask_loss_decreases_on_feat_conv(train, files):
    write_feat_conv(files)
    train("--pm", "time", "--epochs", 7, "--no-teacher-forcing", "--out", "run")
    losses = [event.value for event in EventAccumulator("run").Reload().Scalars("loss/mask")]
    assert losses[-1] < 0.8 * losses[0]


def test_missing_stale_and_mixed_annotations_are_rejected(train, segment, data, files):
    assert f"Run: alfred-ext segment --data '{data}' --method bpe" in train(
        "--vision", "none", "--segments", "bpe", status=1
    )
    assert "a2lctc-plus --known-subgoals" in train("--segments", "a2lctc-plus-known", status=1)
    segment()
    first_content = files[0].read_bytes()
    segment("--seed", 1, "--overwrite")
    second_content = files[0].read_bytes()
    files[0].write_bytes(first_content)
    assert "another run" in train("--vision", "none", status=1)
    files[0].write_bytes(second_content)
    edit_json(
        files[3], lambda content: content["turk_annotations"]["anns"][1]["high_descs"].__setitem__(0, "Fly.")
    )
    assert f"{files[3]}: the 'a2lctc-plus' annotations are stale" in train("--vision", "none", status=1)
    assert not list(Path("runs").glob("train*"))


def test_missing_features_error_lists_the_alternatives(train):
    output = train("--vision", "resnet", "--pm", "none", status=1)
    assert "--vision none" in output and "--replay" in output and "json_feat" in output


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_resumed_run_matches_an_uninterrupted_run(train, cli, data, files, tiny, optimizer):
    write_feat_conv(files)
    tiny.write_text(tiny.read_text().replace("[training]", f'[training]\noptimizer = "{optimizer}"'))
    train("--pm", "subgoal", "--out", "uninterrupted")
    train("--pm", "subgoal", "--out", "resumed", "--max-steps", 4)
    assert "--resume" in train("--pm", "subgoal", "--out", "resumed", status=1)
    assert "--rate 0.01" in cli("train", "--out", "resumed", "--resume", "--rate", 0.5, status=1)
    cli("train", "--out", "resumed", "--resume", "--max-steps", 7)
    cli("train", "--out", "resumed", "--resume")
    torch.testing.assert_close(load_weights("resumed"), load_weights("uninterrupted"), rtol=0, atol=0)
    cli("train", "--out", "resumed", "--resume")
    assert read_metrics(Path("resumed"))["train"]["steps"] == 12
    Path("longer.toml").write_text(tiny.read_text().replace("epochs = 2", "epochs = 3"))
    assert "steps 12 to 18" in cli(
        "train", "--out", "resumed", "--resume", "--config", "longer.toml", "--pm", "subgoal"
    )
    Path("uninterrupted/last.safetensors").unlink()
    assert "cannot be resumed" in cli("train", "--out", "uninterrupted", "--resume", status=1)
    shutil.rmtree(files[0].parent)
    assert "other training episodes" in cli("train", "--out", "resumed", "--resume", status=1)


def test_non_finite_loss_preserves_the_last_checkpoint(train, cli, monkeypatch):
    train(*NO_VISION, "--out", "run", "--max-steps", 2)
    original_content, backpropagate = Path("run/last.safetensors").read_bytes(), Updater.backpropagate
    monkeypatch.setattr(Updater, "backpropagate", lambda *arguments: backpropagate(*arguments) * torch.nan)
    assert "step 3: the action loss is not finite" in cli(
        "train", "--resume", "--out", "run", "--checkpoint-minutes", 0, status=1
    )
    assert Path("run/last.safetensors").read_bytes() == original_content


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_two_processes_match_one_process(train, data, tiny, optimizer):
    # 24 episodes in batches of 23 leave the second process without one in each epoch's short batch.
    options = [*NO_VISION, "--state-dropout", 0, "--batch-size", 23, "--max-batch-actions", 150]
    options += ["--device", "cpu", "--optimizer", optimizer]
    train(*options, "--out", "one")
    train_in_two_processes("--data", data, "--config", tiny, *options, "--out", "two")
    expected_weights, actual_weights = load_weights("one"), load_weights("two")
    # Softmax ignores this bias, so Adam follows its rounding noise.
    del expected_weights["language_encoder.pool.bias"], actual_weights["language_encoder.pool.bias"]
    torch.testing.assert_close(expected_weights, actual_weights, atol=1e-4, rtol=1e-3)


def test_two_processes_with_unequal_micro_batch_counts_resume_exactly(data, files, tiny):
    write_feat_conv(files)
    options = ["--data", data, "--config", tiny, "--pm", "time", "--device", "cpu", "--no-teacher-forcing"]
    options += ["--batch-size", 5, "--max-batch-actions", 1]
    train_in_two_processes(*options, "--max-steps", 4, "--out", "uninterrupted")
    train_in_two_processes(*options, "--max-steps", 2, "--out", "resumed")
    train_in_two_processes("--resume", "--max-steps", 4, "--out", "resumed")
    torch.testing.assert_close(load_weights("resumed"), load_weights("uninterrupted"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[training]\nepocs = 3", "unknown field `epocs`"),
        ("[model]\nstate_dropout = 1.5", "model.state_dropout"),
        ("[model", "not a TOML config"),
    ],
)
def test_invalid_config_is_reported(cli, text, cause):
    Path("bad.toml").write_text(text)
    output = cli("train", "--config", "bad.toml", status=1)
    assert "bad.toml" in output and cause in output


def test_out_of_range_flag_and_corrupt_checkpoint_are_reported(train, cli):
    assert "training.epochs" in train("--epochs", 0, status=1)
    train(*NO_VISION, "--max-steps", 1)
    (file,) = Path("runs").glob("*/agent.safetensors")
    assert "Using the latest run" in cli("evaluate")
    file.write_bytes(file.read_bytes()[:-10])
    assert "not an agent's checkpoint" in cli("evaluate", status=1)


def test_guided_config_with_pm_none_needs_no_alignment(cli, data, files):
    flags = "--config guided --pm none --vision none --max-steps 1 --out run"
    cli("train", "--data", data, *flags.split())
    assert read_metrics(Path("run"))["alignment"] is None


def test_rejected_command_leaves_the_run_directory_unchanged(train, cli):
    train(*NO_VISION, "--out", "run", "--max-steps", 2)
    original_files = read_all_files(Path("run"))
    with lock_path(Path("run")):
        assert "another command" in cli("train", "--resume", "--out", "run", "--epochs", 9, status=1)
        assert "another command" in train(*NO_VISION, "--overwrite", "--out", "run", status=1)
    assert "no 'bpe' annotations" in train("--segments", "bpe", "--overwrite", "--out", "run", status=1)
    assert read_all_files(Path("run")) == original_files


def test_only_overwrite_replaces_a_run(train, cli):
    train(*NO_VISION, "--out", "run")
    assert "below the 2 epochs completed" in cli("train", "--resume", "--out", "run", "--epochs", 1, status=1)
    assert "steps 0 to 1" in train(*NO_VISION, "--out", "run", "--max-steps", 1, "--overwrite")
    assert (
        read_metrics(Path("run"))["train"]["best_step"] == 1 and len(list(Path("run").glob("events*"))) == 1
    )
    Path("other").mkdir()
    Path("other/metrics.json").write_text("{}")
    for flags in ((), ("--resume",)):
        assert "already holds metrics.json" in train(*NO_VISION, "--out", "other", *flags, status=1)


def test_resume_rejects_other_validation_episodes(train, cli, files):
    train(*NO_VISION, "--out", "run", "--max-steps", 2)
    shutil.rmtree(files[12].parent)
    assert "other validation episodes" in cli("train", "--resume", "--out", "run", status=1)


def test_resume_rescores_the_best_checkpoint(train, cli):
    train(*NO_VISION, "--out", "early", "--max-steps", 1)
    train(*NO_VISION, "--out", "run")
    shutil.copy("early/agent.safetensors", "run")
    metrics_before_resume = read_metrics(Path("run"))["valid_seen"]
    cli("train", "--resume", "--out", "run")
    assert (
        read_metrics(Path("run"))["valid_seen"]
        == read_metrics(Path("early"))["valid_seen"]
        != metrics_before_resume
    )


def test_console_shows_the_mean_loss_of_each_epoch(train):
    output = train(*NO_VISION, "--out", "run")
    curve = [event.value for event in EventAccumulator("run").Reload().Scalars("loss/action")]
    assert list(map(float, re.findall(r"action loss ([\d.]+)", output))) == pytest.approx(curve, abs=1e-3)


def test_partial_config_overrides_only_its_keys(data):
    Path("one-epoch.toml").write_text("[training]\nepochs = 1")
    file_settings, flag_settings = (
        parse(Command, "train", flags).get_agent_settings()
        for flags in (["--config", "one-epoch.toml"], ["--epochs", "1"])
    )
    assert file_settings == flag_settings and file_settings.model.pointer
    # A bundled config replaces all defaults.
    assert not parse(Command, "train", ["--config", "small"]).model.pointer


def test_bundled_config_is_recorded_as_an_existing_path(cli, data, files):
    cli("train", "--data", data, "--config", "guided", *NO_VISION, "--max-steps", 1, "--out", "run")
    assert "muon" in Path(json.loads(Path("run/settings.json").read_text())["config"]).read_text()


def test_evaluate_writes_predictions_and_protects_other_scores(train, cli, data):
    train(*NO_VISION, "--out", "first", "--max-steps", 1)
    train(*NO_VISION, "--out", "second")
    for _ in range(2):
        cli("evaluate", "--run", "second", "--split", "valid_seen", "--out", "scores")
    lines = list(map(json.loads, Path("scores/predictions.jsonl").read_text().splitlines()))
    episodes = read_corpus(data).episodes["valid_seen"]
    assert [(line["id"], line["actions"][:-1]) for line in lines] == [
        (episode.id, list(episode.trajectory.actions)) for episode in episodes
    ]
    matches = [
        expected == predicted
        for line in lines
        for expected, predicted in zip(line["actions"], line["predicted"], strict=True)
    ]
    assert read_metrics(Path("scores"))["valid_seen"]["action_accuracy"] == pytest.approx(
        100 * sum(matches) / len(matches)
    )
    command = ("evaluate", "--run", "first", "--split", "valid_seen", "--out", "scores")
    assert "--overwrite" in cli(*command, status=1)
    cli(*command, "--overwrite")
    assert read_metrics(Path("scores"))["valid_seen"] == read_metrics(Path("first"))["valid_seen"]


def test_changed_feat_conv_files_are_detected(train, cli, files):
    write_feat_conv(files)
    train("--pm", "none", "--out", "run", "--max-steps", 1)
    assert load_checkpoint(Path("run/agent.safetensors")).header.provenance["extractor"]["sha256"] == ""
    cli("features", "--data", files[0].parents[3], "--features", "store")
    cli("evaluate", "--run", "run", "--features", "store")
    write_feat_conv(reversed(files))
    for command in (("evaluate", "--run", "run"), ("train", "--resume", "--out", "run")):
        assert "trained on other features" in cli(*command, status=1)
