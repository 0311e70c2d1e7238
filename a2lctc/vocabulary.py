"""The vocabulary of a model: text features, actions and action details."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain, count

import numpy as np
from boltons.iterutils import chunked
from msgspec import Struct, field
from msgspec.structs import replace

from a2lctc.arrays import RaggedArray
from a2lctc.errors import AlignmentError
from a2lctc.records import Episode

MAX_ACTIONS = 2_000
"""The maximum number of distinct actions. The bigram table is quadratic in it."""

_MAX_OBJECTS = 500
_RUN_LENGTHS = ("", "1", "2", "3", "4-5", "4-5", "6-9", "6-9", "6-9", "6-9", "10+")

# Thai, Japanese and Chinese put no spaces between words, so each of their characters is a token.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_PUNCTUATION = r"\s!-/:-@\[-^`{-~\u00a1\u00ab\u00bb\u00bf\u060c\u0964\u2000-\u206f\u3000-\u303f"
_WORD = re.compile(f"[^{_PUNCTUATION}{_UNSPACED}]+|[{_UNSPACED}]")
_WORD_OR_END = re.compile(f"{_WORD.pattern}|\n")
_TEXT_CHUNK_SIZE = 1000


def tokenize(text: str) -> list[str]:
    return _WORD.findall(_normalize_text(text))


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


class TextFeatures:
    """The words of many texts and, if `use_bigrams`, their bigrams. `<` and `>` mark a text's ends."""

    def __init__(self, texts: Sequence[str], use_bigrams: bool) -> None:
        # Match whole chunks and encode bigrams as integers: per-text calls and per-bigram strings would
        # dominate the run time.
        lines = [text.replace("\n", " ") + "\n" for text in texts]
        chunks = map("".join, chunked(lines, _TEXT_CHUNK_SIZE))
        tokens = chain.from_iterable(_WORD_OR_END.findall(_normalize_text(chunk)) for chunk in chunks)
        ids: dict[str, int] = defaultdict(count(1).__next__, {"\n": 0})
        stream = np.fromiter(map(ids.__getitem__, tokens), np.int64)
        lengths = np.diff(np.flatnonzero(stream == 0), prepend=-1) - 1
        self._names = list(ids)[1:]
        if use_bigrams:
            pairs, inverse = np.unique(np.roll(stream, 1) * len(ids) + stream, return_inverse=True)
            firsts, seconds = ["<", *self._names], [">", *self._names]
            self._names += [
                f"{firsts[pair // len(ids)]} {seconds[pair % len(ids)]}" for pair in pairs.tolist()
            ]
            stream, lengths = np.stack([len(ids) + inverse, stream], axis=1).ravel(), 2 * lengths + 1
        self._rows = RaggedArray(stream[stream > 0] - 1, lengths)

    def get_most_frequent(self, max_count: int | None) -> list[str]:
        counts = np.bincount(self._rows.values)
        return [self._names[index] for index in np.argsort(-counts, kind="stable")[:max_count]]

    def encode_texts(self, feature_names: Sequence[str]) -> RaggedArray:
        """Encode each text's features as indices in `feature_names`, dropping unknown features."""
        ids = build_index(feature_names)
        indices = np.array([ids.get(name, -1) for name in self._names], np.int64)[self._rows.values]
        return RaggedArray(indices, self._rows.lengths).filter_values(indices >= 0)


def build_index(names: Iterable[str]) -> dict[str, int]:
    return dict(zip(names, count()))


@cache
def describe_run_length(length: int) -> str:
    return f"length {_RUN_LENGTHS[min(length, len(_RUN_LENGTHS) - 1)]}"


class Vocabulary(Struct, frozen=True):
    features: list[str]
    """Words, and for a2lctc-plus word pairs too. Unknown ones are ignored."""
    actions: list[str]
    merges_runs: bool
    """Whether a run of one action is one token."""
    details: list[str]
    """A token's run length or target object. Index 0 means unknown."""
    categories: dict[str, str] = field(name="kinds")

    def extend(self, other: "Vocabulary") -> "Vocabulary":
        """Return a copy with the new text features and action attributes of `other` appended."""
        return replace(
            self,
            features=list(dict.fromkeys(self.features + other.features)),
            details=list(dict.fromkeys(self.details + other.details)),
        )


def list_actions(episodes: Iterable[Episode], categories: Mapping[str, str]) -> list[str]:
    """List the actions in order of first use, so that renaming them changes no result."""
    actions = list(dict.fromkeys(chain.from_iterable(episode.actions for episode in episodes)))
    if not actions:
        raise AlignmentError("`episodes` contains no actions; expected at least one")
    if len(actions) > MAX_ACTIONS:
        raise AlignmentError(
            f"{len(actions):,} distinct actions; the limit is {MAX_ACTIONS:,}. "
            "Pass the verb as the action and its argument under `objects`"
        )
    if categories and (missing := [action for action in actions if action not in categories]):
        raise AlignmentError(f"`kinds` lacks the action {missing[0]!r}; expected a category for every action")
    return list(dict.fromkeys([*actions, *categories]))


def list_details(episodes: Sequence[Episode]) -> list[str]:
    counts = Counter(filter(None, chain.from_iterable(episode.objects for episode in episodes)))
    lengths = dict.fromkeys(map(describe_run_length, range(1, len(_RUN_LENGTHS))))
    return ["", *lengths, *(name for name, _ in counts.most_common(_MAX_OBJECTS))]
