"""Compares a mirrored example with a navigator's observations of mirrored images."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from alfred_ext import read_corpus, train
from alfred_ext.agents.examples import ExampleBuilder, build_vocabulary
from alfred_ext.agents.imitation.labels import build_head_labels, select_observations
from alfred_ext.agents.imitation.mirroring import Mirror
from alfred_ext.agents.imitation.oracle_episode import record_demonstration
from alfred_ext.agents.imitation.replay_cache import load_recordings
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.navigation.observation import encode_observation
from seq2seq.observation_schema import BEARINGS, OBJECTS, POSE, STATUS, WAYPOINT_BINS, ObjectColumn
from seq2seq.odometry import encode_poses
from seq2seq.settings import ModelSettings
from tests.factories import edit_json
from tests.oracle_episodes import NO_ERRORS, start_episode

SETTINGS = ModelSettings(vision="semantic", geometry=True, pose=True)
OPPOSITE_ACTIONS = {"RotateLeft_90": "RotateRight_90", "RotateRight_90": "RotateLeft_90"}


@pytest.fixture(scope="module")
def encoded_tasks(task_data):
    episodes = read_corpus(task_data).require_episodes("train")
    vocabulary = build_vocabulary(episodes, with_classes=True).extend_words(
        ["left right leftmost rightmost"] * 2
    )
    builder = ExampleBuilder(vocabulary, SETTINGS, None)
    return vocabulary, [
        (episode, builder.build_scoring_example(episode)) for episode in builder.preload_episodes(episodes)
    ]


def test_words_actions_poses_and_labels_change_sides(encoded_tasks):
    vocabulary, pairs = encoded_tasks
    mirror, recordings = Mirror(vocabulary), load_recordings([episode.trajectory for episode, _ in pairs])
    for episode, example in pairs:
        mirrored_example = mirror(example)
        actions = [vocabulary.actions[index] for index in mirrored_example.actions]
        assert [action.name for action in actions[:-1]] == [
            OPPOSITE_ACTIONS.get(name, name) for name in episode.trajectory.actions
        ]
        poses = encode_poses(actions)
        poses[:, 10:14] *= -1
        assert np.array_equal(mirrored_example.observations[POSE], poses)
        steps = recordings[episode.trajectory.path].copy()
        steps["action"] = mirrored_example.actions
        labels = build_head_labels(steps, is_expert=True)
        assert all(np.array_equal(mirrored_example.head_labels[name], labels[name]) for name in WAYPOINT_BINS)
    original_instruction, expected_instruction = (
        vocabulary.encode("go left", [f"go to the {side}most mug"], ()) for side in ("left", "right")
    )
    tokens = mirror(replace(example, instruction=original_instruction)).instruction.tokens
    assert vocabulary.words[tokens[1]] == "right" and np.array_equal(
        tokens[2:], expected_instruction.tokens[2:]
    )


def test_the_observations_are_those_of_mirrored_images(encoded_tasks):
    """The match is approximate, since pixel sampling and ties between routes favour one side."""
    vocabulary, pairs = encoded_tasks
    expected_rows, mirrored_rows, unmirrored_rows = [], [], []
    for episode, example in pairs[:12]:
        trajectory, navigator, previous_action = episode.trajectory, Navigator(), None
        recording = record_demonstration(trajectory, error_rates=NO_ERRORS)
        example = replace(example, observations=select_observations(recording, SETTINGS))
        replay, mirrored_example = start_episode(trajectory), Mirror(vocabulary)(example)
        for step, action in enumerate(trajectory.actions[: trajectory.actions.index("PickupObject")]):
            images = (image[:, ::-1].copy() for image in replay.oracle.event.render_semantics(VIEW_SIZE))
            navigator.update(*images, OPPOSITE_ACTIONS.get(previous_action, previous_action))
            arrays = encode_observation(navigator)
            targets = recording[OBJECTS][step, :, ObjectColumn.TARGET]
            if np.array_equal(arrays[OBJECTS][:, ObjectColumn.TARGET], targets):
                expected_rows.append(arrays)
                for rows, source in ((mirrored_rows, mirrored_example), (unmirrored_rows, example)):
                    rows.append({name: array[step] for name, array in source.observations.items()})
            replay.execute_action(previous_action := action)
    assert len(expected_rows) > 50
    for name in expected_rows[0]:
        expected_values, *candidate_values = (
            np.array([row[name] for row in rows], float)
            for rows in (expected_rows, mirrored_rows, unmirrored_rows)
        )
        column_count = expected_values.shape[-1] if name in (OBJECTS, BEARINGS, STATUS) else 1
        error, unmirrored_error = (
            abs(values - expected_values).reshape(-1, column_count).sum(0) for values in candidate_values
        )
        assert (error <= unmirrored_error).all() and error.sum() < 0.6 * unmirrored_error.sum(), name


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("Turn left and walk to the tv.", "Turn right and walk to the tv."),
        ("Turn clockwise and walk to the table.", "Turn counterclockwise and walk to the table."),
        ("Dreh dich nach links und geh zum Tisch.", None),
        ("Tourne à gauche et va vers la table.", None),
        ("Turn rigth and then walk over to the table.", None),
        ("Turn west and walk to the table.", None),
    ],
)
def test_actions_are_mirrored_only_with_their_words(encoded_tasks, step, expected):
    vocabulary, pairs = encoded_tasks
    vocabulary = vocabulary.extend_words([step, expected or ""] * 2)
    goal = "Put the mug on the table."
    example = replace(pairs[0][1], instruction=vocabulary.encode(goal, [step]))
    mirrored_example = Mirror(vocabulary)(example)
    assert np.array_equal(
        mirrored_example.instruction.tokens, vocabulary.encode(goal, [expected or step]).tokens
    )
    assert np.array_equal(mirrored_example.actions, example.actions) == (expected is None)


def test_fine_tuning_on_german_mirrors_nothing(task_data):
    german_annotation = {"task_desc": "Bring die Tasse.", "high_descs": ["Dreh dich nach links."] * 4}
    for trial in sorted(task_data.glob("train/*/*"))[:4]:
        path = shutil.copytree(trial, "data" / trial.relative_to(task_data)) / "traj_data.json"
        edit_json(path, lambda content: content["turk_annotations"].update(anns=[german_annotation]))
    options = {"init": "alfred", "pm": "subtask", "advised_episodes": 0, "max_steps": 1, "precision": "fp32"}
    for fraction in (0.0, 0.5):
        train("data", out=f"run{fraction}", mirrored_share=fraction, **options)
    unmirrored_weights, mirrored_weights = (
        load_file(f"run{fraction}/agent.safetensors") for fraction in (0.0, 0.5)
    )
    torch.testing.assert_close(mirrored_weights, unmirrored_weights, rtol=0, atol=0)
