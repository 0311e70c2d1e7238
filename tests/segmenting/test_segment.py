import csv
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from a2lctc.settings import METHODS
from alfred_ext.core.run_directory import read_metrics
from tests.factories import edit_json, read_all_files


def read_stored(path):
    return json.loads(path.read_bytes())["subtasks"]


def test_annotations_have_the_documented_shape_and_change_nothing_else(segment, data, files):
    originals = [json.loads(path.read_bytes()) for path in files]
    (data / "tests_seen").mkdir()
    printed = segment("--out", "run", "--min-steps", 60)
    assert "Skipping tests_seen" in printed
    for path, original in zip(files, originals, strict=True):
        content = json.loads(path.read_bytes())
        added = content.pop("subtasks")
        assert content == original
        assert added["format"] == 1
        assert added["sources"]["a2lctc-plus"]["saw_gold_subgoals"] is False
        for annotation, subtasks in zip(
            original["turk_annotations"]["anns"], added["methods"]["a2lctc-plus"], strict=True
        ):
            assert list(subtasks[0]) == ["text", "step", "chars", "start", "end", "confidence"]
            assert all(
                subtask["text"] == annotation["high_descs"][subtask["step"]][slice(*subtask["chars"])]
                for subtask in subtasks
            )
            assert subtasks[-1]["end"] == len(original["plan"]["low_actions"])
    assert (
        read_metrics(Path("run"))["valid_unseen"]["em"]
        == read_metrics(Path("run"))["valid_unseen"]["cue_accuracy"]
        == 100
    )
    tags = EventAccumulator("run").Reload().Tags()
    assert "valid_seen/em" in tags["scalars"] and tags["images"]


def test_sets_of_several_methods_coexist_and_can_be_removed(segment, data, files):
    original = read_all_files(data)
    for method in METHODS:
        printed = segment("--method", method, "--max-epochs", 1)
        assert ("no GloVe" in printed) == (method == "a2lctc")
    annotated = read_all_files(data)
    assert list(read_stored(files[0])["methods"]) == list(METHODS)
    assert read_stored(files[0])["sources"]["a2lctc"]["saw_gold_subgoals"] is True
    assert "0 files changed" in segment()
    segment("--dry-run", "--seed", 1)
    segment("--remove", "--dry-run")
    assert "--name bpe" in segment("--remove", "--method", "bpe", status=1)
    assert "--name a2lctc-plus" in segment("--remove", "--method=a2lctc-plus", status=1)
    assert "--name a2lctc-plus-known" in segment("--remove", "--known-subgoals", status=1)
    assert read_all_files(data) == annotated
    segment("--remove", "--name", "bpe")
    assert list(read_stored(files[0])["sources"]) == [method for method in METHODS if method != "bpe"]
    segment("--remove")
    assert read_all_files(data) == original


def test_gold_subgoals_do_not_reach_the_default_method(segment, files):
    segment()
    before, rng = list(map(read_stored, files)), random.Random(0)

    def scramble(content):
        del content["subtasks"]
        for entry in content["plan"]["low_actions"] + content["plan"]["high_pddl"] + content["images"]:
            entry["high_idx"] = rng.randrange(9)

    for path in files:
        edit_json(path, scramble)
    assert "not scored" in segment()
    assert list(map(read_stored, files)) == before
    assert "--known-subgoals needs" in segment("--known-subgoals", status=1)


def test_known_subgoals_have_their_own_name_and_no_em(segment, files):
    edit_json(files[-1], lambda content: content["plan"]["low_actions"][5].update(high_idx=1))
    segment("--known-subgoals", "--out", "run")
    added = read_stored(files[-1])
    assert added["sources"]["a2lctc-plus-known"]["saw_gold_subgoals"]
    assert (
        next(subtask for subtask in added["methods"]["a2lctc-plus-known"][0] if subtask["step"] == 1)["start"]
        == 5
    )
    assert read_metrics(Path("run"))["valid_seen"]["em"] is None


def test_a_copy_is_annotated_and_the_original_is_unchanged(segment, cli, data, files, tmp_path):
    (files[0].parent / "feat_conv.pt").write_bytes(b"large")
    original, copy = read_all_files(data), tmp_path / "copy"
    segment("--copy-to", copy)
    segment("--copy-to", copy, "--method", "uniform")
    assert read_all_files(data) == original
    assert list(read_stored(copy / files[0].relative_to(data))["methods"]) == ["a2lctc-plus", "uniform"]
    cli("segment", "--data", copy, "--remove")
    assert read_all_files(copy) == original
    edit_json(copy / files[0].relative_to(data), lambda content: content.update(mine=1))
    assert "differs from" in segment("--copy-to", copy, status=1)
    assert "is inside" in segment("--copy-to", data / "inner", status=1)


SERIALIZERS = {
    "tabs": lambda content: json.dumps(content, indent="\t").encode() + b"\n",
    "one line": lambda content: json.dumps(content, separators=(",", ":")).encode(),
    "CRLF": lambda content: json.dumps(content, indent=2).replace("\n", "\r\n").encode() + b"\r\n",
    "byte-order mark": lambda content: json.dumps(content, indent=4).encode("utf-8-sig"),
    "other order": lambda content: json.dumps(dict(reversed(content.items()))).encode(),
    "raw UTF-8": lambda content: json.dumps(content, ensure_ascii=False).encode(),
    "extra keys": lambda content: json.dumps(
        {"a": {"subtasks": 1}, **content, "z": '"subtasks": }'}
    ).encode(),
}


def test_file_formatting_is_preserved(segment, data, files):
    clean = json.loads(files[-1].read_bytes())
    clean["turk_annotations"]["anns"][0]["high_descs"][0] += " Mind the café\u2019s door."
    paths = files[-6:] + files[:1]
    for path, serialize in zip(paths, SERIALIZERS.values(), strict=True):
        path.write_bytes(serialize(clean | {"task_id": path.parent.name}))
    original = read_all_files(data)
    segment()
    assert all(read_stored(path) == read_stored(paths[0]) for path in paths)
    assert paths[0].read_bytes().isascii()
    segment("--remove")
    assert read_all_files(data) == original

    segment()
    annotated = json.loads(paths[0].read_bytes())
    for path, serialize in zip(paths, SERIALIZERS.values(), strict=True):
        path.write_bytes(serialize(annotated | {"task_id": path.parent.name}))
    segment("--method", "uniform")
    segment("--remove")
    assert read_all_files(data) == original


def test_links_stray_files_and_permissions_are_handled(segment, data, files, tmp_path):
    shutil.rmtree(data / "valid_unseen")
    shutil.move(data / "valid_seen", tmp_path / "elsewhere")
    (data / "valid_seen").symlink_to(tmp_path / "elsewhere")
    linked = shutil.move(files[1], tmp_path / "linked.json")
    files[1].symlink_to(linked)
    for stray_path in (
        data / "pp.vocab",
        files[0].parent / "pp" / "ann_0.json",
        files[0].parent / "game.tw-pddl",
        data / "train" / ".DS_Store",
    ):
        stray_path.parent.mkdir(exist_ok=True)
        stray_path.write_text("x")
    edit_json(files[2], lambda content: content.pop("turk_annotations"))
    edit_json(
        files[3], lambda content: content["turk_annotations"]["anns"][0]["high_descs"].__setitem__(0, "")
    )
    files[4].chmod(0o600)
    unannotated = files[2].read_bytes()
    assert "of 14 trajectories" in segment()
    assert files[1].is_symlink() and read_stored(linked)
    assert files[2].read_bytes() == unannotated
    assert files[4].stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b'{"task_id": "x", "plan": {"low', "truncated"),
        (b'{"name": "a package"}', "missing required field `task_id`"),
        (b"[1]", "Expected `object`"),
        (b'{"task_id": "x"}', "no actions"),
        ('{"task_id": "x"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_file_is_reported_before_anything_is_written(segment, data, files, content, message):
    files[-1].write_bytes(content)
    before = read_all_files(data)
    printed = segment(status=1)
    assert str(files[-1]) in printed and message in printed and printed.count("\n") == 1
    assert read_all_files(data) == before and not Path("runs").exists()


def test_newer_or_foreign_annotations_are_not_overwritten(segment, data, files):
    for value, message in (({"format": 2}, "format 2"), (["mine"], "valid `subtasks`")):
        edit_json(files[-1], lambda content, value=value: content.update(subtasks=value))
        before = read_all_files(data)
        assert message in segment(status=1) and message in segment("--remove", status=1)
        assert read_all_files(data) == before


def test_the_split_file_is_checked_against_the_data(segment, data, files):
    task = str(files[0].parent.relative_to(data / "train"))
    for entry, message in (
        ({"task": "gone/trial", "repeat_idx": 0}, "does not exist"),
        ({"task": task, "repeat_idx": 2}, "annotation 2"),
    ):
        Path("splits.json").write_text(json.dumps({"train": [entry]}))
        assert message in segment("--splits", "splits.json", status=1)
    Path("splits.json").write_text(json.dumps({"train": [{"task": task, "repeat_idx": 0}]}))
    segment("--splits", "splits.json")
    assert len(read_stored(files[-1])["methods"]["a2lctc-plus"]) == 2


def test_wrong_data_directory_is_reported(cli, data, files, monkeypatch):
    assert f"Did you mean --data {data}?" in cli("segment", "--data", data.parent, status=1)
    assert f"Did you mean --data {data}?" in cli("segment", "--data", data / "train", status=1)
    monkeypatch.setenv("ALFRED_DATA", "nowhere")
    assert "nowhere: no such directory" in cli("segment", status=1)


def test_export_keeps_formulas_as_text(segment, cli, data, files):
    edit_json(files[0], lambda content: content.update(task_id="=1+1"))
    segment("--method", "uniform")
    cli("export", "--data", data, "--name", "uniform", "--output", "table.csv")
    first = next(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert (first["id"], first["start"], first["confidence"]) == ("'=1+1/0", "0", "")


def test_reproduce_keeps_finished_runs_and_writes_no_trajectory(cli, data, files):
    before = read_all_files(data)
    cli("reproduce", "--data", data, "--seeds", 2, "--rows", "a2lctc", "bpe")
    result_path = Path("runs/reproduce/results/a2lctc-1.json")
    edit_json(result_path, lambda content: content["result"]["valid_seen"].update(em=123.0))
    assert "no GloVe" in cli("reproduce", "--data", data, "--seeds", 2, "--rows", "a2lctc", "kind")
    rows = read_metrics(Path("runs/reproduce"))["rows"]
    assert rows["a2lctc"]["valid_seen"]["em"]["best"] == 123 and rows["kind"]["valid_seen"]["em"]["runs"] == [
        100
    ]
    assert read_all_files(data) == before
    shutil.rmtree(files[0].parent)
    assert "other settings or data" in cli("reproduce", "--data", data, "--rows", "kind", status=1)


def test_only_two_final_slices_share_a_step(segment, files):
    edit_json(files[-1], lambda content: content["turk_annotations"]["anns"][0]["high_descs"].pop(0))
    assert "1 episodes are not scored" in segment("--method", "uniform")

    def end_with_slices(content):
        for subgoal in content["plan"]["high_pddl"][-3:-1]:
            subgoal["discrete_action"]["action"] = "SliceObject"

    edit_json(files[-1], end_with_slices)
    assert "1 plans have one more subgoal" in segment("--method", "uniform")


def test_the_default_method_loads_no_torch(data, files):
    program = (
        "import sys; from alfred_ext.cli.main import main\n"
        f"assert main(['segment', '--data', {str(data)!r}, '--fit-episodes', '9']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
