"""The navigator under perception errors, against the replica's true state."""

import numpy as np
import pytest

from alfred_ext.navigation.action_selection import ACTION_NAMES, select_action
from alfred_ext.navigation.camera import MAP_CENTER, VIEW_SIZE, create_view
from alfred_ext.navigation.path_planner import NO_HINT
from alfred_ext.worlds.grid import Pose
from tests.navigation.simulated_agent import APPLE, SimulatedAgent, get_target
from tests.oracle_episodes import start_episode
from tests.worlds.replica.scenes import EYE_HEIGHT, compute_pixel_rays


@pytest.mark.parametrize("mean_error", [-0.08, 0.08])
@pytest.mark.parametrize("pitch", [30, 45, 60])
def test_the_floor_is_detected_and_corrects_a_smooth_depth_error(mean_error, pitch):
    classes, depth = SimulatedAgent(APPLE, cell=(0, -4), horizon=pitch).simulation.event.render_semantics(
        VIEW_SIZE
    )
    heights = EYE_HEIGHT + depth * compute_pixel_rays(0, pitch, VIEW_SIZE)[..., 1]
    is_floor, is_object = (abs(heights) < 0.01) & (classes == 0) & (depth < 4.5), classes > 0
    rows, columns = np.mgrid[:VIEW_SIZE, :VIEW_SIZE] / VIEW_SIZE
    measured_depth = (depth * (1 + mean_error + 0.03 * np.sin(3 * rows + 4 * columns))).astype(np.float32)
    view = create_view(classes, measured_depth, Pose(MAP_CENTER, MAP_CENTER, 0), pitch, 0)
    assert view.is_floor[is_floor].mean() > 0.9
    assert not view.is_floor[heights > 0.02].any()
    assert abs(view.points[view.is_floor, 1]).max() < 1e-3
    assert np.allclose(view.depth[is_floor & view.is_floor], depth[is_floor & view.is_floor], rtol=0.005)
    uncorrected_error, corrected_error = (
        abs(image / depth - 1)[is_object].mean() for image in (measured_depth, view.depth)
    )
    assert corrected_error < 0.5 * uncorrected_error


def test_walls_are_not_floor_in_a_room_of_alfred(task_trajectories):
    episode = start_episode(task_trajectories[0])
    wall_count = false_floor_count = 0
    for action in task_trajectories[0].actions[: task_trajectories[0].actions.index("PickupObject")]:
        episode.execute_action(action)
        classes, depth = episode.oracle.event.render_semantics(VIEW_SIZE)
        pitch = episode.world.horizon
        is_wall = (classes == 0) & (
            EYE_HEIGHT + depth * compute_pixel_rays(0, pitch, VIEW_SIZE)[..., 1] > 0.1
        )
        view = create_view(classes, depth * np.float32(1.08), Pose(MAP_CENTER, MAP_CENTER, 0), pitch, 0)
        wall_count += is_wall.sum()
        false_floor_count += view.is_floor[is_wall].sum()
    assert wall_count > 2000 and false_floor_count < 0.02 * wall_count


def test_a_false_obstacle_is_removed_by_later_views():
    def add_obstacle(classes, depth, frame):
        depth[55:75, 40:60] = 1.2
        return classes, depth, frame

    agent = SimulatedAgent(yaw=180, perturb=add_obstacle)
    clearance = agent.navigator.occupancy.clearance[MAP_CENTER, MAP_CENTER + 1 : MAP_CENTER + 6]
    assert clearance.min() < 0.1
    agent.perturb = None
    agent.execute_actions("LookDown_15", "LookUp_15")
    assert clearance.min() == 1
    agent.execute_actions(*["MoveAhead_25"] * 5)


def test_a_false_detection_is_removed_by_later_views_and_a_true_one_stays():
    mug, apple = get_target("Mug"), get_target("Apple")

    def add_mug(classes, depth, frame):
        assert (classes[58:63, 25:30] == get_target("SideTable")).all()
        classes[58:63, 25:30] = mug
        return classes, depth, frame

    agent = SimulatedAgent(APPLE, perturb=add_mug)
    agent.perturb = None
    agent.execute_actions("RotateLeft_90")
    assert agent.navigator.get_hint(mug) != NO_HINT
    agent.execute_actions("RotateRight_90", "LookDown_15", "LookUp_15", "RotateLeft_90")
    assert agent.navigator.get_hint(mug) == NO_HINT != agent.navigator.get_hint(apple)


def change_one_pixel(rng, classes, depth, frame):
    pixel = tuple(rng.integers(VIEW_SIZE, size=2))
    classes[pixel], depth[pixel] = get_target("Mug"), 0.5
    return classes, depth, frame


def add_depth_noise(rng, classes, depth, frame):
    return classes, depth + rng.normal(0, 0.01, depth.shape).astype(np.float32), frame


def add_moving_patch(rng, classes, depth, frame):
    """The predicted depth changes everywhere, as that of a network can when its frame changes."""
    row, column = rng.integers(280, size=2)
    frame[row : row + 20, column : column + 20] ^= 128
    return classes, depth * np.float32(rng.uniform(0.9, 1.1)), frame


def add_color_noise(rng, classes, depth, frame):
    return classes, depth, (frame + rng.integers(-2, 3, frame.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("perturb", "uses_frames"),
    [(change_one_pixel, False), (add_depth_noise, False), (add_moving_patch, True), (add_color_noise, True)],
)
def test_noise_does_not_hide_a_blocked_move(perturb, uses_frames):
    rng = np.random.default_rng(0)
    agent = SimulatedAgent(
        APPLE, cell=(0, -3), uses_frames=uses_frames, perturb=lambda *images: perturb(rng, *images)
    )
    for is_free in [True] * 4 + [False] * 5:
        assert agent.execute_action("MoveAhead_25") == is_free != agent.navigator.has_failed
        assert agent.navigator.pose.z - MAP_CENTER == agent.world.pose.z + 3


@pytest.mark.parametrize("uses_frames", [False, True])
def test_a_refused_look_leaves_the_pitch_correct(uses_frames):
    agent = SimulatedAgent(("Pillow", 0, 0.9, 1), uses_frames=uses_frames)
    assert agent.execute_action("PickupObject", get_target("Pillow"))
    agent.execute_actions("RotateRight_90", "MoveAhead_25", "MoveAhead_25")
    for action in ("LookUp_15", "LookDown_15"):
        assert not agent.execute_action(action) and agent.navigator.has_failed
        assert agent.navigator.pitch == agent.world.horizon == 30
        assert select_action(agent.navigator, np.array(ACTION_NAMES) == action, 0) != action
    agent.execute_actions("RotateRight_90", "LookDown_15")
    assert agent.navigator.pitch == agent.world.horizon == 45
