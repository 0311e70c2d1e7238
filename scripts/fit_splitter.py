"""Fit the phrase splitter's classifier to labelled commands, and print the content of `weights.toml`.

    python scripts/fit_splitter.py tests/a2lctc/training_commands.txt > a2lctc/phrase_splitter/weights.toml

Different weights change the phrases, so increment `a2lctc.SPLITTER` with them.
"""

import re
import sys
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from a2lctc.phrase_splitter.punctuation import split_words
from a2lctc.phrase_splitter.splitter import find_phrase_ranges
from a2lctc.phrase_splitter.words import lookup_word

Example = tuple[list[str], bool]
"""A candidate boundary's features, and whether a command starts there."""

# The training commands over-represent exceptions. So the usage features are regularised less than the others,
# and an example that contradicts them has half the weight.
USAGE_SCALE = 3.0
EXCEPTIONS = {("word is action", False), ("word is tool", True), ("word is thing", True)}


def collect_examples(line: str) -> list[Example]:
    """Collect the candidates that the rules leave undecided in `line`, whose phrases are in brackets."""
    text = re.sub(r"[][]", "", line)
    starts = {match.start() - 2 * count for count, match in enumerate(re.finditer(r"\[", line))}
    parts = split_words(text)
    offsets = list(accumulate(map(len, parts)))[::2]
    examples = []

    def record_example(feature_names: Iterable[str], index: int) -> bool:
        while offsets[index] not in starts and lookup_word(parts[2 * index - 1]).role == "adverb":
            index -= 1
        examples.append((list(feature_names), offsets[index] in starts))
        return offsets[index] in starts

    find_phrase_ranges(text, record_example)
    return examples


def fit_weights(examples: list[Example]) -> dict[str, float]:
    vectorizer = DictVectorizer(sparse=False)
    features = vectorizer.fit_transform([dict.fromkeys(feature_names, 1) for feature_names, _ in examples])
    column_names = vectorizer.feature_names_
    scales = np.array([USAGE_SCALE if name.startswith("word is") else 1.0 for name in column_names])
    sample_weights = [
        0.5 if any((feature, label) in EXCEPTIONS for feature in feature_names) else 1.0
        for feature_names, label in examples
    ]
    model = LogisticRegression(fit_intercept=False, tol=1e-8, max_iter=1000)
    model.fit(features * scales, [label for _, label in examples], sample_weight=sample_weights)
    return dict(zip(column_names, model.coef_[0] * scales, strict=True))


def main(path: Path) -> None:
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    weights = fit_weights([example for line in lines for example in collect_examples(line)])
    print("# Log odds of a command for each feature in classifier.py. Written by scripts/fit_splitter.py.")
    for feature, weight in weights.items():
        print(f'"{feature}" = {weight:.2f}')


if __name__ == "__main__":
    main(Path(sys.argv[1]))
