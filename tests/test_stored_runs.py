"""Run directories of 0.1.0: a pipeline stopped at step 9 of 12, and a comparison. Never regenerate them."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from alfred_ext.core.errors import FingerprintMismatchError
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.corpus import read_corpus
from alfred_ext.experiments.comparison import compare
from alfred_ext.sample import true_spans
from seq2seq.checkpoint import load_checkpoint
from seq2seq.migrations import migrate_format_1_tensors
from tests.factories import edit_json, read_all_files

ARCHIVE_PATH = Path(__file__).parent / "stored" / "1" / "runs.tar.xz"
RUN_DIRECTORY = Path("pipeline/train")


@pytest.fixture(autouse=True)
def _extracted_runs(_temporary_working_directory):
    """Extract the runs, and replace their recorded path, /tmp/example, with the working directory."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(filter="data")
    for path in Path().rglob("settings.json"):
        path.write_text(path.read_text().replace("/tmp/example", str(Path.cwd())))


def test_resumed_training_matches_the_weights_of_the_release(cli):
    original_agent = load_checkpoint(RUN_DIRECTORY / "last.safetensors").agent
    assert "steps 9 to 12" in cli("train", "--resume", "--out", RUN_DIRECTORY)
    resumed_parameters = dict(load_checkpoint(RUN_DIRECTORY / "last.safetensors").agent.named_parameters())
    expected = migrate_format_1_tensors(load_file("resumed-by-0.1.0.safetensors"))
    update = torch.cat(
        [(expected[name] - value).flatten() for name, value in original_agent.named_parameters()]
    )
    error = torch.cat([(expected[name] - value).flatten() for name, value in resumed_parameters.items()])
    # Without the optimiser's state, the two norms are about equal.
    assert error.norm() < 0.1 * update.norm()


def test_optimiser_state_is_migrated_per_parameter():
    _, agent, state = load_checkpoint(RUN_DIRECTORY / "last.safetensors")
    stored_tensors = load_file(RUN_DIRECTORY / "last.safetensors")
    for name, parameter in agent.named_parameters():
        assert all(value.shape in ((), parameter.shape) for value in state[name].values())
    # 0.1.0's indices of parameters that have equal shapes.
    for index, name in {4: "forward_lstm.bias_ih_l0", 9: "backward_lstm.bias_hh_l0"}.items():
        assert torch.equal(
            state[f"language_encoder.{name}"]["exp_avg"], stored_tensors[f"optimizer/{index}/exp_avg"]
        )


def test_agent_reproduces_its_scores_and_rolls_out_in_a_new_sample(cli, small_sample):
    cli("evaluate", "--run", RUN_DIRECTORY, "--out", "scores")
    assert read_metrics(Path("scores"))["valid_seen"] == read_metrics(RUN_DIRECTORY)["valid_seen"]
    options = ("--limit", 1, "--max-steps", 3, "--workers", 1, "--out", "rollout")
    cli("rollout", "--run", RUN_DIRECTORY, "--data", small_sample, *options)
    assert read_metrics(Path("rollout"))["valid_seen"]["errors"] == 0
    assert "trained on the sandbox sample" in read_metrics(Path("rollout"))["caveats"]


@pytest.mark.parametrize(
    "command",
    [
        f"rollout --run {RUN_DIRECTORY} --out rejected",
        "render --data sample --out rejected",
        "features --data sample --replay --features rejected",
        "train --data sample --vision semantic --out rejected",
    ],
)
def test_simulating_a_format_1_sample_is_rejected_with_a_hint(cli, command):
    assert "Make a new sample with `alfred-ext sample" in cli(*command.split(), status=1)
    assert not Path("rejected").exists()


def test_format_1_sample_supports_segment_and_train(cli):
    trajectory = read_corpus("sample").trajectories["valid_seen"][0]
    assert [spans[-1].end for spans in true_spans(trajectory)] == [len(trajectory.actions)] * 3
    cli("segment", "--data", "sample", "--method", "uniform", "--out", "segmented")
    assert "phrase_accuracy" in read_metrics(Path("segmented"))["valid_seen"]
    cli("train", "--data", "sample", "--max-steps", 1, "--out", "trained")
    header = load_checkpoint(Path("trained/last.safetensors")).header
    assert (header.model.vision, header.provenance["world"]) == ("resnet", "sandbox")
    assert "generated sample, not ALFRED" in read_metrics(Path("trained"))["caveats"]


def test_report_opens_the_stored_rollouts(cli):
    cli("report", "--run", "pipeline/rollout")
    assert "sandbox sample, not ALFRED" in Path("pipeline/rollout/report.html").read_text()


def test_report_shows_the_stored_subtasks(cli):
    cli("report", "--data", "sample", "--output", "page.html")
    stored_trajectory = json.loads(next(Path("sample/valid_seen").rglob("traj_data.json")).read_text())
    assert (
        stored_trajectory["subtasks"]["methods"]["a2lctc-plus"][0][0]["text"] in Path("page.html").read_text()
    )


def test_agent_trained_with_a_removed_setting_loads_with_a_caveat(cli):
    run_directory = Path("compare/agents/guided-balanced-0")
    assert "trained with --balance 1" in cli("evaluate", "--run", run_directory, "--out", "scores")
    assert read_metrics(Path("scores"))["valid_seen"] == read_metrics(run_directory)["valid_seen"]


def test_resume_rescores_the_best_agent_on_changed_validation_episodes(cli):
    original_scores = read_metrics(RUN_DIRECTORY)["valid_seen"]
    shutil.copytree(next(Path("sample/train").iterdir()), "sample/valid_seen/another")
    edit_json(
        next(Path("sample/valid_seen/another").glob("*/*.json")),
        lambda content: content.update(task_id="another"),
    )
    cli("train", "--resume", "--out", RUN_DIRECTORY, "--max-steps", 9)
    cli("evaluate", "--run", RUN_DIRECTORY, "--out", "scores")
    assert (
        read_metrics(RUN_DIRECTORY)["valid_seen"]
        == read_metrics(Path("scores"))["valid_seen"]
        != original_scores
    )


def test_stored_comparison_is_not_extended_and_its_agents_load(cli):
    original_files = read_all_files(Path("compare"))
    options = {"vision": "none", "epochs": 1, "seeds": 1, "conditions": ["none"], "out": "compare"}
    with pytest.raises(FingerprintMismatchError, match="another --out"):
        compare("sample", config="tiny.toml", schedule="step", max_gradient_norm=None, **options)
    assert read_all_files(Path("compare")) == original_files
    agent_directory = Path("compare/agents/none-0")
    cli("evaluate", "--run", agent_directory, "--out", "scores")
    assert read_metrics(Path("scores"))["valid_seen"] == read_metrics(agent_directory)["valid_seen"]


def test_pipeline_resumes_with_more_epochs_and_archives_the_rollouts(cli):
    """The new agent's rollouts must not be mixed with the stored ones."""
    command = ("pipeline", "--data", "sample", "--config", "tiny.toml", "--limit", 1, "--out", "pipeline")
    paths = [Path("pipeline", name) for name in ("settings.json", "metrics.json", "segment/metrics.json")]
    original_files, rollout_files = (
        [path.read_bytes() for path in paths],
        read_all_files(Path("pipeline/rollout")),
    )
    assert "--rate 0.02" in cli(*command, "--rate", 0.5, status=1)
    assert [path.read_bytes() for path in paths] == original_files

    output = cli(*command, "--epochs", 8)
    assert "steps 9 to 16" in output and "Not rolled out" in output
    assert read_metrics(RUN_DIRECTORY)["train"]["best_step"] > 9
    assert "success_rate" not in read_metrics(Path("pipeline"))["valid_seen"]
    assert read_all_files(Path("pipeline/rollout-earlier-1")) == rollout_files
