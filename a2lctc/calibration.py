"""Label-free calibration of a span's posterior probability.

The posterior is overconfident: it assumes the model family and uses weights trained on the same episode. So a
calibration model is trained on other episodes, and its span probabilities serve as soft labels.
"""

from typing import NamedTuple

import numpy as np

from a2lctc.arrays import FloatArray

_MAX_PROBABILITY = 1 - 1e-4
_NEWTON_STEPS = 50
_RIDGE = 0.5
_INFORMATIVE_GAIN_NATS = 0.5
_VALID_TEXT_LOGIT = 3.5


class Calibration(NamedTuple):
    """Platt scaling: an affine map of the posterior's log-odds."""

    slope: float
    intercept: float

    def compute_confidence(self, posteriors: FloatArray, evidence: FloatArray) -> FloatArray:
        """Calibrate `posteriors`. `evidence` is the log-likelihood ratio of each phrase's anchor.

        Negative evidence lowers the confidence: the phrase may not describe these actions, even if no other
        span is more probable.
        """
        prior = _apply_sigmoid(np.array(_VALID_TEXT_LOGIT))
        discount = (_apply_sigmoid(_VALID_TEXT_LOGIT + evidence) / prior).clip(max=1)
        return _apply_sigmoid(self.slope * _compute_log_odds(posteriors) + self.intercept) * discount


class CalibrationSamples(NamedTuple):
    """Probabilities of the decoded spans in episodes held out from the calibration model, each [spans]."""

    posteriors: FloatArray
    targets: FloatArray
    chance: FloatArray
    """Under a uniform distribution over alignments."""
    word_gain: float
    """The calibration model's log-likelihood gain per phrase from true over shuffled phrases, in nats."""


def calibrate(samples: CalibrationSamples) -> Calibration:
    """Fit a logistic regression from the posteriors' log-odds to the calibration model's probabilities."""
    # If the words are uninformative, the two models agree only because they share an architecture.
    target_weight = np.clip(samples.word_gain / _INFORMATIVE_GAIN_NATS, 0, 1)
    targets = target_weight * samples.targets + (1 - target_weight) * samples.chance
    inputs = np.stack([_compute_log_odds(samples.posteriors), np.ones(len(targets))], 1)
    slope, intercept = _fit_logistic_regression(inputs, targets)
    # A negative slope would reverse the ranking of the spans, so fit the intercept alone.
    if slope < 0:
        slope, (intercept,) = 0.0, _fit_logistic_regression(inputs[:, 1:], targets)
    return Calibration(slope, intercept)


def _fit_logistic_regression(inputs: FloatArray, targets: FloatArray) -> list[float]:
    weights = np.zeros(inputs.shape[1])
    for _ in range(_NEWTON_STEPS):
        predicted = _apply_sigmoid(inputs @ weights)
        gradient = inputs.T @ (predicted - targets) + _RIDGE * weights
        hessian = (inputs.T * predicted * (1 - predicted)) @ inputs + _RIDGE * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, gradient)
    return weights.tolist()


def _compute_log_odds(probabilities: FloatArray) -> FloatArray:
    clipped = probabilities.astype(np.float64).clip(1 - _MAX_PROBABILITY, _MAX_PROBABILITY)
    return np.log(clipped) - np.log1p(-clipped)


def _apply_sigmoid(values: FloatArray) -> FloatArray:
    return np.exp(-np.logaddexp(0, -values))
