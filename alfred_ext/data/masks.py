"""ALFRED's mask codec: `[start, length]` runs of ones over a frame flattened row by row."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

FRAME_SIZE = 300


def decode_mask(runs: ArrayLike) -> NDArray[np.bool_]:
    """Decode `runs` of shape [runs, 2] into a [300, 300] mask."""
    mask = np.zeros(FRAME_SIZE * FRAME_SIZE, dtype=np.bool_)
    for start, length in np.asarray(runs).tolist():
        mask[start : start + length] = True
    return mask.reshape(FRAME_SIZE, FRAME_SIZE)


def encode_mask(mask: NDArray[np.bool_]) -> list[list[int]]:
    """Encode a [300, 300] `mask` as runs."""
    edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False))
    return np.column_stack([edges[::2], edges[1::2] - edges[::2]]).tolist()
