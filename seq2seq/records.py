"""The records that describe one episode to a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
Array = NDArray[Any]
Shape = tuple[int, ...]

NO_PHRASE = -1
NO_ACTION = -1
NO_LABEL = -1


class Instruction(NamedTuple):
    tokens: IntArray
    """[tokens]: the goal, a goal marker, the steps and a stop marker."""
    token_phrases: IntArray
    """[tokens]: each token's phrase index, or NO_PHRASE. The stop marker is a separate last phrase."""


class Subgoal(NamedTuple):
    type: str
    start: int
    end: int


@dataclass(frozen=True)
class Example:
    """One episode. All per-step arrays have the same length, and a demonstration ends with the stop."""

    instruction: Instruction
    actions: IntArray
    """[steps]: the executed actions. Each is the model's input at the next step."""
    labels: IntArray
    """[steps]: the expert's actions, or NO_LABEL in an on-policy episode."""
    observations: Mapping[str, Array | Callable[[], Array]] = field(default_factory=dict)
    """Maps each observation's name to an array [steps, *shape], or to a function that loads one."""
    masks: Callable[[], Array] | None = None
    """Loads [interactions, height, width]: the foreground fractions of each interaction's mask."""
    progress: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    """Maps each monitor's name to its target at each step: from 0 to 1, or NO_LABEL."""
    phrases: IntArray | None = None
    """[steps]: the index of the phrase that each step is aligned to, or NO_LABEL."""
    head_labels: Mapping[str, IntArray] = field(default_factory=dict)
    """Maps each head's name (see `observation_schema`) to its label at each step, or NO_LABEL."""
    subgoals: tuple[Subgoal, ...] = ()
    """The spans that offline evaluation scores."""
