"""Measure each object class in ALFRED's training rooms, and write the table that the agent's map reads.

Usage: measure_class_sizes.py
"""

import json
from collections import defaultdict

import numpy as np

from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.navigation.class_properties import CLASS_SIZES_FILE
from alfred_ext.worlds.replica.geometry import compute_bounds
from alfred_ext.worlds.replica.room_geometry import load_geometry

UNSEEN_ROOMS = {9, 10, 29, 215, 219, 226, 308, 315, 325, 404, 424, 425}


def measure_class_sizes() -> dict[str, list[float]]:
    """Return each class's median width and height in metres, and its median count in a room that has it."""
    sizes: dict[str, dict[int, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for room_number, room in load_geometry("box").rooms.items():
        for placement in [*room.furniture, *room.items] if room_number not in UNSEEN_ROOMS else []:
            min_corner, max_corner = compute_bounds((placement.pose @ placement.model.bounding_box)[None])
            sizes[placement.type][room_number].append(
                ((max_corner - min_corner)[::2].max(), (max_corner - min_corner)[1])
            )
    return {
        name: [
            *np.median(np.concatenate(list(sizes_by_room.values())), 0).round(2).tolist(),
            round(np.median(list(map(len, sizes_by_room.values())))),
        ]
        for name, sizes_by_room in sorted(sizes.items())
        if name in CLASS_IDS
    }


if __name__ == "__main__":
    CLASS_SIZES_FILE.write_text(json.dumps(measure_class_sizes()) + "\n")
