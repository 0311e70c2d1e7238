"""Conversion of observations and decisions to and from Gymnasium's standard spaces."""

import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import ACTIONS, INTERACTIONS, STOP
from alfred_ext.data.classes import CLASSES
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.schema import Annotation
from alfred_ext.worlds.contract import Decision, Observation, Sensors

ACTION_NAMES = (*ACTIONS, STOP)
"""The action names by their index in the action space."""
NO_ACTION = len(ACTION_NAMES)
"""The `previous_action` of an episode's first observation."""
DEFAULT_INSTRUCTION_SIZE = 2048
"""In bytes. ALFRED's longest instruction has 1,755."""
_ACTION_INDICES = {name: index for index, name in enumerate((*ACTION_NAMES, None))}
_WORD_BUCKET_COUNT = 1024
_MAX_DEPTH_METRES = 1000

EncodedObservation = dict[str, Any]


def build_observation_space(sensors: Sensors, instruction_size: int) -> spaces.Dict:
    subspaces: dict[str, spaces.Space[Any]] = {
        "previous_action": spaces.Discrete(NO_ACTION + 1),
        "instruction": spaces.Box(0, 1, (instruction_size,), np.float32),
        "goal_words": spaces.Box(0, 1, (_WORD_BUCKET_COUNT,), np.float32),
    }
    if sensors.frame:
        subspaces["frame"] = spaces.Box(0, 255, (sensors.frame_size, sensors.frame_size, 3), np.uint8)
    if size := sensors.semantic_size:
        subspaces["classes"] = spaces.Box(0, len(CLASSES) - 1, (size, size), np.uint8)
        subspaces["depth"] = spaces.Box(0, _MAX_DEPTH_METRES, (size, size), np.float32)
    return spaces.Dict(subspaces)


def encode_instruction(instruction: Annotation, instruction_size: int) -> dict[str, NDArray[np.float32]]:
    """Return an observation's `instruction` and `goal_words`.

    Both are scaled to [0, 1], because raw byte values would saturate a default policy's first layer.
    """
    lines = (line.replace("\n", " ") for line in (instruction.goal, *instruction.steps))
    text = "\n".join(lines).encode()
    if len(text) > instruction_size:
        raise UserError(
            f"the instruction for {instruction.goal!r} has {len(text)} bytes, "
            f"more than instruction_size={instruction_size}"
        )
    goal_words = np.zeros(_WORD_BUCKET_COUNT, np.float32)
    for word in re.findall(r"\w+", instruction.goal.casefold()):
        goal_words[zlib.crc32(word.encode()) % _WORD_BUCKET_COUNT] = 1
    padded_bytes = np.frombuffer(text.ljust(instruction_size, b"\0"), np.uint8)
    return {"instruction": np.divide(padded_bytes, 255, dtype=np.float32), "goal_words": goal_words}


def decode_instruction(values: NDArray[np.float32]) -> Annotation:
    """Return the text in an observation's `instruction`."""
    text = np.rint(np.asarray(values) * 255).astype(np.uint8).tobytes().rstrip(b"\0").decode()
    goal, *steps = text.split("\n")
    return Annotation(goal, tuple(steps))


def encode_observation(
    observation: Observation, encoded_instruction: Mapping[str, NDArray[np.float32]]
) -> EncodedObservation:
    """Return a member of the observation space. Its arrays are copies, which a wrapper may modify."""
    return {
        **observation,
        **{key: values.copy() for key, values in encoded_instruction.items()},
        "previous_action": np.int64(_ACTION_INDICES[observation["previous_action"]]),
    }


def build_action_space(action_format: str) -> spaces.Space[Any]:
    if action_format == "point":
        return spaces.MultiDiscrete([len(ACTION_NAMES), FRAME_SIZE, FRAME_SIZE])
    if action_format == "class":
        return spaces.MultiDiscrete([len(ACTION_NAMES), len(CLASSES)])
    if action_format == "dict":
        return spaces.Dict(
            action=spaces.Discrete(len(ACTION_NAMES)),
            mask=spaces.MultiBinary((FRAME_SIZE, FRAME_SIZE)),
            target_class=spaces.Discrete(len(CLASSES)),
        )
    raise UserError(f"action_format is {action_format!r}, expected 'point', 'class' or 'dict'")


def decode_action(action: Any, action_space: spaces.Space[Any]) -> Decision:
    """Convert a member of `action_space`. A `Decision` or a dictionary is valid with every action space."""
    if isinstance(action, Decision):
        return action
    if isinstance(action, Mapping):
        return _decode_dictionary(action)
    if not (isinstance(action_space, spaces.MultiDiscrete) and np.asarray(action) in action_space):
        raise UserError(
            f"action is {action!r}, expected a Decision, a dictionary or a member of {action_space}"
        )
    index, *target = np.asarray(action).tolist()
    if (name := ACTION_NAMES[index]) not in INTERACTIONS:
        return Decision(name)
    if len(target) == 1:
        return Decision(name, target_class=target[0])
    mask = np.zeros((FRAME_SIZE, FRAME_SIZE), np.bool_)
    mask[*target] = True
    return Decision(name, mask)


def _decode_dictionary(action: Mapping[str, Any]) -> Decision:
    """Convert a dictionary action. Its optional `mask` applies if `target_class` is 0 or absent."""
    if unknown_keys := action.keys() - {"action", "mask", "target_class"}:
        raise UserError(f"action has the key {min(unknown_keys)!r}, expected action, mask or target_class")
    if (index := action.get("action")) not in range(len(ACTION_NAMES)):
        raise UserError(f"action index is {index!r}, expected an integer from 0 to {len(ACTION_NAMES) - 1}")
    name, target_class = ACTION_NAMES[int(action["action"])], int(action.get("target_class", 0))
    return Decision(name, target_class=target_class) if target_class else Decision(name, action.get("mask"))
