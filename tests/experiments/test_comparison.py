import json
from pathlib import Path

import pytest
from msgspec.structs import replace
from scipy import stats

from a2lctc import SPLITTER, PlusSettings
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import lock_path
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.experiments.comparison import compare, compute_welch_p_value
from alfred_ext.experiments.reproduction import reproduce
from alfred_ext.experiments.studies import select_demonstrations
from alfred_ext.segmenting.segmenter import Segmenter
from tests.factories import edit_json, read_all_files

METRIC = "subgoal_sequence_accuracy"


def test_compare_reuses_finished_agents_and_modifies_no_trajectory(cli, data, files, tiny):
    original_files = read_all_files(data)
    command = ("compare", "--data", data, "--config", tiny, "--vision", "none", "--seeds", 2)
    command += ("--conditions", "none", "bpe")
    cli(*command)
    output = cli(*command, "guided-unaligned")
    assert (
        "bpe, seed" not in output
        and "guided-unaligned, seed 1" in output
        and "agent without images" in output
    )
    scores = [read_metrics(Path(f"runs/compare/agents/bpe-{seed}")) for seed in (0, 1)]
    assert read_metrics(Path("runs/compare"))["rows"]["bpe"]["valid_seen"][METRIC]["runs"] == [
        run_metrics["valid_seen"][METRIC] for run_metrics in scores
    ]
    assert scores[0]["alignment"]["source"]["method"] == "bpe"
    assert (
        json.loads(Path("runs/compare/agents/guided-unaligned-0/metrics.json").read_text())["alignment"]
        is None
    )
    assert read_all_files(data) == original_files
    original_settings = Path("runs/compare/settings.json").read_bytes()
    assert "other settings" in cli(*command, "--epochs", 3, status=1)
    assert Path("runs/compare/settings.json").read_bytes() == original_settings


def test_each_seed_fits_its_own_segmenter(data, files, tiny, monkeypatch):
    original_fit = Segmenter.fit
    monkeypatch.setattr(
        Segmenter,
        "fit",
        lambda self, settings: original_fit(self, replace(settings, plus=PlusSettings(min_steps=2))),
    )
    compare(
        data, config=tiny, vision="none", max_steps=1, seed=4, seeds=2, conditions=["a2lctc-plus"], out="run"
    )
    provenances = [
        read_metrics(Path(f"run/agents/a2lctc-plus-{seed}"))["alignment"]["source"] for seed in (4, 5)
    ]
    assert [provenance["seed"] for provenance in provenances] == [4, 5]


def test_compare_rejects_a_locked_directory(data, files, tiny):
    Path("run").mkdir()
    with lock_path(Path("run")), pytest.raises(UserError, match="another command"):
        compare(data, config=tiny, vision="none", conditions=["none"], out="run")


def test_welch_p_value_matches_a_worked_example():
    # Variances 1 and 4 with three runs each: t = 3 / sqrt(5 / 3), with 50 / 17 degrees of freedom.
    assert compute_welch_p_value([1, 2, 3], [3, 5, 7]) == pytest.approx(
        2 * stats.t.sf(3 / (5 / 3) ** 0.5, 50 / 17)
    )
    assert compute_welch_p_value([1, 1], [2, 2]) is None


@pytest.mark.parametrize("command", ["compare", "reproduce", "pipeline", "benchmark"])
def test_metrics_file_without_settings_is_not_replaced(cli, data, files, command):
    Path("foreign").mkdir()
    Path("foreign/metrics.json").write_text("{}")
    assert "already holds metrics.json" in cli(command, "--data", data, "--out", "foreign", status=1)
    assert read_all_files(Path("foreign")) == {Path("metrics.json"): b"{}"}


def test_cached_scores_are_rejected_after_the_gold_subgoals_change(cli, data, files):
    command = ("reproduce", "--data", data, "--rows", "uniform")
    cli(*command)
    edit_json(files[12], lambda content: content["plan"]["low_actions"][5].update(high_idx=1))
    assert "other settings or data" in cli(*command, status=1)


def test_cached_scores_are_rejected_after_the_splitter_changes(data, files, monkeypatch):
    reproduce(data, rows=["uniform"])
    monkeypatch.setattr("alfred_ext.experiments.studies.SPLITTER", SPLITTER + 1)
    with pytest.raises(UserError, match="other phrase splitter"):
        reproduce(data, rows=["uniform"])


def test_cached_agents_are_rejected_after_the_aligner_version_changes(data, files, tiny, monkeypatch):
    options = {"config": tiny, "vision": "none", "seeds": 1, "epochs": 1}
    compare(data, conditions=["uniform", "a2lctc-plus"], **options)
    monkeypatch.setattr("a2lctc.settings.TRAINING", 99)
    compare(data, conditions=["uniform"], **options)
    with pytest.raises(UserError, match=r"a2lctc-plus-0\.json was made with other settings"):
        compare(data, conditions=["a2lctc-plus"], **options)


def test_demonstration_shares_are_nested_and_keep_whole_trajectories(small_corpus):
    def list_task_ids(corpus):
        return [episode.trajectory.task_id for episode in corpus.episodes["train"]]

    half, quarter = (select_demonstrations(small_corpus, share) for share in (0.5, 0.25))
    trajectory_count = len(small_corpus.trajectories["train"])
    assert set(list_task_ids(quarter)) < set(list_task_ids(half))
    assert len(half.trajectories["train"]) == len(set(list_task_ids(half))) == round(trajectory_count / 2)
    assert list_task_ids(half) == [
        name for name in list_task_ids(small_corpus) if name in list_task_ids(half)
    ]
    assert half.episodes["valid_seen"] == small_corpus.episodes["valid_seen"]
    assert f"of {trajectory_count} demonstrations" in half.caveats[-1]
