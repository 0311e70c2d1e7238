"""The `POSE` observation: dead reckoning from the agent's actions, assuming that every move succeeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seq2seq.vocabulary import Action

_PITCH_BINS, _HEADING_BINS, _REPEAT_BINS, _HISTORY_LENGTH, _HISTORY_ENTRY_SIZE = 10, 4, 10, 3, 14
_LEVEL_PITCH_INDEX = 6
POSE_SIZE = _PITCH_BINS + _HEADING_BINS + _REPEAT_BINS + _HISTORY_LENGTH * _HISTORY_ENTRY_SIZE

DIRECTIONS = ((0, 1), (1, 0), (0, -1), (-1, 0))
"""The (x, z) offset of the cell ahead, indexed by the heading in clockwise quarter turns."""
_DISTANCE_SCALE = 8


class _Pose(NamedTuple):
    x: int = 0
    z: int = 0
    heading: int = 0
    pitch: int = 0


class Odometer:
    def __init__(self) -> None:
        self._pose = _Pose()
        self._interaction_poses = [self._pose]
        self._last_action: Action | None = None
        self._repeat_count = 0

    def advance(self, action: Action) -> None:
        x, z, heading, pitch = self._pose
        forward_x, forward_z = DIRECTIONS[heading]
        self._pose = _Pose(
            x + forward_x * action.forward,
            z + forward_z * action.forward,
            (heading + action.turn) % _HEADING_BINS,
            pitch + action.pitch,
        )
        self._repeat_count = self._repeat_count + 1 if action is self._last_action else 0
        self._last_action = action
        if action.takes_mask and self._interaction_poses[-1] != self._pose:
            self._interaction_poses.append(self._pose)

    def encode_pose(self) -> list[float]:
        """Encode pitch, heading, the last action's repeat count, and the latest interaction poses."""
        pose = self._pose
        features = [
            *_encode_one_hot(pose.pitch + _LEVEL_PITCH_INDEX, _PITCH_BINS),
            *_encode_one_hot(pose.heading, _HEADING_BINS),
            *_encode_one_hot(self._repeat_count, _REPEAT_BINS),
        ]
        forward_x, forward_z = DIRECTIONS[pose.heading]
        for previous_pose in self._interaction_poses[: -_HISTORY_LENGTH - 1 : -1]:
            x, z, pitch = previous_pose.x - pose.x, previous_pose.z - pose.z, previous_pose.pitch - pose.pitch
            ahead, right = x * forward_x + z * forward_z, x * forward_z - z * forward_x
            features += [ahead > 0, ahead == 0, ahead < 0, right > 0, right == 0, right < 0]
            features += [pitch > 0, pitch < 0, ahead / _DISTANCE_SCALE, right / _DISTANCE_SCALE]
            features += _encode_one_hot((previous_pose.heading - pose.heading) % _HEADING_BINS, _HEADING_BINS)
        return features + [0.0] * (POSE_SIZE - len(features))


def encode_poses(actions: Sequence[Action]) -> NDArray[np.float16]:
    """Return the encoded pose before each of `actions`, [actions, POSE_SIZE]."""
    odometer, rows = Odometer(), []
    for action in actions:
        rows.append(odometer.encode_pose())
        odometer.advance(action)
    return np.array(rows, np.float16)


def mirror_poses(poses: NDArray[np.float16]) -> NDArray[np.float16]:
    """Swap left and right in encoded `poses`, and negate the one-hot heading.

    The negative sign marks the example as mirrored, because the expert breaks ties towards one side.
    """
    column_order, signs = np.arange(POSE_SIZE), np.ones(POSE_SIZE, np.float16)
    column_order[[_PITCH_BINS + 1, _PITCH_BINS + 3]] = _PITCH_BINS + 3, _PITCH_BINS + 1
    signs[_PITCH_BINS : _PITCH_BINS + _HEADING_BINS] = -1
    for start in range(_PITCH_BINS + _HEADING_BINS + _REPEAT_BINS, POSE_SIZE, _HISTORY_ENTRY_SIZE):
        is_right, is_left, right_offset, faces_right, faces_left = (
            start + offset for offset in (3, 5, 9, 11, 13)
        )
        column_order[[is_right, is_left, faces_right, faces_left]] = (
            is_left,
            is_right,
            faces_left,
            faces_right,
        )
        signs[right_offset] = -1
    return poses[:, column_order] * signs


def _encode_one_hot(index: int, size: int) -> list[float]:
    row = [0.0] * size
    row[min(max(index, 0), size - 1)] = 1.0
    return row
