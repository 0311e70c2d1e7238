"""Step-boundary statistics, which locate unmentioned actions."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from a2lctc import Aligner, Episode, Phrase, Settings
from a2lctc.batches import EncodedCorpus
from a2lctc.scorers.step_boundaries import compute_step_end_scores, estimate_step_end_odds
from a2lctc.vocabulary import Vocabulary

KINDS = dict.fromkeys(["left", "right", "ahead"], "move") | dict.fromkeys(["take", "drop"], "handle")
MERGED = Settings(merge_runs=True)


def build_episode(steps, actions):
    phrases = [Phrase(text, step, (0, len(text))) for step, texts in enumerate(steps) for text in texts]
    return Episode(tuple(phrases), tuple(actions))


def generate_episodes(count, seed):
    """Generate episodes that alternate navigation and manipulation, each only partly mentioned.

    Also return, for each phrase, the span of the subgoal that it describes.
    """
    rng, episodes, ranges = random.Random(seed), [], []
    for _ in range(count):
        steps, actions, subgoal_spans = [], [], []
        for manipulation in ("take", "drop", "take", "drop"):
            turns = rng.choices(["left", "right"], k=rng.randint(2, 4))
            mentioned = [f"turn {turn}" for turn in turns if rng.random() < 0.6] or [f"turn {turns[0]}"]
            start, actions = len(actions), actions + [action for turn in turns for action in (turn, "ahead")]
            steps.append(mentioned)
            subgoal_spans += [(start, len(actions))] * len(mentioned)
            if rng.random() < 0.6:
                steps.append([f"{manipulation} it"])
                subgoal_spans.append((len(actions), len(actions) + 1))
            actions.append(manipulation)
        episodes.append(build_episode(steps, actions))
        ranges.append(subgoal_spans)
    return episodes, ranges


def compute_misalignment_rate(aligner, episodes, ranges):
    """Return the fraction of phrases whose span does not overlap their subgoal."""
    pairs = zip(aligner.align(episodes), ranges, strict=True)
    return np.mean(
        [
            min(subtask.end, end) <= max(subtask.start, start)
            for alignment, subgoal_spans in pairs
            for subtask, (start, end) in zip(alignment, subgoal_spans, strict=True)
        ]
    )


@pytest.fixture(scope="module")
def trained_aligner():
    return Aligner.fit(generate_episodes(200, seed=0)[0], MERGED, kinds=KINDS)


def test_step_boundaries_halve_the_misalignment_rate(trained_aligner):
    baseline = Aligner.fit(
        [episode.merge_steps() for episode in generate_episodes(200, seed=0)[0]], MERGED, kinds=KINDS
    )
    episodes, ranges = generate_episodes(200, seed=1)
    assert (
        compute_misalignment_rate(trained_aligner, episodes, ranges)
        < compute_misalignment_rate(baseline, episodes, ranges) / 2
    )
    with_steps, without = map(baseline.explain, (episodes, [episode.merge_steps() for episode in episodes]))
    assert [explanation.fit for explanation in with_steps] == [explanation.fit for explanation in without]


def test_step_end_odds_survive_save_and_load(trained_aligner):
    episodes, _ = generate_episodes(50, seed=2)
    trained_aligner.save("model")
    assert Aligner.load("model").explain(episodes) == trained_aligner.explain(episodes)


def test_fit_depends_on_step_boundaries_but_not_step_indices(trained_aligner):
    episodes, _ = generate_episodes(50, seed=2)

    def compute_fits(get_step):
        numbered = [
            replace(
                episode,
                phrases=tuple(
                    replace(phrase, step=get_step(index, phrase.step))
                    for index, phrase in enumerate(episode.phrases)
                ),
            )
            for episode in episodes
        ]
        return [explanation.fit for explanation in trained_aligner.explain(numbered)]

    one_text, given = compute_fits(lambda index, step: 0), compute_fits(lambda index, step: step)
    assert (
        compute_fits(lambda index, step: index)
        == one_text
        != given
        == compute_fits(lambda index, step: step * step + 3)
    )


def test_odds_and_scores_match_manual_counts():
    vocabulary = Vocabulary([], list("abc"), True, [""], {})
    episodes = [
        build_episode([["1", "2"], ["3"]], "abc"),
        build_episode([["1"], ["2", "3"], ["4"]], "bcab"),
        build_episode([["1"], ["2"]], "ab"),  # One phrase per step is uninformative.
    ]
    batch = next(EncodedCorpus(episodes, vocabulary, True).iterate_batches(3))
    assert batch.episodes.tolist() == [2, 0, 1]
    end_posteriors = np.tile(np.eye(4, dtype=np.float32), (3, 1, 1))  # Phrase i ends with action i.
    odds = estimate_step_end_odds([(batch, end_posteriors)], 3)
    # Of 5 ends of phrases 3 end a step: 1 of the 2 between a and b, both between b and c, none after c.
    probabilities = np.full((3, 3), 0.6)
    probabilities[0, 1], probabilities[1, 2], probabilities[2, 0] = 1.3 / 2.5, 2.3 / 2.5, 0.3 / 1.5
    assert odds == pytest.approx(np.log(probabilities / (1 - probabilities)))

    costs = -compute_step_end_scores(odds, batch)
    assert not costs[0].any()
    expected = [[odds[0, 1], odds[1, 2], 0, 0], [0] * 4, [0] * 4, [0] * 4]
    assert costs[1] == pytest.approx(np.array(expected))
    assert costs[2, 0] == pytest.approx([0, -odds[2, 0], 0, 0])
