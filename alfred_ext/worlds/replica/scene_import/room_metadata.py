"""Per-room metadata from ALFRED's files, for where AI2-THOR 2.1.0 differs from the imported 1.0.1."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alfred_ext.core.file_io import read_json
from alfred_ext.data.classes import FURNITURE, parse_object_type
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.schema import TrajectoryDetails
from alfred_ext.worlds.grid import Cell, iterate_poses
from alfred_ext.worlds.layouts import get_layout_path, read_layout
from alfred_ext.worlds.replica.geometry import FloatArray, compute_camera_pose, create_matrix
from alfred_ext.worlds.replica.objects import format_object_id, parse_object_position, read_item_pose

_ID_SPLITS = ("train", "valid_unseen")
"""The splits that supply object ids. Only the plans of valid_unseen name its rooms' faucets and lamps."""
_MASK_SPLIT = "train"
_MASKS_PER_MODEL = 6
TOPPLING_TYPES = ("Knife",)
"""Item types that start on an edge along their x axis. Fitting their two resting poses needs more masks."""


class RecordedMask(NamedTuple):
    """A recorded mask of a faucet, or of an item at its initial pose."""

    camera: FloatArray
    pose: FloatArray
    open_ids: frozenset[str]
    runs: list[tuple[int, int]]


@dataclass
class RoomMetadata:
    cells: set[Cell]
    """The cells that are known to be walkable."""
    types: set[str]
    furniture_ids: set[str]
    masks: dict[str, list[RecordedMask]] = field(default_factory=lambda: defaultdict(list))
    """The recorded masks, by an item's `objectName` or a faucet's id."""


def read_room_metadata(data: Path, layouts: Path, room_numbers: list[int]) -> dict[int, RoomMetadata]:
    metadata = {room_number: _read_layout_files(layouts, room_number) for room_number in room_numbers}
    for split, trajectories in read_corpus(data, None, _ID_SPLITS).trajectories.items():
        for trajectory in sorted(trajectories, key=lambda trajectory: trajectory.task_id):
            details = trajectory.read_details()
            if room_metadata := metadata.get(details.scene.scene_num):
                _add_demonstration(room_metadata, details, use_masks=split == _MASK_SPLIT)
    return metadata


def _read_layout_files(layouts: Path, room_number: int) -> RoomMetadata:
    cells = read_layout(get_layout_path(layouts, room_number)).tolist()
    types = read_json(layouts / f"FloorPlan{room_number}-objects.json", list[str], "a list of object types")
    openable_receptacles = read_json(
        layouts / f"FloorPlan{room_number}-openable.json", dict[str, Any], "a list of receptacles"
    )
    return RoomMetadata({(x, z) for x, z in cells}, set(types), set(openable_receptacles))


def _add_demonstration(metadata: RoomMetadata, details: TrajectoryDetails, use_masks: bool) -> None:
    actions, init_action = details.plan.low_actions if details.plan else [], details.scene.init_action
    unmoved_items = {}
    for entry in details.scene.object_poses if use_masks else ():
        position = np.array([entry["position"][axis] for axis in "xyz"])
        unmoved_items[format_object_id(entry["objectName"].partition("_")[0], position)] = entry
    open_ids: frozenset[str] = frozenset()
    poses = iterate_poses(init_action, [action.discrete_action.action for action in actions])
    for action, (pose, horizon) in zip(actions, poses, strict=False):
        if use_masks:
            metadata.cells.add(pose[:2])
        name, runs = action.api_action["action"], action.discrete_action.args.mask
        if not (target := action.api_action.get("receptacleObjectId") or action.api_action.get("objectId")):
            continue
        if parse_object_type(target) in FURNITURE:
            metadata.furniture_ids.add(target)
            if name in ("OpenObject", "CloseObject"):
                open_ids = open_ids | {target} if name == "OpenObject" else open_ids - {target}
        if use_masks and name == "ToggleObjectOn" and parse_object_type(target) == "Faucet":
            key, object_pose = target, create_matrix(parse_object_position(target))
        elif target in unmoved_items:
            entry = unmoved_items[target] if name == "PutObject" else unmoved_items.pop(target)
            key, object_pose = entry["objectName"], read_item_pose(entry)
        else:
            continue
        if runs and len(metadata.masks[key]) < _MASKS_PER_MODEL * (
            4 if key.startswith(TOPPLING_TYPES) else 1
        ):
            camera = compute_camera_pose(pose, horizon, init_action["y"])
            metadata.masks[key].append(RecordedMask(camera, object_pose, open_ids, runs))
