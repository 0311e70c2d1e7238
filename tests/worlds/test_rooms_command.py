"""`alfred-ext rooms`, and its errors for bad assets, data and caches."""

import errno
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from alfred_ext.worlds.replica.room_file import RoomFile
from alfred_ext.worlds.replica.room_geometry import load_geometry
from alfred_ext.worlds.settings import get_scene_directory, has_imported_scenes
from tests.external_data import copy_trials
from tests.factories import write_data

SCENE_PATH = "unity/Assets/Scenes/FloorPlan406_physics.unity"


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFRED_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def import_command(scene_assets, real_data):
    """The command that imports FloorPlan406 from links to the assets, which a test may replace."""
    shutil.copytree(scene_assets.resolve(), "assets", copy_function=os.symlink)
    for path in set(Path("assets").glob("unity/Assets/Scenes/*.unity")) - {Path("assets", SCENE_PATH)}:
        path.unlink()
    data = copy_trials(real_data, 406, train=1, valid_seen=1)
    return "rooms", "--assets", "assets", "--data", data, "--layouts", real_data / "layouts"


@pytest.fixture
def cache_copy(imported_scenes, tmp_path, monkeypatch):
    source = get_scene_directory()
    monkeypatch.setenv("ALFRED_EXT_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(source, get_scene_directory())


def replace_link(path, content):
    path.unlink()
    path.write_bytes(content)


def test_imports_scores_and_writes_boxes(cli, import_command):
    output = cli(*import_command, "--check-on", "valid_seen", "--boxes", "boxes.json.xz")
    assert f"Imported 1 of 120 rooms into {get_scene_directory()}" in output
    assert "rooms 1-30, 201-230, 301-330, 401-405, 407-430" in output
    assert "now defaults to --room-geometry mesh" in output and "mesh geometry)" in output
    assert float(re.search(r"IoU, furniture +([\d.]+)", output)[1]) > 0.7
    boxes, meshes = RoomFile(Path("boxes.json.xz"))[406].structure, load_geometry("mesh").rooms[406].structure
    assert np.array_equal(boxes.colliders, meshes.colliders) and len(meshes.draws) and not len(boxes.draws)


def test_a_cache_with_more_rooms_needs_overwrite(cli, cache_copy, import_command):
    assert "such as FloorPlan3. Pass --overwrite" in cli(*import_command, status=1)
    assert 3 in load_geometry("mesh").rooms
    cli(*import_command, "--overwrite")
    assert list(load_geometry("mesh").rooms) == [406]


def test_boxes_are_scored_without_an_import(cli, real_data):
    data = copy_trials(real_data, 406, valid_seen=2)
    output = cli("rooms", "--data", data, "--check-on", "valid_seen")
    assert "2 demonstrations of valid_seen" in output and "not AI2-THOR; box geometry" in output


def test_rooms_that_were_not_imported_are_counted(cli, cache_copy, real_data):
    command = ("rooms", "--data", copy_trials(real_data, 7, train=2), "--check-on", "train")
    assert "has none of its rooms" in cli(*command, status=1)
    copy_trials(real_data, 406, train=1)
    assert "2 demonstrations skipped" in cli(*command)
    assert "3 demonstrations of train" in cli(*command, "--room-geometry", "box")


@pytest.mark.parametrize("corrupt_content", [lambda content: content[:-100], lambda content: content[::-1]])
def test_error_names_a_corrupt_asset(cli, import_command, corrupt_content):
    path = Path("assets", SCENE_PATH)
    replace_link(path, corrupt_content(path.read_bytes()))
    assert f"{path}: the file is corrupt" in cli(*import_command, status=1)
    assert not has_imported_scenes()


def test_error_names_a_missing_asset(cli, import_command):
    for path in Path("assets").rglob("*.mat"):
        path.unlink()
    assert re.search(r"assets/unity/.*\.mat: the file is missing", cli(*import_command, status=1))


def test_error_names_missing_layouts_and_training_split(cli, import_command):
    assert "trials/layouts: no FloorPlan*-layout.npy" in cli(*import_command[:-2], status=1)
    Path("layouts").mkdir()
    shutil.copy(import_command[-1] / "FloorPlan1-layout.npy", "layouts")
    assert "layouts/FloorPlan406-layout.npy" in cli(*import_command[:-2], status=1)
    shutil.rmtree("trials/train")
    assert "trials/train: no */*/traj_data.json" in cli(*import_command, status=1)


def test_error_names_a_read_only_cache_directory(cli, import_command, tmp_path):
    (tmp_path / "cache").mkdir(0o555)
    assert f"{tmp_path / 'cache'} is read-only" in cli(*import_command, status=1)


def test_full_disk_preserves_the_previous_cache(cli, cache_copy, import_command, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np, "save", raise_disk_full)
    output = cli(*import_command, "--overwrite", status=1)
    assert str(cache_copy) in output and "No space left" in output
    assert 3 in load_geometry("mesh").rooms and not list(cache_copy.parent.glob("*.partial"))


@pytest.mark.parametrize("name", ["texels.npy", "rooms.json.xz", "scenes.json"])
def test_error_names_a_truncated_cache_file(cli, cache_copy, name):
    os.truncate(cache_copy / name, 30)
    assert str(cache_copy / name) in cli("rooms", "--boxes", "boxes.json.xz", status=1)
    assert str(cache_copy / name) in cli("doctor", "--room-geometry", "mesh", status=1)


def test_error_names_a_corrupt_array_header(cli, cache_copy):
    with (cache_copy / "texels.npy").open("r+b") as file:
        file.write(bytes(64))
    assert "texels.npy: the array's header is damaged" in cli("rooms", "--boxes", "boxes.json.xz", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data data", "at least one of --assets"),
        ("--assets data", "--data is missing"),
        ("--assets absent --data data", "absent: no unity/Assets/Scenes"),
        ("--assets data --data data --room-geometry box", "needs --check-on"),
        ("--check-on train --data data --layouts data", "needs --assets"),
        ("--check-on absent --data data", "absent"),
        ("--check-on train --data data --room-geometry mesh", "needs imported scenes"),
        ("--boxes boxes.json.xz", "needs imported scenes"),
        ("--boxes data", "Pass --overwrite"),
    ],
)
def test_invalid_options_are_rejected(cli, arguments, message):
    write_data(Path("data"), train=1, valid=0)
    assert message in cli("rooms", *arguments.split(), status=1)
