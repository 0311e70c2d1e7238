"""Agents and annotation sets of splitter versions 1 and 2 must open with the current splitter."""

import tarfile
from pathlib import Path

import pytest

import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import read_corpus
from tests.factories import edit_json, read_all_files

STORED_DIRECTORY = Path(__file__).parent / "stored" / "1"
VERSION_1_AGENT = Path("compare/agents/guided-balanced-0")
STEP_TEXT = "Peel the onion, then fry the garlic"
STEP_PHRASES = ["Peel the onion", "fry the garlic"]


@pytest.fixture
def version_1_set(cli, data, files):
    """The set `uniform` as version 1 stored it: no `splitter` key, and `STEP_TEXT` as a single phrase."""

    def replace_step(content):
        content["turk_annotations"]["anns"][0]["high_descs"][0] = STEP_TEXT

    def convert_to_version_1(content):
        del content["subtasks"]["sources"]["uniform"]["settings"]["splitter"]
        del content["subtasks"]["sources"]["uniform"]["spans_fingerprint"]
        subtasks = content["subtasks"]["methods"]["uniform"][0]
        if subtasks[0]["text"] == STEP_PHRASES[0]:
            subtasks[0] |= {"text": STEP_TEXT, "chars": [0, len(STEP_TEXT)], "end": subtasks.pop(1)["end"]}

    edit_json(files[0], replace_step)
    cli("segment", "--data", data, "--method", "uniform")
    for path in files:
        edit_json(path, convert_to_version_1)


@pytest.fixture
def stored_runs():
    with tarfile.open(STORED_DIRECTORY / "runs.tar.xz") as archive:
        archive.extractall(filter="data")


def read_first_step_phrases(data):
    alignments, _ = read_subtasks(read_corpus(data).list_episodes(), "uniform", data)
    return [subtask.text for subtask in alignments[0] if subtask.step == 0]


def test_version_1_set_keeps_its_phrases_until_overwritten(version_1_set, cli, data):
    original_files = read_all_files(data)
    assert "splitter 1" in cli("segment", "--data", data, "--method", "uniform", status=1)
    assert read_all_files(data) == original_files and read_first_step_phrases(data) == [STEP_TEXT]
    cli("segment", "--data", data, "--method", "uniform", "--overwrite")
    assert read_first_step_phrases(data) == STEP_PHRASES


def test_pointer_agent_trains_on_a_version_1_set(version_1_set, train):
    train("--vision", "none", "--pointer", "--segments", "uniform", "--max-steps", 1, "--out", "run")
    assert read_metrics(Path("run"))["alignment"]["segments"] == "uniform"
    assert alfred_ext.load_agent("run").predict(STEP_TEXT, max_steps=1).phrases[:-1] == STEP_PHRASES


def test_version_1_agent_uses_the_current_splitter(stored_runs):
    assert alfred_ext.load_agent(VERSION_1_AGENT).predict(STEP_TEXT, max_steps=1).phrases[:-1] == STEP_PHRASES


def test_version_1_agent_keeps_its_accuracy_within_half_a_point(stored_runs):
    expected = read_metrics(VERSION_1_AGENT)["valid_seen"]
    actual = alfred_ext.evaluate(VERSION_1_AGENT, data="sample", out="scores")["valid_seen"]
    assert actual["action_accuracy"] == pytest.approx(expected["action_accuracy"], abs=0.5)
