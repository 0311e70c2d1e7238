"""The interface between a learned model and the lattice."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from a2lctc.arrays import FloatArray, IntArray
from a2lctc.batches import Batch
from a2lctc.lattice import Scores, forward_backward
from a2lctc.settings import Settings
from a2lctc.vocabulary import Vocabulary


class Scorer(ABC):
    rows: ClassVar[int] = 1
    """The number of lattice rows per phrase. The last row is skipped if the phrase names no action."""
    decodes_posteriors: ClassVar[bool] = False
    """Whether to decode the per-action posterior marginals instead of the Viterbi path."""
    uses_bigrams: ClassVar[bool] = False
    """Whether a phrase's features are its word pairs as well as its words."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        names = list(dict.fromkeys(vocabulary.categories.values()))
        self._categories = np.array(
            [names.index(vocabulary.categories[action]) if names else 0 for action in vocabulary.actions]
        )
        self.category_penalty = settings.category_penalty
        """The cost of a category change inside a phrase, in nats, or None if it is learned."""

    @abstractmethod
    def scores(self, batch: Batch) -> Scores: ...

    def explain(self, batch: Batch) -> tuple[Scores, FloatArray | None]:
        """Return the scores and the anchor evidence, a log-likelihood ratio of [batch, phrases, actions].

        Only a generative scorer has evidence. Its scores must be log-ratios to a text-free model, so that
        their total is the episode's `fit`.
        """
        return self.scores(batch), None

    @abstractmethod
    def arrays(self) -> Mapping[str, NDArray[Any]]:
        """Return the arrays to save. They must not be copies, because loading writes into them."""

    @abstractmethod
    def one_thread(self) -> AbstractContextManager[object]:
        """Limit matrix products to one thread: they are too small to gain, and results stay deterministic."""

    def sum_paths(self, scores: Scores, batch: Batch) -> tuple[FloatArray, Scores]:
        """Run `forward_backward` with `rows` lattice rows per phrase."""
        return forward_backward(scores, self.rows * batch.num_phrases, batch.num_actions)

    def find_category_changes(self, actions: IntArray) -> NDArray[np.bool_]:
        """Return whether each action's category differs from the previous action's, [batch, actions]."""
        categories = self._categories[actions]
        return np.diff(categories, prepend=categories[:, :1]) != 0
