import random

from a2lctc import Aligner, PlusSettings, Settings, make_episode
from alfred_ext.data.actions import ACTION_CATEGORIES
from tests.factories import compute_span_accuracy, make_two_category_episodes

FAST_SETTINGS = Settings(plus=PlusSettings(min_steps=120))


def get_action_groups(aligner):
    categories = aligner.vocabulary.categories
    return {
        frozenset(action for action in categories if categories[action] == category)
        for category in categories.values()
    }


def test_learned_category_penalty_outperforms_fixed_penalty():
    episodes, gold_spans = make_two_category_episodes(60, in_order=True)
    learned, fixed = (
        Aligner.fit(episodes, Settings(kind_penalty=nats, merge_runs=True), kinds=ACTION_CATEGORIES)
        for nats in (None, 8)
    )
    assert (
        compute_span_accuracy(learned.align(episodes), gold_spans)
        > 0.95
        > compute_span_accuracy(fixed.align(episodes), gold_spans)
    )


def test_categories_are_inferred_when_half_of_the_phrases_mix_them():
    episodes, gold_spans = make_two_category_episodes(80)
    aligner = Aligner.fit(episodes)
    assert frozenset(["MoveAhead_25", "RotateLeft_90", "RotateRight_90"]) in get_action_groups(aligner)
    assert compute_span_accuracy(aligner.align(episodes), gold_spans) > 0.95


def test_object_partition_is_rejected_when_every_phrase_mixes_it():
    rng, episodes = random.Random(0), []
    meanings = {
        "boil": ["fill", "add", "wait"],
        "fry": ["oil", "add", "stir"],
        "bake": ["oil", "put", "wait"],
    }
    for _ in range(100):
        phrases = rng.choices(list(meanings), k=rng.randint(2, 4))
        actions = [action for phrase in phrases for action in meanings[phrase]]
        objects = ["rice" * (action in ("add", "put")) for action in actions]
        episodes.append(make_episode(phrases=phrases, actions=actions, objects=objects))
    aligner = Aligner.fit(episodes, FAST_SETTINGS)
    assert get_action_groups(aligner) == set()
    assert all(
        subtask.end - subtask.start == 3 for alignment in aligner.align(episodes) for subtask in alignment
    )


def test_terminal_action_is_not_a_category():
    rng, episodes = random.Random(0), []
    meanings = {"go left": "LFFF", "go right": "RFFF", "go on": "FF"}
    for _ in range(100):
        phrases = rng.choices(list(meanings), k=3)
        actions = [*"".join(map(meanings.get, phrases)), "stop"]
        episodes.append(make_episode(phrases=[*phrases, "wait there"], actions=actions))
    assert get_action_groups(Aligner.fit(episodes, FAST_SETTINGS)) == set()
