import numpy as np
import pytest

from alfred_ext.agents.imitation.oracle_episode import record_demonstration
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.perception.simulated_errors import ErrorRates, add_errors
from tests.oracle_episodes import NO_ERRORS

CLASS_IMAGE = np.tile(np.uint8([0, CLASS_IDS["Mug"], CLASS_IDS["Fridge"], 0]).repeat(25), (100, 1))
MUG_PIXEL, FRIDGE_PIXEL = (0, 30), (0, 60)


def create_depth(index):
    return np.full((100, 100), 1 + index / 1000, np.float32)


def test_errors_repeat_for_the_same_view_only():
    rates, classes, depth = ErrorRates(0.1, 0.3, 0.3), CLASS_IMAGE.copy(), create_depth(0)
    first_images, other_images, repeated_images = (
        add_errors(classes, image, rates) for image in (depth, create_depth(1), depth.copy())
    )
    assert all(map(np.array_equal, first_images, repeated_images))
    assert not np.allclose(first_images[1], other_images[1], rtol=0.02)
    assert np.array_equal(classes, CLASS_IMAGE) and np.array_equal(depth, create_depth(0))
    assert all(map(np.array_equal, add_errors(classes, depth, NO_ERRORS), (classes, depth)))


def test_errors_occur_at_their_rates():
    depths = np.array([create_depth(index) for index in range(400)])
    results = [add_errors(CLASS_IMAGE, depth, ErrorRates(0.1, 0.2, 0.25)) for depth in depths]
    classes, measured_depths = map(np.array, zip(*results, strict=True))
    log_errors, mugs, fridges = (
        np.log(measured_depths / depths),
        classes[:, *MUG_PIXEL],
        classes[:, *FRIDGE_PIXEL],
    )
    assert log_errors.std() == pytest.approx(0.1, rel=0.1)
    assert abs(np.diff(log_errors)).mean() < 0.01
    assert set(fridges) == {0, CLASS_IDS["Fridge"]} and np.mean(fridges == 0) == pytest.approx(0.2, abs=0.06)
    assert np.mean(mugs[mugs > 0] != CLASS_IDS["Mug"]) == pytest.approx(0.25, abs=0.07)
    assert not classes[:, CLASS_IMAGE == 0].any()


def test_recordings_have_reproducible_errors_by_default(task_trajectories):
    first_recording, repeated_recording, ground_truth = (
        np.concatenate(
            [record_demonstration(trajectory, error_rates=rates) for trajectory in task_trajectories[:4]]
        )
        for rates in (None, None, NO_ERRORS)
    )
    assert np.array_equal(first_recording, repeated_recording) and not np.array_equal(
        first_recording, ground_truth
    )
