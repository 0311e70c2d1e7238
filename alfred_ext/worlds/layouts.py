"""Floor layouts, and the official evaluator's distance from the agent to a GotoLocation target."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors
from alfred_ext.worlds.contract import Metadata
from alfred_ext.worlds.grid import CELL_METRES, HORIZON_STEP

Node = tuple[int, int, int]
"""Cell x, cell z and quarter turns."""
Location = tuple[Node, int]
"""A node and the camera's horizon in degrees."""

_MARGIN_CELLS = 30
"""Cells around the layout that a route may cross, as in the official graph."""
_MAX_SPAN_CELLS = 1000


def get_layout_path(directory: Path, scene_num: int) -> Path:
    return directory / f"FloorPlan{scene_num}-layout.npy"


def find_layouts(data: Path, explicit_directory: Path | None = None, *, required: bool) -> Path | None:
    """Return `explicit_directory`, or else the `layouts` directory in or beside `data`."""
    candidates = [explicit_directory] if explicit_directory else [data / "layouts", data.parent / "layouts"]
    for directory in candidates:
        if any(directory.glob("FloorPlan*-layout.npy")):
            return directory.resolve()
    if explicit_directory or required:
        raise UserError(
            f"{candidates[0]}: no FloorPlan*-layout.npy, the floor layouts of ALFRED's rooms. "
            "`alfred-ext download` fetches them; pass their directory as --layouts"
        )
    return None


def read_layout(path: Path) -> NDArray[np.int64]:
    """Return the walkable cells, [cells, 2]."""
    try:
        with wrap_read_errors(path, "a floor layout"):
            cells = np.load(path) / CELL_METRES
        if cells.ndim == 2 and cells.shape[1] == 2 and np.ptp(cells) < _MAX_SPAN_CELLS:
            return np.rint(cells).astype(np.int64)
    except (ValueError, TypeError, EOFError):
        pass
    raise UserError(f"{path}: not a floor layout, expected an array of (x, z) rows in metres")


def get_agent_location(metadata: Metadata) -> Location:
    agent = metadata["agent"]
    position, heading = agent["position"], int(agent["rotation"]["y"] / 90) % 4
    node = int(position["x"] / CELL_METRES), int(position["z"] / CELL_METRES), heading
    return node, round(agent["cameraHorizon"])


@lru_cache(maxsize=1024)
def parse_location(text: str) -> Location:
    x, z, heading, horizon = map(int, text.split("|")[1:])
    return (x, z, heading % 4), horizon


class Layout:
    """A scene's walkable cells. Create one per episode, because cached routes affect later tie-breaking."""

    def __init__(self, path: Path) -> None:
        cells = read_layout(path)
        corner = cells.min(0) - _MARGIN_CELLS
        self._walkable = np.zeros(cells.max(0) + _MARGIN_CELLS + 1 - corner, np.bool_)
        self._walkable[*(cells - corner).T] = True
        self._path, self._corner = path, corner.tolist()
        self._distance_cache: dict[int, dict[int, int]] = defaultdict(dict)

    def measure_distance(self, start: Location, target: Location) -> int:
        """Count the actions on the shortest route until it first leaves the layout, plus the look actions."""
        origin, goal = self._encode_node(start[0]), self._encode_node(target[0])
        cached_distances = self._distance_cache[goal]
        if origin not in cached_distances:
            from alfred_ext.worlds.route_search import search_route  # Lazy: numba is slow to import.

            nodes, distances = search_route(self._walkable, origin, goal)
            cached_distances.update(zip(nodes.tolist(), distances.tolist(), strict=True))
        return cached_distances[origin] + abs(start[1] - target[1]) // HORIZON_STEP

    def _encode_node(self, node: Node) -> int:
        x, z = node[0] - self._corner[0], node[1] - self._corner[1]
        width, depth = self._walkable.shape
        if not (0 <= x < width and 0 <= z < depth):
            raise UserError(
                f"{self._path}: cell {node[:2]} is out of bounds, so the layout is of another scene"
            )
        return (x * depth + z) * 4 + node[2]
