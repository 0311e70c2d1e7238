"""ALFRED's rules, through `Simulation` in a synthetic room of the replica."""

import numpy as np
import pytest
from msgspec.structs import replace

from alfred_ext.data.schema import TaskTargets
from alfred_ext.worlds import goals
from alfred_ext.worlds.goals import Goal
from alfred_ext.worlds.grid import CELL_METRES, Pose
from alfred_ext.worlds.layouts import Layout
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.geometry import create_matrix
from alfred_ext.worlds.replica.objects import format_object_id
from alfred_ext.worlds.replica.room_geometry import RoomGeometry
from alfred_ext.worlds.replica.rooms import ON, OPEN, Model, Placement
from alfred_ext.worlds.simulation import ObjectStates, Simulation
from tests.worlds.replica.scenes import create_model, create_room, create_scene, create_shape

FURNITURE_TYPES = ("Desk", "Sofa", "Cabinet", "Fridge", "Microwave", "SinkBasin", "FloorLamp")
CELL_X = {name: 12 * index for index, name in enumerate(FURNITURE_TYPES, 1)}
"""Each furniture type's x cell. The spacing leaves only the object ahead of the agent within reach."""
TABLE_BOX, TOP_BOX = ((-0.4, 0.4), (0, 0.8), (-0.2, 0.2)), ((-0.3, 0.3), (0.8, 1.1), (-0.18, 0.18))


def compute_position(furniture_type, x=0, y=0.8, z=0):
    return CELL_X[furniture_type] * CELL_METRES + x, y, 0.75 + z


def create_appliance(*states):
    """Create a table with a cover, which moves behind it when open."""
    covers = {0: TOP_BOX, ON: TOP_BOX, OPEN: ((-0.3, 0.3), (0.8, 1.1), (0.3, 0.35))}
    shapes = {state: create_shape([TABLE_BOX, covers[state]], [TOP_BOX]) for state in (0, *states)}
    return Model(shapes, shapes[0].colliders[0], is_receptacle=True)


def create_geometry():
    thin_obstacle = create_shape([((0.32, 0.38), (0, 1), (-0.03, 0.03))])
    toggleable_model = Model({0: thin_obstacle, ON: thin_obstacle}, thin_obstacle.colliders[0])
    models = {
        "Desk": create_model(TABLE_BOX, ((-0.1, 0.1), (0.8, 0.9), (-0.05, 0.05))),  # Two apples fill it.
        **dict.fromkeys(("Sofa", "SinkBasin"), create_model(TABLE_BOX, TOP_BOX)),
        **dict.fromkeys(("Cabinet", "Fridge"), create_appliance(OPEN)),
        "Microwave": create_appliance(OPEN, ON),
        **dict.fromkeys(("FloorLamp", "Faucet"), toggleable_model),
    }
    furniture = []
    for name, model in models.items():
        position = np.array(compute_position("SinkBasin" if name == "Faucet" else name, y=0))
        furniture.append(Placement(format_object_id(name, position), model, create_matrix(position)))
    walkable = frozenset((0, z) for z in range(4))
    return RoomGeometry({1: replace(create_room(), furniture=furniture, walkable=walkable)})


class ScriptedReplica(Replica):
    """A replica that takes targets by object type and records the API actions that it receives."""

    def __init__(self):
        super().__init__(create_geometry())
        self.sent_actions = []
        items = [("Apple", *compute_position("Desk", x)) for x in (-0.05, 0.05)]
        items += [("Knife", *compute_position("Sofa", 0.25)), ("Bowl", *compute_position("Cabinet"))]
        toggles = [{"objectType": "FloorLamp", "isOn": False}]
        scene = replace(create_scene(*items, horizon=45), object_toggles=toggles, dirty_and_empty=True)
        self.simulation = Simulation(self, scene)

    def step(self, action):
        self.sent_actions.append(action)
        return super().step(action)

    def teleport_to(self, furniture, z=0, horizon=45):
        self.pose, self.horizon = Pose(CELL_X[furniture], z, 0), horizon
        self.simulation.replay({"action": "Pass"})

    def apply_interaction(self, action, object_type):
        instances, _ = self.simulation.event.render_instances()
        targets = [item for item in self.objects if item.type == object_type and item is not self.held]
        masks = [instances == self.get_instance_index(target) for target in targets]
        return self.simulation.act(action, next((mask for mask in masks if mask.any()), masks[0]))

    def run_script(self, text):
        """Run a script such as `Desk: Pickup Apple; Fridge: Open Fridge, Put Fridge`."""
        for script_segment in text.split("; "):
            furniture, actions = script_segment.split(": ")
            self.teleport_to(furniture)
            for verb, target in map(str.split, actions.split(", ")):
                outcome = self.apply_interaction(
                    f"ToggleObject{verb}" if verb in ("On", "Off") else f"{verb}Object", target
                )
        return outcome

    def count_met_conditions(self, task_type, item="Apple", parent="Sofa", sliced=False):
        goal = Goal(task_type, TaskTargets(item, parent, "Bowl", "FloorLamp", sliced))
        return goal.count_met_conditions(
            self.simulation.metadata, self.simulation.object_states
        ), goal.num_conditions


def test_scene_is_restored_in_the_official_order():
    assert [action["action"] for action in ScriptedReplica().sent_actions] == [
        *("Initialize", "Initialize", "SetObjectToggles", "SetStateOfAllObjects", "SetStateOfAllObjects"),
        *("SetObjectPoses", "TeleportFull"),
    ]


def test_moves_are_blocked_by_walls_and_looks_are_teleports():
    world = ScriptedReplica()
    assert [world.simulation.act("MoveAhead_25").success for _ in range(4)] == [True, True, True, False]
    assert world.simulation.act("LookDown_15").api_action == {"action": "LookDown", "forceAction": True}
    assert (
        world.sent_actions[-1]["action"],
        world.sent_actions[-1]["z"],
        world.sent_actions[-1]["horizon"],
    ) == ("TeleportFull", 0.75, 60)
    assert [world.simulation.act("LookDown_15").success for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("script", "error", "is_stored"),
    [
        ("Desk: Put Desk", "nothing is held", False),
        ("Desk: Slice Apple", "no knife", False),
        ("Cabinet: Pickup Bowl", "selects no object", False),
        ("Desk: Pickup Desk", "cannot be picked up", True),
        ("Desk: Pickup Apple, Pickup Apple", "hand is full", True),
        ("Desk: Pickup Apple; Fridge: Put Fridge", "closed", True),
        ("Cabinet: Open Cabinet, Pickup Bowl; Desk: Put Desk", "no room", True),
        ("Microwave: Open Microwave, On Microwave", "is open", True),
    ],
)
def test_failed_action_has_an_error_and_is_stored_only_if_sent(script, error, is_stored):
    outcome = ScriptedReplica().run_script(script)
    assert not outcome.success
    assert error in outcome.error
    assert (outcome.api_action is not None) == is_stored


def test_visible_but_distant_object_is_out_of_reach():
    world = ScriptedReplica()
    world.teleport_to("Desk", z=-5, horizon=15)
    assert "out of reach" in world.apply_interaction("PickupObject", "Apple").error


def test_faucet_toggle_sends_pass_and_clean_object():
    world = ScriptedReplica()
    assert world.run_script("Desk: Pickup Apple; SinkBasin: Put SinkBasin, On Faucet").success
    assert [action["action"] for action in world.sent_actions[-3:]] == [
        "ToggleObjectOn",
        "Pass",
        "CleanObject",
    ]
    assert world.simulation.object_states == ObjectStates(clean={world.sent_actions[-1]["objectId"]})


HEAT_SCRIPT = "Desk: Pickup Apple; Microwave: Open Microwave, Put Microwave, Close Microwave, On Microwave"
COOL_SCRIPT = "Desk: Pickup Apple; Fridge: Open Fridge, Put Fridge"
FILL_BOWL_SCRIPT = "Desk: Pickup Apple; Cabinet: Open Cabinet, Put Bowl"


@pytest.mark.parametrize(
    ("script", "task_type", "options", "expected"),
    [
        ("Desk: Pickup Apple", goals.SIMPLE_TASK, {}, (0, 1)),
        ("Desk: Pickup Apple; Sofa: Put Sofa", goals.SIMPLE_TASK, {}, (1, 1)),
        ("Desk: Pickup Apple; Sofa: Put Sofa", goals.SIMPLE_TASK, {"sliced": True}, (0, 2)),
        ("Sofa: Pickup Knife; Desk: Slice Apple", goals.SIMPLE_TASK, {"sliced": True}, (1, 2)),
        ("Sofa: Pickup Knife; Desk: Slice Apple", goals.TWO_OBJECT_TASK, {"parent": "Desk"}, (2, 2)),
        ("Desk: Pickup Apple; Sofa: Put Sofa", goals.TWO_OBJECT_TASK, {}, (1, 2)),
        ("Desk: Pickup Apple; Sofa: Put Sofa", goals.TWO_OBJECT_TASK, {"parent": "Bathtub"}, (0, 2)),
        ("Desk: Pickup Apple; FloorLamp: On FloorLamp", goals.LOOK_TASK, {}, (2, 2)),
        ("FloorLamp: On FloorLamp; Desk: Pickup Apple", goals.LOOK_TASK, {}, (1, 2)),
        (HEAT_SCRIPT, goals.HEAT_TASK, {}, (1, 3)),
        (HEAT_SCRIPT, goals.COOL_TASK, {}, (0, 3)),
        (HEAT_SCRIPT + "; Desk: Pickup Apple; Sofa: Put Sofa", goals.HEAT_TASK, {}, (2, 3)),
        (COOL_SCRIPT, goals.COOL_TASK, {"parent": "Fridge"}, (1, 3)),
        (COOL_SCRIPT + ", Close Fridge", goals.COOL_TASK, {"parent": "Fridge"}, (3, 3)),
        (FILL_BOWL_SCRIPT, goals.MOVABLE_RECEPTACLE_TASK, {}, (1, 3)),
        (FILL_BOWL_SCRIPT + ", Pickup Bowl; Sofa: Put Sofa", goals.MOVABLE_RECEPTACLE_TASK, {}, (3, 3)),
    ],
)
def test_goal_conditions(script, task_type, options, expected):
    world = ScriptedReplica()
    assert world.run_script(script).success
    assert world.count_met_conditions(task_type, **options) == expected


def test_distance_counts_turns_moves_and_looks_within_the_layout(tmp_path):
    np.save("corridor.npy", np.array([(0, 0), (0, 1), (0, 2), (1, 2)]) / 4)
    layout = Layout(tmp_path / "corridor.npy")
    assert layout.measure_distance(((0, 0, 0), 30), ((1, 2, 1), 60)) == 2 + 1 + 1 + 2
    assert layout.measure_distance(((0, 0, 0), 30), ((0, 9, 0), 30)) == 2
