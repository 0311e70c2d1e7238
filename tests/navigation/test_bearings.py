"""Bearings, local occupancy and waypoint labels, against the true state of the replica."""

import numpy as np

from alfred_ext.agents.imitation.labels import build_head_labels
from alfred_ext.agents.imitation.oracle_episode import record_demonstration
from alfred_ext.data.actions import NAVIGATION
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.navigation.class_properties import CLASS_COUNT
from alfred_ext.worlds.grid import iterate_poses
from alfred_ext.worlds.replica.geometry import create_rotation
from seq2seq.observation_schema import (
    BEARINGS,
    BYTE_UNIT,
    END_AHEAD,
    END_RIGHT,
    FINE_UNIT,
    LOCAL_OCCUPANCY,
    RUN_LENGTH,
    WAYPOINT_BINS,
    BearingColumn,
)
from seq2seq.records import NO_LABEL
from tests.oracle_episodes import follow_oracle, get_target_rows, start_episode


def compute_offset(pose, x, z):
    right, _, ahead = create_rotation(90 * pose.heading).T @ (x - pose.x, 0, z - pose.z)
    return ahead, right


def get_bearing(episode, target):
    (row,) = get_target_rows(episode, target, BEARINGS)
    return row


def test_a_bearing_points_at_the_item_and_names_its_parent(task_trajectories):
    for trajectory in task_trajectories[:6]:
        episode = start_episode(trajectory)
        follow_oracle(episode, "PickupObject")
        item, target = episode.oracle.get_requirement().scene_object, episode.labels.target
        for _ in range(4):
            episode.execute_action("RotateLeft_90")
            row = get_bearing(episode, target)
            expected = compute_offset(episode.world.pose, *4 * item.origin[::2])
            assert np.allclose(
                row[[BearingColumn.AHEAD, BearingColumn.RIGHT]] / FINE_UNIT, expected, atol=0.6
            )
            assert row[BearingColumn.PARENT_CLASS] == CLASS_IDS[item.parent.type]


def test_first_actions_lead_to_the_stored_interaction_pose(task_trajectories):
    for trajectory in task_trajectories[:6]:
        episode = start_episode(trajectory)
        follow_oracle(episode, "PutObject")
        last_handled_target = episode.labels.target + CLASS_COUNT
        follow_oracle(episode)
        interaction_pose = episode.world.pose
        for action in ("RotateLeft_90", "RotateLeft_90", "MoveAhead_25", "MoveAhead_25", "LookUp_15"):
            episode.execute_action(action)
        assert get_bearing(episode, last_handled_target)[BearingColumn.PITCH_CHANGE] == FINE_UNIT
        for _ in range(6):
            if action_bits := int(get_bearing(episode, last_handled_target)[BearingColumn.FIRST_ACTIONS]):
                episode.execute_action(NAVIGATION[action_bits.bit_length() - 1])
        assert episode.world.pose == interaction_pose


def test_local_occupancy_distinguishes_floor_from_obstacles(task_trajectories):
    agreements = []
    for trajectory in task_trajectories[:6]:
        episode = start_episode(trajectory)
        follow_oracle(episode)
        pose, cells = episode.world.pose, episode.observations[-1][LOCAL_OCCUPANCY]
        free_cells = {tuple(np.round(compute_offset(pose, *cell))) for cell in episode.world.room.walkable}
        for row, column in np.argwhere(abs(cells) == BYTE_UNIT):
            agreements.append(((row - 3, column - 6) in free_cells) == (cells[row, column] > 0))
    assert len(agreements) > 200 and np.mean(agreements) > 0.95


def test_each_step_of_a_navigation_is_labelled_with_its_end_and_its_straight_run(task_trajectories):
    for trajectory in task_trajectories[:6]:
        labels, actions = (
            build_head_labels(record_demonstration(trajectory), is_expert=True),
            trajectory.actions,
        )
        poses = [pose for pose, _ in iterate_poses(trajectory.read_details().scene.init_action, actions)]
        for step, action in enumerate(actions):
            if action not in NAVIGATION:
                assert {labels[name][step] for name in WAYPOINT_BINS} == {NO_LABEL}
                continue
            end = next(index for index in range(step, len(actions)) if actions[index] not in NAVIGATION)
            run_length = (
                next(index for index in range(step, end + 1) if actions[index] != "MoveAhead_25") - step
            )
            expected = (*np.round(compute_offset(poses[step], *poses[end][:2])), run_length)
            for name, cells in zip((END_AHEAD, END_RIGHT, RUN_LENGTH), expected, strict=True):
                bins = WAYPOINT_BINS[name]
                assert bins[labels[name][step]] == np.clip(cells, bins[0], bins[-1])
