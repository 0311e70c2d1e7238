"""The frames of demonstrations, read from the trial directories or rendered by replay."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alfred_ext.core.errors import UserError
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.perception.frames import get_frame_directory, has_frames, list_frame_files, read_frame
from alfred_ext.worlds.contract import World
from alfred_ext.worlds.factory import get_world_spec, open_world, resolve_world
from alfred_ext.worlds.sensors import get_color_image
from alfred_ext.worlds.settings import WorldSettings
from alfred_ext.worlds.simulation import replay_demonstration

MAX_FRAME_SIZE = 2048


class Frames(NamedTuple):
    images: list[NDArray[np.uint8]]
    """One [size, size, 3] before each action, and one after the last."""
    replay_failed: bool = False
    """Whether an action failed in replay, so that later images may not show what the demonstration did."""


class FrameReader:
    """Replays if `settings` name a world or a geometry, or if a sample has no frames. Otherwise reads files.

    Each process opens its own world on first use, so a reader works in data loader workers.
    """

    def __init__(
        self, corpus: Corpus, trajectories: Iterable[Trajectory], settings: WorldSettings, size: int
    ) -> None:
        if not (isinstance(size, int) and 1 <= size <= MAX_FRAME_SIZE):
            raise UserError(f"frame_size is {size!r}, expected an integer from 1 to {MAX_FRAME_SIZE}")
        is_requested = bool(settings.world or settings.room_geometry or settings.player)
        missing = next((trajectory for trajectory in trajectories if not has_frames(trajectory)), None)
        if missing and not (is_requested or corpus.is_sample):
            raise UserError(
                f"{get_frame_directory(missing)}: no such directory of frames. To render the frames by "
                "replay, pass --world replica or --world thor (in Python, world='replica')"
            )
        self._settings = resolve_world(settings, corpus.root) if is_requested or missing else None
        self._size = size
        is_rendered = self._settings or corpus.is_sample
        self.caveats = get_world_spec(self._settings or settings, corpus.root).caveats if is_rendered else ()
        """Empty for frames from Unity."""
        self._worlds_by_process: dict[int, tuple[World, ExitStack]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_worlds_by_process": {}}

    def read_frames(self, trajectory: Trajectory) -> Frames:
        if self._settings is None:
            return Frames([self._resize_image(read_frame(path)) for path in list_frame_files(trajectory)])
        if os.getpid() not in self._worlds_by_process:
            resources = ExitStack()
            self._worlds_by_process[os.getpid()] = (
                resources.enter_context(open_world(self._settings)),
                resources,
            )
        world, _ = self._worlds_by_process[os.getpid()]
        images, failures = replay_demonstration(world, trajectory, partial(get_color_image, size=self._size))
        return Frames(images, bool(failures))

    def close(self) -> None:
        """Close this process's world. A later `read_frames` opens another."""
        if entry := self._worlds_by_process.pop(os.getpid(), None):
            entry[1].close()

    def _resize_image(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return np.asarray(Image.fromarray(image).resize((self._size, self._size), Image.Resampling.LANCZOS))
