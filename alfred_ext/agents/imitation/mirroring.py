"""Augmentation that mirrors an example's instruction, observations and actions, without rendering."""

from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from enum import IntEnum
from typing import cast

import numpy as np
from msgspec import structs

from a2lctc.phrase_splitter.lexicon import get_frequency as count_in_english
from seq2seq.observation_schema import (
    BEARINGS,
    END_RIGHT,
    LOCAL_OCCUPANCY,
    OBJECTS,
    ORACLE_ACTION,
    POSE,
    STATUS,
    VIEW,
    WAYPOINT_BINS,
    BearingColumn,
    ObjectColumn,
    StatusColumn,
)
from seq2seq.odometry import mirror_poses
from seq2seq.records import NO_LABEL, Array, Example, IntArray
from seq2seq.vocabulary import SPECIAL_WORDS, UNKNOWN, Vocabulary

_FACINGS, _FIRST_ACTIONS = np.array([0, 1, 4, 3, 2]), np.array([0, 1, 4, 5, 2, 3, 6, 7])
_MIRRORED_BINS = np.array([*reversed(range(len(WAYPOINT_BINS[END_RIGHT]))), NO_LABEL])
_OPPOSITE_WORDS = {
    "left": "right",
    "counterclockwise": "clockwise",
    **{f"left{suffix}": f"right{suffix}" for suffix in ("most", "hand", "side", "ward", "wards")},
}
_UNPAIRED_SIDE_WORDS = {"anticlockwise", "east", "west", "starboard", "l", "r", "o"}
"""Words that denote a side but are never swapped. `o` begins `o'clock`."""
_MAX_FOREIGN_FRACTION = 0.15
"""The maximum fraction of non-English words. No training instruction of ALFRED exceeds it."""
_SENTENCE_ENDS = {".", "?", "!", "<<goal>>", "<<stop>>"}


def _swap_sides(columns: type[IntEnum]) -> list[int]:
    """Return the permutation of `columns` that exchanges each LEFT column with its RIGHT column."""
    order = list(range(len(columns)))
    for column in columns:
        if "LEFT" in column.name:
            opposite_column = columns[column.name.replace("LEFT", "RIGHT")]
            order[column], order[opposite_column] = opposite_column, column
    return order


_OBJECT_ORDER, _STATUS_ORDER = _swap_sides(ObjectColumn), _swap_sides(StatusColumn)


def _mirror_objects(rows: Array) -> Array:
    rows = rows[..., _OBJECT_ORDER]
    rows[..., [ObjectColumn.RIGHT, ObjectColumn.ROUTE_END_RIGHT]] *= -1
    return rows


def _mirror_bearings(rows: Array) -> Array:
    rows = rows.copy()
    rows[..., [BearingColumn.RIGHT, BearingColumn.POSE_RIGHT]] *= -1
    for column, table in ((BearingColumn.FACING, _FACINGS), (BearingColumn.FIRST_ACTIONS, _FIRST_ACTIONS)):
        rows[..., column] = table[rows[..., column]]
    return rows


_MIRROR_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    VIEW: lambda images: images[:, :, ::-1],
    LOCAL_OCCUPANCY: lambda cells: cells[:, :, ::-1],
    OBJECTS: _mirror_objects,
    STATUS: lambda status: status[..., _STATUS_ORDER],
    BEARINGS: _mirror_bearings,
    POSE: mirror_poses,
}


class _InstructionMirror:
    """Swaps the words for left and right, in instructions that name sides with no other word."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        words, ids = vocabulary.words, vocabulary.word_ids
        token_ids = np.arange(len(words))
        self._opposite_ids = token_ids.copy()
        for left, right in _OPPOSITE_WORDS.items():
            if left in ids and right in ids:
                self._opposite_ids[[ids[left], ids[right]]] = ids[right], ids[left]
        self._is_word = np.array(
            [word not in SPECIAL_WORDS and any(map(str.isalpha, word)) for word in words]
        )
        self._is_foreign = self._is_word & np.array([not count_in_english(word) for word in words])
        self._ends_sentence = np.array([word in _SENTENCE_ENDS for word in words])
        is_side_word = np.array(list(map(_is_side_word, words, self._is_foreign)))
        self._is_unswappable = is_side_word & (self._opposite_ids == token_ids)

    def swap_sides(self, tokens: IntArray) -> IntArray | None:
        """Return None unless the text is English and each of its words for a side has an opposite."""
        is_word, is_foreign = self._is_word[tokens], self._is_foreign[tokens]
        unknown_count = np.count_nonzero(tokens == UNKNOWN)
        sentence_indices = np.cumsum(self._ends_sentence[tokens])
        word_counts, foreign_counts = (np.bincount(sentence_indices, mask) for mask in (is_word, is_foreign))
        if (
            self._is_unswappable[tokens].any()
            or is_foreign.sum() + unknown_count > _MAX_FOREIGN_FRACTION * (is_word.sum() + unknown_count)
            or (2 * foreign_counts >= word_counts.clip(1)).any()
        ):
            return None
        return self._opposite_ids[tokens]


def _is_side_word(word: str, is_foreign: bool) -> bool:
    """Return whether `word` denotes a side. With `is_foreign`, also match misspellings such as `rigth`."""
    if word in _UNPAIRED_SIDE_WORDS or word in _OPPOSITE_WORDS or word in _OPPOSITE_WORDS.values():
        return True
    sides = ("left", "right")
    return is_foreign and bool(
        any(side in word for side in sides) or get_close_matches(word, sides, cutoff=0.75)
    )


class Mirror:
    """Leaves an example unchanged if its instruction cannot be mirrored along with its actions."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._instructions = _InstructionMirror(vocabulary)
        unnamed_actions = [
            structs.replace(action, name="") if action.turn else action for action in vocabulary.actions
        ]
        opposite_ids = (
            unnamed_actions.index(structs.replace(action, turn=-action.turn)) for action in unnamed_actions
        )
        self._actions = np.array([*opposite_ids, NO_LABEL])

    def __call__(self, example: Example) -> Example:
        if (tokens := self._instructions.swap_sides(example.instruction.tokens)) is None:
            return example
        tables = {ORACLE_ACTION: self._actions, END_RIGHT: _MIRRORED_BINS}
        return replace(
            example,
            instruction=example.instruction._replace(tokens=tokens),
            actions=self._actions[example.actions],
            labels=self._actions[example.labels],
            observations={
                name: _MIRROR_FUNCTIONS[name](cast("Array", values))
                for name, values in example.observations.items()
            },
            head_labels={
                name: tables[name][values] if name in tables else values
                for name, values in example.head_labels.items()
            },
        )
