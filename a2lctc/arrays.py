"""Array type aliases, and ragged integer arrays."""

from collections.abc import Sequence
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating]
IntArray = NDArray[np.int64]


class RaggedArray:
    """Integer rows of unequal length, concatenated in `values`."""

    def __init__(self, values: IntArray, lengths: IntArray) -> None:
        self.values, self.lengths = values, lengths
        self._starts = np.cumsum(lengths) - lengths

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Self:
        return cls(np.fromiter(chain.from_iterable(rows), np.int64), np.fromiter(map(len, rows), np.int64))

    def __add__(self, other: "RaggedArray") -> "RaggedArray":
        return RaggedArray(np.append(self.values, other.values), np.append(self.lengths, other.lengths))

    def filter_values(self, is_kept: NDArray[np.bool_]) -> "RaggedArray":
        """Keep the values for which `is_kept`, which has the shape of `values`, is true."""
        kept = np.flatnonzero(is_kept)
        return RaggedArray(
            self.values[kept], np.diff(kept.searchsorted(self._starts + self.lengths), prepend=0)
        )

    def gather_rows(self, rows: IntArray) -> IntArray:
        lengths = self.lengths[rows]
        shifts = self._starts[rows] - (np.cumsum(lengths) - lengths)
        return self.values[np.arange(lengths.sum()) + np.repeat(shifts, lengths)]

    def to_lists(self) -> list[list[int]]:
        return [row.tolist() for row in np.split(self.values, self._starts)[1:]]

    def gather_padded(self, rows: IntArray) -> IntArray:
        return pad_rows(self.gather_rows(rows), self.lengths[rows])


def pad_rows(values: IntArray, lengths: IntArray) -> IntArray:
    """Arrange `values` in rows of the given `lengths`, zero-padded to at least one column."""
    padded = np.zeros((len(lengths), max(lengths.max(), 1)), np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded
