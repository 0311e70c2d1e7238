"""Unsupervised maximum-likelihood training of a2lctc-plus."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, islice, takewhile
from threading import Event
from typing import get_args

import numba
import numpy as np

from a2lctc.arrays import FloatArray, IntArray
from a2lctc.batches import EncodedCorpus
from a2lctc.calibration import Calibration, calibrate
from a2lctc.decoding import SpanVotes, collect_calibration_samples
from a2lctc.scorers.anchored import AnchoredScorer, Stage

_STAGES: tuple[Stage, ...] = get_args(Stage)
_MAX_TRAINING_CELLS = 100_000
_MIN_EPISODE_COUNT = 100
_MAX_EPISODES_PER_EPOCH = 10_000
"""On ALFRED, twice as many give the same scores."""
_MAX_SPLIT_TRAINING_EPISODES, _MAX_HELD_OUT_EPISODES = 1000, 500
_MAX_PRIOR_EPISODES = 1000
_STEP_END_SCHEDULE = (2 / 6, 3 / 6, 4 / 6, 5 / 6)
"""The fractions of training at which the step-boundary odds are re-estimated."""
_BETA1, _BETA2, _EPSILON = 0.9, 0.99, 1e-8


def fit_anchored(
    scorer: AnchoredScorer, corpus: EncodedCorpus, seed: int, start: AnchoredScorer | None = None
) -> list[float]:
    """Train `scorer` and return each step's log-likelihood per action."""
    scorer.estimate_background(corpus, start)
    if start:
        scorer.copy_weights(start)
    episodes, settings = _select_training_episodes(corpus), scorer.settings
    sample_count = settings.passes * min(len(episodes), _MAX_EPISODES_PER_EPOCH)
    num_steps = max(settings.min_steps, math.ceil(sample_count / _choose_batch_size(episodes)))
    with scorer.one_thread():
        return list(_run_updates(scorer, corpus, episodes, seed, num_steps, start is not None))


def split_episodes(corpus: EncodedCorpus, seed: int) -> tuple[IntArray, IntArray]:
    """Return the indices of the training and the held-out episodes for model selection and calibration."""
    indices = np.random.default_rng(seed).permutation(_select_training_episodes(corpus))
    return indices[1::2][:_MAX_SPLIT_TRAINING_EPISODES], indices[::2][:_MAX_HELD_OUT_EPISODES]


def fit_and_calibrate(
    scorer: AnchoredScorer,
    calibration_model: AnchoredScorer,
    corpus: EncodedCorpus,
    seed: int,
    split: tuple[IntArray, IntArray],
    start: AnchoredScorer | None,
    votes: SpanVotes | None,
) -> tuple[list[float], Calibration]:
    """Train `scorer`, and concurrently `calibration_model` on the training episodes of `split`.

    Return the training history and the calibration, which is fitted on the held-out episodes.
    """
    calibration_model.estimate_background(corpus, start)
    if start:
        calibration_model.copy_weights(start)
    # Without run merging, spans depend on the model family, so calibrate against a different one.
    calibration_model.anchors_in_context.fill(not calibration_model.merges_runs)
    training_indices, held_out = split
    updates = _run_updates(
        calibration_model,
        corpus,
        training_indices,
        seed,
        calibration_model.settings.min_steps,
        start is not None,
    )
    stop_event = Event()
    with ThreadPoolExecutor(1) as pool:
        calibration_future = pool.submit(
            list, takewhile(lambda _: not stop_event.is_set(), updates if len(training_indices) else ())
        )
        try:
            history = fit_anchored(scorer, corpus, seed, start)
            calibration_future.result()
        finally:
            stop_event.set()  # Ctrl-C must not wait for the calibration model.
    # A preference for starting inside a run only fits the run lengths; it would displace the boundaries.
    scorer.weights["run_sharing"][...] = scorer.weights["run_sharing"].clip(max=0)
    # The uniform prior sharpens both posteriors alike, so their agreement on it is not evidence.
    calibration_model.uniform_prior.fill(0)
    samples = collect_calibration_samples(scorer, calibration_model, corpus, held_out, seed, votes)
    return history, calibrate(samples)


def _select_training_episodes(corpus: EncodedCorpus) -> IntArray:
    """Return the indices of episodes with actions, without very long ones if enough others remain."""
    cells = corpus.num_actions * corpus.num_phrases
    episodes = np.flatnonzero((cells > 0) & (cells <= _MAX_TRAINING_CELLS))
    return episodes if len(episodes) >= _MIN_EPISODE_COUNT else np.flatnonzero(cells)


def _run_updates(
    scorer: AnchoredScorer,
    corpus: EncodedCorpus,
    episodes: IntArray,
    seed: int,
    num_steps: int,
    is_warm_start: bool,
) -> Iterator[float]:
    """Run `num_steps` updates, split equally among the stages, and yield each one's log-likelihood."""
    settings, rng, batch_size = scorer.settings, np.random.default_rng(seed), _choose_batch_size(episodes)
    # At full strength, the prior would prevent a cold start from learning from a few dozen episodes.
    decay = settings.shrinkage / (len(episodes) if is_warm_start else max(len(episodes), _MIN_EPISODE_COUNT))
    # The prior mean is the initial weights for a warm start, and zero for a cold start.
    prior_means = {name: scorer.weights[name] * is_warm_start for name in ("features", "output")}
    optimizer = Adam(scorer.weights, prior_means, decay)
    keep_probability = np.float32(1 - settings.word_dropout)
    # With merged runs the first stage learns nearly all, and large later steps only add noise.
    decay_exponent = 2 if scorer.merges_runs else 1
    batches = chain.from_iterable(corpus.iterate_batches(batch_size, episodes, rng) for _ in count())
    prior_episodes = episodes[:: len(episodes) // _MAX_PRIOR_EPISODES + 1]
    step_end_updates = {int(fraction * num_steps) for fraction in _STEP_END_SCHEDULE}
    for step, batch in enumerate(islice(batches, num_steps)):
        stage = _STAGES[len(_STAGES) * step // num_steps]
        # Without run merging, the adjacent actions are uninformative about step ends.
        if scorer.merges_runs and step in step_end_updates:
            scorer.learn_step_ends(corpus.iterate_batches(batch_size, prior_episodes))
        dropout = (rng.random(len(batch.features), np.float32) < keep_probability) / keep_probability
        total, gradients = scorer.compute_gradients(batch, stage, dropout, 1 / min(batch_size, len(episodes)))
        optimizer.step(gradients, settings.rate * (1 - step / num_steps) ** decay_exponent)
        yield total / int(batch.num_actions.sum())
    # During training, this prior would reinforce itself and keep the words from predicting span lengths.
    if not scorer.merges_runs:
        scorer.learn_uniform_prior(corpus.iterate_batches(batch_size, prior_episodes))


def _choose_batch_size(episodes: IntArray) -> int:
    return int(np.clip(len(episodes) // 32, 32, 64))


class Adam:
    """Gradient ascent with Adam. A weight in `prior_means` has a Gaussian prior of precision `decay`."""

    def __init__(
        self, weights: Mapping[str, FloatArray], prior_means: Mapping[str, FloatArray], decay: float
    ) -> None:
        self._weights, self._prior_means, self._decay, self._step_count = weights, prior_means, decay, 0
        self._moments = {name: np.zeros((2, array.size), np.float32) for name, array in weights.items()}

    def step(self, gradients: Mapping[str, FloatArray], learning_rate: float) -> None:
        self._step_count += 1
        bias_correction = (1 - _BETA2**self._step_count) ** 0.5
        coefficients = [
            self._decay,
            learning_rate * bias_correction / (1 - _BETA1**self._step_count),
            _EPSILON * bias_correction,
        ]
        decay, step_size, epsilon = np.array(coefficients, np.float32)
        for name, weights in self._weights.items():
            prior_mean = self._prior_means.get(name, weights)  # No prior, so no decay.
            arrays = (weights.ravel(), gradients[name].ravel(), prior_mean.ravel())
            means, squares = self._moments[name]
            _apply_adam_update(*arrays, means, squares, decay, step_size, epsilon)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _apply_adam_update(
    weights: FloatArray,
    gradients: FloatArray,
    prior_means: FloatArray,
    means: FloatArray,
    squares: FloatArray,
    decay: float,
    step_size: float,
    epsilon: float,
) -> None:
    for index in range(len(weights)):
        gradient = gradients[index] + decay * (prior_means[index] - weights[index])
        means[index] += np.float32(1 - _BETA1) * (gradient - means[index])
        squares[index] += np.float32(1 - _BETA2) * (gradient * gradient - squares[index])
        weights[index] += step_size * means[index] / (np.sqrt(squares[index]) + epsilon)
