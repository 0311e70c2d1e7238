"""Label-free model selection for a2lctc-plus by the integrated completed likelihood (ICL).

A candidate's score is the held-out log-probability of the actions and of the spans that it decodes. The
likelihood alone would prefer models that fit the actions by spreading probability over many alignments.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from a2lctc.arrays import FloatArray
from a2lctc.batches import EncodedCorpus
from a2lctc.categories import propose_categories
from a2lctc.decoding import SpanVotes, decode
from a2lctc.records import Episode
from a2lctc.scorers.anchored import AnchoredScorer
from a2lctc.scorers.anchored_trainer import fit_anchored
from a2lctc.settings import Settings
from a2lctc.vocabulary import Vocabulary

_MIN_SPAN_PROBABILITY = 1e-3  # `decode` rounds to 3 decimals.
_BATCH_SIZE = 128


class Candidate(NamedTuple):
    vocabulary: Vocabulary
    scorer: AnchoredScorer
    score: float
    """The held-out ICL, in nats per episode."""
    boundaries: list[list[int]]
    """The action indices of the phrase boundaries in each held-out episode."""
    probabilities: list[FloatArray]
    """The posterior probabilities of the spans between those boundaries."""


def evaluate_candidate(
    vocabulary: Vocabulary, scorer: AnchoredScorer, held_out: Sequence[Episode]
) -> Candidate:
    corpus = EncodedCorpus(held_out, vocabulary, use_bigrams=True)
    with scorer.one_thread():
        total = sum(map(scorer.compute_log_likelihood, corpus.iterate_batches(_BATCH_SIZE)))
    # Adding the run lengths makes the likelihood that of the raw actions, with or without run merging.
    actions, lengths = corpus.actions.values, np.concatenate(list(map(np.diff, corpus.token_boundaries)))
    action_counts, run_counts = np.bincount(actions), Counter(zip(actions, lengths, strict=True))
    total += sum(count * np.log(count / action_counts[action]) for (action, _), count in run_counts.items())
    boundaries, probabilities = [], []
    for decoded, starts in zip(decode(scorer, corpus), corpus.token_boundaries, strict=True):
        probabilities.append(np.maximum(decoded.confidences, _MIN_SPAN_PROBABILITY))
        boundaries.append([starts[token] for token in decoded.boundaries])
    total += np.log(np.concatenate(probabilities)).sum()
    return Candidate(vocabulary, scorer, float(total) / len(held_out), boundaries, probabilities)


def train_candidates(
    training: Sequence[Episode], held_out: Sequence[Episode], vocabulary: Vocabulary, settings: Settings
) -> Iterator[Candidate]:
    """Yield a model for each run merging and categories that `settings` and `vocabulary` leave open.

    Categories are proposed only with merged runs, unless `settings` disables merging.
    """
    merge_options = (False, True) if settings.merge_runs is None else (settings.merge_runs,)
    has_objects = any(any(episode.objects) for episode in training)
    for merges_runs in merge_options:
        categories = vocabulary.categories
        if not categories and settings.category_penalty != 0 and merges_runs == merge_options[-1]:
            categories = propose_categories([*training, *held_out], vocabulary.actions)
        base_vocabulary = replace(vocabulary, merges_runs=merges_runs, categories={})
        corpus = EncodedCorpus(training, base_vocabulary, use_bigrams=True)
        fit_anchored(base := AnchoredScorer(base_vocabulary, settings), corpus, settings.seed)
        # The score omits the category penalty, so it cannot separate two merged models that nearly agree.
        # Objects are independent evidence of categories, and the unmerged candidate can still reject them.
        requires_categories = categories and merges_runs and has_objects and settings.merge_runs is None
        if not (vocabulary.categories or requires_categories):
            yield evaluate_candidate(base_vocabulary, base, held_out)
        if categories:
            extended = replace(base_vocabulary, categories=categories)
            cold, warm = AnchoredScorer(extended, settings), AnchoredScorer(extended, settings)
            # Both have local optima: in `cold`, "open the door" may name a move of the preceding walk, and
            # `warm` may inherit spans that are shifted by one action. Keep the better final objective.
            warm.copy_weights(base)
            scorer = max(cold, warm, key=lambda model: fit_anchored(model, corpus, settings.seed)[-1])
            yield evaluate_candidate(extended, scorer, held_out)


def count_span_votes(candidates: Sequence[Candidate], episode_indices: Sequence[int]) -> SpanVotes:
    """Return the weighted fraction of `candidates` that decode each span of the held-out episodes.

    A vote's weight is the candidate's likelihood of one average episode times its probability of the span.
    """
    scores = np.array([candidate.score for candidate in candidates])
    votes: SpanVotes = defaultdict(float)
    for index, episode in enumerate(episode_indices):
        weights = np.stack([candidate.probabilities[index] for candidate in candidates])
        weights *= np.exp(scores - scores.max())[:, None]
        for candidate, fractions in zip(candidates, weights / weights.sum(0), strict=True):
            for phrase, (start, end) in enumerate(pairwise(candidate.boundaries[index])):
                votes[episode, phrase, start, end] += fractions[phrase]
    return votes
