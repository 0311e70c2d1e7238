import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.worlds.grid import Pose
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.geometry import compute_bounds
from alfred_ext.worlds.replica.objects import format_object_id
from alfred_ext.worlds.replica.room_file import RoomFile, write_rooms
from alfred_ext.worlds.replica.room_geometry import BUNDLED_ROOMS, load_boxes
from alfred_ext.worlds.simulation import Simulation
from tests.worlds.replica.scenes import (
    EYE_HEIGHT,
    compute_pixel_rays,
    create_room,
    create_scene,
    create_world,
)

ROOM_FILE = Path("rooms.json.xz")
FORMAT_1_FILE = Path(__file__).parents[2] / "stored/1/rooms.json.gz"


def test_room_file_round_trip_preserves_frames():
    write_rooms(ROOM_FILE, {1: create_room()}, include_meshes=False)
    scene = create_scene(("Apple", 0.2, 0.8, 0.8), cell=(2, -4))
    frames = [Simulation(create_world(room), scene).frame for room in (create_room(), RoomFile(ROOM_FILE)[1])]
    assert (frames[0] == frames[1]).all()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"text",
        BUNDLED_ROOMS.read_bytes()[:999],
        FORMAT_1_FILE.read_bytes()[:999],
        lzma.compress(b"[]"),
        lzma.compress(b'{"format": 3}'),
    ],
    ids=["empty", "not compressed", "truncated", "truncated format 1", "other JSON", "newer"],
)
def test_invalid_room_file_error_names_the_file(content):
    ROOM_FILE.write_bytes(content)
    with pytest.raises(UserError, match=r"rooms\.json\.xz"):
        RoomFile(ROOM_FILE)


def test_format_1_file_loads_all_furniture_and_models():
    stored_room = json.loads(gzip.decompress(FORMAT_1_FILE.read_bytes()))["rooms"]["7"]
    world = Replica(load_boxes(FORMAT_1_FILE))
    world.reset("FloorPlan7")
    assert [entity.id for entity in world.objects] == [entry["id"] for entry in stored_room["pieces"]]
    assert world.room.walkable == set(map(tuple, stored_room["walkable"]))
    for name, model in stored_room["models"].items():
        if "|" not in name:
            parts, bounds = (
                np.array(model["parts"]),
                compute_bounds(world.room.item_models[name].bounding_box[None]),
            )
            assert np.ravel(bounds) == pytest.approx([*parts[:, :3].min(0), *parts[:, 3:6].max(0)])
    assert len(world.room.find_item_model("Apple").slices) == 8
    pose = Pose(*min(world.room.walkable), 1)
    assert len(np.unique(world.create_view(pose, 30).render_semantics(50)[0])) > 1


def test_bundled_file_is_complete_and_under_2_mb():
    rooms = load_boxes(BUNDLED_ROOMS).rooms
    assert BUNDLED_ROOMS.stat().st_size < 2e6
    assert list(rooms) == [
        first_room_number + index for first_room_number in (1, 201, 301, 401) for index in range(30)
    ]
    assert all(room.furniture and room.walkable and room.items for room in rooms.values())
    assert not any(len(room.structure.draws) for room in rooms.values())


def test_object_id_format_matches_unity():
    assert format_object_id("Mug", np.array([-0.001, 1.005, -2.345])) == "Mug|00.00|+01.01|-02.35"


@pytest.mark.parametrize("number", [1, 201, 301, 401])
def test_depth_image_shows_the_obstacle_of_a_blocked_move(number):
    world, distances = Replica(), []
    world.reset(f"FloorPlan{number}")
    for pose in (Pose(*cell, heading) for cell in world.room.walkable for heading in range(4)):
        if not world.is_free(pose.ahead):
            depth = world.create_view(pose, 60).render_semantics(100)[1]
            points = (pose.x / 4, EYE_HEIGHT, pose.z / 4) + depth[..., None] * compute_pixel_rays(
                90 * pose.heading, 60, 100
            )
            distances.append(
                abs(points[points[..., 1] > 0.07][:, ::2] - np.divide(pose.ahead, 4)).max(1).min()
            )
    assert np.mean(np.less(distances, 0.2)) > 0.98
