from collections import Counter
from itertools import chain, pairwise

from hypothesis import given
from hypothesis import strategies as st

from a2lctc.vocabulary import TextFeatures, tokenize


@given(st.lists(st.text("ab <>\n\u0301\u00df\u7ea2", max_size=8), max_size=6), st.booleans())
def test_batched_features_match_per_text_features(texts, use_bigrams):
    expected = [
        tokens + [" ".join(pair) for pair in pairwise(["<", *tokens, ">"]) if use_bigrams]
        for tokens in map(tokenize, texts)
    ]
    counts, features = Counter(chain(*expected)), TextFeatures(texts, use_bigrams)
    feature_names = features.get_most_frequent(4)
    assert [counts[feature] for feature in feature_names] == sorted(counts.values(), reverse=True)[:4]
    for row, expected_row in zip(features.encode_texts(feature_names).to_lists(), expected, strict=True):
        assert sorted(feature_names[index] for index in row) == sorted(
            feature for feature in expected_row if feature in feature_names
        )
