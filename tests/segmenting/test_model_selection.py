import json
from pathlib import Path

import a2lctc
import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from tests.factories import edit_json, write_data


def read_stored(path):
    return json.loads(path.read_bytes())["subtasks"]


def test_one_trajectory_gets_the_bundled_models_spans(cli, data):
    (path,) = write_data(data, train=1, valid=0)
    assert "the bundled model" in cli("segment", "--data", data, "--seed", 3)
    content = json.loads(path.read_bytes())
    actions = [low["discrete_action"]["action"] for low in content["plan"]["low_actions"]]
    objects = ["Mug" if "Object" in action else "" for action in actions]
    expected = a2lctc.align(content["turk_annotations"]["anns"][0]["high_descs"], actions, objects)
    actual = read_stored(path)["methods"]["a2lctc-plus"][0]
    assert [(span["end"], span["confidence"]) for span in actual] == [(s.end, s.confidence) for s in expected]
    assert read_stored(path)["sources"]["a2lctc-plus"]["model"] == "alfred"
    assert "0 files changed" in cli("segment", "--data", data, "--model", "alfred")


def test_a_saved_model_gives_the_spans_of_its_run(segment, cli, data, files):
    segment("--out", "run")
    cli("segment", "--data", data, "--model", "run", "--name", "again")
    assert all(
        read_stored(path)["methods"]["again"] == read_stored(path)["methods"]["a2lctc-plus"] for path in files
    )
    assert "has its own" in segment("--model", "run", status=1)
    assert "not a saved aligner" in cli("segment", "--data", data, "--model", "nowhere", status=1)


def test_python_api_accepts_strings_and_returns_the_metrics(data, files):
    result = alfred_ext.segment(str(data), method="kind", out="run")
    assert result.pop("run") == Path("run") and result["valid_seen"]["em"] == 100
    assert json.loads(json.dumps(result)) == read_metrics(Path("run"))
    assert "kind" in read_stored(files[0])["methods"]
    assert alfred_ext.read_corpus(str(data)).trajectories["train"][0].stored_subtasks


def test_another_language_fine_tunes_the_bundled_model(cli, data):
    def reverse_text(content):
        for annotation in content["turk_annotations"]["anns"]:
            annotation["high_descs"] = [step[::-1] for step in annotation["high_descs"]]

    paths = write_data(data, train=12, valid=0)
    for path in paths:
        edit_json(path, reverse_text)
    assert "adapted" in cli("segment", "--data", data, "--out", "run")
    assert read_stored(paths[0])["sources"]["a2lctc-plus"]["model"] == "adapted"
    assert read_metrics(Path("run"))["train"]["em"] > 95
    assert "0 files changed" in cli("segment", "--data", data)


def test_a_wrong_instruction_has_the_lowest_fit(cli, data):
    paths = write_data(data, train=4, valid=0)
    edit_json(paths[2], lambda content: content["turk_annotations"]["anns"][0]["high_descs"].reverse())
    printed = cli("segment", "--data", data, "--out", "run")
    worst = read_metrics(Path("run"))["worst_fits"][0]
    assert worst["episode"] == json.loads(paths[2].read_bytes())["task_id"] + "/0"
    assert worst["fit"] == read_stored(paths[2])["sources"]["a2lctc-plus"]["fits"][0]
    assert worst["episode"] in printed
