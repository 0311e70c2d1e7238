"""Counts come from a survey of ALFRED 2.1.0 that shares no code with the reader."""

import json
import random
import re
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

import a2lctc
from a2lctc.categories import is_same_partition
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.actions import ACTION_CATEGORIES
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import SPLITS
from alfred_ext.segmenting.annotation import segment
from alfred_ext.segmenting.metrics import compute_step_spans, score_split
from alfred_ext.segmenting.segmenter import Segmenter
from tests.factories import read_all_files, write_feat_conv


@pytest.fixture(scope="module")
def corpus(real_data):
    return read_corpus(real_data / "json_2.1.0", real_data / "oct21.json")


@pytest.fixture(scope="module")
def segmenter(corpus):
    return Segmenter(corpus)


def score_aligner(segmenter, aligner, split):
    episodes = segmenter.corpus.episodes[split]
    return score_split(episodes, segmenter.align(aligner, episodes), segmenter.corpus)


def test_every_entry_loads_with_one_subgoal_for_each_step(corpus, real_data):
    tests = read_corpus(corpus.root, real_data / "oct21.json", SPLITS[3:])
    assert [len(item) for item in (corpus.episodes | tests.episodes).values()] == [
        21_023,
        820,
        821,
        1533,
        1529,
    ]
    assert len(corpus.list_trajectories()) == 7080
    assert (
        Counter(action for item in corpus.list_trajectories() for action in item.actions)["SliceObject"]
        == 1001
    )
    merged_task_ids = set()
    for episode in (item for split in corpus.episodes.values() for item in split):
        subgoals = episode.subgoals
        assert len(subgoals) == len(episode.annotation.steps)
        assert all(first.start < first.end == second.start for first, second in pairwise(subgoals))
        assert (subgoals[0].start, subgoals[-1].end) == (0, len(episode.trajectory.actions))
        if subgoals != episode.trajectory.planned_subgoals:
            merged_task_ids.add(episode.trajectory.task_id)
    assert len(merged_task_ids) == 7


@pytest.mark.parametrize(("method", "em", "f1"), [("uniform", 11.2, 58.1), ("kind", 85.7, 87.1)])
def test_baselines_agree_with_an_independent_prototype(segmenter, method, em, f1):
    found = score_aligner(segmenter, segmenter.fit(a2lctc.Settings(method=method)).aligner, "valid_seen")
    assert (found["em"], found["f1"]) == pytest.approx((em, f1), abs=0.3)


def test_the_default_method_meets_its_targets(segmenter):
    aligner = segmenter.fit(a2lctc.Settings()).aligner
    seen, unseen = (score_aligner(segmenter, aligner, split) for split in ("valid_seen", "valid_unseen"))
    assert seen["em"] >= 98 and unseen["em"] >= 97 and unseen["cue_accuracy"] >= 96.5
    bands = [band["cue_accuracy"] for band in seen["confidence_bands"]]
    assert bands[0] < 95 < min(bands[1:]) and bands[-1] > 99.5
    stepless_aligner = segmenter.fit(a2lctc.Settings(), use_steps=False).aligner
    without_steps, bundled = (
        score_aligner(segmenter, model, "valid_seen")["em"]
        for model in (stepless_aligner, a2lctc.Aligner.pretrained())
    )
    assert 97.7 < without_steps < seen["em"] and 97.7 < bundled < seen["em"]
    assert bundled == pytest.approx(without_steps, abs=0.4)
    small_aligner = segmenter.fit(a2lctc.Settings(), max_episodes=200).aligner
    assert score_aligner(segmenter, small_aligner, "valid_seen")["em"] >= seen["em"] - 3


def test_alfred_categories_are_inferred(segmenter):
    aligner = segmenter.fit(a2lctc.Settings(), max_episodes=1000, use_categories=False).aligner
    assert is_same_partition(ACTION_CATEGORIES, aligner.vocabulary.categories)
    assert score_aligner(segmenter, aligner, "valid_seen")["em"] >= 97


def merge_random_steps(segmenter, episodes, merge_probability, seed):
    """Merge random adjacent steps under one of their texts. Also return each remaining step's gold span."""
    rng, joined, gold_spans = random.Random(seed), [], []
    for episode in episodes:
        subgoals, spans, step = episode.subgoals, {}, 0
        while step < len(subgoals):
            last = step + (step + 1 < len(subgoals) and rng.random() < merge_probability(subgoals[step]))
            spans[rng.randint(step, last)] = (subgoals[step].start, subgoals[last].end)
            step = last + 1
        unlabelled_episode = segmenter.strip_labels(episode)
        numbers = {kept: index for index, kept in enumerate(spans)}
        phrases = [
            replace(phrase, step=numbers[phrase.step])
            for phrase in unlabelled_episode.phrases
            if phrase.step in spans
        ]
        joined.append(replace(unlabelled_episode, phrases=tuple(phrases)))
        gold_spans.append(list(spans.values()))
    return joined, gold_spans


@pytest.mark.parametrize(
    ("merge_probability", "em"),
    [(lambda subgoal: 0.5 * (subgoal.type == "GotoLocation"), 96.5), (lambda _: 0.15, 88)],
    ids=["walks", "any"],
)
def test_unmentioned_subgoals_are_assigned_to_an_adjacent_step(segmenter, merge_probability, em):
    training, _ = merge_random_steps(segmenter, segmenter.corpus.episodes["train"], merge_probability, seed=0)
    episodes, gold_spans = merge_random_steps(
        segmenter, segmenter.corpus.episodes["valid_seen"] * 10, merge_probability, seed=1
    )
    outcomes = [
        span == gold
        for found, spans in zip(
            a2lctc.Aligner.fit(training, kinds=ACTION_CATEGORIES).align(episodes), gold_spans, strict=True
        )
        for span, gold in zip(compute_step_spans(found, len(spans)), spans, strict=True)
    ]
    assert 100 * sum(outcomes) / len(outcomes) >= em


def test_fit_detects_swapped_instructions(segmenter):
    episodes = list(map(segmenter.strip_labels, segmenter.corpus.episodes["valid_seen"]))
    others = random.Random(0).sample(episodes, len(episodes))
    swapped = [
        replace(episode, phrases=other.phrases) for episode, other in zip(episodes, others, strict=True)
    ]
    fits = [explanation.fit for explanation in a2lctc.Aligner.pretrained().explain(episodes + swapped)]
    assert roc_auc_score([1] * len(episodes) + [0] * len(swapped), fits) > 0.95


def test_accuracy_on_held_out_cues(segmenter):
    cues = {
        "turn around$": "Rotate",
        "(slice|cut) ": "Slice",
        "turn on ": "ToggleObjectOn",
        "(take|make|hang) a left": "RotateLeft",
    }
    episodes, outcomes = segmenter.corpus.episodes["valid_seen"], []
    for episode, alignment in zip(
        episodes, segmenter.align(a2lctc.Aligner.pretrained(), episodes), strict=True
    ):
        for subtask, (pattern, action) in (
            (candidate, cue) for candidate in alignment for cue in cues.items()
        ):
            gold, actions = episode.subgoals[subtask.step], episode.trajectory.actions
            if re.match(pattern, subtask.text.lower()) and action in "".join(actions[gold.start : gold.end]):
                outcomes.append(action in "".join(actions[subtask.start : subtask.end]))
    assert len(outcomes) > 800 and sum(outcomes) / len(outcomes) > 0.965


def test_the_published_scorer_reaches_the_published_range(segmenter):
    found = score_aligner(segmenter, segmenter.fit(a2lctc.Settings(method="a2lctc")).aligner, "valid_unseen")
    assert found["em"] > 44.5 - 12.1 and found["f1"] > 79.0 - 11.5
    assert set(ACTION_CATEGORIES) == set(a2lctc.Aligner.pretrained().vocabulary.actions)


def test_real_files_are_annotated_trained_on_and_restored(cli, corpus, data, tiny):
    for trajectory in corpus.list_trajectories()[::150]:
        shutil.copytree(trajectory.path.parent, data / trajectory.path.parent.relative_to(corpus.root))
    original = read_all_files(data)
    cli("segment", "--data", data, "--min-steps", 30)
    for name, content in read_all_files(data).items():
        without = {key: value for key, value in json.loads(content).items() if key != "subtasks"}
        assert content != original[name] == json.dumps(without, indent=4).encode()
    write_feat_conv([data / name for name in original])
    cli("train", "--data", data, "--config", tiny, "--no-coarse-masks", "--max-steps", 5, "--out", "run")
    assert read_metrics(Path("run"))["valid_seen"]["subgoals"] > 0
    cli("segment", "--data", data, "--remove")
    assert all((data / name).read_bytes() == content for name, content in original.items())


def test_exact_match_on_corpora_of_five_trajectories(corpus):
    correct = total = 0
    for first in range(0, 250, 25):
        for trajectory in corpus.trajectories["valid_seen"][first : first + 5]:
            shutil.copytree(
                trajectory.directory, Path(str(first), trajectory.directory.relative_to(corpus.root))
            )
        steps = sum(len(trajectory.subgoals) for trajectory in read_corpus(str(first)).episodes["valid_seen"])
        correct, total = (
            correct + steps * segment(str(first), dry_run=True)["valid_seen"]["em"],
            total + steps,
        )
    assert correct / total >= 94
