import csv
import json
from pathlib import Path

import numpy as np
import pytest

from a2lctc.aligner import PRETRAINED, Aligner
from a2lctc.storage import read_model
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.segmenting.aligning import align_file
from tests.factories import make_toy_episodes, make_two_category_episodes, read_all_files


def write_lines(name, lines, **options):
    Path(name).write_text("\n".join(json.dumps(line, ensure_ascii=False) for line in lines), **options)


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_text().split("\n") if line]


def test_fit_save_and_reuse(cli):
    episodes, gold_spans = make_toy_episodes(200)
    lines = [
        {
            "id": index,
            "phrases": [phrase.text for phrase in episode.phrases],
            "actions": episode.actions,
            "note": ["é\u2028", 1e-7],
        }
        for index, episode in enumerate(episodes)
    ]
    write_lines("in.jsonl", lines)
    cli("align", "in.jsonl", "--output", "out.jsonl", "--out", "model", "--min-steps", 80)
    written = read_lines("out.jsonl")
    spans = [[(subtask["start"], subtask["end"]) for subtask in line.pop("subtasks")] for line in written]
    assert all(isinstance(line.pop("fit"), float) for line in written)
    assert written == read_lines("in.jsonl")
    assert sum(a == b for a, b in zip(spans, gold_spans, strict=True)) > 190

    Path("windows.jsonl").write_text(
        Path("in.jsonl").read_text().replace("\n", "\r\n \r\n"), encoding="utf-8-sig"
    )
    cli("align", "windows.jsonl", "--output", "again.jsonl", "--model", "model")
    assert Path("again.jsonl").read_bytes() == Path("out.jsonl").read_bytes()


def test_bundled_model_writes_a_csv_table(cli):
    write_lines(
        "in.jsonl",
        [
            {
                "id": "=a",
                "instruction": "Turn left and grab the mug",
                "actions": ["RotateLeft_90", "PickupObject"],
            }
        ],
    )
    cli("align", "in.jsonl", "--output", "out.csv", "--model", "alfred")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["id"], row["text"], row["actions"]) for row in rows] == [
        ("'=a", "Turn left", "RotateLeft_90"),
        ("'=a", "grab the mug", "PickupObject"),
    ]


def test_kind_method_requires_complete_categories(cli):
    write_lines(
        "in.jsonl", [{"instruction": ["walk there", "take it"], "actions": ["left", "ahead", "left", "take"]}]
    )
    assert "requires `kinds`" in cli("align", "in.jsonl", "--output", "out", "--method", "kind", status=1)
    Path("kinds.json").write_text('{"left": "move", "ahead": "move"}')
    assert "'take'" in cli("align", "in.jsonl", "--output", "out", "--kinds", "kinds.json", status=1)
    Path("kinds.json").write_text('{"left": "move", "ahead": "move", "take": "handle"}')
    cli("align", "in.jsonl", "--output", "out", "--method", "kind", "--kinds", "kinds.json")
    assert [subtask["end"] for subtask in read_lines("out")[0]["subtasks"]] == [3, 4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"instruction": "go"', "line 2"),
        ('{"instruction": "go", "actions": "a b"}', "line 2: not an episode"),
        ('{"actions": ["PutObject"]}', "line 2: expected exactly one of"),
        ('{"phrases": [], "actions": ["PutObject"]}', "line 2: episode 2 has no phrases"),
        ('{"id": "x", "instruction": "go", "actions": ["fly"]}', "episode x: unknown action 'fly'"),
    ],
)
def test_invalid_line_is_reported_and_output_is_unchanged(cli, line, message):
    Path("in.jsonl").write_text('{"instruction": "go", "actions": ["PutObject"]}\n' + line)
    Path("out.jsonl").write_text("earlier")
    assert message in cli(
        "align", "in.jsonl", "--output", "out.jsonl", "--model", "alfred", "--overwrite", status=1
    )
    assert Path("out.jsonl").read_text() == "earlier"


NAVIGATION_LINE = {
    "instruction": "Turn left, walk forward, then turn right.",
    "actions": ["RotateLeft_90", "MoveAhead_25", "MoveAhead_25", "RotateRight_90"],
}


def test_small_alfred_corpus_uses_the_bundled_model(cli):
    write_lines("in.jsonl", [NAVIGATION_LINE])
    cli("align", "in.jsonl", "--output", "default.jsonl")
    cli("align", "in.jsonl", "--output", "bundled.jsonl", "--model", "alfred")
    assert read_lines("default.jsonl") == read_lines("bundled.jsonl")
    write_lines("in.jsonl", [NAVIGATION_LINE | {"instruction": ["nach links", "geradeaus", "nach rechts"]}])
    assert "trained on English" in cli("align", "in.jsonl", "--output", "default.jsonl")


def test_empty_subtasks_are_counted(cli):
    write_lines(
        "in.jsonl",
        [{"phrases": ["turn left", "walk on", "look", "wait"], "actions": NAVIGATION_LINE["actions"][:2]}],
    )
    assert "of which 2 have no action" in cli("align", "in.jsonl", "--output", "out", "--model", "alfred")


def test_model_of_another_training_version_requires_overwrite(cli, monkeypatch):
    write_lines("in.jsonl", [{"phrases": ["walk", "take"], "actions": ["ahead", "take"]}])
    arguments = ("align", "in.jsonl", "--min-steps", 2, "--out", "model", "--output", "out")
    cli(*arguments)
    cli(*arguments)
    monkeypatch.setattr("a2lctc.settings.TRAINING", 99)
    assert "--overwrite" in cli(*arguments, status=1)


def test_bundled_model_is_saved_unchanged_under_any_training_version(cli, monkeypatch):
    write_lines("in.jsonl", [{"phrases": ["turn left"], "actions": ["RotateLeft_90"], "gold": [[0.0, 1.0]]}])
    for training in (2, 99):
        monkeypatch.setattr("a2lctc.settings.TRAINING", training)
        assert "Against `gold`" in cli("align", "in.jsonl", "--out", "model", "--output", "out")
        np.testing.assert_equal(read_model(Path("model")), read_model(PRETRAINED))


def test_kinds_file_ignores_case_and_whitespace(cli):
    write_lines("in.jsonl", [{"phrases": ["walk", "take"], "actions": ["left", "ahead", "take"]}])
    arguments = ("align", "in.jsonl", "--kinds", "kinds.json", "--min-steps", 2, "--output", "out")
    Path("kinds.json").write_text('{"left": "Move ", "ahead ": "move", "take": "handle"}')
    cli(*arguments, "--out", "model")
    assert Aligner.load("model").vocabulary.categories == {"left": "move", "ahead": "move", "take": "handle"}
    Path("kinds.json").write_text('{"left": " ", "ahead": "move", "take": "handle"}')
    assert "kinds.json: the kind of the action 'left' is empty" in cli(*arguments, status=1)


def test_saved_model_and_inputs_are_not_overwritten(cli):
    write_lines("in.jsonl", [{"phrases": ["walk", "take"], "actions": ["ahead", "take"]}])
    Path("kinds.json").write_text('{"ahead": "move", "take": "handle"}')
    Path("mine.toml").write_text("[segmenter]\nseed = 0")
    arguments = ("align", "in.jsonl", "--kinds", "kinds.json", "--min-steps", 2, "--config", "mine.toml")
    cli(*arguments, "--out", "model", "--output", "out")
    before = read_all_files(Path())
    assert "--overwrite" in cli(*arguments, "--out", "model", "--output", "other", "--seed", 1, status=1)
    for output in ("kinds.json", "mine.toml"):
        assert "would replace the input" in cli(*arguments, "--output", output, status=1)
    cli("align", "in.jsonl", "--model", "model", "--output", "model/aligner.safetensors", status=1)
    assert read_all_files(Path()) == before
    cli(*arguments, "--out", "model", "--output", "out", "--seed", 1, "--overwrite")
    assert read_all_files(Path("model")) != {
        path.relative_to("model"): before[path] for path in Path("model").iterdir()
    }


def test_in_place_output_preserves_edited_subtasks(cli):
    write_lines("in.jsonl", [NAVIGATION_LINE])
    in_place = ("align", "in.jsonl", "--output", "in.jsonl")
    cli(*in_place)
    cli(*in_place)
    (line,) = read_lines("in.jsonl")
    line["subtasks"][0]["end"] = line["subtasks"][1]["start"] = 2
    write_lines("in.jsonl", [line])
    assert "episode 1 already has a different" in cli(*in_place, status=1)
    assert read_lines("in.jsonl") == [line]
    cli(*in_place, "--overwrite")
    assert read_lines("in.jsonl")[0]["subtasks"][0]["end"] == 1


def test_user_defined_fit_field_is_not_overwritten(cli):
    write_lines("in.jsonl", [NAVIGATION_LINE | {"fit": "good"}])
    assert "already has a different `fit`" in cli("align", "in.jsonl", "--output", "in.jsonl", status=1)
    assert read_lines("in.jsonl")[0]["fit"] == "good"


def test_the_line_with_unrelated_text_is_listed_first(cli):
    write_lines(
        "in.jsonl",
        [NAVIGATION_LINE, NAVIGATION_LINE | {"id": "odd", "instruction": "Slice the\x1b bread and heat it."}],
    )
    printed = cli("align", "in.jsonl", "--output", "out.jsonl")
    matching_fit, unrelated_fit = (line["fit"] for line in read_lines("out.jsonl"))
    assert unrelated_fit < matching_fit - 1
    assert f"action):\n{unrelated_fit:7.2f}  odd: Slice the  bread" in printed
    cli("align", "in.jsonl", "--output", "out.csv")
    assert {float(row["fit"]) for row in csv.DictReader(Path("out.csv").read_text().splitlines())} == {
        matching_fit,
        unrelated_fit,
    }


def test_gold_spans_are_scored_by_step_or_by_phrase(cli):
    lines = [
        {"phrases": ["one", "two"], "gold": [[0, 2], [2, 4]]},
        {"instruction": ["Turn left. Walk on. Stop.", "Wait."], "gold": [[0, 3], [3, 4]]},
        {"instruction": "Turn left. Walk on.", "gold": [[0, 1], [1, 4]]},
        {"instruction": "Turn left. Walk on.", "gold": [[0, 2], [2, 3], [3, 4]]},
        {"phrases": ["one"], "gold": "a label"},
        {"phrases": ["one"], "gold": [[0, 5]]},
        {"phrases": ["one"]},
    ]
    write_lines("in.jsonl", [line | {"actions": list("abcd")} for line in lines])
    printed = cli("align", "in.jsonl", "--output", "out.jsonl", "--method", "uniform", "--out", "run")
    overlaps = [1, 1, 1, 1, 2 / 3, 4 / 5, 1, 2 / 3, 2 / 3]
    assert read_metrics(Path("run"))["scores"] == {
        "em": pytest.approx(100 * 5 / 9),
        "f1": pytest.approx(100 * sum(overlaps) / 9),
        "episodes": 4,
        "unscored": 3,
        "miscut": 1,
        "confidence_bands": [],
    }
    assert "55.6" in printed and "2 lines, such as episode 5, are not scored" in printed


def test_bundled_model_is_fine_tuned_on_out_of_domain_text(cli):
    lines = [
        {"phrases": [phrase.text for phrase in episode.phrases], "actions": episode.actions, "gold": gold}
        for episode, gold in zip(*make_two_category_episodes(30), strict=True)
    ]
    write_lines("in.jsonl", lines)
    assert "adapted" in cli("align", "in.jsonl", "--output", "out.jsonl", "--out", "adapted")
    bundled = align_file("in.jsonl", "out.jsonl", model="alfred")
    assert read_metrics(Path("adapted"))["scores"]["em"] > 95 > bundled["scores"]["em"]
