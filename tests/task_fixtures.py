"""Synthetic tasks in one of the replica's rooms: carry an item from one surface to another."""

import json
import random
from collections import deque
from copy import deepcopy

import numpy as np
import pytest

from alfred_ext import read_corpus
from alfred_ext.data.masks import encode_mask
from alfred_ext.data.schema import Scene
from alfred_ext.worlds.grid import Pose
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.simulation import Simulation

ROOM_NUMBER = 7
ITEMS = ("Apple", "Mug", "Tomato")
SURFACES = {"DiningTable": "table", "CounterTop": "counter"}


def _iterate_moves(pose):
    x, z, heading = pose
    yield "MoveAhead_25", Pose(*pose.ahead, heading)
    yield "RotateLeft_90", Pose(x, z, (heading - 1) % 4)
    yield "RotateRight_90", Pose(x, z, (heading + 1) % 4)


def _is_successful_from(world, pose, api_action):
    world_copy = deepcopy(world)
    world_copy.pose = pose
    world_copy.step({"action": "Pass"})
    return world_copy.step(api_action).metadata["lastActionSuccess"]


def _find_route(world, target, api_action):
    """Search breadth first for a pose from which `target` is clearly visible and `api_action` succeeds."""
    queue, visited_poses, instance = deque([(world.pose, [])]), {world.pose}, world.get_instance_index(target)
    while True:
        pose, route = queue.popleft()
        view = world.create_view(pose, world.horizon)
        instances, depth = view.render_instances(50)
        if ((instances == instance) & (depth < 1.4))[5:45, 10:40].sum() > 3 and _is_successful_from(
            world, pose, api_action
        ):
            return route
        for action, successor in _iterate_moves(pose):
            if successor not in visited_poses and world.is_free(successor[:2]):
                visited_poses.add(successor)
                queue.append((successor, [*route, action]))


def create_task(seed):
    """Return the content of a traj_data.json."""
    rng, world = random.Random(seed), Replica()
    world.reset(f"FloorPlan{ROOM_NUMBER}")
    item, (source, destination) = ITEMS[seed % 3], rng.sample(sorted(SURFACES), 2)
    source_surface, destination_surface = (
        next(room_object for room_object in world.objects if room_object.type == name)
        for name in (source, destination)
    )
    box, poses = source_surface.shape.receptacle_boxes[0], []
    for name, offset in zip(ITEMS, rng.sample([-0.4, 0, 0.4], 3), strict=True):
        bounds = world.room.find_item_model(name).bounding_box
        origin = (box @ (0, -1, offset, 1))[:3]
        origin[1] += abs(bounds[1, :3]).sum() - bounds[1, 3]
        position = dict(zip("xyz", origin.tolist(), strict=True))
        poses.append({"objectName": f"{name}_1", "position": position, "rotation": dict.fromkeys("xyz", 0)})
    x, z = np.array(rng.choice(sorted(world.room.walkable))) / 4
    teleport = {"action": "TeleportFull", "x": x, "y": 0.9, "z": z, "rotation": 90, "horizon": 30}
    scene = {"floor_plan": f"FloorPlan{ROOM_NUMBER}", "scene_num": ROOM_NUMBER, "init_action": teleport}
    scene |= {"object_poses": poses, "object_toggles": [], "dirty_and_empty": False}
    simulation, low_actions = Simulation(world, Scene(**scene)), []

    def record_action(action, high_idx, **object_ids):
        api_action, args = {"action": action.partition("_")[0], **object_ids}, {}
        if object_ids:
            instance = world.get_instance_index(world.find_object(list(object_ids.values())[-1]))
            args["mask"] = encode_mask(simulation.event.render_instances()[0] == instance)
        assert simulation.replay(api_action).success
        low_actions.append(
            {
                "api_action": api_action,
                "discrete_action": {"action": action, "args": args},
                "high_idx": high_idx,
            }
        )

    scene_object = next(room_object for room_object in world.objects if room_object.type == item)
    record_action("LookDown_15", 0)
    for action in _find_route(world, scene_object, {"action": "PickupObject", "objectId": scene_object.id}):
        record_action(action, 0)
    record_action("PickupObject", 1, objectId=scene_object.id)
    put_ids = {"objectId": scene_object.id, "receptacleObjectId": destination_surface.id}
    for action in _find_route(
        world, world.find_object(destination_surface.id), {"action": "PutObject", **put_ids}
    ):
        record_action(action, 2)
    record_action("PutObject", 3, **put_ids)
    source_noun, destination_noun, noun = SURFACES[source], SURFACES[destination], item.lower()
    steps = [
        f"Walk to the {source_noun}.",
        f"Pick up the {noun}.",
        f"Go to the {destination_noun}.",
        f"Put it on the {destination_noun}.",
    ]
    subgoals = ("GotoLocation", "PickupObject", "GotoLocation", "PutObject")
    targets = {"object_target": item, "parent_target": destination, "object_sliced": False}
    return {
        "task_id": f"trial_{seed}",
        "task_type": "pick_and_place_simple",
        "scene": scene,
        "pddl_params": targets | {"mrecep_target": "", "toggle_target": ""},
        "plan": {
            "low_actions": low_actions,
            "high_pddl": [
                {"discrete_action": {"action": name}, "planner_action": {"action": name}} for name in subgoals
            ],
        },
        "turk_annotations": {
            "anns": [{"task_desc": f"Put the {noun} on the {destination_noun}.", "high_descs": steps}]
        },
    }


@pytest.fixture(scope="session")
def task_data(tmp_path_factory):
    """A data directory with JSON files only. Tests must not modify it."""
    root = tmp_path_factory.mktemp("tasks")
    for seed in range(30):
        directory = root / ("train" if seed < 24 else "valid_seen") / "task" / f"trial_{seed}"
        directory.mkdir(parents=True)
        (directory / "traj_data.json").write_text(json.dumps(create_task(seed)))
    return root


@pytest.fixture(scope="session")
def task_trajectories(task_data):
    return read_corpus(task_data).trajectories["train"]
