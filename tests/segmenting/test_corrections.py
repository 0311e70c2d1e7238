import csv
import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from alfred_ext import SubtaskDataset
from alfred_ext.agents.examples import ExampleBuilder, build_vocabulary
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import read_corpus
from seq2seq.checkpoint import load_checkpoint
from seq2seq.settings import ModelSettings
from tests.factories import edit_json, read_all_files


@pytest.fixture
def rows(segment, cli, data):
    """Exported rows. The first three are the phrases of step 0 of trial_0/0."""
    segment()
    cli("export", "--data", data, "--output", "table.csv")
    with Path("table.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def correct(cli, data):
    def run(rows, *arguments, delimiter=",", **options):
        with Path("edited.csv").open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
        return cli("correct", "edited.csv", "--data", data, *arguments, **options)

    return run


def read_sets(files):
    return json.loads(files[0].read_text())["subtasks"]["methods"]


def move_boundary(rows):
    rows[0]["end"] = rows[1]["start"] = int(rows[0]["end"]) + 1


def test_sorted_and_rounded_table_has_no_corrections(rows, correct, data):
    for row in rows:
        row["confidence"] = f"{float(row['confidence']):.2f}".replace(".", ",")
    assert "Corrected 0 of 36" in correct(sorted(rows, key=lambda row: row["confidence"]), delimiter=";")
    episodes = read_corpus(data).list_episodes()
    assert read_subtasks(episodes, "corrected", data) == read_subtasks(episodes, "a2lctc-plus", data)


def test_corrections_are_stored_as_a_separate_set(rows, correct, data, files):
    before = read_sets(files)["a2lctc-plus"]
    move_boundary(rows)
    joined = rows[1]["text"] + ", then " + rows[2]["text"]
    rows[1] |= {"text": joined.upper(), "char_start": "", "char_end": "", "end": rows.pop(2)["end"]}
    rows[2]["confidence"] = ""
    edited = [row for row in rows if row["id"] == "trial_0/0"]
    assert "Corrected 1 of 1" in correct(edited)
    first, second, third, *rest = before[0]
    expected = [
        first | {"end": first["end"] + 1},
        third | {"text": joined, "chars": [second["chars"][0], third["chars"][1]], "start": first["end"] + 1},
        *rest,
    ]
    expected[:3] = [subtask | {"confidence": None} for subtask in expected[:3]]
    assert read_sets(files) == {"a2lctc-plus": before, "corrected": [expected, before[1]]}
    assert read_subtasks(read_corpus(data).list_episodes(), "corrected", data)[1].edited

    original_files, others = read_all_files(data), [row for row in rows if row["id"] == "trial_1/0"]
    correct(edited)
    correct(edited, "--name", "corrected")
    assert read_all_files(data) == original_files
    move_boundary(others)
    assert "Corrected 1 of 1" in correct(others)
    assert read_sets(files)["corrected"][0] == expected


@pytest.mark.parametrize(
    "change, message",
    [
        ({"start": 0}, "starts at 0, but the span before it ends at"),
        ({"end": "three"}, "`end` is 'three'"),
        ({"text": "hop"}, "Empty `char_start` and `char_end`"),
        ({"text": "turn", "char_start": "", "char_end": ""}, "'turn' occurs 2 times in step 0"),
        ({"actions": "LookUp_15"}, "Change `start` and `end`"),
        ({"id": "trial_0/7"}, "no episode 'trial_0/7'"),
        ({"step": 40}, "`step` is 40"),
        ({"confidence": 97}, "expected 0 to 1"),
    ],
)
def test_invalid_row_is_reported_and_nothing_is_written(rows, correct, data, change, message):
    original_files = read_all_files(data)
    rows[1] |= change | ({"actions": ""} if "start" in change else {})
    output = correct(rows, status=1)
    assert "edited.csv, line 3: " in output and message in output and read_all_files(data) == original_files


def select_rows(rows, episode_id):
    return [row for row in rows if row["id"] == episode_id]


def export_rows(cli, data, *arguments):
    cli("export", "--data", data, "--output", "next.csv", *arguments)
    with Path("next.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def get_ends(files, name="corrected"):
    """Return the sub-task ends of trial_0's two annotations."""
    return [[subtask["end"] for subtask in alignment] for alignment in read_sets(files)[name]]


@pytest.mark.parametrize("has_revision", [True, False])
@pytest.mark.parametrize(
    "first_flags, second_flags, name",
    [
        ((), (), "corrected"),
        ((), ("--name", "corrected"), "corrected"),
        (("--save-as", "a2lctc-plus"), ("--save-as", "a2lctc-plus"), "a2lctc-plus"),
    ],
)
def test_edits_from_two_tables_are_merged(
    rows, correct, files, first_flags, second_flags, name, has_revision
):
    for row in () if has_revision else rows:
        row.pop("revision", None)
    expected, first, second = get_ends(files, "a2lctc-plus"), deepcopy(rows), deepcopy(rows)
    move_boundary(select_rows(first, "trial_0/0"))
    move_boundary(select_rows(second, "trial_0/1"))
    expected[0][0] += 1
    expected[1][0] += 1
    assert "Corrected 1 of 36" in correct(first, *first_flags)
    assert "Corrected 1 of 36" in correct(second, *second_flags)
    assert get_ends(files, name) == expected


def test_second_round_merges_separate_edits_of_one_episode(rows, correct, cli, data, files):
    move_boundary(rows)
    correct(rows)
    first = export_rows(cli, data, "--name", "corrected")
    second, expected = deepcopy(first), get_ends(files)
    first[0]["end"] = first[1]["start"] = expected[0][0] = expected[0][0] - 1
    second[2]["end"] = second[3]["start"] = expected[0][2] = expected[0][2] - 1
    correct(first, "--name", "corrected")
    correct(second, "--name", "corrected")
    assert get_ends(files) == expected


def test_conflict_is_refused_unless_overwritten(rows, correct, data, files):
    other = deepcopy(rows)
    move_boundary(rows)
    move_boundary(select_rows(rows, "trial_0/1"))
    correct(rows)
    before, expected = read_all_files(data), get_ends(files)
    other[0]["end"] = other[1]["start"] = expected[0][0] = expected[0][0] - 2
    assert "line 2: conflict in trial_0/0" in correct(other, "--name", "corrected", status=1)
    assert read_all_files(data) == before
    correct(other, "--name", "corrected", "--overwrite")
    assert get_ends(files) == expected


def test_table_keeps_an_edit_made_in_the_trajectory_after_the_export(rows, correct, files):
    def move_stored_boundary(content):
        first, second, *_ = content["subtasks"]["methods"]["a2lctc-plus"][1]
        first["end"] = second["start"] = first["end"] + 1

    edit_json(files[0], move_stored_boundary)
    expected = get_ends(files, "a2lctc-plus")
    expected[0][0] += 1
    move_boundary(rows)
    assert "Corrected 1 of 36" in correct(rows)
    assert get_ends(files) == expected


def test_unedited_rows_of_a_previous_model_are_not_corrections(rows, correct, segment):
    segment("--method", "uniform", "--name", "a2lctc-plus", "--overwrite")
    assert "Corrected 0 of 36" in correct(rows)


def test_exported_corrections_can_be_restored(rows, correct, cli, segment, data, files):
    move_boundary(rows)
    correct(rows)
    backup, expected = export_rows(cli, data), read_sets(files)["corrected"]
    segment("--remove", "--name", "corrected", "--overwrite")
    assert "Corrected 1 of 36" in correct(backup)
    assert read_sets(files)["corrected"] == expected


def test_rows_without_confidence_have_no_ignored_edits(segment, correct, cli, data, files):
    segment("--method", "uniform")
    rows = export_rows(cli, data, "--name", "uniform")
    changed_actions = [rows[0] | {"actions": "LookUp_15"}, *rows[1:]]
    assert "line 2: `actions` was changed" in correct(changed_actions, "--name", "uniform", status=1)
    rows[0]["confidence"] = 0.25
    assert "Corrected 1 of 36" in correct(rows, "--name", "uniform")
    assert read_sets(files)["corrected"][0][0]["confidence"] == 0.25


def test_actions_that_contradict_a_changed_range_are_refused(rows, correct):
    move_boundary(rows)
    rows[0]["actions"] = "LookUp_15"
    assert "line 2: `actions` was changed" in correct(rows, status=1)


def test_corrected_set_is_the_default(rows, correct, train, data, files):
    def train_and_get_set_name(run_name, *arguments):
        train("--vision", "none", "--max-steps", 1, "--out", run_name, *arguments)
        header = load_checkpoint(Path(run_name, "last.safetensors")).header
        return header.provenance["alignment"]["segments"]

    assert train_and_get_set_name("before") == "a2lctc-plus"
    move_boundary(rows)
    correct(rows)
    assert train_and_get_set_name("after") == "corrected"
    assert train_and_get_set_name("tuned", "--init", "before") == "corrected"
    assert train_and_get_set_name("named", "--segments", "a2lctc-plus") == "a2lctc-plus"
    assert train_and_get_set_name("before", "--resume", "--max-steps", 2) == "a2lctc-plus"
    assert SubtaskDataset(data).source.edited


def test_corrections_of_another_model_are_not_the_default(rows, correct, segment, train):
    correct(rows)
    segment("--method", "uniform", "--name", "a2lctc-plus", "--overwrite")
    assert "neither is the default" in train("--vision", "none", status=1)
    assert "does not derive from" in correct(rows, status=1)


def test_low_confidence_subtasks_are_unlabelled(rows, data):
    episode = read_corpus(data).episodes["train"][0]
    subtasks = [
        replace(subtask, confidence=0.9) for subtask in read_subtasks([episode], "a2lctc-plus", data)[0][0]
    ]
    subtasks[1:3] = replace(subtasks[1], confidence=0.4), replace(subtasks[2], confidence=None)
    maker = ExampleBuilder(build_vocabulary([episode]), ModelSettings(vision="none", pointer=True), None)
    unfiltered, filtered = (
        maker.build_training_example(episode, subtasks, True, min_confidence) for min_confidence in (0, 0.5)
    )
    is_excluded = np.isin(np.arange(len(unfiltered.actions)), range(subtasks[1].start, subtasks[1].end))
    assert is_excluded.any() and np.array_equal(filtered.labels, unfiltered.labels)
    assert np.array_equal(filtered.phrases, np.where(is_excluded, -1, unfiltered.phrases))
    assert np.array_equal(
        filtered.progress["segments"], np.where(is_excluded, -1, unfiltered.progress["segments"])
    )


def test_low_confidence_spans_do_not_affect_the_weights(rows, correct, train, data):
    guided = ("--vision", "none", "--pointer", "--epochs", 1)
    for index, row in enumerate(rows):
        row["confidence"] = 0.1 if index < 2 else 1
    correct(rows, "--save-as", "here")
    move_boundary(rows)
    correct(rows, "--save-as", "there")
    (path,) = data.glob("train/*/trial_0/traj_data.json")
    path.write_text(path.read_text().replace('"confidence":null', '"confidence":0.1'))

    def train_and_get_weights(name, min_confidence):
        shutil.rmtree("run", ignore_errors=True)
        printed = train(*guided, "--segments", name, "--min-confidence", min_confidence, "--out", "run")
        assert ("Leaving out 2 of the" in printed) == bool(min_confidence)
        return load_checkpoint(Path("run/last.safetensors")).agent.query.weight.tolist()

    assert train_and_get_weights("here", 0.5) == train_and_get_weights("there", 0.5)
    assert train_and_get_weights("here", 0) != train_and_get_weights("there", 0)


def test_compare_accepts_stored_sets(rows, correct, cli, data, tiny):
    move_boundary(rows)
    correct(rows)
    compare = (
        "compare",
        "--data",
        data,
        "--config",
        tiny,
        "--vision",
        "none",
        "--seeds",
        1,
        "--max-steps",
        1,
    )
    names = ["stored:a2lctc-plus", "corrected", "guided:corrected"]
    cli(*compare, "--conditions", *names, "--out", "study")
    assert list(read_metrics(Path("study"))["rows"]) == names
    trained = [
        load_checkpoint(checkpoint).header
        for checkpoint in sorted(Path("study").glob("agents/*/agent.safetensors"))
    ]
    used = [
        (checkpoint.provenance["alignment"]["source"]["edited"], checkpoint.model.pointer)
        for checkpoint in trained
    ]
    assert used == [(True, False), (True, True), (False, False)]
    assert "(a2lctc-plus, corrected)" in cli(*compare, "--conditions", "time:corrected", status=1)
    rows[2]["confidence"] = ""
    correct(rows, "--name", "corrected")
    assert "other settings or data" in cli(*compare, "--conditions", "corrected", "--out", "study", status=1)
