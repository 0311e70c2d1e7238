"""A model's words, actions and classes, and the tokenizers."""

import dataclasses
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from seq2seq.records import NO_LABEL, NO_PHRASE, Example, Instruction

SPECIAL_WORDS = ("<<pad>>", "<<unknown>>", "<<goal>>", "<<stop>>")
UNKNOWN, _GOAL, _STOP = 1, 2, 3
_TOKEN = re.compile(r"\w+|[,.;?!]")


def _tokenize_words(text: str) -> Iterator[tuple[int, str]]:
    return ((match.start(), match[0]) for match in _TOKEN.finditer(text))


def _tokenize_revtok(text: str) -> Iterator[tuple[int, str]]:
    """Split like revtok: into runs of letters, of digits or of symbols, and single other characters."""

    def get_category(index: int) -> str | int:
        category = unicodedata.category(text[index])[0].replace("M", "L")
        return category if category in "LNS" else index

    for _, index_group in groupby(range(len(text)), get_category):
        indices = list(index_group)
        if not (token := text[indices[0] : indices[-1] + 1]).isspace():
            yield indices[0], token


_TOKENIZERS = {"words": _tokenize_words, "revtok": _tokenize_revtok}
"""Each yields (character offset, token) pairs."""


class Action(Struct, frozen=True):
    """An action and its motion: `forward` cells, `turn` clockwise quarter turns, `pitch` steps down."""

    name: str
    takes_mask: bool = False
    forward: int = 0
    turn: int = 0
    pitch: int = 0


class Vocabulary(Struct, frozen=True, dict=True):
    words: list[str]
    actions: list[Action]
    classes: list[str] = []
    """The object classes that the model can predict as a target."""
    tokenizer: Literal["words", "revtok"] = "words"
    """The official ALFRED code uses `revtok`."""

    @classmethod
    def from_texts(
        cls, texts: Iterable[str], actions: Sequence[Action], classes: Sequence[str] = ()
    ) -> "Vocabulary":
        return cls(list(SPECIAL_WORDS), list(actions), list(classes)).extend_words(texts)

    def extend_words(self, texts: Iterable[str]) -> "Vocabulary":
        """Return a copy with the new words appended. Words that occur once train the unknown token."""
        counts = Counter(token for _, token in _TOKENIZERS[self.tokenizer](" ".join(texts).lower()))
        new_words = sorted(word for word, count in counts.items() if count > 1 and word not in self.word_ids)
        return replace(self, words=[*self.words, *new_words])

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    @cached_property
    def action_ids(self) -> dict[str, int]:
        return {action.name: index for index, action in enumerate(self.actions)}

    @cached_property
    def takes_mask(self) -> NDArray[np.bool_]:
        """Whether each action takes a mask, indexed by action id."""
        return np.array([action.takes_mask for action in self.actions])

    def encode(
        self, goal: str, steps: Sequence[str], phrases: Sequence[tuple[int, int, int]] = ()
    ) -> Instruction:
        """Encode an instruction. `phrases` are sorted (step index, start offset, end offset) triples."""
        word_ids, tokenize = self.word_ids, _TOKENIZERS[self.tokenizer]
        tokens = [*(word_ids.get(word.lower(), UNKNOWN) for _, word in tokenize(goal)), _GOAL]
        token_phrases = [NO_PHRASE] * len(tokens)
        starts = [(step, start) for step, start, _ in phrases]
        for step, text in enumerate(steps):
            for offset, word in tokenize(text):
                tokens.append(word_ids.get(word.lower(), UNKNOWN))
                index = bisect_right(starts, (step, offset)) - 1
                is_in_phrase = index >= 0 and phrases[index][0] == step and offset < phrases[index][2]
                token_phrases.append(index if is_in_phrase else NO_PHRASE)
        return Instruction(np.array([*tokens, _STOP]), np.array([*token_phrases, len(phrases)]))


def remove_steps(instruction: Instruction) -> Instruction:
    """Return the encoding of the goal of `instruction` with no steps."""
    length = instruction.tokens.tolist().index(_GOAL) + 1
    return Instruction(np.array([*instruction.tokens[:length], _STOP]), np.array([*[NO_PHRASE] * length, 0]))


def remove_example_steps(example: Example) -> Example:
    phrases = None if example.phrases is None else np.full_like(example.phrases, NO_LABEL)
    return dataclasses.replace(example, instruction=remove_steps(example.instruction), phrases=phrases)
