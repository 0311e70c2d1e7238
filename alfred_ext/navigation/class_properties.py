"""Static per-class properties. Every array is indexed by class id."""

import json
from pathlib import Path

import numpy as np

from alfred_ext.data.classes import CLASSES, FURNITURE
from alfred_ext.worlds.replica.catalogue import BASINS, OPENABLE_FURNITURE, get_affordances

CLASS_SIZES_FILE = Path(__file__).with_name("class_sizes.json")
CLASS_COUNT = len(CLASSES)
TARGET_COUNT = 2 * CLASS_COUNT
"""A target is a class id or, with CLASS_COUNT added, the instance of that class that was last handled."""

HAS_DOOR = np.array([name in OPENABLE_FURNITURE for name in CLASSES])
IS_CONTAINER = np.array([name in OPENABLE_FURNITURE | BASINS for name in CLASSES])
IS_FURNITURE = np.array([name in FURNITURE for name in CLASSES])
IS_ITEM = ~IS_FURNITURE & (np.arange(CLASS_COUNT) > 0)
IS_RECEPTACLE = IS_FURNITURE & [get_affordances(name, is_item=False).receptacle for name in CLASSES]

_SIZES = json.loads(CLASS_SIZES_FILE.read_text())
WIDTHS, HEIGHTS, INSTANCE_COUNTS = np.array(
    [_SIZES.get(name.removesuffix("Sliced"), (0.3, 0.3, 1)) for name in CLASSES]
).T.copy()
"""Medians over the training rooms, from scripts/measure_class_sizes.py. Lengths are in metres."""
IS_TALL_DOOR = HAS_DOOR & (HEIGHTS > 1.2)
