"""Object types by their affordances in ALFRED's tasks."""

import colorsys
from functools import cache
from typing import NamedTuple

import numpy as np

from alfred_ext.data.classes import CLASSES

OPENABLE_FURNITURE = frozenset({"Cabinet", "Drawer", "Fridge", "Microwave", "Safe"})
OPENABLE_ITEMS = frozenset({"Box", "Laptop"})
"""Items that start open."""
LAMPS = frozenset({"DeskLamp", "FloorLamp"})
MOVABLE_RECEPTACLES = frozenset({"Bowl", "Box", "Cup", "Mug", "Pan", "Plate", "Pot"})
BASINS = frozenset({"SinkBasin", "BathtubBasin"})
SLICEABLE_TYPES = frozenset({"Apple", "Bread", "Lettuce", "Potato", "Tomato"})
_TOGGLEABLE_TYPES = LAMPS | {"Faucet", "Microwave"}
_NON_RECEPTACLES = LAMPS | {"Faucet", "Sink", "Bathtub"}

CLASS_COLORS = np.array(
    [(228, 222, 210)]
    + [
        [255 * channel for channel in colorsys.hsv_to_rgb(0.382 * index % 1, 0.35 + 0.15 * (index % 4), 0.98)]
        for index in range(1, len(CLASSES))
    ],
    np.uint8,
)
"""The box geometry's colours, [classes, 3]. They are arbitrary, to be distinguishable from Unity's."""


class Affordances(NamedTuple):
    pickupable: bool
    receptacle: bool
    openable: bool
    toggleable: bool
    sliceable: bool


@cache
def get_affordances(object_type: str, is_item: bool) -> Affordances:
    return Affordances(
        pickupable=is_item,
        receptacle=object_type in MOVABLE_RECEPTACLES if is_item else object_type not in _NON_RECEPTACLES,
        openable=object_type in OPENABLE_FURNITURE | OPENABLE_ITEMS,
        toggleable=object_type in _TOGGLEABLE_TYPES,
        sliceable=object_type in SLICEABLE_TYPES,
    )
