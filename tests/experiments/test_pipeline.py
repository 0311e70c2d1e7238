import json
import math
import shutil
from pathlib import Path

import pytest

from alfred_ext.core.run_directory import read_metrics
from tests.factories import read_all_files
from tests.world_fixtures import copy_shortest_lamp_task


@pytest.mark.parametrize(
    ("options", "vision"), [(("--advised-episodes", 1), "semantic"), (("--vision", "resnet"), "resnet")]
)
def test_pipeline_and_compare_run_end_to_end_on_a_sample(cli, tiny, small_sample, options, vision):
    copy_shortest_lamp_task(small_sample, "sample")
    copy_shortest_lamp_task(small_sample, "held_out", "valid_seen")
    shutil.move("held_out/valid_seen", "sample")
    output = cli("pipeline", "--data", "sample", "--config", tiny, "--limit", 1, "--out", "run", *options)
    assert json.loads(Path("run/train/settings.json").read_text())["model"]["vision"] == vision
    assert any(Path("sample").rglob("raw_images")) == (vision == "resnet")
    summary = read_metrics(Path("run"))
    assert {"em", "phrase_accuracy", "subgoal_sequence_accuracy", "success_rate"} <= summary[
        "valid_seen"
    ].keys()
    assert "Summary, in percent (generated sample, not ALFRED" in output
    assert read_metrics(Path("run/rollout"))["valid_seen"]["errors"] == 0
    assert read_metrics(Path("run/rollout"))["alignment"]["segments"] == "a2lctc-plus"
    assert list(Path("run/rollout/animations").rglob("*.gif")) and Path("run/report.html").exists()

    command = ("compare", "--data", "sample", "--config", tiny, "--conditions", "none", "--seeds", 1)
    cli(*command, "--world", "replica", "--limit", 1, *options)
    assert read_metrics(Path("runs/compare"))["rows"]["none"]["valid_seen"]["success_rate"]["runs"] == [0]


def test_pipeline_without_images_trains_without_vision_and_adds_a_caveat(cli, data, files, tiny):
    cli("segment", "--data", data, "--seed", 7, "--min-steps", 5)
    original_files = read_all_files(data)
    output = cli("pipeline", "--data", data, "--config", tiny, "--vision", "resnet", "--out", "run")
    assert read_all_files(data) == original_files and "em" in read_metrics(Path("run"))["valid_seen"]
    assert "Stored as 'uniform'" in cli(
        "pipeline", "--data", data, "--config", tiny, "--vision", "none", "--segments", "uniform"
    )
    assert "no frames or features" in output
    assert read_metrics(Path("run"))["caveats"] == ["agent without images"]
    assert "cannot act" in cli("compare", "--data", data, "--vision", "none", "--world", "thor", status=1)


def test_benchmark_reports_a_plausible_throughput_for_each_part(cli, data, files, tiny):
    cli(
        "benchmark",
        "--data",
        data,
        "--parts",
        "lattice",
        "agent",
        "--sizes",
        tiny,
        "--batches",
        1,
        "--out",
        "run",
    )
    rows = {}
    for row in read_metrics(Path("run"))["timings"]:
        rows.setdefault(row["name"].split(",")[0], []).append(row)
        assert 0 < row["per_second"] < math.inf
        if row["unit"] == "episodes":
            assert row["share_of_matrix_rate"] is None
        else:  # A tiny model cannot reach the peak matrix multiplication rate.
            assert 0 < row["share_of_matrix_rate"] < 100
    assert {name: group[0]["unit"] for name, group in rows.items()} == {
        "lattice": "episodes",
        "ctc_loss": "episodes",
        "training": "actions",
        "scoring": "actions",
        "acting without ResNet": "steps",
    }
    for short_episodes, long_episode in (rows["lattice"], rows["ctc_loss"]):
        assert short_episodes["per_second"] > long_episode["per_second"]
