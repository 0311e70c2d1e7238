import math

import numpy as np
import pytest

from alfred_ext.grounding.settings import Settings
from alfred_ext.grounding.words import (
    build_documents,
    rank_by_angle,
    select_negatives,
    select_words,
    tokenize,
)


def select_words_by_text(descriptions, **settings):
    words, _ = select_words(build_documents(descriptions), Settings(**settings))
    return {word.text: word for word in words}


def test_tokenize_ignores_case_punctuation_and_stop_words():
    text = "THIS is a child\N{RIGHT SINGLE QUOTATION MARK}s thin, RED-ish café\nblock 2"
    assert tokenize(text) == ["child", "thin", "red", "ish", "café", "block"]


def test_plural_maps_to_most_frequent_singular():
    documents = build_documents([["tomatoes knives glass berries"], ["tomato tomato tomatoe knife berry"]])
    assert documents[0] == [["tomato", "knife", "glass", "berry"]]


def test_tfidf_is_count_times_log_inverse_document_frequency():
    descriptions = [["red red cube", "red"], ["red ball"], ["blue ball"], ["green ball"]]
    words = select_words_by_text(descriptions, min_tfidf=1, positives="tfidf")
    assert set(words) == {"red", "cube", "blue", "green"}
    assert words["red"].tfidf == pytest.approx(3 * math.log(2))
    assert words["red"].is_positive.tolist() == [True, False, False, False]


def test_rare_mention_is_neither_positive_nor_in_document_frequency():
    descriptions = [["lemon"] * 18 + ["lime"] * 2, ["lime"] * 19 + ["lemon"]]
    assert select_words_by_text(descriptions)["lemon"].is_positive.tolist() == [True, False]
    assert not select_words_by_text(descriptions, min_tfidf=0)


def test_strength_is_normalized_per_word():
    descriptions = [["white corn"] * 3 + ["corn"] * 17, ["plum"] * 20, ["lime"] * 20]
    assert select_words_by_text(descriptions)["white"].strength.tolist() == [1, 0, 0]


def test_mention_adjacent_to_part_word_is_not_positive():
    descriptions = [["a red apple"], ["an apple slice"], ["slices of apple"], ["a red half apple"], ["a cup"]]
    assert select_words_by_text(descriptions)["apple"].is_positive.tolist() == [
        True,
        False,
        False,
        False,
        False,
    ]
    assert select_words_by_text(descriptions)["red"].is_positive.tolist() == [True, False, False, True, False]
    assert select_words_by_text(descriptions, part_words=())["apple"].is_positive.sum() == 4


def test_rank_by_angle_omits_nearest_third_per_positive():
    def create_unit_vectors(*degrees):
        return np.column_stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])

    # From 0 and 100 degrees: 10 gets 0 + 90, 60 gets 60 + 0, 170 gets 170 + 70.
    assert rank_by_angle(create_unit_vectors(0, 100), create_unit_vectors(10, 60, 170)).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("selector", "expected_count"), [("graded", 8), ("all", 8), ("random", 4), ("paragraph-vectors", 4)]
)
def test_negatives_are_deterministic_sized_and_exclude_positives(selector, expected_count):
    documents = build_documents([["red cube"]] * 2 + [["blue cube"]] * 4 + [["green ball"]] * 4)
    settings = Settings(negatives=selector, negative_share=0.5, vector_size=8, words=("red",))
    (red_word,), _ = select_words(documents, settings)
    is_negative = select_negatives([red_word], documents, settings)[0]
    assert is_negative.sum() == expected_count
    assert not is_negative[:2].any()
    assert (is_negative == select_negatives([red_word], documents, settings)[0]).all()


def test_paragraph_vectors_select_dissimilar_documents():
    fruit_descriptions, tool_descriptions = (
        ["ripe sweet juicy fruit"] * 100,
        ["heavy steel workshop tool"] * 100,
    )
    documents = build_documents(
        [[*fruit_descriptions, "lemon"]] + [fruit_descriptions] * 4 + [tool_descriptions] * 4
    )
    settings = Settings(
        negatives="paragraph-vectors", negative_share=0.5, vector_size=20, min_tfidf=0, words=("lemon",)
    )
    (lemon_word,), _ = select_words(documents, settings)
    assert np.flatnonzero(select_negatives([lemon_word], documents, settings)[0]).tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("It is green, not red.", ["green"]),
        ("This isn't a lemon but a lime", ["lime"]),
        ("Neither very round nor blue: a non-edible cube", ["cube"]),
        ("No, a red apple", ["red", "apple"]),
        ("not only red but round", ["red", "round"]),
    ],
)
def test_tokenize_drops_negated_words(text, expected):
    assert tokenize(text) == expected
