"""Model selection on generated corpora whose true spans are known."""

import random
from itertools import accumulate, pairwise, product

import numpy as np
import pytest

from a2lctc import Aligner, AlignmentError, PlusSettings, Settings, make_episode
from a2lctc.batches import EncodedCorpus
from a2lctc.scorers.anchored import AnchoredScorer
from a2lctc.selection import Candidate, count_span_votes
from a2lctc.vocabulary import Vocabulary
from tests.factories import compute_span_accuracy

FAST_PLUS = PlusSettings(min_steps=90)


def generate_turns_and_walks(max_length):
    rng, episodes, gold_spans = random.Random(0), [], []
    for _ in range(100):
        phrases, runs = [], []
        for turn in rng.choices(["left", "right"], k=rng.randint(2, 3)):
            phrases += [f"turn {turn}", "walk to the door"]
            runs += [[turn], ["forward"] * rng.randint(3, max_length)]
        episodes.append(make_episode(phrases=phrases, actions=[action for run in runs for action in run]))
        gold_spans.append(list(pairwise([0, *accumulate(map(len, runs))])))
    return episodes, gold_spans


@pytest.mark.parametrize("max_length", [6, 40])
def test_runs_are_merged_when_each_phrase_has_one_run(max_length):
    episodes, gold_spans = generate_turns_and_walks(max_length)
    aligner = Aligner.fit(episodes, Settings(plus=FAST_PLUS))
    assert aligner.vocabulary.merges_runs
    assert compute_span_accuracy(aligner.align(episodes), gold_spans) == 1


def test_explicit_settings_are_not_overridden():
    episodes, plus = generate_turns_and_walks(6)[0], PlusSettings(min_steps=3)
    assert not Aligner.fit(episodes, Settings(merge_runs=False, plus=plus)).vocabulary.merges_runs
    kinds = {"left": "turn", "right": "turn", "forward": "move"}
    candidates = Aligner.fit(episodes, Settings(plus=plus), kinds=kinds).candidates
    assert [candidate.vocabulary.categories for candidate in candidates] == [kinds, kinds]
    assert not Aligner.fit(episodes, Settings(merge_runs=True, plus=plus), kinds=kinds).candidates


def test_selection_score_requires_a_likelihood():
    episodes, _ = generate_turns_and_walks(6)
    with pytest.raises(AlignmentError, match="'uniform' has no likelihood"):
        Aligner.fit(episodes, Settings(method="uniform")).compute_selection_score(episodes)


def test_likelihood_sums_to_one_over_action_sequences():
    """The category penalty and the uniform prior would reduce the sum if they were included."""
    vocabulary = Vocabulary(["go"], ["a", "b"], False, [""], {"a": "move", "b": "handle"})
    sequences = [actions for length in range(10) for actions in product("ab", repeat=length)]
    episodes = [make_episode(phrases=["go"], actions=actions) for actions in sequences]
    scorer, corpus = AnchoredScorer(vocabulary, Settings()), EncodedCorpus(episodes, vocabulary, True)
    scorer.estimate_background(corpus)
    scorer.uniform_prior.fill(1)
    scorer.weights["output_bias"][:] = 1  # Short spans, so that longer sequences are negligible.
    total = np.exp([scorer.compute_log_likelihood(batch) for batch in corpus.iterate_batches(1)]).sum()
    assert total == pytest.approx(1, abs=0.005)


def test_votes_are_weighted_by_score_and_span_probability():
    first = Candidate(None, None, np.log(3), [[0, 1, 3, 4]], [np.array([1.0, 0.5, 0.2])])
    second = Candidate(None, None, 0.0, [[0, 2, 3, 4]], [np.array([1.0, 0.5, 0.9])])
    assert count_span_votes([first, second], [7]) == pytest.approx(
        {(7, 0, 0, 1): 0.75, (7, 0, 0, 2): 0.25, (7, 1, 1, 3): 0.75, (7, 1, 2, 3): 0.25, (7, 2, 3, 4): 1}
    )
