"""FloorPlan3 and FloorPlan406, imported from AI2-THOR's assets, compared with Unity's frames and masks."""

import numpy as np
import pytest

from alfred_ext.data.trajectory import read_trajectory
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.mask_agreement import summarize_agreement
from scripts.compare_unity_frames import compare_demonstrations
from tests.external_data import require_directory
from tests.scene_fixtures import ROOM_NUMBERS

pytestmark = pytest.mark.usefixtures("imported_scenes")


def test_rendered_frames_correlate_with_unity_frames(real_data):
    frames = require_directory("UNITY_TEST_FRAMES", "the FRAMES directory of scripts/compare_unity_frames.py")
    comparisons = list(compare_demonstrations(frames, real_data / "json_2.1.0", "mesh"))
    agreement = {comparison.room_number: comparison.class_agreement for comparison in comparisons}
    assert agreement[3] >= 0.8 and agreement[406] >= 0.92
    for _, _, expected, actual, *_ in comparisons:
        assert np.corrcoef(expected.ravel(), actual.ravel())[0, 1] > 0.8


def test_held_out_masks_select_their_objects(real_data):
    trajectories = [
        read_trajectory(path)
        for room_number in ROOM_NUMBERS
        for path in (real_data / "json_2.1.0").glob(f"valid_seen/*-{room_number}/*/traj_data.json")
    ]
    summary = summarize_agreement(Replica("mesh"), trajectories)
    assert summary.selection_percent >= 90
    assert summary.furniture_iou >= 0.88 and summary.movable_iou >= 0.6


@pytest.mark.parametrize("room_number", ROOM_NUMBERS)
def test_bundled_boxes_match_the_import(room_number):
    imported_room, bundled_room = (
        Replica(geometry).geometry.rooms[room_number] for geometry in ("mesh", "box")
    )
    assert np.array_equal(imported_room.structure.colliders, bundled_room.structure.colliders)
    assert imported_room.walkable == bundled_room.walkable
    assert [item.name for item in imported_room.furniture] == [item.name for item in bundled_room.furniture]
