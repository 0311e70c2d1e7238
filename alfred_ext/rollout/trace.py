"""Per-step traces of rollouts, for failure analysis and reports."""

import math

from msgspec import Struct, structs

from alfred_ext.data.actions import INTERACTIONS
from alfred_ext.data.classes import CLASSES, parse_object_type
from alfred_ext.data.schema import TrajectoryDetails
from alfred_ext.worlds.alfred_env import Record
from alfred_ext.worlds.contract import ApiAction, Decision, Metadata
from alfred_ext.worlds.grid import CELL_METRES, iterate_poses


class AgentPose(Struct, array_like=True, frozen=True, gc=False):
    """A position in metres, and a yaw in degrees clockwise from the z axis."""

    x: float
    z: float
    yaw: int

    def compute_distance(self, other: "AgentPose") -> float:
        return math.hypot(self.x - other.x, self.z - other.z)


class Step(Struct, array_like=True, gc=False):
    action: str
    target: str
    """The class that an interaction selected or, if none, requested. For a put, the receptacle's class."""
    error: str
    """Empty if the action succeeded."""
    pose: AgentPose
    """The pose after the action."""
    phrase: int | None
    """Index into the record's `phrases`."""
    subtask_progress: float | None
    time_progress: float | None


class TracedRecord(Record):
    """The content of a file in `episodes/`."""

    trace: list[Step] | None = None
    """Includes the stop action and the last failed action. None in records of version 0.1.0."""
    phrases: tuple[str, ...] = ()


class Tracer:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._index_by_phrase: dict[str, int] = {}

    def add_step(
        self, decision: Decision, api_action: ApiAction | None, error: str, metadata: Metadata
    ) -> None:
        position, yaw = metadata["agent"]["position"], metadata["agent"]["rotation"]["y"]
        indices = self._index_by_phrase
        self._steps.append(
            Step(
                str(decision.action),
                _get_target_class(decision, api_action),
                error,
                AgentPose(round(float(position["x"]), 2), round(float(position["z"]), 2), round(yaw) % 360),
                indices.setdefault(str(decision.phrase), len(indices)) if decision.phrase else None,
                _round_progress(decision.subtask_progress),
                _round_progress(decision.time_progress),
            )
        )

    def attach_trace(self, record: Record) -> TracedRecord:
        return TracedRecord(**structs.asdict(record), trace=self._steps, phrases=tuple(self._index_by_phrase))


def compute_expert_path(details: TrajectoryDetails) -> list[AgentPose]:
    """Return the expert's pose before each action and after the last one, by dead reckoning."""
    start = {"horizon": 0, **details.scene.init_action}
    actions = [action.discrete_action.action for action in details.plan.low_actions] if details.plan else []
    return [
        AgentPose(x * CELL_METRES, z * CELL_METRES, 90 * heading)
        for (x, z, heading), _ in iterate_poses(start, actions)
    ]


def _get_target_class(decision: Decision, api_action: ApiAction | None) -> str:
    if decision.action not in INTERACTIONS:
        return ""
    if api_action:
        return parse_object_type(api_action.get("receptacleObjectId") or api_action["objectId"])
    requested_class = decision.target_class or 0
    return str(requested_class) if isinstance(requested_class, str) else CLASSES[requested_class]


def _round_progress(progress: float | None) -> float | None:
    return None if progress is None else round(float(progress), 2)
