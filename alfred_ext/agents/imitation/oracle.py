"""The optimal action in any state of a training episode, computed from the plan and the ground truth.

The oracle returns the next interaction. Once the agent has detected the target, it plans on the agent's
map, since an agent cannot learn a route that depends on what it has not observed.
"""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from alfred_ext.data.actions import INTERACTIONS, NAVIGATION, STOP
from alfred_ext.data.classes import CLASS_IDS, get_class_id
from alfred_ext.data.schema import TrajectoryDetails
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.navigation.class_properties import CLASS_COUNT
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.navigation.path_planner import (
    DOWN,
    NO_HINT,
    STEP_COST,
    UNREACHABLE,
    UP,
    search_routes,
    select_first_action,
)
from alfred_ext.worlds.grid import HORIZON_STEP, Pose, iterate_poses
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.event import ReplicaEvent
from alfred_ext.worlds.replica.objects import ReplicaObject
from alfred_ext.worlds.simulation import Simulation

_GUIDED_STEPS, _MAX_IDLE_STEPS = 24, 90
"""Between these idle step counts, the oracle explores for an undetected target instead of routing to it."""
_ADJACENT_DOOR_DISTANCE = 1.0


class PlannedInteraction(NamedTuple):
    """An interaction of the demonstration."""

    action: str
    object_id: str
    held_id: str | None
    pose: Pose
    horizon: int
    step: int


class OracleLabels(NamedTuple):
    action: str | None
    """None if the oracle has no route."""
    interaction: str
    """The name of the next interaction, or `STOP`."""
    target: int
    landmark: int
    """The class of the furniture that holds the target, or else the target's class."""
    step: int
    """The step of the demonstration that is most similar to this state."""


class Requirement(NamedTuple):
    """The interaction that must come next."""

    action: str
    scene_object: ReplicaObject | None
    is_exact: bool
    """Whether no other object of the same type is acceptable."""


def list_planned_interactions(details: TrajectoryDetails) -> list[PlannedInteraction]:
    actions = details.plan.low_actions if details.plan else []
    names = [action.discrete_action.action for action in actions]
    poses, interactions, held_id = iterate_poses(details.scene.init_action, names), [], None
    for step, (action, name, pose) in enumerate(zip(actions, names, poses, strict=False)):
        if name in INTERACTIONS:
            object_id = action.api_action.get("receptacleObjectId") or action.api_action["objectId"]
            interactions.append(PlannedInteraction(name, object_id, held_id, *pose, step))
            held_id = {"PickupObject": object_id, "PutObject": None}.get(name, held_id)
    return interactions


class Oracle:
    def __init__(self, world: Replica, simulation: Simulation, plan: list[PlannedInteraction]) -> None:
        self._world, self._simulation, self._plan = world, simulation, plan
        self.completed_count = 0
        self._substitutes: dict[str, ReplicaObject] = {}
        """Maps an object id of the plan to the substitute that the agent used."""
        self._last_handled: dict[str, ReplicaObject] = {}
        self._unplanned_doors: list[ReplicaObject] = []
        self._is_searching, self._step = False, 0

    @property
    def event(self) -> ReplicaEvent:
        return cast("ReplicaEvent", self._simulation.event)

    def compute_labels(self, navigator: Navigator) -> OracleLabels:
        if self.completed_count == len(self._plan):
            return OracleLabels(STOP, STOP, 0, 0, self._plan[-1].step + 1 if self._plan else 0)
        planned_interaction, requirement = self._plan[self.completed_count], self.get_requirement()
        if (scene_object := requirement.scene_object) is None:
            return OracleLabels(
                None, planned_interaction.action, get_class_id(planned_interaction.object_id), 0, self._step
            )
        target = self.get_target(scene_object)
        landmark = CLASS_IDS.get((scene_object.ancestors or [scene_object])[-1].type, 0)
        selected_object = self.get_object_at(navigator.detected.pixels[target])
        is_acceptable = self.is_acceptable(requirement.action, selected_object, requirement)
        if (
            selected_object
            and is_acceptable
            and self._world.can_interact(requirement.action, selected_object)
        ):
            self._step = max(self._step, planned_interaction.step)
            return OracleLabels(requirement.action, requirement.action, target, landmark, self._step)
        true_move, remaining_steps = self._plan_true_route(planned_interaction)
        self._step = max(
            self._step, min(planned_interaction.step - remaining_steps, planned_interaction.step - 1)
        )
        # The agent's map cannot explain why an acceptable interaction would fail, so go to the expert's pose.
        move = true_move if is_acceptable else self._select_move(navigator, target, requirement, true_move)
        return OracleLabels(
            None if move == NO_HINT else NAVIGATION[move], requirement.action, target, landmark, self._step
        )

    def is_acceptable(self, action: str, candidate: ReplicaObject | None, requirement: Requirement) -> bool:
        """Whether `action` on `candidate` satisfies `requirement`."""
        expected_object = requirement.scene_object
        if (
            candidate is None
            or expected_object is None
            or (action, candidate.type) != (requirement.action, expected_object.type)
        ):
            return False
        if candidate is expected_object:
            return True
        if requirement.is_exact and action == "OpenObject" and self._is_opening_for_contents():
            is_adjacent = np.linalg.norm(candidate.origin - expected_object.origin) < _ADJACENT_DOOR_DISTANCE
            return not candidate.is_open and bool(is_adjacent or self._is_searching)
        return not (requirement.is_exact or (candidate.is_item and candidate in self._substitutes.values()))

    def record_interaction(self, action: str, used_object: ReplicaObject, requirement: Requirement) -> None:
        """Record that `action` on `used_object` succeeded. `requirement` was computed before `action`."""
        self._last_handled[used_object.type], expected_object = used_object, requirement.scene_object
        planned_interaction = self._plan[min(self.completed_count, len(self._plan) - 1)]
        is_required = expected_object is not None and (action, used_object.type) == (
            requirement.action,
            expected_object.type,
        )
        is_planned = (action, CLASS_IDS.get(used_object.type)) == (
            planned_interaction.action,
            get_class_id(planned_interaction.object_id),
        )
        if used_object in self._unplanned_doors and action == "CloseObject":
            self._unplanned_doors.remove(used_object)
        elif is_required and is_planned and (used_object is expected_object or not requirement.is_exact):
            self._substitutes[planned_interaction.object_id] = used_object
            self.completed_count, self._step, self._is_searching = (
                self.completed_count + 1,
                planned_interaction.step + 1,
                False,
            )
        elif action == "OpenObject" and used_object is not expected_object:
            self._unplanned_doors.append(used_object)
            self._is_searching = True

    def get_target(self, scene_object: ReplicaObject) -> int:
        is_last_handled = self._last_handled.get(scene_object.type) is scene_object
        return CLASS_IDS.get(scene_object.type, 0) + CLASS_COUNT * is_last_handled

    def get_object_at(self, pixel: int) -> ReplicaObject | None:
        instance = self.event.render_instances(VIEW_SIZE)[0].item(pixel) if pixel >= 0 else 0
        return self._world.objects[instance - 1] if instance else None

    def get_requirement(self) -> Requirement:
        """Return the next interaction of the plan, or a correction that must precede it."""
        if self.completed_count == len(self._plan):
            return Requirement(STOP, None, True)
        if self._unplanned_doors:
            return Requirement("CloseObject", self._unplanned_doors[-1], True)
        planned_interaction, world = self._plan[self.completed_count], self._world
        scene_object = self._resolve_object(planned_interaction.object_id)
        expected_held = (
            self._resolve_object(planned_interaction.held_id) if planned_interaction.held_id else None
        )
        if world.held is not None and world.held is not expected_held:
            surfaces = (
                room_object
                for room_object in world.objects
                if not room_object.is_item and room_object.abilities.receptacle and not room_object.is_closed
            )
            nearest_surface = min(
                surfaces, key=lambda room_object: np.linalg.norm(room_object.origin - self.event.eye)
            )
            return Requirement("PutObject", nearest_surface, False)
        action, is_exact = (
            planned_interaction.action,
            planned_interaction.object_id in self._substitutes or self._is_opening_for_contents(),
        )
        if world.held is not expected_held:
            action, scene_object, is_exact = "PickupObject", expected_held, True
        for container in (
            [*scene_object.ancestors, *[scene_object] * (action == "PutObject")] if scene_object else ()
        ):
            if container.is_closed:
                return Requirement("OpenObject", container, True)
        return Requirement(action, scene_object, is_exact)

    def _resolve_object(self, object_id: str) -> ReplicaObject | None:
        if substitute := self._substitutes.get(object_id):
            return substitute
        unsliced_id, _, slice_name = object_id.rpartition("|")
        if "Sliced" in slice_name and unsliced_id in self._substitutes:
            object_id = f"{self._substitutes[unsliced_id].id}|{slice_name}"
        resolved_object, used_objects = self._world.find_object(object_id), self._substitutes.values()
        if (
            resolved_object and resolved_object.is_item and resolved_object in used_objects
        ):  # The agent took two items in the other order.
            unused_objects = (
                room_object
                for room_object in self._world.objects
                if room_object.type == resolved_object.type and room_object not in used_objects
            )
            return min(unused_objects, key=lambda room_object: room_object.is_hidden, default=None)
        return resolved_object

    def _is_opening_for_contents(self) -> bool:
        """Whether the next interaction opens the receptacle that contains a later target."""
        current_interaction, *next_interactions = self._plan[self.completed_count : self.completed_count + 2]
        return current_interaction.action == "OpenObject" and any(
            (planned_interaction.action, planned_interaction.object_id)
            != ("PutObject", current_interaction.object_id)
            for planned_interaction in next_interactions
        )

    def _select_move(
        self, navigator: Navigator, target: int, requirement: Requirement, true_move: int
    ) -> int:
        hint, idle_step_count = navigator.get_hint(target), navigator.idle_step_count
        is_exploring = _GUIDED_STEPS < idle_step_count < _MAX_IDLE_STEPS
        if hint != NO_HINT:
            is_ambiguous = (
                requirement.is_exact
                and target < CLASS_COUNT
                and not self._is_searching
                and self._has_duplicate(requirement)
            )
            return (
                hint
                if is_exploring or (not is_ambiguous and idle_step_count < _MAX_IDLE_STEPS)
                else true_move
            )
        is_scanning = (
            not self.completed_count and idle_step_count <= 4 and navigator.exploration_cost <= STEP_COST
        )
        if is_scanning or is_exploring or (true_move == NO_HINT and idle_step_count < _MAX_IDLE_STEPS):
            return navigator.exploration_hint
        return true_move

    def _has_duplicate(self, requirement: Requirement) -> bool:
        assert requirement.scene_object
        return (
            sum(room_object.type == requirement.scene_object.type for room_object in self._world.objects) > 1
        )

    @cached_property
    def _true_floor(self) -> tuple[np.ndarray, list[int]]:
        """The cost of each cell of the room, and the cell at index (0, 0)."""
        cells = np.array(
            [
                *self._world.room.walkable,
                self._world.pose[:2],
                *(planned_interaction.pose[:2] for planned_interaction in self._plan),
            ]
        )
        corner = cells.min(0) - 1
        costs = np.zeros(np.ptp(cells, axis=0) + 3, np.uint8)
        costs[*(cells - corner).T] = STEP_COST
        return costs, corner.tolist()

    def _plan_true_route(self, planned_interaction: PlannedInteraction) -> tuple[int, int]:
        """Return the first action of the route to the expert's pose, and the number of its actions."""
        (costs, (low_x, low_z)), (x, z, heading) = self._true_floor, self._world.pose
        route_costs, first_actions = search_routes(costs, x - low_x, z - low_z, heading)
        goal_state = (
            planned_interaction.pose.x - low_x,
            planned_interaction.pose.z - low_z,
            planned_interaction.pose.heading,
        )
        if route_costs[goal_state] == UNREACHABLE:
            return NO_HINT, 0
        look_count = (planned_interaction.horizon - self._world.horizon) // HORIZON_STEP
        look_action = DOWN if look_count > 0 else UP if look_count else NO_HINT
        move = select_first_action(first_actions[goal_state]) if first_actions[goal_state] else look_action
        return move, route_costs.item(goal_state) // STEP_COST + abs(look_count)
