"""Every command takes the split names of a split file."""

import json
from pathlib import Path

import pytest

from alfred_ext.core.run_directory import read_metrics


@pytest.fixture
def list_episode(task_data):
    def write_split_file(split):
        Path("splits.json").write_text(json.dumps({split: [{"task": "task/trial_24", "repeat_idx": 0}]}))
        return "--data", task_data, "--splits", "splits.json"

    return write_split_file


@pytest.mark.parametrize(
    ("split", "key"),
    [("riddles", "riddles"), ("../../up", "../../up"), ("caveats", "split:caveats"), ("é" * 200, "é" * 200)],
    ids=["plain", "path", "reserved", "long"],
)
@pytest.mark.parametrize(
    ("command", "score"),
    [(("rollout", "--max-steps", 2), "success_rate"), (("evaluate",), "subgoal_sequence_accuracy")],
    ids=["rollout", "evaluate"],
)
def test_a_custom_split_is_scored_printed_and_reported(cli, list_episode, split, key, command, score):
    output = cli(*command, "--run", "alfred", *list_episode(split), "--split", split, "--out", "out")
    assert split[:10] in output
    assert score in read_metrics(Path("out"))[key]
    assert {path.name for path in Path().iterdir()} == {"out", "splits.json"}
    cli("report", "--run", "out", "--split", split)
    assert f"<h2>{split}</h2>" in Path("out/report.html").read_text()


@pytest.mark.parametrize("command", [("rollout", "--max-steps", 2), ("evaluate",)], ids=lambda item: item[0])
def test_a_split_file_without_validation_splits_needs_no_split_option(cli, list_episode, command):
    cli(*command, "--run", "alfred", *list_episode("riddles"), "--out", "out")
    assert "riddles" in read_metrics(Path("out"))


def test_a_custom_split_is_rendered(cli, list_episode):
    arguments = ("--world", "replica", "--size", 8, "--split", "riddles", "--out", "out")
    assert "1 demonstrations added" in cli("render", *list_episode("riddles"), *arguments)
