"""Forward-backward and Viterbi over all monotonic alignments of actions to phrases.

A path assigns each action to one phrase, in order. A phrase with the actions `start:end` adds `enter[start]`,
`stay[start + 1 : end]` and `leave[end - 1]` to the path's score; an empty phrase adds `skip`. The recursions
use log space and float64, so that long episodes do not underflow or lose precision.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from a2lctc.arrays import FloatArray, IntArray

_MAX_SCALE = 1e9
_NEGLIGIBLE_LOG_GAP = 60.0  # Even at the largest scale, exp(-60) is below float64's precision.
_EPSILON = 1e-30


class Scores(NamedTuple):
    """`enter`, `stay` and `leave` are [batch, phrases, actions]; `skip` is [batch, phrases].

    Padding is ignored, and -inf forbids a transition.
    """

    enter: FloatArray
    stay: FloatArray
    leave: FloatArray
    skip: FloatArray


def forward_backward(
    scores: Scores, num_phrases: IntArray, num_actions: IntArray
) -> tuple[FloatArray, Scores]:
    """Return the log-sum-exp of all path scores, [batch], and each transition's posterior probability.

    The posteriors are also the gradient of the total. An episode with no path gets -inf and zeros.
    """
    posteriors = Scores(*(np.zeros_like(table) for table in scores))
    return _run_forward_backward(*scores, num_phrases, num_actions, *posteriors), posteriors


def find_best_path(
    scores: Scores, num_phrases: IntArray, num_actions: IntArray
) -> tuple[FloatArray, IntArray]:
    """Return the best path's score, [batch], and its boundaries, [batch, phrases + 1].

    Phrase `i` covers the actions `boundaries[i]:boundaries[i + 1]`.
    """
    return _run_viterbi(*scores, num_phrases, num_actions)


def compute_span_probabilities(
    posteriors: Scores, boundaries: IntArray, num_spans: IntArray, rows: int = 1
) -> FloatArray:
    """Return the posterior probability that each group of `rows` phrases covers exactly its span.

    The span of group `i` is `boundaries[i]:boundaries[i + 1]`. The result is [batch, spans].
    """
    return _run_span_recursion(*posteriors[:3], boundaries, num_spans, rows)


@numba.njit(cache=True, inline="always")
def _add_scaled(
    first: float, first_scale: float, second: float, second_scale: float
) -> tuple[float, float, float]:
    """Add two numbers of the form scale * exp(log); return the log, the scale and the fraction of `first`.

    This form rarely needs a logarithm, and consecutive exponentials have no data dependency.
    """
    gap = abs(first - second)
    ratio = math.exp(-gap) if gap < _NEGLIGIBLE_LOG_GAP else 0.0
    part = first_scale * (1.0 if first >= second else ratio)
    scale = part + second_scale * (ratio if first >= second else 1.0)
    if scale > _MAX_SCALE:
        return max(first, second) + math.log(scale), 1.0, part / scale
    return max(first, second), scale, part / scale


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _run_forward_backward(
    enter: FloatArray,
    stay: FloatArray,
    leave: FloatArray,
    skip: FloatArray,
    num_phrases: IntArray,
    num_actions: IntArray,
    p_enter: FloatArray,
    p_stay: FloatArray,
    p_leave: FloatArray,
    p_skip: FloatArray,
) -> FloatArray:
    batch, max_phrases, max_actions = enter.shape
    totals = np.empty(batch)
    # `prefix[t]` is the total of the paths that assign exactly t actions to the phrases so far.
    prefix, prefix_scale = np.empty(max_actions + 1), np.empty(max_actions + 1)
    # Storing each sum's fractions reduces the backward pass to products.
    enter_fraction = np.empty((max_phrases, max_actions))
    leave_fraction = np.empty((max_phrases, max_actions))
    for b in range(batch):
        length = num_actions[b]
        prefix[:] = -math.inf
        prefix[0] = 0.0
        prefix_scale[:] = 1.0
        for i in range(num_phrases[b]):
            inside, inside_scale, previous, previous_scale = -math.inf, 1.0, prefix[0], 1.0
            prefix[0] += skip[b, i]
            for t in range(length):
                inside, inside_scale, enter_fraction[i, t] = _add_scaled(
                    previous + enter[b, i, t], previous_scale, inside + stay[b, i, t], inside_scale
                )
                previous, previous_scale = prefix[t + 1], prefix_scale[t + 1]
                prefix[t + 1], prefix_scale[t + 1], leave_fraction[i, t] = _add_scaled(
                    inside + leave[b, i, t], inside_scale, previous + skip[b, i], previous_scale
                )
        totals[b] = prefix[length] + math.log(prefix_scale[length])
        if totals[b] == -math.inf:
            continue
        prefix[:] = 0.0
        prefix[length] = 1.0
        for i in range(num_phrases[b] - 1, -1, -1):
            stayed, entered, skipped = 0.0, 0.0, prefix[0]
            for t in range(length - 1, -1, -1):
                left = prefix[t + 1] * leave_fraction[i, t]
                skipped += prefix[t + 1] - left
                prefix[t + 1] += entered - left
                inside = left + stayed
                entered = inside * enter_fraction[i, t]
                stayed = inside - entered
                p_enter[b, i, t], p_stay[b, i, t], p_leave[b, i, t] = entered, stayed, left
            prefix[0] += entered
            p_skip[b, i] = skipped
    return totals


@numba.njit(cache=True, nogil=True)
def _run_viterbi(
    enter: FloatArray,
    stay: FloatArray,
    leave: FloatArray,
    skip: FloatArray,
    num_phrases: IntArray,
    num_actions: IntArray,
) -> tuple[FloatArray, IntArray]:
    batch, max_phrases, max_actions = enter.shape
    totals = np.empty(batch)
    boundaries = np.zeros((batch, max_phrases + 1), np.int64)
    prefix = np.empty(max_actions + 1)
    best_start = np.zeros((max_phrases, max_actions + 1), np.int32)
    for b in range(batch):
        prefix[:] = -math.inf
        prefix[0] = 0.0
        for i in range(num_phrases[b]):
            inside, start, previous = -math.inf, 0, prefix[0]
            prefix[0] += skip[b, i]
            for t in range(num_actions[b]):
                inside += stay[b, i, t]
                if previous + enter[b, i, t] > inside:
                    inside, start = previous + enter[b, i, t], t
                previous = prefix[t + 1]
                if inside + leave[b, i, t] >= previous + skip[b, i]:
                    prefix[t + 1], best_start[i, t + 1] = inside + leave[b, i, t], start
                else:
                    prefix[t + 1], best_start[i, t + 1] = previous + skip[b, i], t + 1
        totals[b] = prefix[num_actions[b]]
        for i in range(max_phrases, -1, -1):
            boundaries[b, i] = num_actions[b] if i >= num_phrases[b] else best_start[i, boundaries[b, i + 1]]
    return totals, boundaries


@numba.njit(cache=True, nogil=True)
def _run_span_recursion(
    p_enter: FloatArray,
    p_stay: FloatArray,
    p_leave: FloatArray,
    boundaries: IntArray,
    num_spans: IntArray,
    rows: int,
) -> FloatArray:
    batch, max_phrases, max_actions = p_enter.shape
    probabilities = np.zeros((batch, max_phrases // rows))
    # The posterior is a Markov chain. `prefix` is its total flow, and `span_flow` the part that entered at
    # the span's start.
    prefix, span_flow = np.empty(max_actions + 1), np.empty(max_actions + 1)
    for b in range(batch):
        prefix[:] = 0.0
        prefix[0] = 1.0
        for span in range(num_spans[b]):
            start, end = boundaries[b, span], boundaries[b, span + 1]
            span_flow[start : end + 1] = 0.0
            span_flow[start] = prefix[start]
            for i in range(span * rows, (span + 1) * rows):
                inside, left = 0.0, 0.0
                for t in range(start, min(end + 1, max_actions)):
                    entered = span_flow[t] * min(p_enter[b, i, t] / max(prefix[t], _EPSILON), 1.0)
                    span_flow[t] += left - entered
                    inside += entered
                    left = inside * p_leave[b, i, t] / max(p_enter[b, i, t] + p_stay[b, i, t], _EPSILON)
                    inside -= left
                if end == max_actions:
                    span_flow[end] += left
                for t in range(max_actions):
                    prefix[t] -= p_enter[b, i, t]
                    prefix[t + 1] += p_leave[b, i, t]
            probabilities[b, span] = min(max(span_flow[end], 0.0), 1.0)
    return probabilities
