"""A top-down image of a room and the agent's path."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from alfred_ext.worlds.contract import Metadata
from alfred_ext.worlds.grid import CELL_CORNERS, CELL_METRES
from alfred_ext.worlds.layouts import get_layout_path, read_layout

_BACKGROUND_COLOUR, _WALKABLE_COLOUR, _FURNITURE_COLOUR, _OUTLINE_COLOUR = (
    "#f6f8fa",
    "#dde6ee",
    "#eadfc8",
    "#b3a283",
)
_LABEL_COLOUR, _PATH_COLOUR, _AGENT_COLOUR = "#4d4432", "#0b62c4", "#d1242f"
_ARROW_VERTICES = np.array([(0, 9), (6, -6), (0, -2), (-6, -6)])
"""Vertices as (right, forward) offsets in pixels."""
_MARGIN_PIXELS = 10
_DUPLICATE_LABEL_METRES = 1.2


class FloorPlan:
    """The x axis points right and the z axis points up."""

    def __init__(self, furniture: Sequence[tuple[str, ArrayLike]], cells: ArrayLike, size: int) -> None:
        """`furniture` has class names and corners, [4, 2] in metres; `cells` is [cells, 2]."""
        squares = (np.asarray(cells).reshape(-1, 1, 2) + CELL_CORNERS) * CELL_METRES
        footprints = [(name, np.asarray(corners)) for name, corners in furniture]
        footprints.sort(key=lambda footprint: -_compute_area(footprint[1]))
        points = np.concatenate([squares.reshape(-1, 2), *(corners for _, corners in footprints)])
        self._size, self._centre = size, (points.min(0) + points.max(0)) / 2
        self._scale = (size - 2 * _MARGIN_PIXELS) / np.ptp(points, axis=0).max()
        self._path: list[tuple[float, float]] = []
        self.background = Image.new("RGB", (size, size), _BACKGROUND_COLOUR)
        canvas = ImageDraw.Draw(self.background)
        for square in squares:
            canvas.polygon(self.to_pixels(square), _WALKABLE_COLOUR)
        for _, corners in footprints:
            canvas.polygon(self.to_pixels(corners), _FURNITURE_COLOUR, _OUTLINE_COLOUR)
        self._draw_labels(canvas, footprints)

    def add_pose(self, metadata: Metadata) -> None:
        agent = metadata["agent"]
        self._path += self.to_pixels([(agent["position"]["x"], agent["position"]["z"])])
        self._yaw = np.radians(agent["rotation"]["y"])

    def draw_path(self) -> Image.Image:
        image = self.background.copy()
        canvas = ImageDraw.Draw(image)
        canvas.line(self._path, _PATH_COLOUR, 2)
        canvas.circle(self._path[0], 3, _PATH_COLOUR)
        sine, cosine = np.sin(self._yaw), np.cos(self._yaw)
        arrow = self._path[-1] + _ARROW_VERTICES @ np.array([(cosine, sine), (sine, -cosine)])
        canvas.polygon(arrow.ravel().tolist(), _AGENT_COLOUR)
        return image

    def to_pixels(self, world_points: ArrayLike) -> list[tuple[float, float]]:
        points = (np.asarray(world_points) - self._centre) * (self._scale, -self._scale) + self._size / 2
        return [(x, y) for x, y in points.tolist()]

    def _draw_labels(self, canvas: ImageDraw.ImageDraw, footprints: Sequence[tuple[str, Any]]) -> None:
        """Label `footprints` in order, skipping a label that overlaps another or duplicates a nearby one."""
        font = ImageFont.load_default(10)
        labels: list[tuple[str, float, float, float]] = []
        for name, corners in footprints:
            ((x, y),), half_width = self.to_pixels([corners.mean(0)]), canvas.textlength(name, font) / 2 + 2
            x = min(max(x, half_width), self._size - half_width)
            if not any(
                (abs(x - other_x) < half_width + other_half_width and abs(y - other_y) < 12)
                or (
                    other_name == name
                    and np.hypot(x - other_x, y - other_y) < _DUPLICATE_LABEL_METRES * self._scale
                )
                for other_name, other_x, other_y, other_half_width in labels
            ):
                labels.append((name, x, y, half_width))
                canvas.text((x, y), name, _LABEL_COLOUR, font, anchor="mm")


def create_floor_plan(world: Any, scene_number: int, layouts: Path | None, size: int) -> FloorPlan | None:
    """Use `world.get_floor_plan()` if it exists, else the floor layout in `layouts`, else return None."""
    if hasattr(world, "get_floor_plan"):
        furniture, cells = world.get_floor_plan()
        return FloorPlan(furniture, np.array(list(cells)), size)
    if layouts and (path := get_layout_path(layouts, scene_number)).exists():
        return FloorPlan([], read_layout(path), size)
    return None


def _compute_area(corners: Any) -> float:
    return float(np.prod(np.linalg.norm(corners[[1, 3]] - corners[0], axis=1)))
