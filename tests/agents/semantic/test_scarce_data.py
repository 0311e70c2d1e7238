"""Splicing and word scores on synthetic tasks, whose text determines their targets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from alfred_ext import read_corpus, train
from alfred_ext.agents.examples import ExampleBuilder, build_vocabulary
from alfred_ext.agents.imitation.splicing import Splicer
from alfred_ext.agents.imitation.word_scores import compute_word_scores
from alfred_ext.data.classes import CLASSES
from alfred_ext.navigation.class_properties import CLASS_COUNT
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE
from seq2seq.observation_schema import TARGET
from seq2seq.records import NO_PHRASE
from seq2seq.settings import ModelSettings
from tests.task_fixtures import ITEMS, SURFACES

SETTINGS = ModelSettings(vision="semantic", geometry=True, pose=True, pointer=True, pm="subgoal")
NOUNS = SURFACES | {name: name.lower() for name in ITEMS}


@pytest.fixture(scope="module")
def demonstrations(task_data):
    """Return the vocabulary and the examples. Each step is one phrase, so the subgoals give the labels."""
    episodes = [
        episode for episode in read_corpus(task_data).require_episodes("train") if len(episode.subgoals) == 4
    ]
    vocabulary = build_vocabulary(episodes, with_classes=True)
    builder, examples = ExampleBuilder(vocabulary, SETTINGS, None), []
    for episode in builder.preload_episodes(episodes):
        lengths = [subgoal.end - subgoal.start for subgoal in episode.subgoals]
        example = builder.build_training_example(episode, None, guided=True)
        examples.append(replace(example, phrases=np.repeat(range(5), [*lengths, 1])))
    return vocabulary, examples


def get_phrase_words(vocabulary, example, phrase):
    tokens, token_phrases = example.instruction
    return [vocabulary.words[token] for token in tokens[token_phrases == phrase]]


def list_targets(vocabulary, example):
    """Return the class of each interaction, after checking that its phrase and the goal name it."""
    names = []
    for step in np.flatnonzero(vocabulary.takes_mask[example.actions]):
        names.append(CLASSES[example.head_labels[TARGET][step] % CLASS_COUNT])
        for phrase in (example.phrases[step], NO_PHRASE):
            assert NOUNS[names[-1]] in get_phrase_words(vocabulary, example, phrase)
    return names


def test_spliced_examples_keep_text_and_steps_consistent(demonstrations):
    vocabulary, examples = demonstrations
    splice, rng, new_task_counts = Splicer(vocabulary, examples), np.random.default_rng(0), []
    original_actions = {tuple(example.actions) for example in examples}
    for example in examples * 2:
        spliced = splice(example, rng)
        targets = list_targets(vocabulary, spliced)
        assert targets[-2:] == list_targets(vocabulary, example)
        assert get_phrase_words(vocabulary, spliced, spliced.phrases[-1]) == ["<<stop>>"]
        assert (spliced.actions == vocabulary.action_ids["<<stop>>"]).sum() == 1
        assert {len(array) for array in spliced.observations.values()} == {len(spliced.actions)}
        np.testing.assert_allclose(
            spliced.progress["segments"], spliced.phrases / spliced.phrases[-1], atol=1e-6
        )
        assert (np.diff(spliced.progress["time"]) >= 0).all() and spliced.progress["time"][-1] == 1
        if tuple(spliced.actions) not in original_actions:
            new_task_counts.append(len(targets) // 2)
    assert set(new_task_counts) == {1, 2}


def test_without_phrase_labels_whole_tasks_are_joined(demonstrations):
    vocabulary, examples = demonstrations
    first, second = (replace(example, phrases=None) for example in examples[:2])
    chain = Splicer(vocabulary, [first])(second, np.random.default_rng(0))
    assert chain.actions.tolist() == [*first.actions[:-1], *second.actions]
    texts = [
        " ".join(vocabulary.words[token] for token in item.instruction.tokens)
        for item in (first, second, chain)
    ]
    (first_goal, first_steps), (second_goal, second_steps) = (text.split(" <<goal>> ") for text in texts[:2])
    assert (
        texts[2]
        == f"{first_goal} {second_goal} <<goal>> {first_steps.removesuffix('<<stop>>')}{second_steps}"
    )


@pytest.mark.parametrize("has_phrase_labels", [True, False])
def test_each_item_is_named_best_by_its_noun(demonstrations, has_phrase_labels):
    vocabulary, examples = demonstrations
    examples = examples if has_phrase_labels else [replace(example, phrases=None) for example in examples]
    scores = compute_word_scores(vocabulary, examples)
    assert [vocabulary.words[scores[:, CLASSES.index(name)].argmax()] for name in ITEMS] == list(
        map(NOUNS.get, ITEMS)
    )
    assert not scores[vocabulary.word_ids["the"]].any()


def test_augmented_training_resumes_exactly(task_data):
    options = {"config": "replica", "epochs": 2, "advised_episodes": 2, "batch_size": 12, "precision": "fp32"}
    options |= {"spliced_share": 0.5, "lexicon": True, "validation_epochs": 2, "play_share": 0}
    train(task_data, out="uninterrupted", **options)
    train(task_data, out="resumed", max_steps=4, **options)
    train(task_data, out="resumed", resume=True)
    weights = [load_file(f"{name}/{BEST_CHECKPOINT_FILE}") for name in ("uninterrupted", "resumed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
