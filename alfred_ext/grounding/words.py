"""Tokenize descriptions, then select the words to learn and their positive and negative examples."""

import math
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from alfred_ext.core.errors import UserError
from alfred_ext.grounding.settings import Settings

_STOP_WORDS = ENGLISH_STOP_WORDS - {"thick", "thin", "empty", "full"}
_WORD_PATTERN = re.compile(r"([^\W\d_]+)(?:['\N{RIGHT SINGLE QUOTATION MARK}][^\W\d_]+)?")
_NEGATION_PATTERN = re.compile(
    r"\b(?:not|no|non|never|neither|nor|without|\w+n['\N{RIGHT SINGLE QUOTATION MARK}]t)"
    r"[ -]+(?!only\b|just\b)"
    r"(?:(?:a|an|the|any|very|really|quite|exactly|at all|like|look|be) +)*\w+"
)
_PLURAL_SUFFIXES = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "fe"), ("ves", "f"))
_PREFIX_PART_WORDS = ("half", "semi", "sliced")
_PART_MENTION_WEIGHT = 0.1
_MIN_POSITIVE_STRENGTH = 1 / 3

Document = list[list[str]]
"""The tokens of each description of one object."""


@dataclass(frozen=True)
class CandidateWord:
    """A word selected for training. The arrays are indexed by object."""

    text: str
    tfidf: float
    """The maximum over all documents."""
    strength: NDArray[np.float64]
    """The object's mention rate relative to the word's typical rate, clipped to [0, 1]."""
    is_positive: NDArray[np.bool_]


def tokenize(text: str) -> list[str]:
    """Return the content words of `text`, excluding negated ones."""
    words = _WORD_PATTERN.findall(_NEGATION_PATTERN.sub(" ", unicodedata.normalize("NFKC", text).casefold()))
    return [word for word in words if word not in _STOP_WORDS and (len(word) > 1 or not word.isascii())]


def build_documents(descriptions: Sequence[Sequence[str]]) -> list[Document]:
    documents = [[tokenize(text) for text in texts] for texts in descriptions]
    frequencies = Counter(word for document in documents for words in document for word in words)
    singulars = {word: _convert_to_singular(word, frequencies) for word in frequencies}
    return [[[singulars[word] for word in words] for words in document] for document in documents]


def _convert_to_singular(word: str, frequencies: Counter[str]) -> str:
    """Return the most frequent singular of `word` in `frequencies`, or `word` if there is none ("lens")."""
    stems = (
        word.removesuffix(plural_suffix) + singular_suffix
        for plural_suffix, singular_suffix in _PLURAL_SUFFIXES
        if word.endswith(plural_suffix)
    )
    candidates = [stem for stem in stems if len(stem) > 1 and stem in frequencies]
    return max(candidates, key=frequencies.__getitem__, default=word)


def select_words(documents: Sequence[Document], settings: Settings) -> tuple[list[CandidateWord], list[str]]:
    """Return the words to learn, by descending tf-idf, and the words that apply to every document."""
    description_counts = np.array([len(document) for document in documents])
    is_automatic = settings.min_tfidf is None
    threshold = description_counts.mean() / 20 if settings.min_tfidf is None else settings.min_tfidf
    postings = _build_inverted_index(documents, {word.casefold() for word in settings.part_words})
    frequencies = Counter({word: len(entries) for word, entries in postings.items()})
    requested_words = {
        _convert_to_singular(word, frequencies) for text in settings.words for word in tokenize(text)
    }
    if settings.words and not requested_words:
        raise UserError(f"--words {' '.join(settings.words)} has only stop words, expected a content word")
    candidates, universal_words = [], []
    for text in sorted(requested_words & postings.keys() if requested_words else postings):
        counts, mentions = np.zeros((2, len(documents)))
        indices, *values = map(list, zip(*postings[text], strict=True))
        counts[indices], mentions[indices] = values
        mention_rates = mentions / np.maximum(description_counts, 1)
        # Normalize per word, because a banana is called "yellow" less often than "banana".
        strength = np.minimum(mention_rates / np.average(mention_rates, weights=mentions), 1)
        is_positive = strength >= _MIN_POSITIVE_STRENGTH
        document_frequency = is_positive.sum() if is_automatic else len(indices)
        tfidf = counts * np.log(len(documents) / document_frequency)
        if document_frequency == len(documents):
            universal_words.append(text)
        elif tfidf.max() > threshold and (not is_automatic or mentions.sum() > threshold):
            if settings.positives == "tfidf":
                is_positive = tfidf > threshold
                strength = np.where(is_positive, 1, tfidf / max(threshold, 1e-9))
            candidates.append(CandidateWord(text, float(tfidf.max()), strength, is_positive))
    return sorted(candidates, key=lambda word: -word.tfidf), universal_words


def _build_inverted_index(
    documents: Sequence[Document], part_words: Collection[str]
) -> dict[str, list[tuple[int, int, float]]]:
    """Map each word to its postings: (document index, token count, weighted count of descriptions)."""
    postings = defaultdict(list)
    for index, document in enumerate(documents):
        mentions: dict[str, float] = defaultdict(float)
        for words in document:
            for word, weight in _compute_mention_weights(words, part_words).items():
                mentions[word] += weight
        for word, count in Counter(chain.from_iterable(document)).items():
            postings[word].append((index, count, mentions[word]))
    return postings


def _compute_mention_weights(words: list[str], part_words: Collection[str]) -> dict[str, float]:
    """Down-weight words adjacent to `part_words`: a "slice of apple" is not an example of "apple"."""
    weights: dict[str, float] = {}
    for previous_word, word, next_word in zip(["", *words], words, [*words[1:], ""], strict=False):
        # "Apple" in "apple slice" is down-weighted, but "blue" in "blue half cylinder" is not.
        is_part = previous_word in part_words or (
            next_word in part_words and next_word not in _PREFIX_PART_WORDS
        )
        weights[word] = max(weights.get(word, 0), _PART_MENTION_WEIGHT if is_part else 1)
    return weights


def select_negatives(
    words: Sequence[CandidateWord], documents: Sequence[Document], settings: Settings
) -> list[NDArray[np.bool_]]:
    """Return, for each of `words`, a mask of its negative objects, which may be all false."""
    if not words or settings.negatives in ("graded", "all"):
        return [~word.is_positive for word in words]
    vectors = _train_paragraph_vectors(documents, settings) if settings.negatives != "random" else None
    masks = []
    for word in words:
        unmentioned_indices = np.flatnonzero(word.strength == 0)
        if vectors is None:
            generator = np.random.default_rng([settings.seed, zlib.crc32(word.text.encode())])
            ranking = generator.permutation(np.flatnonzero(~word.is_positive))
        else:
            ranking = unmentioned_indices[
                rank_by_angle(vectors[word.is_positive], vectors[unmentioned_indices])
            ]
        negative_count = math.ceil(settings.negative_share * len(unmentioned_indices))
        masks.append(np.isin(np.arange(len(documents)), ranking[:negative_count]))
    return masks


def _train_paragraph_vectors(documents: Sequence[Document], settings: Settings) -> NDArray[np.float32]:
    """Return unit PV-DM vectors, [documents, size], with the authors' hyperparameters of May 2019."""
    from gensim.models.doc2vec import Doc2Vec, TaggedDocument

    model = Doc2Vec(
        [TaggedDocument(list(chain(*document)), [index]) for index, document in enumerate(documents)],
        dm=1,
        dm_mean=1,
        vector_size=settings.vector_size,
        epochs=settings.vector_epochs,
        window=10,
        min_count=1,
        sample=1e-4,
        negative=5,
        seed=settings.seed,
        workers=1,  # Multiple workers are non-deterministic.
    )
    return model.dv.get_normed_vectors()


def rank_by_angle(positives: NDArray[np.float32], candidates: NDArray[np.float32]) -> NDArray[np.intp]:
    """Rank `candidates` by descending sum of angles to `positives`, omitting each one's nearest third."""
    angles = np.arccos(np.clip(positives @ candidates.T, -1, 1))
    nearest_indices = np.argsort(angles, axis=1)[:, : len(candidates) // 3]
    np.put_along_axis(angles, nearest_indices, 0, axis=1)
    return np.argsort(-angles.sum(axis=0), kind="stable")
