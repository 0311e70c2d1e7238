"""Renders a rollout as a GIF with the camera frame, mask, floor plan, current phrase and monitors."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from alfred_ext.core.file_io import write_bytes
from alfred_ext.data.actions import INTERACTIONS
from alfred_ext.data.classes import CLASSES
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.rollout.floor_plan import FloorPlan
from alfred_ext.worlds.contract import Decision, Event

_MAX_FRAMES = 200
"""Bounds the file size when a policy loops until the step limit."""
_WIDTH, _LEFT_MARGIN, _FOOTER_TOP, _FOOTER_LINE_HEIGHT = 2 * FRAME_SIZE, 10, 436, 15
_BAR_X_OFFSETS, _BAR_WIDTH, _BAR_TOP = (310, 455), 135, 416
_TEXT_COLOUR, _MUTED_COLOUR, _BAR_COLOUR, _ACCENT_COLOUR, _MASK_COLOUR = (
    "#1c2128",
    "#656d76",
    "#d8dee4",
    "#0b62c4",
    "#00e5ff",
)
_STEP_MS, _INTERACTION_MS, _END_MS = 400, 900, 2000


class Animation:
    def __init__(self, goal: str, caveats: Sequence[str], floor_plan: FloorPlan | None) -> None:
        """`caveats` are drawn in each frame's footer and stored in the GIF comment."""
        self._goal, self._footer, self._floor_plan = goal, "; ".join(caveats), floor_plan
        self._small_font, self._large_font = ImageFont.load_default(13), ImageFont.load_default(17)
        self._frames: list[tuple[Image.Image, int]] = []

    def extend_path(self, event: Event) -> None:
        """Extend the path without adding a frame, as during a subgoal's expert prefix."""
        if self._floor_plan:
            self._floor_plan.add_pose(event.metadata)

    def add_step(self, event: Event, decision: Decision) -> None:
        self.extend_path(event)
        if len(self._frames) == _MAX_FRAMES:
            return
        is_interaction = decision.action in INTERACTIONS
        target = decision.target_class if is_interaction and decision.target_class else 0
        name = target if isinstance(target, str) else CLASSES[target] if target < len(CLASSES) else ""
        image = self._draw_frame(event, f"{len(self._frames) + 1}. {decision.action} {name}", decision)
        if is_interaction and decision.mask is not None and np.size(decision.mask) == FRAME_SIZE**2:
            mask = Image.fromarray(np.asarray(decision.mask, bool).reshape(FRAME_SIZE, -1)).convert("L")
            image.paste(_MASK_COLOUR, (0, 0), mask.point(lambda value: value // 4))
            image.paste(
                _MASK_COLOUR, (0, 0), mask.filter(ImageFilter.FIND_EDGES).filter(ImageFilter.MaxFilter(3))
            )
        self._append_frame(image, _INTERACTION_MS if is_interaction else _STEP_MS)

    def add_outcome(self, event: Event, success: bool | None) -> None:
        heading = {True: "Success", False: "Failure", None: "End"}[success]
        self.extend_path(event)
        self._append_frame(self._draw_frame(event, heading, Decision("")), _END_MS)

    def save(self, path: Path) -> None:
        if self._frames:
            (first_frame, *remaining_frames), durations = zip(*self._frames, strict=True)
            content, options = io.BytesIO(), {"duration": durations, "loop": 0, "comment": self._footer}
            first_frame.save(content, "GIF", save_all=True, append_images=remaining_frames, **options)
            write_bytes(path, content.getvalue())

    def _append_frame(self, image: Image.Image, milliseconds: int) -> None:
        self._frames.append((image.quantize(method=Image.Quantize.FASTOCTREE), milliseconds))

    def _draw_frame(self, event: Event, heading: str, decision: Decision) -> Image.Image:
        footer_lines = textwrap.wrap(self._footer, 90)
        image = Image.new("RGB", (_WIDTH, _FOOTER_TOP + _FOOTER_LINE_HEIGHT * len(footer_lines) + 6), "white")
        image.paste(Image.fromarray(event.frame))
        if self._floor_plan:
            image.paste(self._floor_plan.draw_path(), (FRAME_SIZE, 0))
        canvas = ImageDraw.Draw(image)
        canvas.text(
            (_LEFT_MARGIN, 308), textwrap.fill(self._goal, 90, max_lines=2), _MUTED_COLOUR, self._small_font
        )
        canvas.text(
            (_LEFT_MARGIN, 346),
            textwrap.fill(decision.phrase or "", 68, max_lines=2),
            _ACCENT_COLOUR,
            self._large_font,
        )
        canvas.text((_LEFT_MARGIN, 402), heading, _TEXT_COLOUR, self._large_font)
        monitors = {"Sub-task": decision.subtask_progress, "Time": decision.time_progress}
        for bar_x, (label, value) in zip(_BAR_X_OFFSETS, monitors.items(), strict=True):
            if value is not None:
                fraction = float(np.clip(np.nan_to_num(value), 0, 1))
                canvas.text((bar_x, _BAR_TOP - 18), f"{label} {fraction:.0%}", _TEXT_COLOUR, self._small_font)
                canvas.rectangle((bar_x, _BAR_TOP, bar_x + _BAR_WIDTH, _BAR_TOP + 8), _BAR_COLOUR)
                canvas.rectangle(
                    (bar_x, _BAR_TOP, bar_x + fraction * _BAR_WIDTH, _BAR_TOP + 8), _ACCENT_COLOUR
                )
        for line_index, footer_line in enumerate(footer_lines):
            canvas.text(
                (_LEFT_MARGIN, _FOOTER_TOP + _FOOTER_LINE_HEIGHT * line_index),
                footer_line,
                _MUTED_COLOUR,
                self._small_font,
            )
        return image
