import copy
import pickle

import numpy as np
import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.sensors import resize_nearest
from alfred_ext.worlds.simulation import Simulation
from tests.worlds.replica.scenes import (
    EYE_HEIGHT,
    FRIDGE_ID,
    TABLE_ID,
    compute_box_depth,
    compute_pixel_rays,
    create_room,
    create_scene,
    create_shape,
    create_world,
)

APPLE, OTHER_APPLE, COLD_APPLE = ("Apple", 0.2, 0.8, 0.8), ("Apple", -0.2, 0.8, 0.8), ("Apple", 1.2, 1, 0)
BOWL, KNIFE = ("Bowl", -0.2, 0.8, 1.1), ("Knife", 0, 0.8, 1)


@pytest.fixture
def world():
    return create_world()


def run_steps(simulation, *steps):
    """Run steps such as `PickupObject Apple`, and return the last one's error. The others must succeed."""
    errors = [simulation.act(step.split()[0], None, *step.split()[1:]).error for step in steps]
    assert not any(errors[:-1]), errors
    return errors[-1]


def get_class_mask(simulation, name):
    return simulation.event.render_semantics(300)[0] == CLASS_IDS[name]


def list_entries(simulation, name):
    return [entry for entry in simulation.metadata["objects"] if entry["objectType"] == name]


def test_blocked_move_fails_and_keeps_the_position(world):
    simulation = Simulation(world, create_scene(APPLE))
    assert "in the way" in run_steps(simulation, "MoveAhead_25", "MoveAhead_25")
    assert simulation.metadata["agent"]["position"] == {"x": 0, "y": 0.9, "z": 0.25}


@pytest.mark.parametrize(("z", "is_within_reach"), [(-3, True), (-4, False)])
def test_interaction_distance_is_1_5_metres_horizontally(world, z, is_within_reach):
    simulation = Simulation(world, create_scene(("Apple", 0, 0.8, 0.77), cell=(0, z)))
    assert get_class_mask(simulation, "Apple").any()
    assert list_entries(simulation, "Apple")[0]["visible"] == is_within_reach
    assert simulation.act("PickupObject", None, "Apple").success == is_within_reach


def test_nearby_object_out_of_view_cannot_be_picked_up(world):
    simulation = Simulation(world, create_scene(APPLE, yaw=180))
    apple = list_entries(simulation, "Apple")[0]["objectId"]
    assert "out of reach" in simulation.replay({"action": "PickupObject", "objectId": apple}).error


def test_closed_door_occludes_the_contents(world):
    simulation = Simulation(world, create_scene(COLD_APPLE, yaw=90))
    assert list_entries(simulation, "Apple")[0]["parentReceptacles"] == [FRIDGE_ID]
    assert run_steps(simulation, "PickupObject Apple") == "no Apple is in view"
    assert not run_steps(simulation, "OpenObject Fridge", "PickupObject Apple")
    assert "is closed" in run_steps(simulation, "CloseObject Fridge", "PutObject Fridge")
    assert not run_steps(simulation, "OpenObject Fridge", "PutObject Fridge")
    assert get_class_mask(simulation, "Apple").any()
    assert not run_steps(simulation, "CloseObject Fridge")
    assert not get_class_mask(simulation, "Apple").any()


def test_door_collides_with_the_agent(world):
    blocking_simulation = Simulation(world, create_scene(APPLE, cell=(2, -1), yaw=90))
    assert "would hit the agent" in run_steps(blocking_simulation, "OpenObject Fridge")
    simulation = Simulation(world, create_scene(APPLE, cell=(1, -1), yaw=90))
    assert "in the way" in run_steps(simulation, "OpenObject Fridge", "MoveAhead_25")
    assert not run_steps(simulation, "CloseObject Fridge", "MoveAhead_25")


def test_full_receptacle_rejects_a_put(world):
    simulation = Simulation(world, create_scene(APPLE, OTHER_APPLE, horizon=45))
    shelf_steps = ("PickupObject Apple", "RotateLeft_90", "PutObject Shelf")
    assert not run_steps(simulation, *shelf_steps)
    assert "has no room" in run_steps(simulation, "RotateRight_90", *shelf_steps)
    assert len(list_entries(simulation, "Shelf")[0]["receptacleObjectIds"]) == 1
    assert simulation.metadata["inventoryObjects"]


def test_put_uses_the_free_grid_point_nearest_to_the_agent(world):
    """The table's grid has steps of 0.09 m in x and 0.06 m in z, from z = 0.76. An apple is 0.1 m wide."""
    simulation = Simulation(
        world, create_scene(("Apple", 0.3, 0.8, 1.1), ("Apple", -0.3, 0.8, 1.1), horizon=45)
    )
    for apple in list_entries(simulation, "Apple"):
        assert simulation.replay({"action": "PickupObject", "objectId": apple["objectId"]}).success
        assert not run_steps(simulation, "PutObject SideTable")
    first_position, second_position = (
        list(entry["position"].values()) for entry in list_entries(simulation, "Apple")
    )
    assert first_position == pytest.approx([0, 0.805, 0.82])
    apples = [entity.bounding_box[:3, 3] for entity in world.objects if entity.type == "Apple"]
    assert abs(apples[1] - apples[0]).max() >= 0.1 and second_position[2] == pytest.approx(0.82)


def test_put_requires_a_grid_point_in_view():
    room = create_room()
    room.furniture[0].model.shapes[0].visibility_points = np.array([(0.3, 1.5, 0.0)])
    simulation = Simulation(create_world(room), create_scene(APPLE))
    assert not run_steps(simulation, "PickupObject Apple", "LookUp_15", "LookUp_15")
    held_id = simulation.metadata["inventoryObjects"][0]["objectId"]
    put_action = {"action": "PutObject", "objectId": held_id, "receptacleObjectId": TABLE_ID}
    assert "has no room" in simulation.replay(put_action).error
    assert not run_steps(simulation, "LookDown_15") and simulation.replay(put_action).success


def test_visibility_requires_an_unoccluded_ray():
    room = create_room()
    room.structure = create_shape([((0.125, 0.23), (0, 1.5), (0.66, 0.68))])
    simulation = Simulation(create_world(room), create_scene(APPLE))
    assert get_class_mask(simulation, "Apple").any()
    assert "out of reach" in run_steps(simulation, "PickupObject Apple")


def test_large_item_collides_at_pickup_and_at_a_look():
    room, pillow = create_room(), ("Pillow", 0, 0.9, 1)
    room.structure = create_shape([((0.25, 0.3), (0, 1.13), (0.2, 0.5))])
    assert "would collide" in run_steps(
        Simulation(create_world(room), create_scene(pillow, horizon=60)), "PickupObject Pillow"
    )
    simulation = Simulation(create_world(room), create_scene(pillow, horizon=30))
    assert "would collide" in run_steps(simulation, "PickupObject Pillow", "LookDown_15")
    assert simulation.metadata["agent"]["cameraHorizon"] == 30


def test_copied_world_is_independent(world):
    simulation = Simulation(world, create_scene(APPLE))
    for copied_simulation in (copy.deepcopy(simulation), pickle.loads(pickle.dumps(simulation))):
        assert not run_steps(copied_simulation, "PickupObject Apple", "RotateLeft_90")
        assert not simulation.replay({"action": "Pass"}).error and not simulation.metadata["inventoryObjects"]
        assert (simulation.frame == Simulation(create_world(), create_scene(APPLE)).frame).all()


def test_movable_receptacle_moves_its_contents(world):
    simulation = Simulation(world, create_scene(APPLE, BOWL))
    steps = ("PickupObject Apple", "PutObject Bowl", "PickupObject Bowl", "RotateLeft_90", "LookDown_15")
    assert not run_steps(simulation, *steps, "LookDown_15", "PutObject Shelf")
    (apple,), (bowl,), (shelf,) = (list_entries(simulation, name) for name in ("Apple", "Bowl", "Shelf"))
    assert apple["parentReceptacles"] == [bowl["objectId"], shelf["objectId"]]
    assert (apple["position"]["x"], apple["position"]["z"]) == pytest.approx((-0.75, 0))


def test_slices_replace_the_sliced_object(world):
    simulation = Simulation(world, create_scene(APPLE, KNIFE))
    assert run_steps(simulation, "SliceObject Apple") == "no knife is held"
    original_mask = get_class_mask(simulation, "Apple")
    assert not run_steps(simulation, "PickupObject Knife", "SliceObject Apple")
    assert not get_class_mask(simulation, "Apple").any()
    assert (get_class_mask(simulation, "AppleSliced") & original_mask).any()
    assert [entry["parentReceptacles"] for entry in list_entries(simulation, "AppleSliced")] == [
        [TABLE_ID]
    ] * 8
    assert not run_steps(simulation, "PutObject SideTable", "PickupObject AppleSliced")


def test_held_item_is_fixed_in_the_lower_centre_of_the_view(world):
    simulation = Simulation(world, create_scene(APPLE))
    run_steps(simulation, "PickupObject Apple")
    held_mask = get_class_mask(simulation, "Apple")
    assert held_mask[245, 150] and not held_mask[:170].any()
    run_steps(simulation, "RotateLeft_90", "LookUp_15")
    assert (get_class_mask(simulation, "Apple") != held_mask).sum() < 10


@pytest.mark.parametrize("size", [1, 20, 100, 300, 512])
def test_images_of_any_size_match_the_reference_ray_caster(world, size):
    event = Simulation(world, create_scene(COLD_APPLE, cell=(-1, -1), horizon=45)).event
    classes, depth = event.render_semantics(size)
    with np.errstate(divide="ignore", invalid="ignore"):
        eye = np.array([-0.25, EYE_HEIGHT, -0.25])
        floor_depth = compute_box_depth(eye, compute_pixel_rays(0, 45, size), (-3, -0.1, -3), (3, 0, 3))
        expected = compute_box_depth(
            eye, compute_pixel_rays(0, 45, size), (-0.403, -0.003, 0.697), (0.403, 0.803, 1.303)
        )
    table_mask = classes == CLASS_IDS["SideTable"]
    assert table_mask.any() and (table_mask == (expected < floor_depth)).all()
    assert depth[table_mask] == pytest.approx(expected[table_mask], abs=1e-4)
    assert event.render_color(size).shape == (size, size, 3)


def test_small_image_equals_the_downsampled_full_image(world):
    event = Simulation(world, create_scene(APPLE, BOWL, KNIFE)).event
    assert (event.render_semantics(100)[0] == resize_nearest(event.render_semantics(300)[0], 100)).all()


def test_lazy_event_is_unaffected_by_later_actions(world):
    simulation = Simulation(world, create_scene(APPLE))
    first_event, apple = simulation.event, list_entries(simulation, "Apple")[0]["objectId"]
    simulation.replay({"action": "PickupObject", "objectId": apple})
    assert first_event.metadata["objects"][-1]["parentReceptacles"] == [TABLE_ID]
    assert (first_event.frame == Simulation(world, create_scene(APPLE)).frame).all()


def test_reset_clears_the_previous_episode(world):
    scene = create_scene(COLD_APPLE, KNIFE, yaw=90)
    steps = ("OpenObject Fridge", "PickupObject Apple", "RotateLeft_90", "PutObject SideTable")
    run_steps(Simulation(world, create_scene(APPLE, COLD_APPLE, BOWL, yaw=90)), *steps[:2])
    reused_simulation, new_simulation = Simulation(world, scene), Simulation(create_world(), scene)
    for step in steps:
        assert (reused_simulation.frame == new_simulation.frame).all()
        assert list(map(dict, reused_simulation.metadata["objects"])) == list(
            map(dict, new_simulation.metadata["objects"])
        )
        assert not run_steps(reused_simulation, step) and not run_steps(new_simulation, step)


def test_unknown_room_or_item_error_has_its_name(world):
    with pytest.raises(UserError, match="no FloorPlan31"):
        Simulation(Replica(), create_scene(APPLE, number=31))
    with pytest.raises(UserError, match="no model for objectName='Piano_a'"):
        Simulation(world, create_scene(("Piano", 0, 0, 0)))
