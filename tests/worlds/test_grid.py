import pytest

from alfred_ext.worlds.grid import Pose, iterate_poses, parse_teleport


@pytest.mark.parametrize("rotation", [270, -90, {"x": 0, "y": 269.99, "z": 0}])
def test_teleport_is_rounded_to_the_grid(rotation):
    teleport = {"x": -0.49, "z": 0.76, "rotation": rotation, "horizon": 29.99}
    assert parse_teleport(teleport) == (Pose(-2, 3, 3), 30)


def test_dead_reckoning_applies_moves_turns_and_looks_and_ignores_interactions():
    actions = ["MoveAhead_25", "RotateLeft_90", "MoveAhead_25", "LookUp_15", "OpenObject", "RotateRight_90"]
    assert list(iterate_poses({"x": 0, "z": 0, "rotation": 0, "horizon": 30}, actions)) == [
        ((0, 0, 0), 30),
        ((0, 1, 0), 30),
        ((0, 1, 3), 30),
        ((-1, 1, 3), 30),
        ((-1, 1, 3), 15),
        ((-1, 1, 3), 15),
        ((-1, 1, 0), 15),
    ]
