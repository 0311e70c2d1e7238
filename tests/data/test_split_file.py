"""Split files that leak training data, and entries that override the text."""

import json
import shutil
from pathlib import Path

import pytest

from alfred_ext import UserError, read_corpus
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.schema import Annotation
from tests.factories import edit_json

TRAIN_INDEX, SEEN_INDEX, UNSEEN_INDEX = 0, 12, 15


def make_entry(index, repeat_idx=0, **fields):
    return {"task": f"pick_and_place_simple-Mug/trial_{index}", "repeat_idx": repeat_idx} | fields


def write_split_file(**splits):
    Path("splits.json").write_text(json.dumps(splits))
    return Path("splits.json")


@pytest.mark.parametrize("split", ["valid_seen", "valid_unseen", "tests_seen"])
@pytest.mark.parametrize("training_entries", [{}, {"train": [make_entry(TRAIN_INDEX, repeat_idx=1)]}])
def test_training_trial_in_a_held_out_split_is_rejected(data, files, split, training_entries):
    split_file = write_split_file(**training_entries, **{split: [make_entry(TRAIN_INDEX)]})
    with pytest.raises(UserError, match=f"splits.json: {split} includes trial_0, which is the training"):
        read_corpus(data, split_file, [split])


def test_validation_trial_listed_for_training_too_is_rejected(data, files):
    split_file = write_split_file(train=[make_entry(SEEN_INDEX)], valid_seen=[make_entry(SEEN_INDEX)])
    with pytest.raises(UserError, match="valid_seen includes trial_12"):
        read_corpus(data, split_file)


@pytest.mark.parametrize("directory_name, splits", [("trial_0", ["valid_seen"]), ("renamed", None)])
def test_training_trial_copied_into_a_validation_directory_is_rejected(data, files, directory_name, splits):
    shutil.copytree(files[TRAIN_INDEX].parent, data / "valid_seen" / "task" / directory_name)
    with pytest.raises(UserError, match="valid_seen includes trial_0"):
        read_corpus(data, splits=splits)


def test_training_room_in_an_unseen_split_is_rejected(data, files):
    split_file = write_split_file(valid_unseen=[make_entry(SEEN_INDEX)])
    with pytest.raises(UserError, match="whose room 1 is also in training"):
        read_corpus(data, split_file)
    edit_json(files[SEEN_INDEX], lambda content: content["scene"].update(scene_num=2))
    assert read_corpus(data, split_file).caveats == ["valid_unseen has 1 episode(s) of valid_seen/"]


def test_repeated_episode_is_rejected_except_in_training(data, files):
    assert len(read_corpus(data, write_split_file(train=[make_entry(0)] * 2)).list_episodes()) == 2
    with pytest.raises(UserError, match="valid_seen lists trial_12/0 2 times"):
        read_corpus(data, write_split_file(valid_seen=[make_entry(SEEN_INDEX)] * 2))


def test_caveats_report_episodes_from_the_training_directory(segment):
    split_file = write_split_file(train=[make_entry(1)], valid_seen=[make_entry(0)], easy=[make_entry(2)])
    segment("--method", "kind", "--splits", split_file, "--out", "run")
    assert read_metrics(Path("run"))["caveats"] == [
        "valid_seen has 1 episode(s) of train/",
        "easy has 1 episode(s) of train/",
    ]


def test_entry_text_replaces_the_annotation(data, files):
    fields = [{}, {"instruction": "Fetch it."}, {"instruction": ["Go.", "Take."]}, {"goal": "Clear up."}]
    split_file = write_split_file(valid_seen=[make_entry(SEEN_INDEX, **text) for text in fields])
    original_episode, *episodes = read_corpus(data, split_file).list_episodes()
    assert [episode.annotation for episode in episodes] == [
        Annotation("Fetch it.", ("Fetch it.",)),
        Annotation("Tidy up.", ("Go.", "Take.")),
        Annotation("Clear up.", original_episode.annotation.steps),
    ]
    assert len({episode.id for episode in [original_episode, *episodes]}) == 4
    assert all(episode.subgoals == original_episode.subgoals != () for episode in episodes)


@pytest.mark.parametrize(
    "fields, error_pattern",
    [
        ({"instruction": " "}, r"\$\[0\]\.instruction"),
        ({"instruction": []}, r"\$\[0\]\.instruction"),
        ({"instruction": 3}, r"\$\[0\]\.instruction"),
        ({"Instructions": "Go."}, "unknown key 'Instructions'"),
        ({"task_desc": "Go."}, "unknown key 'task_desc'"),
    ],
)
def test_invalid_entry_text_is_rejected(data, files, fields, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        read_corpus(data, write_split_file(valid_seen=[make_entry(SEEN_INDEX, **fields)]))


def test_segment_scores_the_entry_text(segment, data):
    steps = read_corpus(data).episodes["valid_seen"][0].annotation.steps
    split_file = write_split_file(
        train=[make_entry(TRAIN_INDEX)],
        valid_seen=[make_entry(SEEN_INDEX), make_entry(SEEN_INDEX, instruction="Fetch it.")],
        valid_unseen=[make_entry(UNSEEN_INDEX)],
        reversed=[make_entry(SEEN_INDEX, instruction=steps[::-1])],
    )
    segment("--splits", split_file, "--out", "run")
    scores = read_metrics(Path("run"))
    assert (scores["valid_seen"]["episodes"], scores["valid_seen"]["unscored"]) == (1, 1)
    assert scores["reversed"]["em"] < scores["valid_seen"]["em"]


def test_training_reads_the_entry_text_and_rejects_stale_subtasks(segment, train):
    segment("--method", "uniform")
    entries = [make_entry(index, instruction="Fetch the zebra.") for index in range(4)]
    split_file = write_split_file(train=entries, valid_seen=[make_entry(SEEN_INDEX, instruction="Go.")])
    flags = ("--splits", split_file, "--vision", "none", "--max-steps", 1, "--out", "run")
    assert "its own `instruction`" in train(*flags, "--segments", "uniform", status=1)
    train(*flags, "--pm", "subgoal")
    assert b"zebra" in Path("run/agent.safetensors").read_bytes()
    assert read_metrics(Path("run"))["valid_seen"]["subgoals"] > 1
