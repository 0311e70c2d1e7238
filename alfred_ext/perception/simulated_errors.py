"""Simulated perception errors on true images, for training a policy that tolerates them."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alfred_ext.data.classes import CLASSES
from alfred_ext.navigation.class_properties import IS_ITEM

_ITEM_IDS = np.flatnonzero(IS_ITEM)
_FIELD_SIZE, _SMALL_AREA = 5, 8


class ErrorRates(NamedTuple):
    depth_error: float
    """The standard deviation of a smooth field that is added to the log depth."""
    miss_rate: float
    """The probability that a class is absent from a view. It is doubled for a class with few pixels."""
    confusion_rate: float
    """The probability that an item's class is replaced by another one."""


def sample_error_rates(rng: np.random.Generator) -> ErrorRates:
    """Return the rates of one episode. A quarter of the episodes have no errors."""
    return ErrorRates(*(rng.random(3) * (0.1, 0.2, 0.06) * (rng.random() > 0.25)))


def add_errors(
    classes: NDArray[np.uint8], depth: NDArray[np.float32], rates: ErrorRates
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Return `classes` and `depth` with errors at `rates`. The random seed is a hash of `depth`."""
    if not any(rates):
        return classes, depth
    rng = np.random.default_rng(zlib.crc32(depth.tobytes()))
    positions = np.linspace(0, _FIELD_SIZE - 1, len(depth))[:, None]
    weights = np.maximum(1 - abs(positions - np.arange(_FIELD_SIZE)), 0)
    field = weights @ rng.normal(0, 1.4 * rates.depth_error, (_FIELD_SIZE, _FIELD_SIZE)) @ weights.T
    mapping, areas = (
        np.arange(len(CLASSES), dtype=np.uint8),
        np.bincount(classes.ravel(), minlength=len(CLASSES)),
    )
    confused_ids = _ITEM_IDS[rng.random(len(_ITEM_IDS)) < rates.confusion_rate]
    mapping[confused_ids] = rng.choice(_ITEM_IDS, len(confused_ids))
    mapping[rng.random(len(CLASSES)) < rates.miss_rate * (1 + (areas < _SMALL_AREA))] = 0
    return mapping[classes], depth * np.exp(field.astype(np.float32))
