"""Names of the observation arrays, of their columns and of the output heads.

This module does not import torch, and numba can compile references to its constants and enum members.

A target is a class id or, with the class count added, the most recently handled object of that class.
A landmark is the class of the furniture that holds the target.
"""

from enum import IntEnum, auto

FEATURES = "features"
"""float16 [height, width, channels]: a network's features of the colour frame."""
POSE = "pose"
"""float16 [POSE_SIZE]: see `seq2seq.odometry`."""
VIEW = "view"
"""uint8 [side, side, 2]: the class and the inverse depth of each pixel."""
OBJECTS = "objects"
"""int8 [rows, len(ObjectColumn)]: one row for each target that is visible or in the map."""
STATUS = "status"
"""int8 [len(StatusColumn)]"""
BEARINGS = "bearings"
"""int8 [rows, len(BearingColumn)], in the row order of `OBJECTS`."""
LOCAL_OCCUPANCY = "surroundings"
"""int8 [ahead, right]: the cells around the agent, from -BYTE_UNIT (obstacle) to BYTE_UNIT (floor)."""

BYTE_UNIT = 32
"""The stored value of 1.0 in `OBJECTS`, `STATUS` and `LOCAL_OCCUPANCY`."""
FINE_UNIT = 8
"""The stored value of one cell, or of one pitch step, in `BEARINGS`."""
TARGET_OFFSET = 128
"""Subtracted from a target so that it fits int8. Target 0 marks an empty row."""


class ObjectColumn(IntEnum):
    """The columns of `OBJECTS`. All but `TARGET` are scaled by `BYTE_UNIT`."""

    TARGET = 0
    IS_KNOWN = auto()
    IS_VISIBLE = auto()
    IS_REACHABLE = auto()
    # One-hot: the first action of the shortest route to the interaction pose.
    ROUTE_MOVE_AHEAD = auto()
    ROUTE_ROTATE_LEFT = auto()
    ROUTE_ROTATE_RIGHT = auto()
    ROUTE_LOOK_UP = auto()
    ROUTE_LOOK_DOWN = auto()
    ROUTE_COST = auto()
    # The target's position relative to the agent.
    AHEAD = auto()
    RIGHT = auto()
    HEIGHT = auto()
    PIXEL_AREA = auto()
    ROUTE_END_AHEAD = auto()
    ROUTE_END_RIGHT = auto()


class StatusColumn(IntEnum):
    """The columns of `STATUS`. All but the two classes are scaled by `BYTE_UNIT`."""

    HELD_CLASS = 0
    LAST_TARGET_CLASS = auto()
    # One-hot: the camera pitch, in degrees.
    PITCH_UP_30 = auto()
    PITCH_UP_15 = auto()
    PITCH_LEVEL = auto()
    PITCH_DOWN_15 = auto()
    PITCH_DOWN_30 = auto()
    PITCH_DOWN_45 = auto()
    PITCH_DOWN_60 = auto()
    # One-hot: the first action of the route to the next unexplored position.
    EXPLORE_NO_ACTION = auto()
    EXPLORE_MOVE_AHEAD = auto()
    EXPLORE_ROTATE_LEFT = auto()
    EXPLORE_ROTATE_RIGHT = auto()
    EXPLORE_LOOK_UP = auto()
    EXPLORE_LOOK_DOWN = auto()
    LAST_ACTION_FAILED = auto()
    HAS_OPEN_DOOR = auto()
    # Three columns for each of six neighbouring cells.
    AHEAD_IS_UNKNOWN = auto()
    AHEAD_IS_VISITED = auto()
    AHEAD_CLEARANCE = auto()
    TWO_AHEAD_IS_UNKNOWN = auto()
    TWO_AHEAD_IS_VISITED = auto()
    TWO_AHEAD_CLEARANCE = auto()
    LEFT_IS_UNKNOWN = auto()
    LEFT_IS_VISITED = auto()
    LEFT_CLEARANCE = auto()
    RIGHT_IS_UNKNOWN = auto()
    RIGHT_IS_VISITED = auto()
    RIGHT_CLEARANCE = auto()
    AHEAD_LEFT_IS_UNKNOWN = auto()
    AHEAD_LEFT_IS_VISITED = auto()
    AHEAD_LEFT_CLEARANCE = auto()
    AHEAD_RIGHT_IS_UNKNOWN = auto()
    AHEAD_RIGHT_IS_VISITED = auto()
    AHEAD_RIGHT_CLEARANCE = auto()
    # Whether the last action has been repeated at least this many times in a row.
    REPEATS_1 = auto()
    REPEATS_2 = auto()
    REPEATS_3 = auto()
    REPEATS_5 = auto()
    REPEATS_8 = auto()
    # The steps since the last successful interaction, clipped to 8 and to 80.
    IDLE_STEPS_FINE = auto()
    IDLE_STEPS_COARSE = auto()
    COLLISION_COUNT = auto()
    EXPLORE_COST = auto()
    IS_REPEAT_SWEEP = auto()
    IS_BEFORE_FIRST_INTERACTION = auto()


class BearingColumn(IntEnum):
    """The columns of `BEARINGS`. Those before `FACING` are scaled by `FINE_UNIT`."""

    # The target's centre relative to the agent, and the pitch change that points the camera at it.
    AHEAD = 0
    RIGHT = auto()
    PITCH_CHANGE = auto()
    # The interaction pose relative to the agent, and its distance from the target's centre.
    POSE_AHEAD = auto()
    POSE_RIGHT = auto()
    POSE_DISTANCE = auto()
    FACING = auto()
    """One plus the quarter turns to the interaction pose's heading; 0 if there is no such pose."""
    FIRST_ACTIONS = auto()
    """A bit for each of move ahead, rotate left and rotate right that starts a shortest route to it."""
    PARENT_CLASS = auto()
    """The class of the furniture under the target; 0 if there is none."""


ACTION, ORACLE_ACTION, INTERACTION, TARGET, LANDMARK = "action", "advice", "interaction", "target", "landmark"
"""Heads for the expert's action, the oracle's action, and the next interaction, its target and landmark."""
END_AHEAD, END_RIGHT, RUN_LENGTH = "end_ahead", "end_right", "run"
"""Heads for the cell in which the expert's navigation ends, and for its next run of forward moves."""
WAYPOINT_BINS = {END_AHEAD: range(-6, 11), END_RIGHT: range(-8, 9), RUN_LENGTH: range(12)}
"""The distances, in cells, that each of those heads classifies."""
