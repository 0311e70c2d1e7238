"""How strongly each word names each class, counted from the phrases that are aligned with interactions."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from alfred_ext.data.classes import CLASS_IDS, CLASSES
from alfred_ext.navigation.class_properties import CLASS_COUNT
from seq2seq.observation_schema import LANDMARK, STATUS, TARGET, StatusColumn
from seq2seq.records import NO_LABEL, Array, Example, IntArray
from seq2seq.vocabulary import SPECIAL_WORDS, Vocabulary

_MIN_CORRELATION = 0.15
_UNSLICED_CLASSES = np.array([CLASS_IDS.get(name.removesuffix("Sliced"), 0) for name in CLASSES])


def compute_word_scores(vocabulary: Vocabulary, demonstrations: Sequence[Example]) -> Array:
    """Return [words, classes]: the amount by which each pair's correlation exceeds `_MIN_CORRELATION`."""
    word_counts, class_counts = np.zeros((len(vocabulary.words), 1)), np.zeros(CLASS_COUNT)
    pair_counts, context_count = np.zeros((len(word_counts), CLASS_COUNT)), 0
    for example in demonstrations:
        for words, classes in _iterate_contexts(vocabulary, example):
            word_counts[words] += 1
            class_counts[classes] += 1
            pair_counts[np.ix_(words, classes)] += 1
            context_count += 1
    variances = word_counts * (context_count - word_counts) * class_counts * (context_count - class_counts)
    correlations = (context_count * pair_counts - word_counts * class_counts) / np.sqrt(variances.clip(1))
    correlations[: len(SPECIAL_WORDS)] = 0
    return (correlations[:, _UNSLICED_CLASSES] - _MIN_CORRELATION).clip(0).astype(np.float32)


def _iterate_contexts(vocabulary: Vocabulary, example: Example) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield the words and classes of each phrase with interactions or, without labels, of the episode."""
    (tokens, token_phrases), phrases = example.instruction, example.phrases
    if phrases is None or (phrases == NO_LABEL).all():
        token_phrases, phrases = np.zeros_like(token_phrases), np.zeros_like(example.actions)
    held_classes = cast("Array", example.observations[STATUS])[:, StatusColumn.HELD_CLASS]
    classes = np.stack([example.head_labels[TARGET], example.head_labels[LANDMARK], held_classes], 1)
    is_interaction = vocabulary.takes_mask[example.actions] & (phrases != NO_LABEL)
    for phrase in np.unique(phrases[is_interaction]):
        targets = classes[is_interaction & (phrases == phrase)]
        yield tokens[token_phrases == phrase], _UNSLICED_CLASSES[targets[targets > 0] % CLASS_COUNT]
