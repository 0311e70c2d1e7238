"""Statistics of the action pairs at which a step ends. The text gives only the phrase that ends it.

They locate unmentioned actions: a pickup between two walks lies at a step boundary, not at a comma inside a
step.
"""

from collections.abc import Iterable

import numpy as np

from a2lctc.arrays import FloatArray
from a2lctc.batches import Batch

_PRIOR_COUNTS = 0.5
_MIN_PROBABILITY = 1e-3


def has_step_boundaries(batch: Batch) -> bool:
    """Return whether any instruction in `batch` has informative step boundaries."""
    return bool(_build_step_masks(batch)[0].any())


def estimate_step_end_odds(
    end_posteriors: Iterable[tuple[Batch, FloatArray]], num_actions: int
) -> FloatArray:
    """Estimate the log-odds that a phrase end between two actions is a step end, [actions, actions].

    `end_posteriors` holds the probability that each phrase ends at each action, [batch, phrases, actions].
    The result is all zeros if no instruction has informative step boundaries.

    The odds are conditioned on a phrase end. Counted over all occurrences of the pair, they would reinforce
    the model's own errors wherever most steps have one phrase.
    """
    end_counts, continuation_counts = counts = np.zeros((2, num_actions, num_actions))
    for batch, posteriors in end_posteriors:
        next_actions = batch.shift_left(batch.actions, -1)
        has_next = next_actions >= 0
        pairs = batch.actions[has_next], next_actions[has_next]
        for table, phrases in zip(counts, _build_step_masks(batch), strict=True):
            np.add.at(table, pairs, (phrases[:, None] @ posteriors)[:, 0][has_next])
    if not (end_counts.any() and continuation_counts.any()):
        return np.zeros_like(end_counts)
    smoothed_counts = end_counts + _PRIOR_COUNTS * end_counts.sum() / counts.sum()
    probabilities = smoothed_counts / (end_counts + continuation_counts + _PRIOR_COUNTS)
    probabilities = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(probabilities / (1 - probabilities))


def compute_step_end_scores(step_ends: FloatArray, batch: Batch) -> FloatArray:
    """Return the score of each phrase ending at each action, [batch, phrases, actions].

    Only the less probable outcome (step end or continuation) is penalised, so that an episode's `fit` does
    not depend on its number of steps.
    """
    odds = batch.shift_left(step_ends[np.roll(batch.actions, 1, axis=1), batch.actions], 0)
    return np.stack(_build_step_masks(batch), 2) @ np.stack([odds, -odds], 1).clip(max=0)


def _build_step_masks(batch: Batch) -> tuple[FloatArray, FloatArray]:
    """Return masks of the phrases followed by another step and by their own step, each [batch, phrases].

    Both are 0 if an instruction has one step, or one step per phrase: it is then indistinguishable from a
    single text or a list of phrases.
    """
    has_next = np.arange(1, batch.steps.shape[1] + 1) < batch.num_phrases[:, None]
    same_step = np.roll(batch.steps, -1, axis=1) == batch.steps
    ends, continuations = has_next & ~same_step, has_next & same_step
    is_informative = (ends.any(1) & continuations.any(1)).astype(np.float32)[:, None]
    return is_informative * ends, is_informative * continuations
