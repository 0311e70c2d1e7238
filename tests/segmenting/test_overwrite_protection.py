"""Overwrite protection in `segment` and `export`, and the handling of edited spans."""

import json
import os
import shutil
from pathlib import Path

import pytest

from alfred_ext.core.run_directory import read_metrics
from tests.factories import edit_json, read_all_files

NAME = "a2lctc-plus"


def read_spans(path, name=NAME):
    return json.loads(path.read_bytes())["subtasks"]["methods"][name]


def move_boundary(path, name=NAME):
    def move(content):
        first, second = content["subtasks"]["methods"][name][0][:2]
        first["end"] = second["start"] = second["end"]

    edit_json(path, move)
    return read_spans(path, name)


def remove_fingerprints(files):
    """Remove `spans_fingerprint`, which release 0.1 did not store."""
    for path in files:
        edit_json(path, lambda content: content["subtasks"]["sources"][NAME].pop("spans_fingerprint", None))


@pytest.mark.parametrize("is_legacy", [False, True])
def test_edited_spans_are_preserved_without_overwrite(segment, files, is_legacy):
    segment()
    remove_fingerprints(files if is_legacy else [])
    written, edited = read_spans(files[0]), move_boundary(files[0])
    assert "edited spans of 1 trajectories" in segment()
    assert str(files[0]) in segment("--remove", status=1)
    assert read_spans(files[0]) == edited != written
    segment("--overwrite")
    assert read_spans(files[0]) == written


def test_set_with_other_settings_requires_overwrite(segment, data, files):
    segment()
    before = read_all_files(data)
    assert "with seed 0" in segment("--seed", 1, "--out", "run", status=1)
    assert read_all_files(data) == before and not Path("run").exists()
    segment("--seed", 1, "--name", "second")
    segment("--seed", 1, "--overwrite")
    assert read_spans(files[0]) == read_spans(files[0], "second")


def remove_training_version(files):
    for path in files:
        edit_json(path, lambda content: content["subtasks"]["sources"][NAME]["settings"].pop("training"))


def test_set_of_another_training_version_is_readable_but_requires_overwrite(segment, cli, data, files):
    segment()
    remove_training_version(files)
    before = read_all_files(data)
    assert "--overwrite" in segment(status=1)
    assert "of 36 episodes" in cli("export", "--data", data, "--output", "table.csv")
    assert read_all_files(data) == before
    segment("--overwrite")
    assert read_all_files(data) != before


def test_source_of_a_saved_model_omits_the_training_version(segment, cli, data, files):
    segment("--dry-run", "--out", "run")
    for model in ("run", "alfred"):
        cli("segment", "--data", data, "--model", model, "--overwrite", "--out", "again")
        assert "training" not in read_metrics(Path("again"))["source"]["settings"]


def test_symlinked_subset_does_not_replace_the_original_set(segment, data, files):
    segment()
    before, link = read_all_files(data), Path("subset", files[0].parent.relative_to(data))
    link.parent.mkdir(parents=True)
    link.symlink_to(files[0].parent)
    assert "different provenance" in segment("--data", "subset", status=1)
    assert read_all_files(data) == before


def test_a_stale_set_is_replaced_unless_it_was_edited(segment, files):
    segment()
    move_boundary(files[-2])
    for path in files[-2:]:
        edit_json(path, lambda content: content["turk_annotations"]["anns"][0]["high_descs"].append("Stop."))
    assert f"{files[-2]}: its set 'a2lctc-plus' is stale" in segment(status=1)
    files[-2].unlink()
    segment()
    assert read_spans(files[-1])[0][-1]["text"] == "Stop"


def test_copy_replaces_only_spans_that_the_original_holds(segment, data, files):
    segment()
    segment("--copy-to", "copy", "--seed", 1)
    copy = Path("copy", files[0].relative_to(data))
    edited = move_boundary(copy)
    segment("--copy-to", "copy", "--seed", 1)
    segment("--copy-to", "copy", "--seed", 2, status=1)
    assert read_spans(copy) == edited


def test_a_checkpoint_records_that_spans_were_edited(segment, train, files):
    segment("--method", "kind")
    options = ("--vision", "none", "--pm", "subtask", "--segments", "kind", "--max-steps", 1)
    edit_json(files[0], lambda content: None)  # Reformatting is not an edit.
    train(*options, "--out", "plain")
    move_boundary(files[0], "kind")
    train(*options, "--out", "edited")
    recorded = [read_metrics(Path(run))["alignment"]["source"]["edited"] for run in ("plain", "edited")]
    assert recorded == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": 0}, "starts at 0, but the span before it ends at"),
        ({"end": 0}, "ends at 0, before its start"),
        ({"end": 999}, "ends at 999, but the actions end at"),
        ({"step": 99}, "has step 99"),
        ({"chars": [0, 999]}, "is not characters 0 to 999"),
        ({"confidence": 80}, "has confidence 80"),
    ],
)
def test_invalid_edit_is_reported_with_annotation_and_span_index(segment, cli, data, files, change, message):
    segment("--method", "kind")
    edit_json(files[3], lambda content: content["subtasks"]["methods"]["kind"][1][2].update(change))
    printed = cli("export", "--data", data, "--name", "kind", "--output", "table.csv", status=1)
    assert all(part in printed for part in (str(files[3]), "annotation 1, span 2 ('turn", message))


def test_finished_run_is_protected_and_interrupted_run_is_restarted(segment, files):
    segment("--dry-run", "--out", "run")
    segment("--out", "run")
    before = read_all_files(Path("run"))
    assert "--overwrite" in segment("--out", "run", "--method", "kind", status=1)
    shutil.rmtree(files[0].parent)
    assert "other data" in segment("--out", "run", "--dry-run", status=1)
    assert read_all_files(Path("run")) == before
    Path("run/metrics.json").unlink()
    segment("--out", "run", "--method", "kind")
    segment("--out", "run", "--method", "uniform", "--overwrite")
    assert read_metrics(Path("run"))["name"] == "uniform"


def test_run_directory_may_equal_copy_to(segment):
    assert "18 files changed" in segment("--method", "kind", "--copy-to", "both", "--out", "both")


def test_a_read_only_file_stops_segment_before_any_is_written(segment, data, files):
    files[-1].chmod(0o444)
    before = read_all_files(data)
    assert f"{files[-1]} is read-only" in segment("--method", "kind", status=1)
    assert read_all_files(data) == before
    segment("--method", "kind", "--copy-to", "copy")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_trajectory_never_changes_owner(segment, data, files, monkeypatch):
    os.chown(files[0], 1234, 5678)
    segment("--method", "kind")
    assert (files[0].stat().st_uid, files[0].stat().st_gid) == (1234, 5678)

    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", raise_permission_error)
    assert "is owned by uid" in segment("--method", "uniform", status=1)


def test_export_replaces_none_of_its_inputs(segment, cli, data, files):
    segment("--method", "kind")
    task = str(files[0].parent.relative_to(data / "train"))
    Path("splits.json").write_text(json.dumps({"train": [{"task": task, "repeat_idx": 0}]}))
    before = read_all_files(Path())
    for output in ("splits.json", files[-1]):
        command = ("export", "--data", data, "--name", "kind", "--splits", "splits.json", "--output", output)
        assert "would replace the input" in cli(*command, status=1)
    assert read_all_files(Path()) == before


def test_remove_refuses_a_set_whose_edits_cannot_be_detected(segment, files):
    segment()
    remove_fingerprints(files)
    edited = move_boundary(files[0])
    assert "may have been edited" in segment("--remove", status=1)
    assert read_spans(files[0]) == edited
