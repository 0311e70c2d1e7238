"""Distributions parameterised by a phrase's logits, their lattice scores and their gradients.

A factor holds a table of log-probabilities with one row per distinct phrase. A transition's score at an
action is a sum of columns of such tables. So no exponential is computed per (phrase, action) pair, and a
gradient needs only the posterior counts of the columns.
"""

from typing import NamedTuple

import numba
import numpy as np

from a2lctc.arrays import FloatArray, IntArray
from a2lctc.batches import Batch
from a2lctc.lattice import Scores

NO_COLUMN = -1
"""The column index for an action to which a factor does not apply."""

_MAX_LOGIT = 60.0  # Keeps sums of exponentials within float32.


class Transition(NamedTuple):
    table: str
    """A field of `Scores`."""
    row: int
    """The index among the phrase's lattice rows."""


class ScoreTable:
    """A batch's scores or posteriors, indexed by transition."""

    def __init__(self, batch: Batch, scores: Scores) -> None:
        self.batch, self.scores = batch, scores
        rows = scores.skip.shape[1] // batch.phrases.shape[1]
        self.by_row = {
            name: array.reshape(*batch.phrases.shape, rows, -1) for name, array in scores._asdict().items()
        }
        """Views of shape [batch, phrases, rows, actions]. The action axis of `skip` has length 1."""

    @classmethod
    def create_zeros(cls, batch: Batch, rows: int) -> "ScoreTable":
        size, phrases = batch.phrases.shape
        enter, stay, leave = np.zeros((3, size, rows * phrases, batch.actions.shape[1]), np.float32)
        return cls(batch, Scores(enter, stay, leave, np.zeros((size, rows * phrases), np.float32)))

    def __getitem__(self, transition: Transition) -> FloatArray:
        """Return a view of shape [batch, phrases, actions]."""
        return self.by_row[transition.table][:, :, transition.row]

    def add(self, transition: Transition, values: FloatArray) -> None:
        """Add `values`, [batch, phrases or 1, actions], to the scores of `transition`."""
        self.by_row[transition.table][:, :, transition.row] += values


class _Factor:
    def __init__(self, score_table: ScoreTable, *tables: FloatArray) -> None:
        self._score_table, self._table = score_table, np.concatenate(tables, axis=1)
        self._added_columns: list[tuple[Transition, IntArray]] = []

    def _add_columns(self, transition: Transition, columns: IntArray | int) -> None:
        """Add the table's `columns`, [batch, actions] or a single index, to the scores of `transition`."""
        batch, scores = self._score_table.batch, self._score_table.by_row[transition.table]
        if isinstance(columns, int):
            columns = np.full((len(scores), scores.shape[3]), columns)
        _gather_scores(
            scores, transition.row, self._table, columns, batch.phrases, batch.num_phrases, batch.num_actions
        )
        self._added_columns.append((transition, columns))

    def _compute_counts(self, posteriors: ScoreTable) -> FloatArray:
        batch, counts = posteriors.batch, np.zeros_like(self._table)
        for transition, columns in self._added_columns:
            values = posteriors.by_row[transition.table]
            _scatter_posteriors(
                values, transition.row, counts, columns, batch.phrases, batch.num_phrases, batch.num_actions
            )
        return counts

    def compute_gradient(self, posteriors: ScoreTable) -> FloatArray:
        """Return the gradient of the batch's summed log-likelihood with respect to the factor's logits."""
        raise NotImplementedError


class BernoulliFactor(_Factor):
    """Independent binary variables, with logits of shape [distinct phrases, variables]."""

    def __init__(self, score_table: ScoreTable, logits: FloatArray) -> None:
        logits = np.ascontiguousarray(logits)
        self._variable_count, softplus_term = logits.shape[1], np.log1p(np.exp(-np.abs(logits)))
        self._log_true = np.minimum(logits, 0) - softplus_term
        log_false = np.minimum(-logits, 0) - softplus_term
        super().__init__(score_table, self._log_true, log_false, log_false.sum(1, keepdims=True))

    def add_true(self, transition: Transition, variables: IntArray | int = 0) -> None:
        self._add_columns(transition, variables)

    def add_false(self, transition: Transition, variables: IntArray) -> None:
        self._add_columns(transition, self._variable_count + variables)

    def add_all_false(self, transition: Transition) -> None:
        self._add_columns(transition, 2 * self._variable_count)

    def compute_gradient(self, posteriors: ScoreTable) -> FloatArray:
        counts = self._compute_counts(posteriors)
        true_counts = counts[:, : self._variable_count]
        false_counts = counts[:, self._variable_count : -1] + counts[:, -1:]
        return true_counts - (true_counts + false_counts) * np.exp(self._log_true)


class CategoricalFactor(_Factor):
    """The log-ratio of a categorical distribution, reweighted by exp(logits), to its base distribution."""

    def __init__(
        self,
        score_table: ScoreTable,
        transition: Transition,
        logits: FloatArray,
        base: FloatArray,
        contexts: IntArray,
        outcomes: IntArray,
    ) -> None:
        """Add the log-ratio of `outcomes` given `contexts`, both [batch, actions], to `transition`.

        `logits` is [distinct phrases, outcomes], and `base` is [contexts, outcomes] of log-probabilities.
        """
        logits = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
        is_used = np.bincount(contexts.ravel(), minlength=len(base)) > 0  # Sparse with many actions.
        contexts = (is_used.cumsum() - 1)[contexts]
        self._base, self._odds = np.exp(base[is_used]), np.exp(logits)
        self._normalizers = self._odds @ self._base.T
        super().__init__(score_table, logits, -np.log(self._normalizers))
        self._add_columns(transition, outcomes)
        self._add_columns(transition, np.where(outcomes == NO_COLUMN, NO_COLUMN, logits.shape[1] + contexts))

    def compute_gradient(self, posteriors: ScoreTable) -> FloatArray:
        counts, outcomes = self._compute_counts(posteriors), self._base.shape[1]
        return counts[:, :outcomes] - self._odds * ((counts[:, outcomes:] / self._normalizers) @ self._base)


@numba.njit(cache=True, nogil=True)
def _gather_scores(
    scores: FloatArray,
    row: int,
    table: FloatArray,
    columns: IntArray,
    phrases: IntArray,
    num_phrases: IntArray,
    num_actions: IntArray,
) -> None:
    for b in range(len(scores)):
        for t in range(max(min(num_actions[b], scores.shape[3]), 1)):
            column = columns[b, t]
            if column >= 0:
                for i in range(num_phrases[b]):
                    scores[b, i, row, t] += table[np.uint64(phrases[b, i]), column]


@numba.njit(cache=True, nogil=True)
def _scatter_posteriors(
    posteriors: FloatArray,
    row: int,
    counts: FloatArray,
    columns: IntArray,
    phrases: IntArray,
    num_phrases: IntArray,
    num_actions: IntArray,
) -> None:
    for b in range(len(posteriors)):
        for t in range(max(min(num_actions[b], posteriors.shape[3]), 1)):
            column = columns[b, t]
            if column >= 0:
                for i in range(num_phrases[b]):
                    counts[np.uint64(phrases[b, i]), column] += posteriors[b, i, row, t]
