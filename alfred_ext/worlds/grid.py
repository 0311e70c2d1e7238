"""The navigation grid, and dead reckoning on it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

CELL_METRES = 0.25
CELL_CORNERS = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
"""Offsets from a cell's centre, in cells."""

Cell = tuple[int, int]
DIRECTIONS: tuple[Cell, ...] = ((0, 1), (1, 0), (0, -1), (-1, 0))
"""The (x, z) unit vector of each heading. A right turn increments the heading, as in AI2-THOR."""
QUARTER_TURNS = {"RotateLeft_90": -1, "RotateRight_90": 1}
HORIZON_STEP = 15
MIN_PITCH, MAX_PITCH = -30, 60
"""The range of horizons, in degrees, that agents and skills use."""
HORIZON_DELTAS = {"LookUp_15": -HORIZON_STEP, "LookDown_15": HORIZON_STEP}


class Pose(NamedTuple):
    x: int
    z: int
    heading: int

    @property
    def ahead(self) -> Cell:
        delta_x, delta_z = DIRECTIONS[self.heading]
        return self.x + delta_x, self.z + delta_z

    def apply_action(self, action: str) -> "Pose":
        """Return the pose after `action`, one of `ACTIONS`, assuming that it succeeds."""
        if action == "MoveAhead_25":
            return Pose(*self.ahead, self.heading)
        return Pose(self.x, self.z, (self.heading + QUARTER_TURNS.get(action, 0)) % 4)


def parse_yaw(teleport: Mapping[str, Any]) -> float:
    """Return the yaw in degrees. AI2-THOR's client converts a numeric `rotation` to a vector."""
    rotation = teleport["rotation"]
    return rotation["y"] if isinstance(rotation, dict) else rotation


def parse_teleport(teleport: Mapping[str, Any]) -> tuple[Pose, int]:
    """Return the pose and horizon of a `TeleportFull` action, such as a scene's `init_action`."""
    x, z = (round(teleport[axis] / CELL_METRES) for axis in "xz")
    return Pose(x, z, round(parse_yaw(teleport) / 90) % 4), round(teleport["horizon"])


def iterate_poses(init_action: Mapping[str, Any], actions: Iterable[str]) -> Iterator[tuple[Pose, int]]:
    """Yield the pose and horizon before each of `actions` and after the last."""
    pose, horizon = parse_teleport(init_action)
    yield pose, horizon
    for action in actions:
        pose, horizon = pose.apply_action(action), horizon + HORIZON_DELTAS.get(action, 0)
        yield pose, horizon
