"""Generate the splits of a sample and serialize them in ALFRED's format."""

import random
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from alfred_ext.core.console import show_progress
from alfred_ext.core.file_io import to_builtins
from alfred_ext.data.layout import TEST_SPLITS, TRAIN
from alfred_ext.data.masks import encode_mask
from alfred_ext.data.sample_marker import MARKER_FILE, SampleMarker
from alfred_ext.data.schema import Annotation
from alfred_ext.data.splits import SplitEntry
from alfred_ext.data.trajectory import FILE_NAME, format_frame_name
from alfred_ext.sample.expert import RecordedSubgoal, list_actions
from alfred_ext.sample.instructions import annotate_demonstration
from alfred_ext.sample.tasks import Demonstration, Mask, generate_demonstration
from alfred_ext.worlds.goals import COOL_TASK, TASK_TYPES
from alfred_ext.worlds.grid import CELL_METRES
from alfred_ext.worlds.layouts import get_layout_path
from alfred_ext.worlds.replica import Replica

SPLIT_FILE = "splits.json"
_ALFRED_TEST_ROOMS = (9, 29, 215, 226, 315, 325, 404, 425)
"""The rooms of ALFRED's tests_unseen. No split of the sample uses them."""
_UNSEEN_ROOMS = {"valid_unseen": (10, 219, 308, 424), "tests_unseen": (20, 21, 220, 320, 420)}
"""ALFRED's validation rooms, and five of its training rooms that the sample's `train` excludes."""
_ROOM_TYPES = [range(first_room_number, first_room_number + 30) for first_room_number in (1, 201, 301, 401)]
"""Kitchens, living rooms, bedrooms and bathrooms."""
_TRAINING_ROOMS_PER_TYPE = 10
_ANNOTATION_COUNT = 3
_SLICING_PERIOD = 8
_MAX_VALIDATION_PER_TYPE = 3


def _select_training_rooms(world: Replica) -> list[int]:
    """Return the smallest rooms of each type, since short routes speed up generation and training."""
    excluded_rooms = set(_ALFRED_TEST_ROOMS).union(*_UNSEEN_ROOMS.values())
    selected_rooms = []
    for room_numbers in _ROOM_TYPES:
        candidates = [number for number in room_numbers if number not in excluded_rooms]
        candidates.sort(key=lambda number: len(world.geometry.rooms[number].walkable))
        selected_rooms += candidates[:_TRAINING_ROOMS_PER_TYPE]
    return selected_rooms


def write_splits(root: Path, marker: SampleMarker) -> None:
    """Write all splits, the floor layouts, the split file and `marker`, with its spans, under `root`."""

    validation_size = len(TASK_TYPES) * min(max(marker.size // 50, 1), _MAX_VALIDATION_PER_TYPE)
    split_sizes = {TRAIN: marker.size, "valid_seen": validation_size, "valid_unseen": validation_size}
    split_sizes |= dict.fromkeys(TEST_SPLITS, len(TASK_TYPES))
    world = Replica("box")
    entries: dict[str, list[SplitEntry]] = {split: [] for split in split_sizes}
    used_rooms: dict[str, set[int]] = {split: set() for split in split_sizes}
    with show_progress("Generating the sample", sum(split_sizes.values())) as advance:
        for split, trajectory_count in split_sizes.items():
            seen_rooms = _select_training_rooms(world) if split == TRAIN else sorted(used_rooms[TRAIN])
            rooms = _UNSEEN_ROOMS.get(split, seen_rooms)
            sliced_indices = range(TASK_TYPES.index(COOL_TASK), trajectory_count, _SLICING_PERIOD)
            for index in range(trajectory_count):
                task_id = f"trial_{split}_{marker.seed}_{index:05d}"
                rng, is_test = random.Random(task_id), split in TEST_SPLITS
                task_type, is_sliced = TASK_TYPES[index % len(TASK_TYPES)], index in sliced_indices
                demonstration = generate_demonstration(world, task_type, is_sliced, rooms, rng)
                used_rooms[split].add(demonstration.scene.scene_num)
                annotations_with_subtasks = [
                    annotate_demonstration(demonstration, rng) for _ in range(_ANNOTATION_COUNT)
                ]
                annotations = [annotation for annotation, _ in annotations_with_subtasks]
                task = task_id if is_test else f"{_format_task_directory(demonstration)}/{task_id}"
                trial = (_create_test_trial if is_test else _create_trial)(
                    task_id, demonstration, annotations
                )
                (root / split / task).mkdir(parents=True)
                _write_json(root / split / task / FILE_NAME, trial)
                if not is_test:
                    spans = [
                        [(subtask.step, subtask.chars, subtask.start, subtask.end) for subtask in subtasks]
                        for _, subtasks in annotations_with_subtasks
                    ]
                    marker.spans[task_id] = msgspec.Raw(msgspec.json.encode(spans))
                entries[split] += [SplitEntry(task, repeat_idx) for repeat_idx in range(_ANNOTATION_COUNT)]
                advance(1)
    (root / "layouts").mkdir()
    for room_number in set().union(*used_rooms.values()):
        cells = np.array(sorted(world.geometry.rooms[room_number].walkable))
        np.save(get_layout_path(root / "layouts", room_number), cells * CELL_METRES)
    _write_json(root / SPLIT_FILE, entries)
    (root / MARKER_FILE).write_bytes(msgspec.json.encode(marker))


def _write_json(path: Path, value: object) -> None:
    """Write `value` in ALFRED's style: sorted keys, four-space indentation and no final newline."""
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=4))


def _format_task_directory(demonstration: Demonstration) -> str:
    fields = (
        demonstration.task_type,
        demonstration.item_type,
        demonstration.targets.mrecep_target or None,
        demonstration.destination_type,
        demonstration.scene.scene_num,
    )
    return "-".join(map(str, fields))


def _create_test_trial(
    task_id: str, demonstration: Demonstration, annotations: list[Annotation]
) -> dict[str, Any]:
    """Return the keys that the test splits have: no plan and no goal."""
    return {
        "scene": to_builtins(demonstration.scene) | {"random_seed": 0},
        "task_id": task_id,
        "turk_annotations": {"anns": to_builtins(annotations)},
    }


def _create_trial(
    task_id: str, demonstration: Demonstration, annotations: list[Annotation]
) -> dict[str, Any]:
    actions = list_actions(demonstration.subgoals)
    subgoals = [*demonstration.subgoals, RecordedSubgoal({"action": "End", "value": 1}, [])]
    trial = _create_test_trial(task_id, demonstration, annotations)
    for index, annotation in enumerate(trial["turk_annotations"]["anns"]):
        annotation.update(assignment_id=f"generated_{index}", votes=[])
    return trial | {
        "images": [
            {"high_idx": high_idx, "image_name": format_frame_name(index), "low_idx": index}
            for index, (high_idx, _) in enumerate(actions)
        ],
        "pddl_params": to_builtins(demonstration.targets),
        "plan": {
            "high_pddl": [
                {
                    "discrete_action": {
                        "action": "NoOp" if subgoal is subgoals[-1] else subgoal.planner_action["action"],
                        "args": list(map(str.lower, subgoal.argument_types)),
                    },
                    "high_idx": index,
                    "planner_action": subgoal.planner_action,
                }
                for index, subgoal in enumerate(subgoals)
            ],
            "low_actions": [
                {
                    "api_action": action.api_action,
                    "discrete_action": {"action": action.name, "args": _format_arguments(mask)},
                    "high_idx": high_idx,
                }
                for (high_idx, action), mask in zip(actions, demonstration.masks, strict=True)
            ],
        },
        "task_type": demonstration.task_type,
    }


def _format_arguments(mask: Mask | None) -> dict[str, Any]:
    if mask is None:
        return {}
    (left, right), (top, bottom) = (np.flatnonzero(mask.any(axis))[[0, -1]].tolist() for axis in (0, 1))
    # Both row indices of ALFRED's boxes are off by one.
    box = [left, top + 1, right, bottom + 1]
    return {"bbox": box, "mask": encode_mask(mask), "point": [(left + right) // 2, (top + bottom) // 2]}
