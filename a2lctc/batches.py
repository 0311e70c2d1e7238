"""Encoding of episodes as id arrays, and padded batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from a2lctc.action_runs import find_token_boundaries
from a2lctc.arrays import IntArray, RaggedArray, pad_rows
from a2lctc.errors import AlignmentError
from a2lctc.records import Episode, Span
from a2lctc.vocabulary import TextFeatures, Vocabulary, build_index, describe_run_length

_Tokens = tuple[list[int], list[int], list[int]]
"""Boundaries, action ids and detail ids."""

_MAX_BATCH_CELLS = 2_000_000


class EncodingCache(NamedTuple):
    """Previously encoded texts and action sequences, valid for one vocabulary."""

    texts: dict[str, int]
    """Each text's row index in `features`."""
    features: RaggedArray
    tokens: dict[tuple[bool, tuple[str, ...], tuple[str, ...]], _Tokens]
    """Keyed by run merging, actions and objects; several instructions often describe one demonstration."""


@dataclass(frozen=True)
class Batch:
    """Padded id arrays. The action axis counts tokens, so a merged run is one entry. Padding is 0."""

    episodes: IntArray
    """[batch], episode indices in the corpus."""
    features: IntArray
    """The concatenated feature ids of the batch's distinct phrases."""
    num_features: IntArray
    """[distinct phrases]"""
    phrases: IntArray
    """[batch, phrases], indices of the distinct phrases."""
    steps: IntArray
    """[batch, phrases], each phrase's step index in its instruction."""
    actions: IntArray
    """[batch, actions]"""
    details: IntArray
    """[batch, actions]"""
    num_phrases: IntArray
    num_actions: IntArray

    def shift_left(self, values: NDArray[Any], fill_value: int) -> NDArray[Any]:
        """Shift `values`, [batch, actions], left by one action, with `fill_value` at each row's end."""
        has_next = np.arange(1, values.shape[1] + 1) < self.num_actions[:, None]
        return np.where(has_next, np.roll(values, -1, axis=1), fill_value)


def iterate_phrase_texts(episodes: Sequence[Episode]) -> Iterator[str]:
    return map(attrgetter("text"), chain.from_iterable(episode.phrases for episode in episodes))


class EncodedCorpus:
    def __init__(
        self,
        episodes: Sequence[Episode],
        vocabulary: Vocabulary,
        use_bigrams: bool,
        cache: EncodingCache | None = None,
        constraints: Sequence[Sequence[Span]] | None = None,
    ) -> None:
        """Encode `episodes`. A merged run is split at the start of each span in `constraints`."""
        self._action_ids = build_index(vocabulary.actions)
        self._detail_ids = build_index(vocabulary.details)
        cache = cache or EncodingCache({}, RaggedArray.from_rows([]), {})
        texts: dict[str, int] = defaultdict(count(len(cache.texts)).__next__, cache.texts)
        tokenized = dict(cache.tokens)
        self._phrases = RaggedArray(
            np.fromiter(map(texts.__getitem__, iterate_phrase_texts(episodes)), np.int64),
            np.array([len(episode.phrases) for episode in episodes], np.int64),
        )
        steps = (phrase.step for episode in episodes for phrase in episode.phrases)
        self._steps = RaggedArray(np.fromiter(steps, np.int64), self._phrases.lengths)
        new_features = TextFeatures(list(texts)[len(cache.texts) :], use_bigrams)
        self.features = cache.features + new_features.encode_texts(vocabulary.features)
        self.cache = EncodingCache(dict(texts), self.features, tokenized)
        tokens = []
        for episode in episodes:
            if not (
                encoded := tokenized.get(key := (vocabulary.merges_runs, episode.actions, episode.objects))
            ):
                encoded = self._tokenize(episode, find_token_boundaries(episode, vocabulary.merges_runs))
                tokenized[key] = encoded
            tokens.append(encoded)
        for index, spans in enumerate(constraints or ()):
            if extra_boundaries := {start for start, _ in spans}.difference(boundaries := tokens[index][0]):
                tokens[index] = self._tokenize(episodes[index], sorted([*boundaries, *extra_boundaries]))
        self.token_boundaries = [boundaries for boundaries, _, _ in tokens]
        self.actions = RaggedArray.from_rows([actions for _, actions, _ in tokens])
        self.details = RaggedArray.from_rows([details for _, _, details in tokens])
        self.num_phrases, self.num_actions = self._phrases.lengths, self.actions.lengths

    def __len__(self) -> int:
        return len(self.num_phrases)

    def _tokenize(self, episode: Episode, boundaries: list[int]) -> _Tokens:
        starts, objects = boundaries[:-1], episode.objects or ("",) * len(episode.actions)
        try:
            actions = [self._action_ids[episode.actions[start]] for start in starts]
        except KeyError as error:
            action_names = ", ".join(list(self._action_ids)[:20])
            raise AlignmentError(
                f"{episode.label}: unknown action {error}; expected one of {action_names}"
            ) from None
        details = [
            self._detail_ids.get(objects[start] or describe_run_length(end - start), 0)
            for start, end in pairwise(boundaries)
        ]
        return boundaries, actions, details

    def iterate_batches(
        self, size: int, episodes: IntArray | None = None, rng: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        """Yield batches of at most `size` episodes of similar length from `episodes` (default: all)."""
        episodes = np.arange(len(self)) if episodes is None else episodes
        lengths = self.num_actions[episodes].astype(np.float64)
        if rng:
            lengths *= rng.uniform(0.8, 1.25, len(lengths))
        groups = list(self._group_episodes(episodes[np.argsort(lengths, kind="stable")], size))
        for index in rng.permutation(len(groups)) if rng else range(len(groups)):
            yield self._build_batch(groups[index])

    def _group_episodes(self, sorted_indices: IntArray, size: int) -> Iterator[IntArray]:
        while len(sorted_indices):
            group = sorted_indices[:size]
            phrases, actions = (
                np.maximum.accumulate(counts[group]) for counts in (self.num_phrases, self.num_actions)
            )
            batch_size = max(np.sum(np.arange(1, len(group) + 1) * phrases * actions <= _MAX_BATCH_CELLS), 1)
            yield sorted_indices[:batch_size]
            sorted_indices = sorted_indices[batch_size:]

    def _build_batch(self, episodes: IntArray) -> Batch:
        distinct, phrases = np.unique(self._phrases.gather_rows(episodes), return_inverse=True)
        return Batch(
            episodes=episodes,
            features=self.features.gather_rows(distinct),
            num_features=self.features.lengths[distinct],
            phrases=pad_rows(phrases, self.num_phrases[episodes]),
            steps=self._steps.gather_padded(episodes),
            actions=self.actions.gather_padded(episodes),
            details=self.details.gather_padded(episodes),
            num_phrases=self.num_phrases[episodes],
            num_actions=self.num_actions[episodes],
        )
