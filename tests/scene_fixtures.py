"""AI2-THOR's scenes, imported once for the tests that need meshes."""

import pytest

from alfred_ext.worlds.replica.scene_import.importer import import_project
from alfred_ext.worlds.replica.scene_import.project import UnityProject, load_manifest
from tests.external_data import require_directory

ROOM_NUMBERS = (3, 406)


@pytest.fixture(scope="session")
def scene_assets():
    """A checkout of the Unity project with at least FloorPlan3 and FloorPlan406."""
    return require_directory("AI2THOR_TEST_ASSETS", "the output directory of `alfred-ext download --scenes`")


@pytest.fixture(scope="session")
def two_room_data(real_data, tmp_path_factory):
    """The training demonstrations of FloorPlan3 and FloorPlan406, beside the floor layouts."""
    root = tmp_path_factory.mktemp("two-rooms")
    (root / "layouts").symlink_to(real_data / "layouts")
    for room_number in ROOM_NUMBERS:
        for path in (real_data / "json_2.1.0").glob(f"train/*-{room_number}/*/traj_data.json"):
            copy_path = root / "json_2.1.0" / path.relative_to(real_data / "json_2.1.0")
            copy_path.parent.mkdir(parents=True)
            copy_path.write_bytes(path.read_bytes())
    return root / "json_2.1.0"


@pytest.fixture(scope="session")
def _scene_cache(scene_assets, two_room_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scene-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALFRED_EXT_CACHE", str(directory))
        project = UnityProject(scene_assets, load_manifest())
        project.scene_paths = {room_number: project.scene_paths[room_number] for room_number in ROOM_NUMBERS}
        import_project(project, two_room_data, None)
    return directory


@pytest.fixture
def imported_scenes(_scene_cache, monkeypatch):
    """Select a cache directory with imported scenes for this test only."""
    monkeypatch.setenv("ALFRED_EXT_CACHE", str(_scene_cache))
    return _scene_cache
