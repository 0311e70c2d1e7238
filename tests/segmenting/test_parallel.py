"""Forked workers must give the same results as a single process."""

import os
import shutil
import sys
import time
from itertools import count
from multiprocessing import parent_process
from pathlib import Path

import pytest

from a2lctc import split_instruction
from alfred_ext.cli.main import main
from alfred_ext.core.errors import UserError
from alfred_ext.data import annotation_writer
from alfred_ext.data.corpus import read_corpus
from alfred_ext.segmenting import annotation, parallel
from alfred_ext.segmenting.parallel import preload_corpus
from tests.factories import edit_json, read_all_files


@pytest.fixture(autouse=True)
def _enable_workers_for_small_corpus(monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_FILES_PER_WORKER", 2)
    monkeypatch.setattr(parallel, "_CHUNK_SIZE", 2)
    monkeypatch.setattr(parallel, "count_usable_cores", lambda: 3)


def wait_for_workers():
    time.sleep(0.2)


def test_workers_give_the_same_corpus_and_phrases(data, files):
    corpus, phrases, _ = preload_corpus(data, None, warm_up=wait_for_workers)
    assert corpus == read_corpus(data)
    all_steps = [episode.annotation.steps for episode in corpus.list_episodes()]
    assert phrases == {steps: split_instruction(steps) for steps in all_steps}


def test_invalid_file_is_reported_without_a_traceback(data, files, capfd):
    files[5].write_text("{")
    with pytest.raises(UserError, match=files[5].parent.name):
        preload_corpus(data, None, warm_up=wait_for_workers)
    assert "Traceback" not in capfd.readouterr().err


def test_the_files_of_a_worker_that_died_are_still_read(data, files, monkeypatch):
    def split_or_exit(steps):
        return os._exit(1) if parent_process() else split_instruction(steps)

    monkeypatch.setattr(parallel, "split_instruction", split_or_exit)
    assert preload_corpus(data, None, warm_up=wait_for_workers).corpus == read_corpus(data)


@pytest.mark.parametrize("method", ["a2lctc-plus", "a2lctc"])
def test_forked_alignment_writes_the_same_files(cli, data, files, monkeypatch, method):
    reference = shutil.copytree(data, data.with_name("alone"))
    options = ("--method", method, "--max-epochs", 1)
    cli("segment", "--data", data, *options, "--fit-episodes", 20, "--out", "forked")
    monkeypatch.setattr(parallel, "count_usable_cores", lambda: 1)
    cli("segment", "--data", reference, *options, "--fit-episodes", 20, "--out", "one-core")
    assert read_all_files(data) == read_all_files(reference)
    assert Path("forked/metrics.json").read_text() == Path("one-core/metrics.json").read_text()


def test_worker_error_in_the_last_file_modifies_no_file(segment, data, files):
    edit_json(files[-1], lambda content: content["turk_annotations"]["anns"][0]["high_descs"].append("Wait."))
    before = read_all_files(data)
    assert "cannot be paired" in segment("--known-subgoals", status=1)
    assert "cannot be paired" in segment("--known-subgoals", "--copy-to", "copy", status=1)
    assert read_all_files(data) == before and not Path("copy").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="alignment forks only on Linux")
def test_a_command_whose_aligning_worker_died_can_be_run_again(segment, data, files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(annotation, "summarize_run", lambda *_: os._exit(1))
        assert "was killed" in segment("--out", "run", status=1)
    assert not Path("run/metrics.json").exists()
    segment("--out", "run")
    assert all(trajectory.stored_subtasks for trajectory in read_corpus(data).list_trajectories())


@pytest.mark.parametrize("stop", [UserError("no more"), KeyboardInterrupt()], ids=["error", "ctrl-c"])
def test_interrupted_worker_leaves_no_partial_file(segment, cli, data, files, monkeypatch, stop):
    reference, original = shutil.copytree(data, data.with_name("alone")), read_all_files(data)
    cli("segment", "--data", reference, "--min-steps", 10)
    finished, encode_set, calls = read_all_files(reference), annotation.encode_set, count()

    def encode_or_stop(*arguments):
        if next(calls) == len(files) // 2:
            raise stop
        return encode_set(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(annotation, "_CHUNK_SIZE", 2)
        patch.setattr(annotation_writer, "_FILES_PER_CHUNK", 1)
        patch.setattr(annotation, "encode_set", encode_or_stop)
        assert main(["segment", "--data", str(data), "--min-steps", "10"]) != 0
    assert all(content in (original[name], finished[name]) for name, content in read_all_files(data).items())
    assert read_all_files(data).keys() == original.keys() and read_all_files(data) != finished
    segment()
    assert read_all_files(data) == finished
