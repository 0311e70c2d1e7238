"""The interfaces between a rollout, a simulator and a policy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, Required, TypedDict, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.schema import Annotation

ApiAction = dict[str, Any]
"""An action of the AI2-THOR API, such as `{"action": "PickupObject", "objectId": ...}`."""
Metadata = Mapping[str, Any]
"""A world may compute `objects`, and each object's `visible`, lazily."""
Color = tuple[int, int, int]
T = TypeVar("T")

MAX_ATTEMPTS = 3


class WorldError(Exception):
    """The simulator exited or timed out. The next `reset` restarts it."""


class EpisodeError(UserError):
    """One episode cannot run. The world remains usable for other episodes."""


def call_with_retries(function: Callable[[], T]) -> T:
    """Call `function`, retrying on `WorldError`, for at most `MAX_ATTEMPTS` attempts."""
    for _ in range(MAX_ATTEMPTS - 1):
        with suppress(WorldError):
            return function()
    return function()


class Event(Protocol):
    """The subset of AI2-THOR's event that is used. Both frames are [300, 300, 3], top row first.

    For classes and depth, an event has either `render_semantics(size) -> (classes, depth)`, shaped as in an
    `Observation`, or AI2-THOR's `depth_frame`, [300, 300] in millimetres.
    """

    @property
    def metadata(self) -> Metadata: ...

    @property
    def frame(self) -> NDArray[np.uint8]: ...

    @property
    def instance_segmentation_frame(self) -> NDArray[np.uint8]: ...

    @property
    def color_to_object_id(self) -> Mapping[Color, str]: ...


class World(Protocol):
    """A simulator with the AI2-THOR API. `alfred_ext.worlds.simulation` applies ALFRED's rules to it."""

    def reset(self, scene_name: str) -> Event: ...

    def step(self, action: ApiAction) -> Event:
        """Execute `action`. Raise `ValueError` if the API has no such action."""


@dataclass(frozen=True)
class Sensors:
    """The images that a policy observes. No others are rendered."""

    frame: bool = True
    semantic_size: int | None = None
    """The side S of `classes` and `depth`, which are the 300-pixel images sampled at pixel centres."""
    frame_size: int = FRAME_SIZE
    """The side of `frame`. The replica renders at this size, and AI2-THOR's frames are resized."""

    def __post_init__(self) -> None:
        if not 1 <= self.frame_size <= FRAME_SIZE:
            raise UserError(f"frame_size is {self.frame_size}, expected 1 to {FRAME_SIZE}")
        if self.semantic_size is not None and self.semantic_size < 1:
            raise UserError(f"semantic_size is {self.semantic_size}, expected at least 1 or None")


class Observation(TypedDict, total=False):
    previous_action: Required[str | None]
    """The action attempted last: the expert's during a subgoal's prefix, and None at first."""
    frame: NDArray[np.uint8]
    """[frame_size, frame_size, 3]."""
    classes: NDArray[np.uint8]
    """[S, S] indices into `alfred_ext.data.classes.CLASSES`, 0 for none."""
    depth: NDArray[np.float32]
    """[S, S] metres along the camera's axis."""


@dataclass(frozen=True)
class Decision:
    action: str
    """One of `alfred_ext.data.actions.ACTIONS`, or `STOP`."""
    mask: NDArray[np.bool_] | None = None
    """[300, 300]. This and `target_class` are read for interactions only."""
    target_class: str | int | None = None
    """An alternative to `mask`: a name in `CLASSES` or its index. Selects the largest such object in view."""
    phrase: str | None = None
    """This and the two progress estimates, each from 0 to 1, are used only for display."""
    subtask_progress: float | None = None
    time_progress: float | None = None


@runtime_checkable
class BatchPolicy(Protocol):
    """A policy that runs several episodes concurrently, each in a numbered slot.

    Optional attributes are `caveats`, a list of limitations to report with its scores, and `alignment`.
    """

    @property
    def sensors(self) -> Sensors: ...

    def start(self, slot: int, instruction: Annotation) -> None:
        """Start an episode in `slot`. Slot indices start at 0 and are reused."""

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[Decision]:
        """Return one decision for each of `slots`, which is any subset of the started slots."""


@dataclass(frozen=True)
class EpisodeInfo:
    """The argument of `Policy.reset`. It excludes the plan and the goal's parameters."""

    annotation: Annotation


class Policy(Protocol):
    """A policy that runs one episode at a time on RGB frames."""

    def reset(self, episode: EpisodeInfo) -> None: ...

    def act(self, frame: NDArray[np.uint8], previous_action: str | None) -> Decision: ...
