"""The bundled RGB agent, in two imported rooms and on Unity's frames."""

import numpy as np
import pytest

import alfred_ext
from alfred_ext.perception.metrics import compute_class_agreement
from alfred_ext.worlds.alfred_env import TRUE_SENSORS_CAVEAT
from scripts.compare_unity_frames import compare_demonstrations
from tests.external_data import require_directory


def test_without_imported_scenes_the_error_names_the_import(cli):
    output = cli("rollout", "--run", "alfred-rgb", "--room", 406, "--instruction", "Take the soap.", status=1)
    assert "download --scenes" in output


@pytest.mark.usefixtures("imported_scenes")
def test_it_solves_tasks_from_colour_frames(two_room_data):
    metrics = alfred_ext.rollout(
        "alfred-rgb", data=two_room_data, split="train", limit=6, max_steps=100, workers=1
    )
    assert metrics["train"]["success_rate"] > 0 and not metrics["train"]["errors"]
    assert "mesh geometry" in metrics["caveats"] and TRUE_SENSORS_CAVEAT not in metrics["caveats"]


def test_its_classes_agree_with_unitys(real_data):
    frames = require_directory("UNITY_TEST_FRAMES", "the FRAMES directory of scripts/compare_unity_frames.py")
    perception = alfred_ext.load_perception("alfred-rgb")
    for comparison in compare_demonstrations(frames, real_data / "json_2.1.0", "box"):
        classes, depth = perception.predict(comparison.unity_frames[::4])
        assert compute_class_agreement(classes, comparison.unity_classes[::4]) > 0.45
        assert 0.5 < np.median(depth) < 3
