"""One training episode in the replica, with the agent's observation and the oracle's labels at each step."""

import zlib

import numpy as np

from alfred_ext.agents.imitation.oracle import Oracle, list_planned_interactions
from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import INTERACTIONS, NAVIGATION, STOP
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.navigation.action_selection import ACTION_NAMES
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.navigation.observation import SHAPES, encode_observation
from alfred_ext.perception.simulated_errors import ErrorRates, add_errors, sample_error_rates
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.objects import ReplicaObject
from alfred_ext.worlds.settings import RoomGeometryName
from alfred_ext.worlds.simulation import Simulation
from seq2seq.observation_schema import INTERACTION, LANDMARK, ORACLE_ACTION, TARGET, VIEW
from seq2seq.records import NO_LABEL, Array

_ACTION_IDS = {name: index for index, name in enumerate(ACTION_NAMES)}
STEP_TYPE = np.dtype(
    [
        *((name, np.uint8 if name == VIEW else np.int8, shape) for name, shape in SHAPES.items()),
        *((name, np.int16) for name in ("action", ORACLE_ACTION, INTERACTION, TARGET, LANDMARK, "step")),
        ("is_first", np.bool_),
    ],
    align=True,
)
"""The observation, the executed action, and the fields of `OracleLabels`."""


class OracleEpisode:
    def __init__(
        self,
        trajectory: Trajectory,
        room_geometry: RoomGeometryName = "box",
        error_rates: ErrorRates | None = None,
    ) -> None:
        """The default `error_rates` of the agent's images are random, and seeded by the demonstration."""
        details, self.world = trajectory.read_details(), Replica(room_geometry)
        try:
            self.simulation = Simulation(self.world, details.scene)
            self.plan = list_planned_interactions(details)
        except (UserError, KeyError, TypeError) as error:
            raise UserError(f"{trajectory.path}: cannot be replayed in the replica: {error}") from error
        seed = zlib.crc32(" ".join(trajectory.actions).encode())
        self._error_rates = error_rates or sample_error_rates(np.random.default_rng(seed))
        self.navigator, self.oracle = Navigator(), Oracle(self.world, self.simulation, self.plan)
        self.failure_count = 0
        self.observations: list[dict[str, Array]] = []
        self._label_rows: list[tuple[int, ...]] = []
        self._observe(None)

    def __len__(self) -> int:
        return len(self._label_rows)

    def execute_action(
        self, action: str, scene_object: ReplicaObject | None = None, target: int = 0, pixel: int = -1
    ) -> None:
        """Execute `action`. An interaction applies to `scene_object`, detected as `target` at `pixel`."""
        oracle_action, interaction, *remaining_labels = self.labels
        oracle_id = _ACTION_IDS[oracle_action] if oracle_action else NO_LABEL
        self._label_rows.append((_ACTION_IDS[action], oracle_id, _ACTION_IDS[interaction], *remaining_labels))
        if action == STOP:
            return
        if action in NAVIGATION:
            self.failure_count += not self.simulation.act(action).success
        else:
            requirement, held_object = self.oracle.get_requirement(), self.world.held
            object_ids = {"objectId": scene_object.id if scene_object else ""}
            if action == "PutObject":
                object_ids = {
                    "objectId": held_object.id if held_object else "",
                    "receptacleObjectId": object_ids["objectId"],
                }
            if self.simulation.replay({"action": action, **object_ids}).success and scene_object:
                self.oracle.record_interaction(action, scene_object, requirement)
            else:
                self.failure_count += 1
        self._observe(action, target, pixel)

    def execute_as_agent(self, action: str, target: int) -> None:
        """Execute `action`. An interaction applies to the object at the detected pixel of `target`."""
        pixel = int(self.navigator.detected.pixels[target]) if action in INTERACTIONS else -1
        self.execute_action(action, self.oracle.get_object_at(pixel), target, pixel)

    def build_recording(self) -> Array:
        """Return [steps] of `STEP_TYPE`."""
        steps = enumerate(zip(self.observations, self._label_rows, strict=False))
        return np.array(
            [(*map(arrays.get, SHAPES), *labels, not index) for index, (arrays, labels) in steps], STEP_TYPE
        )

    def _observe(self, action: str | None, target: int = 0, pixel: int = -1) -> None:
        images = add_errors(*self.oracle.event.render_semantics(VIEW_SIZE), self._error_rates)
        self.navigator.update(*images, action, target, pixel)
        self.observations.append(encode_observation(self.navigator))
        self.labels = self.oracle.compute_labels(self.navigator)


def record_demonstration(
    trajectory: Trajectory, room_geometry: RoomGeometryName = "box", error_rates: ErrorRates | None = None
) -> Array:
    """Replay the expert's actions. The navigator receives each interaction's target and pixel."""
    episode = OracleEpisode(trajectory, room_geometry, error_rates)
    world, oracle = episode.world, episode.oracle
    plan_indices = {planned_interaction.step: index for index, planned_interaction in enumerate(episode.plan)}
    for step, action in enumerate(trajectory.actions):
        if step not in plan_indices:
            episode.execute_action(action)
            continue
        target, pixel, index = 0, -1, plan_indices[step]
        if scene_object := world.find_object(episode.plan[index].object_id):
            pixels = np.flatnonzero(
                oracle.event.render_instances(VIEW_SIZE)[0] == world.get_instance_index(scene_object)
            )
            target, pixel = (
                oracle.get_target(scene_object),
                int(pixels[len(pixels) // 2]) if len(pixels) else -1,
            )
        episode.execute_action(action, scene_object, target, pixel)
        if oracle.completed_count <= index:  # The action failed in the replica. Skip it in the plan.
            oracle.completed_count = index + 1
            episode.labels = oracle.compute_labels(episode.navigator)
    episode.execute_action(STOP)
    return episode.build_recording()
