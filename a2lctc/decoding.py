"""Decoding of lattice scores into each phrase's span and confidence."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from a2lctc.arrays import FloatArray, IntArray
from a2lctc.batches import Batch, EncodedCorpus
from a2lctc.calibration import Calibration, CalibrationSamples
from a2lctc.lattice import Scores, compute_span_probabilities, find_best_path, forward_backward
from a2lctc.records import Span
from a2lctc.scorer import Scorer

_BATCH_SIZE = 128
_CHUNK_SIZE = 1024
_THREAD_COUNT = 2

SpanVotes = dict[tuple[int, int, int, int], float]
"""The fraction of the candidate models that decode each (episode, phrase, start action, end action)."""


class DecodedEpisode(NamedTuple):
    episode: int
    boundaries: list[int]
    """Phrase `i` covers the tokens `boundaries[i]:boundaries[i + 1]`."""
    confidences: list[float]
    log_likelihood_ratio: float | None
    """The log-likelihood of the actions with the text minus that without it, in nats per token."""


def decode(
    scorer: Scorer,
    corpus: EncodedCorpus,
    constraints: Sequence[Sequence[Span]] | None = None,
    calibration: Calibration | None = None,
) -> Iterator[DecodedEpisode]:
    """Decode the episodes in corpus order. `constraints` restricts each phrase to an action span."""
    decode_batch = partial(_decode_batch, scorer, corpus, constraints, calibration)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for start in range(0, len(corpus), _CHUNK_SIZE):
            indices = np.arange(start, min(start + _CHUNK_SIZE, len(corpus)))
            with scorer.one_thread():
                decoded_batches = list(pool.map(decode_batch, corpus.iterate_batches(_BATCH_SIZE, indices)))
            yield from sorted(chain.from_iterable(decoded_batches))


def compute_ownership(scorer: Scorer, batch: Batch) -> FloatArray:
    """Return the posterior probability that each token belongs to each phrase, [batch, phrases, tokens]."""
    return _compute_marginals(scorer.sum_paths(scorer.scores(batch), batch)[1], scorer.rows)


def collect_calibration_samples(
    scorer: Scorer,
    calibration_model: Scorer,
    corpus: EncodedCorpus,
    episodes: IntArray,
    seed: int,
    votes: SpanVotes | None,
) -> CalibrationSamples:
    """Evaluate both models on the spans that `scorer` decodes for `episodes`. `votes` scale the targets."""
    samples, agreements, gain, rows, rng = [], [], 0.0, scorer.rows, np.random.default_rng(seed)
    for batch in corpus.iterate_batches(_BATCH_SIZE, episodes):
        is_valid = np.arange(batch.phrases.shape[1]) < batch.num_phrases[:, None]
        shuffled = replace(batch, phrases=batch.phrases.copy())
        shuffled.phrases[is_valid] = rng.permutation(batch.phrases[is_valid])
        _, posteriors = scorer.sum_paths(scorer.scores(batch), batch)
        totals, calibration_posteriors = calibration_model.sum_paths(calibration_model.scores(batch), batch)
        gain += (totals - calibration_model.sum_paths(calibration_model.scores(shuffled), batch)[0]).sum()
        boundaries = _decode_boundaries(_build_marginal_scores(posteriors, rows), batch)
        for episode, row, count in zip(batch.episodes, boundaries, batch.num_phrases, strict=True):
            spans = enumerate(pairwise(corpus.token_boundaries[episode][token] for token in row[: count + 1]))
            agreements += [
                votes.get((episode, phrase, *span), 0.0) if votes else 1.0 for phrase, span in spans
            ]
        zero_scores = Scores(*(np.zeros_like(table[:, ::rows]) for table in posteriors))
        _, uniform_posteriors = forward_backward(zero_scores, batch.num_phrases, batch.num_actions)
        tables = ((posteriors, rows), (calibration_posteriors, rows), (uniform_posteriors, 1))
        samples.append(
            [
                compute_span_probabilities(table, boundaries, batch.num_phrases, row_count)[is_valid]
                for table, row_count in tables
            ]
        )
    probabilities, targets, chance = np.concatenate(samples, axis=1)
    return CalibrationSamples(probabilities, targets * agreements, chance, float(gain) / len(probabilities))


def _decode_batch(
    scorer: Scorer,
    corpus: EncodedCorpus,
    constraints: Sequence[Sequence[Span]] | None,
    calibration: Calibration | None,
    batch: Batch,
) -> list[DecodedEpisode]:
    rows = scorer.rows
    scores, evidence = scorer.explain(batch)
    if constraints is not None:
        scores = _mask_scores(scores, _build_constraint_mask(batch, corpus, constraints).repeat(rows, axis=1))
    totals, posteriors = scorer.sum_paths(scores, batch)
    boundaries = _decode_boundaries(
        _build_marginal_scores(posteriors, rows) if scorer.decodes_posteriors else scores, batch
    )
    confidences = compute_span_probabilities(posteriors, boundaries, batch.num_phrases, rows)
    ratios = [None] * len(totals)
    if evidence is not None:
        ratios = (totals / batch.num_actions.clip(1)).round(3).tolist()
        if calibration:
            anchors = posteriors.enter[:, rows - 1 :: rows]
            confidences = calibration.compute_confidence(confidences, (anchors * evidence).sum(2))
    arrays = (batch.episodes, batch.num_phrases, boundaries, confidences.round(3))
    columns = [array.tolist() for array in arrays]
    return [
        DecodedEpisode(episode, boundary_row[: count + 1], confidence_row[:count], ratio)
        for episode, count, boundary_row, confidence_row, ratio in zip(*columns, ratios, strict=True)
    ]


def _decode_boundaries(scores: Scores, batch: Batch) -> IntArray:
    return find_best_path(scores, batch.num_phrases, batch.num_actions)[1]


def _compute_marginals(posteriors: Scores, rows: int) -> FloatArray:
    inside = posteriors.enter + posteriors.stay
    return inside.reshape(len(inside), -1, rows, inside.shape[2]).sum(2)


def _build_marginal_scores(posteriors: Scores, rows: int) -> Scores:
    """Build scores whose best path maximises the product of the tokens' marginal probabilities."""
    with np.errstate(divide="ignore"):
        log_marginals = np.log(_compute_marginals(posteriors, rows))
    log_skip = np.log(posteriors.skip[:, rows - 1 :: rows].clip(1e-20))
    return Scores(log_marginals, log_marginals, np.zeros_like(log_marginals), log_skip)


def _build_constraint_mask(
    batch: Batch, corpus: EncodedCorpus, constraints: Sequence[Sequence[Span]]
) -> np.ndarray:
    """Return a mask of the tokens outside each phrase's constraint, [batch, phrases, tokens]."""
    is_forbidden = np.ones((*batch.phrases.shape, batch.actions.shape[1]), np.bool_)
    for row, episode in enumerate(batch.episodes):
        starts = corpus.token_boundaries[episode]
        for phrase, (start, end) in enumerate(constraints[episode]):
            is_forbidden[row, phrase, bisect_left(starts, start) : bisect_left(starts, end)] = False
    return is_forbidden


def _mask_scores(scores: Scores, is_forbidden: np.ndarray) -> Scores:
    forbidden = np.float32(-np.inf)
    return scores._replace(
        enter=np.where(is_forbidden, forbidden, scores.enter),
        stay=np.where(is_forbidden, forbidden, scores.stay),
    )
