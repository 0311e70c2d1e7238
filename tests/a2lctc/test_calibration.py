import random
from itertools import pairwise

import numpy as np
import pytest
from scipy.special import expit

import a2lctc
from a2lctc import Aligner, make_episode
from a2lctc.calibration import CalibrationSamples, calibrate


def test_calibration_recovers_slope_and_intercept():
    log_odds = np.random.default_rng(0).normal(1, 2, 5000)
    samples = CalibrationSamples(expit(log_odds), expit(0.5 * log_odds - 1), np.zeros(5000), word_gain=3.0)
    assert calibrate(samples) == pytest.approx((0.5, -1), abs=0.01)


def test_negative_slope_falls_back_to_the_mean_target():
    log_odds = np.random.default_rng(0).normal(4, 1, 5000)
    samples = CalibrationSamples(expit(log_odds), expit(3 - log_odds), np.zeros(5000), word_gain=3.0)
    confidences = calibrate(samples).compute_confidence(samples.posteriors, np.zeros(5000))
    assert confidences == pytest.approx(samples.targets.mean(), abs=0.01)


def test_memorised_words_do_not_inflate_confidence():
    rng, episodes, gold_spans = random.Random(0), [], []
    for _ in range(150):
        phrases = [f"w{rng.getrandbits(30)}" for _ in range(3)]
        episodes.append(make_episode(phrases=phrases, actions=rng.choices("abc", k=7)))
        gold_spans += pairwise([0, *sorted(rng.sample(range(1, 7), 2)), 7])
    subtasks = [subtask for alignment in Aligner.fit(episodes).align(episodes) for subtask in alignment]
    accuracy = np.mean(
        [(subtask.start, subtask.end) == gold for subtask, gold in zip(subtasks, gold_spans, strict=True)]
    )
    assert np.mean([subtask.confidence for subtask in subtasks]) == pytest.approx(accuracy, abs=0.15)
    assert max(subtask.confidence for subtask in subtasks) < 0.9


def test_phrase_that_names_another_action_has_low_confidence():
    actions = ["RotateLeft_90", "MoveAhead_25", "PickupObject", "RotateRight_90", "MoveAhead_25"]
    matching, mismatching = (
        a2lctc.align(["Go to the table", middle, "Walk to the sink"], actions)[1]
        for middle in ("Take the bread", "Slice the bread")
    )
    assert (matching.start, matching.end) == (mismatching.start, mismatching.end) == (2, 3)
    assert mismatching.confidence < 0.5 < 0.9 < matching.confidence
