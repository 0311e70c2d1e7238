"""The goal conditions of ALFRED's seven task types, evaluated on a world's metadata.

Targets match by substring of the object id, as in the official evaluator: Knife matches ButterKnife, and
Apple matches its slices.
"""

from typing import NamedTuple

from alfred_ext.core.errors import UserError
from alfred_ext.data.schema import TaskTargets, TrajectoryDetails
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.worlds.contract import Metadata
from alfred_ext.worlds.sensors import get_held_id
from alfred_ext.worlds.simulation import ObjectStates

SIMPLE_TASK = "pick_and_place_simple"
CLEAN_TASK = "pick_clean_then_place_in_recep"
HEAT_TASK = "pick_heat_then_place_in_recep"
COOL_TASK = "pick_cool_then_place_in_recep"
TWO_OBJECT_TASK = "pick_two_obj_and_place"
LOOK_TASK = "look_at_obj_in_light"
MOVABLE_RECEPTACLE_TASK = "pick_and_place_with_movable_recep"
_CONDITION_COUNTS = {
    SIMPLE_TASK: 1,
    CLEAN_TASK: 3,
    HEAT_TASK: 3,
    COOL_TASK: 3,
    TWO_OBJECT_TASK: 2,
    LOOK_TASK: 2,
    MOVABLE_RECEPTACLE_TASK: 3,
}
TASK_TYPES = tuple(_CONDITION_COUNTS)


class Goal(NamedTuple):
    task_type: str
    targets: TaskTargets
    requires_pickup: bool = False
    """If true, an item counts only once the agent has picked it up."""

    def exclude_initial_state(self, metadata: Metadata) -> "Goal":
        """Set `requires_pickup` if the goal already holds in `metadata`, the state before the first action.

        Otherwise a scene that starts with the item in a target receptacle is a success for any policy.
        """
        return self._replace(requires_pickup=self.is_satisfied(metadata, ObjectStates()))

    @property
    def num_conditions(self) -> int:
        return _CONDITION_COUNTS[self.task_type] + self._slice_count

    @property
    def _slice_count(self) -> int:
        return self.targets.object_sliced * (2 if self.task_type == TWO_OBJECT_TASK else 1)

    def is_satisfied(self, metadata: Metadata, states: ObjectStates, *, any_pose: bool = False) -> bool:
        return self.count_met_conditions(metadata, states, any_pose=any_pose) == self.num_conditions

    def count_met_conditions(
        self, metadata: Metadata, states: ObjectStates, *, any_pose: bool = False
    ) -> int:
        """Count the satisfied conditions. `any_pose` skips the only pose-dependent test, lamp visibility."""

        def find_matching_objects(name: str, flag: str) -> dict[str, Metadata]:
            return {
                entry["objectId"]: entry
                for entry in metadata["objects"]
                if name in entry["objectId"] and entry[flag]
            }

        targets = self.targets
        items = set(
            find_matching_objects(targets.object_target + "Sliced" * targets.object_sliced, "pickupable")
        )
        if self.requires_pickup:
            items &= states.picked_up
        receptacles = find_matching_objects(targets.parent_target, "receptacle")
        contents = [_get_contents(receptacle) for receptacle in receptacles.values()]
        placed_ids = set().union(*contents)

        conditions: list[object]
        if self.task_type == SIMPLE_TASK:
            conditions = [items & placed_ids]
        elif self.task_type == TWO_OBJECT_TASK:
            max_count = max((len(items & content_ids) for content_ids in contents), default=0)
            conditions = [max_count >= 1, max_count >= 2]
        elif self.task_type == LOOK_TASK:
            lamps = find_matching_objects(targets.toggle_target, "toggleable").values()
            is_lamp_on = any(lamp["isToggled"] and (any_pose or lamp["visible"]) for lamp in lamps)
            conditions = [get_held_id(metadata) in items, is_lamp_on]
        elif self.task_type == MOVABLE_RECEPTACLE_TASK:
            containers = find_matching_objects(targets.mrecep_target, "pickupable")
            filled_containers = [
                container for container in containers.values() if items & _get_contents(container)
            ]
            is_delivered = any(
                receptacles.keys() & set(container["parentReceptacles"] or ())
                for container in filled_containers
            )
            conditions = [filled_containers, containers.keys() & placed_ids, is_delivered]
        else:
            state_ids = {CLEAN_TASK: states.clean, HEAT_TASK: states.hot, COOL_TASK: states.cold}[
                self.task_type
            ]
            conditions = [items & placed_ids, items & state_ids, items & placed_ids & state_ids]
        return sum(map(bool, conditions)) + min(len(items), self._slice_count)


def create_goal(trajectory: Trajectory, details: TrajectoryDetails) -> Goal:
    if details.pddl_params is None:
        raise UserError(f"{trajectory.path}: pddl_params is missing, so the goal is undefined")
    if trajectory.task_type not in TASK_TYPES:
        raise UserError(
            f"{trajectory.path}: task_type is {trajectory.task_type!r}, expected one of {TASK_TYPES}"
        )
    return Goal(trajectory.task_type, details.pddl_params)


def _get_contents(receptacle: Metadata) -> set[str]:
    return set(receptacle["receptacleObjectIds"] or ())
