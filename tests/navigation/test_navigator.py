"""Compares the navigator with the ground-truth state of the replica, which it never receives."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from alfred_ext.agents.imitation.labels import build_on_policy_example
from alfred_ext.agents.imitation.oracle_episode import record_demonstration
from alfred_ext.data.actions import ACTIONS, NAVIGATION, STOP
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.navigation.action_selection import MAX_IDLE_STEPS
from alfred_ext.navigation.camera import MAP_CENTER
from alfred_ext.navigation.class_properties import CLASS_COUNT
from alfred_ext.navigation.observation import remove_map_features
from alfred_ext.worlds.goals import create_goal
from alfred_ext.worlds.replica.geometry import create_rotation
from alfred_ext.worlds.sensors import select_object
from seq2seq.observation_schema import (
    OBJECTS,
    ORACLE_ACTION,
    STATUS,
    TARGET,
    TARGET_OFFSET,
    ObjectColumn,
    StatusColumn,
)
from seq2seq.records import NO_LABEL, Example
from seq2seq.settings import ModelSettings
from tests.oracle_episodes import NO_ERRORS, follow_oracle, get_target_rows, start_episode


def is_goal_satisfied(episode, trajectory):
    goal = create_goal(trajectory, trajectory.read_details())
    return goal.is_satisfied(episode.simulation.metadata, episode.simulation.object_states)


@pytest.mark.parametrize("index", range(4))
def test_dead_reckoning_detects_blocked_moves_from_the_images(task_trajectories, index):
    episode, rng = start_episode(task_trajectories[index]), random.Random(index)
    start, world, navigator = episode.world.pose, episode.world, episode.navigator
    for _ in range(120):
        failure_count = episode.failure_count
        episode.execute_action(rng.choices(NAVIGATION[:3], (6, 1, 1))[0])
        assert navigator.has_failed == (episode.failure_count > failure_count)
        x, _, z = create_rotation(90 * start.heading) @ (
            navigator.pose.x - MAP_CENTER,
            0,
            navigator.pose.z - MAP_CENTER,
        )
        assert (
            start.x + round(x),
            start.z + round(z),
            (start.heading + navigator.pose.heading) % 4,
        ) == world.pose
    assert episode.failure_count > 3


def test_route_is_retained_when_target_is_not_visible(task_trajectories):
    episode = start_episode(task_trajectories[0])
    follow_oracle(episode, "PickupObject")
    target = episode.labels.target
    for action in ("RotateLeft_90", "RotateLeft_90", "MoveAhead_25", "MoveAhead_25"):
        episode.execute_action(action)
    assert not episode.navigator.detected.areas[target]
    (row,) = get_target_rows(episode, target)
    assert row[ObjectColumn.AHEAD] < 0
    rows = remove_map_features(episode.observations[-1])[OBJECTS]
    (row,) = rows[rows[:, ObjectColumn.TARGET] == target - TARGET_OFFSET]
    assert not row[ObjectColumn.IS_KNOWN :].any()
    for _ in range(12):
        if episode.navigator.detected.pixels[target] < 0:
            episode.execute_action(NAVIGATION[episode.navigator.get_hint(target)])
    selected_id = select_object(episode.simulation.event, episode.navigator.create_mask(target))
    assert CLASS_IDS[selected_id.partition("|")[0]] == target


def test_delivered_item_is_tracked_only_as_last_handled(task_trajectories):
    for trajectory in task_trajectories[:4]:
        episode = start_episode(trajectory)
        item = episode.labels.target
        follow_oracle(episode, "PutObject")
        assert episode.navigator.held_class == item
        follow_oracle(episode)
        assert not episode.navigator.held_class and episode.navigator.detected.pixels[item] < 0
        assert (
            episode.navigator.get_hint(item + CLASS_COUNT) >= 0
            or episode.navigator.detected.pixels[item + CLASS_COUNT] >= 0
        )


def explore_until_detected(episode, name, max_steps):
    while not len(get_target_rows(episode, CLASS_IDS[name])) and len(episode) < max_steps:
        move = episode.navigator.exploration_hint
        episode.execute_action(NAVIGATION[move] if move >= 0 else "RotateLeft_90")
    return len(episode) < max_steps


def test_exploring_finds_a_microwave_above_the_camera_and_the_items_on_a_table(task_trajectories):
    for trajectory in task_trajectories[:8]:
        episode = start_episode(trajectory)
        microwave = next(
            room_object for room_object in episode.world.objects if room_object.type == "Microwave"
        )
        assert microwave.origin[1] > episode.oracle.event.eye[1]
        assert explore_until_detected(episode, "Microwave", 60)
        assert all(
            explore_until_detected(episode, name, MAX_IDLE_STEPS) for name in ("Apple", "Mug", "Tomato")
        )


def test_a_door_is_reachable_only_where_its_opening_is_visible(task_trajectories):
    for trajectory in task_trajectories[:8]:
        episode, microwave = start_episode(trajectory), CLASS_IDS["Microwave"]
        navigator = episode.navigator
        assert explore_until_detected(episode, "Microwave", 60)
        while navigator.detected.pixels[microwave] < 0 and len(episode) < 100:
            episode.execute_action(NAVIGATION[navigator.get_hint(microwave)])
        episode.execute_as_agent("OpenObject", microwave)
        assert not episode.failure_count and navigator.is_open(microwave)


def test_the_oracle_finishes_from_any_pose(task_trajectories):
    for index, trajectory in enumerate(task_trajectories[:8]):
        episode, rng = start_episode(trajectory), random.Random(index)
        for _ in range(15):
            episode.execute_action(rng.choice(NAVIGATION[:3]))
        follow_oracle(episode)
        assert is_goal_satisfied(episode, trajectory)


def test_the_oracle_puts_a_wrong_item_down(task_trajectories):
    corrected_count = 0
    for trajectory in task_trajectories[:10]:
        episode = start_episode(trajectory)
        follow_oracle(episode, "PickupObject")
        other_classes = {CLASS_IDS[name] for name in ("Apple", "Mug", "Tomato")} - {episode.labels.target}
        for wrong_item in [
            class_id for class_id in other_classes if episode.navigator.detected.pixels[class_id] >= 0
        ][:1]:
            episode.execute_as_agent("PickupObject", wrong_item)
            assert episode.labels.interaction == "PutObject"
            follow_oracle(episode)
            assert is_goal_satisfied(episode, trajectory)
            corrected_count += 1
    assert corrected_count


def test_a_recording_is_labelled_with_the_next_interaction(task_trajectories):
    trajectory = task_trajectories[0]
    steps, pickup_step = (
        record_demonstration(trajectory, error_rates=NO_ERRORS),
        trajectory.actions.index("PickupObject"),
    )
    item, surface = (CLASS_IDS[name] for name in trajectory.objects if name)
    remaining_count = len(trajectory.actions) - pickup_step - 1
    assert steps[TARGET].tolist() == [item] * (pickup_step + 1) + [surface] * remaining_count + [0]
    assert np.array_equal(steps[STATUS][:, StatusColumn.HELD_CLASS] == item, steps[TARGET] == surface)


def test_an_on_policy_example_has_the_progress_of_the_most_similar_step_and_no_phrase(task_trajectories):
    episode, step_count = start_episode(task_trajectories[0]), len(task_trajectories[0].actions) + 1
    follow_oracle(episode)
    episode.execute_action(STOP)
    steps, time_progress = episode.build_recording(), np.linspace(0, 1, step_count)
    demonstration = Example(
        None,
        np.zeros(step_count),
        np.zeros(step_count),
        progress={"time": time_progress},
        phrases=time_progress,
    )
    example = build_on_policy_example(
        steps, demonstration, SimpleNamespace(settings=ModelSettings(vision="semantic"))
    )
    pickup_step = example.actions.tolist().index(ACTIONS.index("PickupObject"))
    assert (
        example.progress["time"][pickup_step]
        == time_progress[task_trajectories[0].actions.index("PickupObject")]
    )
    assert example.progress["time"][-1] == 1 and (np.diff(example.progress["time"]) >= 0).all()
    assert set(example.labels) == set(example.phrases) == {NO_LABEL}
    assert np.array_equal(example.head_labels[ORACLE_ACTION], example.actions)
