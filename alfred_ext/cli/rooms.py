"""`alfred-ext rooms`."""

from pathlib import Path
from typing import TYPE_CHECKING

from alfred_ext.cli.options import DataOptions
from alfred_ext.core.errors import UserError
from alfred_ext.worlds.settings import RoomGeometryName

if TYPE_CHECKING:
    from alfred_ext.data.trajectory import Trajectory


class Command(DataOptions, kw_only=True):
    """Import AI2-THOR's scenes for the replica's mesh geometry, or score its rooms on ALFRED's masks."""

    assets: Path | None = None
    """Output directory of `download --scenes`. Every room whose scene file it contains is imported."""
    layouts: Path | None = None
    """Directory of ALFRED's floor layouts, for --assets. Default: layouts/ in or beside the data."""
    check_on: str | None = None
    """Split whose recorded masks are compared with the rendered rooms."""
    room_geometry: RoomGeometryName | None = None
    """The geometry that --check-on scores. Default: mesh if scenes are imported, else box."""
    boxes: Path | None = None
    """File to write the imported rooms' boxes to, in the format of the bundled rooms.json.xz."""
    overwrite: bool = False
    """Replace a scene cache that has rooms which --assets lacks, and an existing --boxes file."""


def run(options: Command) -> None:
    _check_options(options)
    # Read first, so that an invalid --check-on is reported before the import.
    trajectories = _read_trajectories(options, options.check_on) if options.check_on else []
    if options.assets:
        _import_rooms(options, options.assets)
    if options.boxes:
        _write_boxes(options.boxes)
    if options.check_on:
        _show_agreement(options, trajectories)


def _check_options(options: Command) -> None:
    if not (options.assets or options.check_on or options.boxes):
        raise UserError(
            "expected at least one of --assets (the output directory of `alfred-ext download --scenes`), "
            "--check-on (a split to score the rooms on) and --boxes (an output file)"
        )
    if options.room_geometry and not options.check_on:
        raise UserError(f"--room-geometry {options.room_geometry} needs --check-on")
    if options.layouts and not options.assets:
        raise UserError(f"--layouts {options.layouts} needs --assets")
    if options.boxes and options.boxes.exists() and not options.overwrite:
        raise UserError(f"--boxes {options.boxes} exists. Pass --overwrite to replace it")


def _require_data(options: Command) -> Path:
    from alfred_ext.data.sample_marker import is_sample

    if (data_directory := options.get_data_argument()) is None or is_sample(data_directory):
        reason = f"{data_directory} is a sample" if data_directory else "--data is missing"
        raise UserError(f"{reason}. Pass --data with ALFRED's directory from `alfred-ext download`")
    return data_directory


def _read_trajectories(options: Command, split: str) -> "list[Trajectory]":
    from alfred_ext.data.corpus import read_corpus

    episodes = read_corpus(_require_data(options), options.splits, [split]).require_episodes(split)
    if not any(episode.trajectory.actions for episode in episodes):
        raise UserError(f"--check-on {split}: that split has no demonstrations, so it has no masks")
    return list(dict.fromkeys(episode.trajectory for episode in episodes))


def _import_rooms(options: Command, assets: Path) -> None:
    from boltons.strutils import format_int_list

    from alfred_ext.core.console import log_message
    from alfred_ext.worlds.replica.scene_import.importer import import_scenes
    from alfred_ext.worlds.replica.scene_import.project import UnityProject, load_manifest
    from alfred_ext.worlds.settings import get_scene_directory

    data_directory = _require_data(options)
    rooms = import_scenes(assets, data_directory, options.layouts, overwrite=options.overwrite)
    scene_paths = UnityProject(assets, load_manifest()).scene_paths
    log_message(f"Imported {len(rooms)} of {len(scene_paths)} rooms into {get_scene_directory()}.")
    if missing_rooms := scene_paths.keys() - rooms.keys():
        log_message(
            f"{assets} has no scene file for rooms {format_int_list(list(missing_rooms), delim_space=True)}. "
            "They need --room-geometry box, or `alfred-ext download --scenes` and another import."
        )
    if not (data_directory / "valid_unseen").is_dir():
        log_message(
            f"{data_directory} has no valid_unseen/, "
            "so that split's rooms lack the object ids that only it names."
        )
    log_message(
        "The replica now defaults to --room-geometry mesh, except for a sample or an agent trained on boxes."
    )


def _write_boxes(path: Path) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.worlds.replica.room_file import write_rooms
    from alfred_ext.worlds.replica.room_geometry import load_geometry

    rooms = load_geometry("mesh").rooms
    write_rooms(path, rooms, include_meshes=False)
    log_message(f"Wrote the boxes of {len(rooms)} rooms to {path}.")


def _show_agreement(options: Command, trajectories: "list[Trajectory]") -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.data.trajectory import read_scene_number
    from alfred_ext.worlds.factory import select_room_geometry
    from alfred_ext.worlds.replica import Replica
    from alfred_ext.worlds.replica.mask_agreement import summarize_agreement
    from alfred_ext.worlds.settings import REPLICAS

    geometry = select_room_geometry(options.room_geometry)
    world, caveats = Replica(geometry), list(REPLICAS[geometry].caveats)
    rooms = world.geometry.rooms
    scored_trajectories = [
        trajectory for trajectory in trajectories if read_scene_number(trajectory.path) in rooms
    ]
    if not scored_trajectories:
        raise UserError(f"--check-on {options.check_on}: the {geometry} geometry has none of its rooms")
    if skipped_count := len(trajectories) - len(scored_trajectories):
        caveats.append(f"{skipped_count:,} demonstrations skipped, whose rooms this geometry lacks")
    log_message(f"Replaying {len(scored_trajectories):,} demonstrations with --room-geometry {geometry}.")
    summary = summarize_agreement(world, scored_trajectories)
    rows = [
        ("Recorded masks", summary.mask_count),
        ("Masks that select their object (%)", summary.selection_percent),
        ("Mean IoU, furniture", f"{summary.furniture_iou:.3f}"),
        ("Mean IoU, movable objects", f"{summary.movable_iou:.3f}"),
    ]
    show_table(
        f"{len(scored_trajectories):,} demonstrations of {options.check_on}",
        ("Measure", "Value"),
        rows,
        caveats,
    )
