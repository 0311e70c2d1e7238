"""The analytic gradient of a2lctc-plus against finite differences."""

import numpy as np
import pytest

from a2lctc import PlusSettings, Settings, make_episode
from a2lctc.batches import EncodedCorpus
from a2lctc.scorers.anchored import AnchoredScorer
from a2lctc.vocabulary import Vocabulary

EPISODES = [
    make_episode(phrases=["go on", "take it", "go"], actions=list("ffltf"), objects=["", "", "", "pen", ""]),
    make_episode(phrases=["take it", "unknown"], actions=list("tlff"), objects=["cup", "", "", ""]),
    make_episode(phrases=["go", "go on", "take"], actions=["f"]),
]


@pytest.mark.parametrize("stage", ["plain", "full"])
@pytest.mark.parametrize(("merges_runs", "kind_penalty"), [(True, None), (False, None), (False, 2.0)])
def test_gradient_matches_finite_differences(merges_runs, kind_penalty, stage):
    kinds, details = {"f": "move", "l": "move", "t": "handle"}, ["", "length 1", "length 2", "pen", "cup"]
    vocabulary = Vocabulary(["go", "on", "take", "take it"], list(kinds), merges_runs, details, kinds)
    settings = Settings(kind_penalty=kind_penalty, plus=PlusSettings(size=3, empty_penalty=1.0))
    scorer, corpus = AnchoredScorer(vocabulary, settings), EncodedCorpus(EPISODES, vocabulary, True)
    scorer.estimate_background(corpus)
    scorer.anchors_in_context.fill(not merges_runs)
    rng, batch = np.random.default_rng(0), next(corpus.iterate_batches(3))
    for array in scorer.weights.values():
        array[...] = rng.normal(size=array.shape)
    scorer.weights["run_sharing"][...] = 0.5  # Below 0 it has a second effect, which is not trained.
    dropout = rng.uniform(0.5, 1.5, len(batch.features)).astype(np.float32)
    _, gradients = scorer.compute_gradients(batch, stage, dropout, scale=1)

    for name, weights in scorer.weights.items():
        for index in np.ndindex(weights.shape):
            value, totals = weights[index], []
            for step in (0.01, -0.01):
                weights[index] = value + step
                totals.append(scorer.compute_gradients(batch, stage, dropout, scale=1)[0])
            weights[index] = value
            assert gradients[name][index] == pytest.approx((totals[0] - totals[1]) / 0.02, abs=0.003), name
