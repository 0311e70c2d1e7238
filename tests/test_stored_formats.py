"""Files written by each released format version must stay readable. Never regenerate `stored/`."""

import json
import shutil
from itertools import chain
from pathlib import Path

import pytest
from PIL import Image

import a2lctc
from alfred_ext.core.run_directory import read_metrics, write_settings
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import read_corpus
from alfred_ext.grounding.storage import load_model
from alfred_ext.perception.feature_sources import open_features
from alfred_ext.segmenting.segmenter import Segmenter
from seq2seq.checkpoint import load_checkpoint


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def stored_directory(request):
    return shutil.copytree(request.param, Path("stored"))


def test_stored_aligner_reproduces_its_annotations(stored_directory):
    corpus = read_corpus(stored_directory / "alfred")
    episodes = corpus.episodes["train"]
    stored_alignments, _ = read_subtasks(episodes, "a2lctc-plus", corpus.root)
    new_alignments = Segmenter(corpus).align(a2lctc.Aligner.load(stored_directory), episodes)
    assert [[(subtask.start, subtask.end) for subtask in alignment] for alignment in new_alignments] == [
        [(subtask.start, subtask.end) for subtask in alignment] for alignment in stored_alignments
    ]


@pytest.mark.parametrize("name", ["unmerged", "steps"])  # Format 1 from 0.2.0, and format 3 from 0.5.0.
def test_stored_aligner_reproduces_spans_and_confidences(cli, name):
    directory = Path(__file__).parent / "stored" / "1" / name
    cli("align", directory / "aligned.jsonl", "--model", directory, "--output", "realigned.jsonl")
    a2lctc.Aligner.load(directory).save("saved")
    cli("align", directory / "aligned.jsonl", "--model", "saved", "--output", "saved.jsonl")
    stored_subtasks, realigned_subtasks, reloaded_subtasks = (
        [json.loads(line)["subtasks"] for line in Path(path).read_text().splitlines()]
        for path in (directory / "aligned.jsonl", "realigned.jsonl", "saved.jsonl")
    )
    assert realigned_subtasks == reloaded_subtasks
    for expected_subtask, actual_subtask in zip(
        chain(*stored_subtasks), chain(*realigned_subtasks), strict=True
    ):
        assert actual_subtask == expected_subtask | {
            "confidence": pytest.approx(expected_subtask["confidence"], abs=0.0011)
        }


def test_stored_agent_reproduces_its_scores_and_resumes(stored_directory, cli):
    data = stored_directory / "alfred"
    assert (
        open_features(read_corpus(data)).get_loader(read_corpus(data).list_trajectories()[0])() == 0.5
    ).all()
    recorded_scores = load_checkpoint(stored_directory / "agent.safetensors").header.progress.best_scores
    cli("evaluate", "--run", stored_directory, "--data", data, "--out", "scores")
    assert read_metrics(Path("scores"))["valid_seen"] == recorded_scores["valid_seen"]
    header = load_checkpoint(stored_directory / "last.safetensors").header
    write_settings(
        "train", Path("resumed"), {"data": data, "model": header.model, "training": header.training}
    )
    shutil.copy(stored_directory / "last.safetensors", "resumed")
    output = cli("train", "--resume", "--out", "resumed")
    assert "steps 25 to 30" in output


def test_stored_word_model_predicts_its_words(stored_directory):
    Image.new("RGB", (32, 32), "green").save("lime.png")
    model = load_model(stored_directory)
    scores = dict(zip(model.vocabulary, model.predict([Path("lime.png")])[0], strict=True))
    assert scores["green"] > 0.5 > scores["red"]
