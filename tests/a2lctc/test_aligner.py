import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

import a2lctc
from a2lctc import Aligner, AlignmentError, PlusSettings, PublishedSettings, Settings, make_episode
from a2lctc.settings import METHODS
from a2lctc.storage import read_model, write_model
from tests.factories import compute_span_accuracy, list_spans, make_toy_episodes

FAST_SETTINGS = Settings(plus=PlusSettings(min_steps=60), published=PublishedSettings(max_epochs=2))
KINDS = {f"act{index}": "odd" if index % 2 else "even" for index in range(5)}


@pytest.fixture(scope="module")
def trained_aligner():
    return Aligner.fit(make_toy_episodes(300)[0])


def test_learns_word_meanings_without_categories(trained_aligner):
    episodes, gold_spans = make_toy_episodes(100, seed=1)
    baseline = Aligner.fit(episodes, Settings(method="uniform", merge_runs=False))
    assert compute_span_accuracy(trained_aligner.align(episodes), gold_spans) > 0.98
    assert compute_span_accuracy(baseline.align(episodes), gold_spans) < 0.5


def test_aligns_5000_actions_with_500_phrases(trained_aligner):
    (episode,), (gold_span_list,) = make_toy_episodes(1, seed=2, phrases=(500, 500))
    actions = [episode.actions[start] for start, _ in gold_span_list for _ in range(10)]
    (found,) = trained_aligner.align([replace(episode, actions=tuple(actions))])
    assert list_spans(found) == list(pairwise(range(0, 5001, 10)))


def test_episode_above_max_cells_raises():
    with pytest.raises(AlignmentError, match="at most 10,000,000"):
        make_episode(phrases=["go"] * 1001, actions=["a"] * 10_000)


@pytest.mark.parametrize(
    "words", [("红色", "绿叶", "蓝天", "灰尘", "粉笔"), ("लाल", "हरा", "नीला", "भूरा", "गुलाबी")]
)
def test_learns_from_non_latin_scripts(words):
    episodes, gold_spans = make_toy_episodes(200, words=words)
    assert compute_span_accuracy(Aligner.fit(episodes, FAST_SETTINGS).align(episodes), gold_spans) > 0.95


def test_result_is_invariant_to_renaming_words_and_actions():
    episodes, _ = make_toy_episodes(100)
    rng, names = random.Random(0), {}

    def obfuscate(name):
        return names.setdefault(name, f"x{rng.getrandbits(40)}")

    obfuscated = [
        make_episode(
            phrases=[" ".join(map(obfuscate, phrase.text.split())) for phrase in episode.phrases],
            actions=[*map(obfuscate, episode.actions)],
        )
        for episode in episodes
    ]
    plain, opaque = (Aligner.fit(episode, FAST_SETTINGS).align(episode) for episode in (episodes, obfuscated))
    assert [
        [(subtask.start, subtask.end, subtask.confidence) for subtask in episode] for episode in plain
    ] == [[(subtask.start, subtask.end, subtask.confidence) for subtask in episode] for episode in opaque]


@pytest.mark.parametrize("method", METHODS)
def test_spans_partition_the_actions_and_survive_save_and_load(method, tmp_path):
    edge_cases = [
        make_episode(phrases=["red", "green", "blue", "never seen"], actions=["act0", "act2"]),
        make_episode("", ["act1"] * 3),
        make_episode("red", []),
    ]
    episodes = make_toy_episodes(40)[0] + edge_cases
    aligner = Aligner.fit(episodes, replace(FAST_SETTINGS, method=method), kinds=KINDS)
    alignments = aligner.align(episodes)
    for episode, alignment in zip(episodes, alignments, strict=True):
        edges = [edge for span in list_spans(alignment) for edge in span]
        assert [phrase.text for phrase in alignment] == [phrase.text for phrase in episode.phrases]
        assert edges == sorted(edges) and edges[1:-1:2] == edges[2::2]
        assert (edges[0], edges[-1]) == (0, len(episode.actions))
        assert all(
            0 <= phrase.confidence <= 1 if aligner.settings.learns else phrase.confidence is None
            for phrase in alignment
        )
    aligner.save(tmp_path / "model")
    assert Aligner.load(tmp_path / "model").align(episodes) == alignments


def test_an_alignment_does_not_depend_on_its_batch(trained_aligner):
    episodes, _ = make_toy_episodes(20, seed=3)
    assert [list_spans(trained_aligner.align([episode])[0]) for episode in episodes] == list(
        map(list_spans, trained_aligner.align(episodes))
    )


def test_within_constraint_overrides_the_text(trained_aligner):
    episode = make_episode(["red. green", "", "blue"], ["act0", "act1", "act2", "act2", "act2"])
    assert list_spans(trained_aligner.align([episode])[0]) == [(0, 1), (1, 2), (2, 5)]
    assert list_spans(trained_aligner.align([episode], within=[[(0, 3), (3, 4), (4, 5)]])[0])[2] == (4, 5)


def test_within_constraint_splits_a_merged_run():
    episode = make_episode(["Walk to the desk", "Walk to the bed"], ["RotateLeft_90", *["MoveAhead_25"] * 4])
    assert list_spans(Aligner.pretrained().align([episode], within=[[(0, 3), (3, 5)]])[0]) == [(0, 3), (3, 5)]
    with pytest.raises(AlignmentError, match="has 0 entries; expected 1"):
        Aligner.pretrained().align([episode], within=[])


def test_unknown_action_raises_with_its_name(trained_aligner):
    with pytest.raises(AlignmentError, match="episode 7: unknown action 'fly'"):
        trained_aligner.align([make_episode("red", ["act0", "fly"], id="7")])


def test_fit_preserves_the_global_rng_state():
    before = torch.get_rng_state()
    Aligner.fit(make_toy_episodes(10)[0], replace(FAST_SETTINGS, method="a2lctc"))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("encoder", ["mean", "sum", "lstm"])
def test_the_published_scorer_learns_with_each_encoder(encoder):
    episodes, gold_spans = make_toy_episodes(256)
    settings = Settings(method="a2lctc", published=PublishedSettings(encoder=encoder, max_epochs=25))
    assert compute_span_accuracy(Aligner.fit(episodes, settings).align(episodes), gold_spans) > 0.6


def test_early_stopping_restores_the_best_weights():
    episodes, evaluated, scores = make_toy_episodes(64)[0], [], iter([1, 3, 2, 2, 9])
    settings = Settings(method="a2lctc", published=PublishedSettings(check_every=2, patience=2))

    def score(alignments):
        evaluated.append(alignments)
        return next(scores)

    aligner = Aligner.fit(episodes, settings, validation=(episodes, score))
    assert len(evaluated) == 4
    assert aligner.align(episodes) == evaluated[1] != evaluated[3]


def test_glove_vectors_are_read_from_a_file_and_stay_frozen(tmp_path):
    glove = tmp_path / "glove.txt"
    glove.write_text(
        "".join(f"{word} {' '.join([str(value)] * 50)}\n" for word, value in (("the", 1), ("red", 0.25)))
    )
    settings = Settings(method="a2lctc", published=PublishedSettings(glove=str(glove), max_epochs=1))
    aligner = Aligner.fit(make_toy_episodes(20)[0], settings)
    assert (
        aligner._scorer.arrays()["words.weight"][aligner.vocabulary.features.index("red")].tolist()
        == [0.25] * 50
    )
    glove.write_text("red 1 2 3\n")
    with pytest.raises(AlignmentError, match=r"glove\.txt: vectors of size 3"):
        Aligner.fit(make_toy_episodes(20)[0], settings)


def test_corrupt_file_and_newer_format_raise(tmp_path):
    file = tmp_path / "aligner.safetensors"
    file.write_bytes(b"junk")
    with pytest.raises(AlignmentError, match="not a saved aligner"):
        Aligner.load(tmp_path)
    save_file({}, file, metadata={"a2lctc": '{"format": 5}'})
    with pytest.raises(AlignmentError, match="format 5"):
        Aligner.load(tmp_path)


def test_weight_shape_mismatch_raises(trained_aligner, tmp_path):
    trained_aligner.save(tmp_path)
    header, weights = read_model(tmp_path)
    write_model(tmp_path, header, weights | {"features": weights["features"][:1]})
    with pytest.raises(AlignmentError, match="do not match"):
        Aligner.load(tmp_path)


def test_bundled_model_assigns_unmentioned_actions_to_adjacent_phrases():
    actions = [
        "LookDown_15",
        "RotateLeft_90",
        "MoveAhead_25",
        "MoveAhead_25",
        "LookDown_15",
        "OpenObject",
        "PickupObject",
        "CloseObject",
    ]
    found = a2lctc.align("Turn left and walk to the fridge. Take out the zzyzx.", actions)
    assert list_spans(found) == [(0, 2), (2, 5), (5, 8)]
    assert sum(file.stat().st_size for file in a2lctc.aligner.PRETRAINED.iterdir()) < 1_000_000


def test_navigation_phrases_may_share_a_run():
    rng, episodes, gold_spans = random.Random(0), [], []
    meanings = {"turn left": "L", "turn right": "R", "one step": "F", "walk to the door": "FFF"}
    for _ in range(500):
        phrases = rng.choices(list(meanings), k=4)
        episodes.append(make_episode(phrases=phrases, actions=list("".join(map(meanings.get, phrases)))))
        gold_spans.append(list(pairwise([0, *np.cumsum([len(meanings[phrase]) for phrase in phrases])])))
    assert compute_span_accuracy(Aligner.fit(episodes).align(episodes), gold_spans) > 0.9


def test_unknown_method_raises():
    with pytest.raises(AlignmentError, match="a2lctc_plus"):
        Aligner.fit(make_toy_episodes(3)[0], Settings(method="a2lctc_plus"))


def test_actions_may_be_integers():
    episodes = [make_episode(phrases=["a", "b"], actions=[0, 1, 1])]
    Aligner.fit(episodes, Settings(method="kind"), kinds={0: "x", 1: "y"}).save("model")
    assert list_spans(Aligner.load("model").align(episodes)[0]) == [(0, 1), (1, 3)]


def test_fit_is_lower_with_another_episodes_text(trained_aligner):
    episodes, _ = make_toy_episodes(50, seed=4, phrases=(5, 5))
    swapped = [replace(episode, phrases=other.phrases) for episode, other in pairwise(episodes)]
    own, others = (
        np.array([explanation.fit for explanation in trained_aligner.explain(episode_list)])
        for episode_list in (episodes, swapped)
    )
    assert (own[:, None] > others).mean() > 0.95


def test_warm_start_retains_old_words_and_learns_new_words(trained_aligner):
    training_episodes, _ = make_toy_episodes(12, seed=5, words=("rot", "green", "blau"))
    adapted = Aligner.fit(training_episodes, start=trained_aligner)
    episodes, gold_spans = make_toy_episodes(50, seed=6, words=("rot", "green", "blau", "grey", "pink"))
    assert compute_span_accuracy(adapted.align(episodes), gold_spans) > 0.98
    fits = [
        np.mean([explanation.fit for explanation in model.explain(episodes)])
        for model in (trained_aligner, adapted)
    ]
    assert fits[1] > fits[0] + 0.1


@pytest.mark.parametrize(
    ("action", "options", "message"),
    [
        ("fly", {}, "lacks the action 'fly'"),
        ("act0", {"kinds": KINDS}, "partitions the actions differently"),
        ("act0", {"settings": Settings(method="uniform")}, "uniform; expected a2lctc-plus"),
        ("act0", {"settings": Settings(kind_penalty=3)}, "kind_penalty=3"),
        ("act0", {"settings": Settings(merge_runs=False)}, "merge_runs=True, but settings has False"),
    ],
)
def test_incompatible_start_model_raises(trained_aligner, action, options, message):
    with pytest.raises(AlignmentError, match=message):
        Aligner.fit([make_episode("red", [action])], start=trained_aligner, **options)
