"""a2lctc-plus: each phrase generates its actions around one anchor, the action that it names.

A phrase has two lattice rows. The first is a lead-in of unmentioned actions, sampled from the corpus's action
bigram model. The second starts with the anchor, sampled given the phrase's words, and continues with follower
actions. So "turn left" can cover "look down, walk, turn left", but is penalised if its span has no left turn.
Scores are log-ratios to the bigram model, so an action sampled from that model scores 0.

The gradient is written in NumPy, which is several times faster than autograd on arrays this small and avoids
importing torch.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from copy import copy
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Literal

import numba
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from a2lctc.arrays import FloatArray, IntArray
from a2lctc.batches import Batch, EncodedCorpus
from a2lctc.lattice import Scores
from a2lctc.scorer import Scorer
from a2lctc.scorers.factors import NO_COLUMN, BernoulliFactor, CategoricalFactor, ScoreTable, Transition
from a2lctc.scorers.step_boundaries import (
    compute_step_end_scores,
    estimate_step_end_odds,
    has_step_boundaries,
)
from a2lctc.settings import Settings
from a2lctc.vocabulary import Vocabulary

_MIXING_LOGIT = -3.5
_FINAL_CATEGORY_NATS = 6.0
_CATEGORY_MARGIN_WEIGHT = 2.0
_WARM_START_PSEUDO_COUNTS = 50
_ANCHOR_WEIGHT = 1.5
"""The weight of the anchor logits relative to the step-boundary scores.

At 1, a step that starts with "close the door" more often loses that action to the previous step.
"""

_OPEN_LEAD, _LEAD, _CLOSE_LEAD, _NO_LEAD = (Transition(name, 0) for name in Scores._fields)
_ANCHOR, _FOLLOW, _CLOSE, _EMPTY = (Transition(name, 1) for name in Scores._fields)

Stage = Literal["plain", "decisive", "full"]
"""The training stages, in order.

- `plain`: words predict only anchors, lengths and category changes. This model has one good optimum, where a
  phrase predicts its anchor; from a cold start the full model also has optima shifted by one action.
- `decisive`: an anchor outside the phrase's most probable category is penalised. Otherwise "walk to the desk"
  learns to occasionally name a pickup, which scores higher than a category change.
"""
_Factors = list[tuple[BernoulliFactor | CategoricalFactor, list[str]]]
"""Each factor with the names of the logit slices whose sum is its input."""


class AnchoredScorer(Scorer):
    rows = 2
    decodes_posteriors = True
    uses_bigrams = True

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.settings = settings.plus
        self.merges_runs = vocabulary.merges_runs
        action_count = len(vocabulary.actions)
        detail_count = len(vocabulary.details)
        size = self.settings.size
        category_count = len(set(vocabulary.categories.values()))
        mixing_count = category_count if category_count > 1 and self.category_penalty is None else 0
        widths = (
            dict.fromkeys(("anchors", "followers", "stop_after"), action_count)
            | {"details": detail_count}
            | dict.fromkeys(("stop", "no_lead", "stop_lead", "silent"), 1)
            | {"mixing": 2 * mixing_count}  # In the lead-in, and after the anchor.
        )
        offsets = [0, *accumulate(widths.values())]
        self._logit_slices = {
            name: slice(*pair) for name, pair in zip(widths, pairwise(offsets), strict=True)
        }
        shape = (max(len(vocabulary.features), 1), size)
        self.weights: dict[str, FloatArray] = {
            "features": 0.1 * np.random.default_rng(settings.seed).standard_normal(shape, np.float32),
            "feature_bias": _allocate_zeros(size),
            # With zero outputs all phrases start equal, so the data breaks the symmetry, not the seed.
            "output": _allocate_zeros(offsets[-1], size),
            "output_bias": _allocate_zeros(offsets[-1]),
            # Added to the log-odds that a lead-in starts by continuing the previous phrase's run.
            "run_sharing": _allocate_zeros(),
        }
        self.next_action = _allocate_zeros(action_count + 1, action_count)
        """Bigram log-probabilities given the previous action; the last row is for an episode's start."""
        self.any_action = _allocate_zeros(action_count)
        self.detail_given_action = _allocate_zeros(action_count, detail_count)
        self.seen_details = np.zeros((action_count, detail_count), np.bool_)
        """The (action, detail) pairs seen in training. Other pairs do not affect the scores."""
        self.mixing_prior = _allocate_zeros(mixing_count)
        """Per category, the prior log-odds that a phrase continues into another category."""
        self.anchors_in_context = np.array(False)
        """Whether anchors are conditioned on the previous action, as in the calibration model."""
        self.step_ends = _allocate_zeros(action_count, action_count)
        """From `estimate_step_end_odds`. All zeros disables the step-boundary scores."""
        self.uniform_prior = _allocate_zeros()
        """The cost, in nats, of an action per phrase of distance from the uniform segmentation."""

    def arrays(self) -> Mapping[str, NDArray[Any]]:
        return self.weights | {
            "next_action": self.next_action,
            "any_action": self.any_action,
            "detail_given_action": self.detail_given_action,
            "seen_details": self.seen_details,
            "mixing_prior": self.mixing_prior,
            "anchors_in_context": self.anchors_in_context,
            "step_ends": self.step_ends,
            "uniform_prior": self.uniform_prior,
        }

    def one_thread(self) -> AbstractContextManager[object]:
        return _get_threadpool_controller().limit(limits=1, user_api="blas")

    def copy_weights(self, start: "AnchoredScorer") -> None:
        """Copy the weights of `start`, whose features and details must be a prefix of this scorer's."""
        weights, start_weights = self.weights, start.weights
        weights["features"][: len(start_weights["features"])] = start_weights["features"]
        for name in ("feature_bias", "run_sharing"):
            weights[name][...] = start_weights[name]
        for name in ("output", "output_bias"):
            for part, rows in self._logit_slices.items():
                start_rows = start_weights[name][start._logit_slices[part]]
                weights[name][rows][: len(start_rows)] = start_rows

    def estimate_background(self, corpus: EncodedCorpus, start: "AnchoredScorer | None" = None) -> None:
        """Estimate the text-independent tables from `corpus`, with those of `start` as pseudo-counts."""
        pairs, details = np.full(self.next_action.shape, 0.1), np.full(self.detail_given_action.shape, 0.01)
        if start:
            self.seen_details[:, : start.seen_details.shape[1]] = start.seen_details
            for counts, log_probabilities in (
                (pairs, start.next_action),
                (details, start.detail_given_action),
            ):
                counts[:, : log_probabilities.shape[1]] += _WARM_START_PSEUDO_COUNTS * np.exp(
                    log_probabilities
                )
        actions, lengths = corpus.actions.values, corpus.num_actions[corpus.num_actions > 0]
        ends, previous = np.cumsum(lengths), np.roll(actions, 1)
        previous[ends - lengths] = len(self.any_action)
        np.add.at(pairs.ravel(), previous * len(self.any_action) + actions, 1.0)
        np.add.at(details.ravel(), detail_indices := actions * len(details[0]) + corpus.details.values, 1.0)
        self.seen_details.ravel()[detail_indices] = True
        tables = (self.next_action, self.any_action, self.detail_given_action)
        for log_probabilities, counts in zip(tables, (pairs, pairs.sum(0), details), strict=True):
            log_probabilities[:] = np.log(counts / counts.sum(-1, keepdims=True))
        if category_count := len(self.mixing_prior):
            # The end of an episode is the only observed phrase end. If episodes end with a manipulation, a
            # phrase more probably goes from navigation to manipulation than the reverse.
            final_categories = self._categories[actions[ends - 1]]
            final_frequencies = np.bincount(final_categories, minlength=category_count) / len(ends)
            self.mixing_prior[:] = _MIXING_LOGIT - _FINAL_CATEGORY_NATS * final_frequencies

    def learn_step_ends(self, batches: Iterable[Batch]) -> None:
        """Re-estimate `step_ends` from the current posterior of phrase ends in `batches`."""
        end_posteriors = (
            (batch, ScoreTable(batch, self.sum_paths(self.scores(batch), batch)[1])[_CLOSE])
            for batch in filter(has_step_boundaries, batches)
        )
        self.step_ends[:] = estimate_step_end_odds(end_posteriors, len(self.step_ends))

    def learn_uniform_prior(self, batches: Iterable[Batch]) -> None:
        """Set `uniform_prior` to the posterior precision of the phrase ends around the uniform ones."""
        self.uniform_prior.fill(0)
        # One pseudo-observation at distance 1 keeps the precision finite.
        squared_distance = end_count = 1.0
        for batch in batches:
            ends = ScoreTable(batch, self.sum_paths(self.scores(batch), batch)[1])[_CLOSE]
            ordinals, phrase_counts = np.arange(1, ends.shape[1] + 1), batch.num_phrases[:, None]
            ends *= (ordinals < phrase_counts)[..., None]  # The last phrase's end is fixed.
            uniform_ends = -(-ordinals * batch.num_actions[:, None] // phrase_counts)
            squared_distance += (
                ends * (np.arange(1, ends.shape[2] + 1) - uniform_ends[..., None]) ** 2
            ).sum()
            end_count += ends.sum()
        self.uniform_prior.fill(end_count / squared_distance)

    def compute_log_likelihood(self, batch: Batch) -> float:
        """Return the summed log-probability of the actions, without the unnormalised penalties."""
        model = copy(self)
        model.category_penalty, model.step_ends, model.uniform_prior = 0.0, 0 * self.step_ends, np.zeros(())
        # Otherwise a model with merged runs loses probability to anchors that repeat the previous action.
        model.anchors_in_context = np.array(True)
        return model.compute_gradients(batch, "full", None, 1)[0]

    def scores(self, batch: Batch) -> Scores:
        return self.explain(batch)[0]

    def explain(self, batch: Batch) -> tuple[Scores, FloatArray]:
        table = ScoreTable.create_zeros(batch, self.rows)
        logits = self._split_logits(PhraseEncoder(self.weights, batch).logits)
        if self.step_ends.any():
            logits["anchors"] *= _ANCHOR_WEIGHT
            table[_EMPTY][:] -= (_ANCHOR_WEIGHT - 1) * self.settings.empty_penalty
        self._add_anchor_scores(table, logits, is_plain=False)
        anchor_evidence = (
            table[_ANCHOR] + (self._get_bigram_scores(batch) - self.any_action[batch.actions])[:, None]
        )
        self._add_transition_scores(table, logits, is_plain=False)
        return table.scores, anchor_evidence

    def compute_gradients(
        self, batch: Batch, stage: Stage, dropout: FloatArray | None, scale: float
    ) -> tuple[float, dict[str, FloatArray]]:
        """Return the summed log-likelihood of `batch` and the gradients of `scale` times that sum."""
        table = ScoreTable.create_zeros(batch, self.rows)
        encoder = PhraseEncoder(self.weights, batch, dropout)
        logits = self._split_logits(encoder.logits)
        is_plain = stage == "plain"
        factors = self._add_anchor_scores(table, logits, is_plain)
        factors += self._add_transition_scores(table, logits, is_plain)
        if stage == "decisive" and len(self.mixing_prior):
            table.add(
                _ANCHOR, _CATEGORY_MARGIN_WEIGHT * self._compute_category_margins(batch, logits["anchors"])
            )
        totals, posterior_scores = self.sum_paths(table.scores, batch)
        posteriors, logit_gradients = ScoreTable(batch, posterior_scores), np.zeros_like(encoder.logits)
        for factor, parts in factors:
            gradient = factor.compute_gradient(posteriors)
            for part in (logit_gradients[:, self._logit_slices[name]] for name in parts):
                part += gradient if part.shape == gradient.shape else gradient.sum(1, keepdims=True)
        sharing_gradient = (
            0 if self.merges_runs else (posteriors[_OPEN_LEAD] * self._compute_run_sharing(batch)[1]).sum()
        )
        logit_gradients *= scale
        gradients = encoder.compute_gradients(logit_gradients) | {
            "run_sharing": np.array(scale * sharing_gradient, np.float32)
        }
        is_valid = np.arange(batch.actions.shape[1]) < batch.num_actions[:, None]
        return float(totals.sum() + self._get_bigram_scores(batch)[is_valid].sum()), gradients

    def _split_logits(self, logits: FloatArray) -> dict[str, FloatArray]:
        return {name: logits[:, part] for name, part in self._logit_slices.items()}

    def _get_bigram_contexts(self, batch: Batch) -> IntArray:
        """Return each action's row index in `next_action`, [batch, actions]."""
        previous = np.roll(batch.actions, 1, axis=1)
        previous[:, 0] = len(self.any_action)
        return previous

    def _get_bigram_scores(self, batch: Batch) -> FloatArray:
        """Return each action's bigram log-probability, [batch, actions]."""
        return self.next_action[self._get_bigram_contexts(batch), batch.actions]

    def _add_anchor_scores(
        self, table: ScoreTable, logits: dict[str, FloatArray], is_plain: bool
    ) -> _Factors:
        """Add the score of each action as a phrase's anchor, including its run length or object."""
        actions, details = table.batch.actions, table.batch.details
        if self.anchors_in_context and not is_plain:
            base, contexts = self.next_action, self._get_bigram_contexts(table.batch)
        else:
            base, contexts = self.any_action[None], np.zeros_like(actions)
        table.add(_ANCHOR, (base[contexts, actions] - self._get_bigram_scores(table.batch))[:, None])
        factors: _Factors = [
            (CategoricalFactor(table, _ANCHOR, logits["anchors"], base, contexts, actions), ["anchors"])
        ]
        if self.settings.details and not is_plain:
            outcomes = np.where(self.seen_details[actions, details] & (details != 0), details, NO_COLUMN)
            factor = CategoricalFactor(
                table, _ANCHOR, logits["details"], self.detail_given_action, actions, outcomes
            )
            factors.append((factor, ["details"]))
        return factors

    def _compute_category_margins(self, batch: Batch, logits: FloatArray) -> FloatArray:
        """Return each action's category log-odds against the phrase's best, [batch, phrases, actions]."""
        odds = np.exp(logits - logits.max(1, keepdims=True) + self.any_action)
        one_hot = np.eye(len(self.mixing_prior), dtype=np.float32)[self._categories]
        category_odds = (odds @ one_hot).clip(1e-30)
        log_odds = np.log(category_odds / category_odds.max(1, keepdims=True))
        return log_odds[batch.phrases[:, :, None], self._categories[batch.actions][:, None]]

    def _add_transition_scores(
        self, table: ScoreTable, logits: dict[str, FloatArray], is_plain: bool
    ) -> _Factors:
        batch = table.batch
        actions, previous = batch.actions, self._get_bigram_contexts(batch)
        no_lead = BernoulliFactor(table, logits["no_lead"])
        stop_lead = BernoulliFactor(table, logits["stop_lead"])
        # Without run merging, the words predict which phrases have no actions ("wait there"). With merging,
        # that would let ordinary commands drop their action.
        empty = BernoulliFactor(
            table, logits["silent"] * (not self.merges_runs) - self.settings.empty_penalty
        )
        stop = BernoulliFactor(table, logits["stop"] if is_plain else logits["stop"] + logits["stop_after"])
        for factor, true_transition, false_transition in (
            (no_lead, _NO_LEAD, _OPEN_LEAD),
            (stop_lead, _CLOSE_LEAD, _LEAD),
            (empty, _EMPTY, _ANCHOR),
        ):
            factor.add_true(true_transition)
            factor.add_all_false(false_transition)
        factors: _Factors = [(no_lead, ["no_lead"]), (stop_lead, ["stop_lead"])]
        if is_plain:
            stop.add_true(_CLOSE)
            stop.add_all_false(_FOLLOW)
            factors.append((stop, ["stop"]))
        else:
            stop.add_true(_CLOSE, actions)
            stop.add_false(_FOLLOW, previous)
            followers = CategoricalFactor(
                table, _FOLLOW, logits["followers"], self.next_action, previous, actions
            )
            factors += [(stop, ["stop", "stop_after"]), (followers, ["followers"])]
        if not self.merges_runs:
            table.add(_OPEN_LEAD, self._compute_run_sharing(batch)[0])
            # If phrases rarely start inside a run, they rarely end inside one. The likelihood is almost flat
            # in the assignment of the rest of a run, so this term has no gradient.
            run_continues = batch.shift_left(actions == previous, False)
            table.add(_CLOSE, self.weights["run_sharing"].clip(max=0) * run_continues[:, None])
            factors.append((empty, ["silent"]))
        if self.uniform_prior:
            uniform_scores = _compute_distance_from_uniform(batch) * -self.uniform_prior
            for transition in (_OPEN_LEAD, _LEAD, _ANCHOR, _FOLLOW):
                table.add(transition, uniform_scores)
        if self.step_ends.any():
            table.add(_CLOSE, compute_step_end_scores(self.step_ends, batch))
        return factors + self._add_category_scores(table, logits["mixing"])

    def _add_category_scores(self, table: ScoreTable, logits: FloatArray) -> _Factors:
        """Add the cost of category changes inside a phrase.

        Their count is geometric, so a change always has a cost. Otherwise "pick up the pen" would learn to
        take the last actions of the preceding walk.
        """
        batch, category_count = table.batch, len(self.mixing_prior)
        changes = self.find_category_changes(batch.actions)
        if self.category_penalty:
            cost = np.float32(-self.category_penalty) * changes
            for transition, move_cost in (
                (_LEAD, cost),
                (_CLOSE_LEAD, batch.shift_left(cost, 0)),
                (_FOLLOW, cost),
            ):
                table.add(transition, move_cost[:, None])
        if self.category_penalty is not None or not category_count:
            return []
        mixing = BernoulliFactor(table, logits + np.tile(self.mixing_prior, 2))
        previous_categories = np.roll(self._categories[batch.actions], 1, axis=1)
        mixing.add_true(_LEAD, in_lead := np.where(changes, previous_categories, NO_COLUMN))
        mixing.add_true(_CLOSE_LEAD, batch.shift_left(in_lead, NO_COLUMN))
        mixing.add_true(_FOLLOW, np.where(changes, category_count + previous_categories, NO_COLUMN))
        for transition in (_OPEN_LEAD, _NO_LEAD):  # Every phrase takes exactly one of these.
            mixing.add_all_false(transition)
        return [(mixing, ["mixing"])]

    def _compute_run_sharing(self, batch: Batch) -> tuple[FloatArray, FloatArray]:
        """Return the `run_sharing` term of each action's score and its derivative, [batch, 1, actions]."""
        previous, sharing = self._get_bigram_contexts(batch)[:, None], self.weights["run_sharing"]
        in_run = batch.actions[:, None] == previous
        repeats = np.append(np.exp(self.next_action.diagonal()), np.float32(0))[previous]
        total = 1 + repeats * np.expm1(sharing)
        return sharing * in_run - np.log(total), in_run - repeats * np.exp(sharing) / total


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _allocate_zeros(*shape: int) -> FloatArray:
    return np.zeros(shape, np.float32)


def _compute_distance_from_uniform(batch: Batch) -> FloatArray:
    """Return the distance in phrases, at most 2, from the uniform segmentation.

    It breaks ties inside a run that phrases share, where the text often does not determine the boundary.
    """
    uniform_indices = (
        np.arange(batch.actions.shape[1]) * batch.num_phrases[:, None] // batch.num_actions.clip(1)[:, None]
    )
    distance = np.abs(np.arange(batch.phrases.shape[1])[:, None] - uniform_indices[:, None])
    return distance.clip(max=2).astype(np.float32)


class PhraseEncoder:
    """The logits of a batch's distinct phrases: a bag of embeddings, a tanh and a linear layer."""

    def __init__(
        self, weights: Mapping[str, FloatArray], batch: Batch, dropout: FloatArray | None = None
    ) -> None:
        """Run the forward pass. `dropout` holds one scale factor per feature of `batch`."""
        feature_counts = batch.num_features
        self._weights, self._features = weights, batch.features
        self._phrases = np.arange(len(feature_counts)).repeat(feature_counts)
        self._scales = (1 / np.sqrt(feature_counts.clip(1).astype(np.float32))).repeat(feature_counts)
        if dropout is not None:
            self._scales *= dropout
        bags = np.tile(weights["feature_bias"], (len(feature_counts), 1))
        _add_rows(bags, self._phrases, weights["features"], self._features, self._scales)
        self._hidden = np.tanh(bags)
        self.logits = self._hidden @ weights["output"].T + weights["output_bias"]
        """[distinct phrases, outputs]"""

    def compute_gradients(self, logit_gradients: FloatArray) -> dict[str, FloatArray]:
        bag_gradients = (logit_gradients @ self._weights["output"]) * (1 - self._hidden**2)
        feature_gradients = np.zeros_like(self._weights["features"])
        _add_rows(feature_gradients, self._features, bag_gradients, self._phrases, self._scales)
        return {
            "features": feature_gradients,
            "feature_bias": bag_gradients.sum(0),
            "output": logit_gradients.T @ self._hidden,
            "output_bias": logit_gradients.sum(0),
        }


@numba.njit(cache=True, nogil=True)
def _add_rows(
    sums: FloatArray, targets: IntArray, rows: FloatArray, sources: IntArray, scales: FloatArray
) -> None:
    for index in range(len(scales)):
        target, source, scale = targets[index], sources[index], scales[index]
        for column in range(sums.shape[1]):
            sums[target, column] += scale * rows[source, column]
