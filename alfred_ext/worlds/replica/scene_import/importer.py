"""Import a checkout of AI2-THOR's Unity project into the scene cache."""

from pathlib import Path

from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path
from alfred_ext.worlds.layouts import find_layouts
from alfred_ext.worlds.replica.renderer.meshes import pack_meshes
from alfred_ext.worlds.replica.rooms import Placement, Room
from alfred_ext.worlds.replica.scene_cache import check_replaceable, write_scene_cache
from alfred_ext.worlds.replica.scene_import.assets import AssetLibrary
from alfred_ext.worlds.replica.scene_import.model_fitter import fit_models
from alfred_ext.worlds.replica.scene_import.project import UnityProject, load_manifest
from alfred_ext.worlds.replica.scene_import.room_builder import build_room, collect_inactive_items
from alfred_ext.worlds.replica.scene_import.room_metadata import read_room_metadata
from alfred_ext.worlds.replica.scene_import.slices import SliceBuilder
from alfred_ext.worlds.settings import get_scene_directory


def import_scenes(
    assets: PathLike, data: PathLike, layouts: PathLike | None = None, *, overwrite: bool = False
) -> dict[int, Room]:
    """Import every room whose scene file is in `assets`, replace the scene cache, and return the rooms.

    A cache that has any other room is replaced only with `overwrite`.
    """
    project = UnityProject(Path(assets), load_manifest())
    return import_project(project, Path(data), to_optional_path(layouts), overwrite)


def import_project(
    project: UnityProject, data: Path, layouts: Path | None, overwrite: bool = False
) -> dict[int, Room]:
    scenes = {
        room_number: path
        for room_number, path in sorted(project.scene_paths.items())
        if (project.root / path).exists()
    }
    if not scenes:
        raise UserError(
            f"{project.root}: no unity/Assets/Scenes/FloorPlan*_physics.unity. "
            "Pass --assets with the output directory of `alfred-ext download --scenes`"
        )
    check_replaceable(get_scene_directory(), scenes.keys(), overwrite)
    if not any(data.glob("train/*/*/traj_data.json")):
        raise UserError(
            f"{data / 'train'}: no */*/traj_data.json, from which the import reads ALFRED's object ids. "
            "Pass --data with ALFRED's directory from `alfred-ext download`, such as data/json_2.1.0"
        )
    layout_directory = find_layouts(data, layouts, required=True)
    assert layout_directory
    metadata = read_room_metadata(data, layout_directory, list(scenes))
    library = AssetLibrary(project)
    slice_builder, rooms = SliceBuilder(library), {}
    inactive_items: dict[object, Placement] = {}
    with show_progress("Importing rooms", len(scenes)) as advance:
        for room_number, path in scenes.items():
            graph = project.load_graph(path)
            rooms[room_number] = build_room(graph, metadata[room_number], library, slice_builder)
            collect_inactive_items(graph, library, inactive_items)
            advance(1)
    meshes = pack_meshes(library.meshes)
    fit_models(rooms, metadata, inactive_items.values(), meshes)
    write_scene_cache(get_scene_directory(), rooms, meshes, library.pack_materials())
    return rooms
