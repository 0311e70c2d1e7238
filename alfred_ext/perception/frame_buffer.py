"""A replay buffer of labelled frames, which worker processes keep rendering during training."""

import queue
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from alfred_ext.data.trajectory import Trajectory
from alfred_ext.perception.training_frames import FRAMES_PER_SCENE, render_scene_frames

Scene = list[Tensor]
"""The fields of `LabelledFrame`, each stacked over the frames of one scene."""


class SceneDataset(Dataset[Scene]):
    """An infinite, seeded sequence of scenes that cycles through the rooms. Kitchens count twice."""

    def __init__(self, rooms: Mapping[int, Sequence[Trajectory]], seed: int, is_randomized: bool) -> None:
        self._rooms, self._seed, self._is_randomized = rooms, seed, is_randomized
        room_numbers = [
            room_number for room_number in sorted(rooms) for _ in range(2 if room_number < 100 else 1)
        ]
        self._room_numbers = np.random.default_rng(seed).permutation(room_numbers).tolist()

    def __getitem__(self, index: int) -> Scene:
        room, seed = self._room_numbers[index % len(self._room_numbers)], (self._seed, index)
        trajectory = self._rooms[room][int(np.random.default_rng(seed).integers(len(self._rooms[room])))]
        source_rooms = [
            room_number
            for room_number in self._rooms
            if room_number // 100 == room // 100 and self._is_randomized
        ]
        frames = render_scene_frames(trajectory, seed, source_rooms)
        return [torch.from_numpy(np.stack(column)) for column in zip(*frames, strict=True)]


class FrameBuffer:
    """A ring buffer on the training device. A thread receives scenes, so training never waits."""

    def __init__(
        self, dataset: SceneDataset, first_index: int, capacity: int, worker_count: int, device: torch.device
    ) -> None:
        self._capacity, self._device = max(capacity // FRAMES_PER_SCENE, 1) * FRAMES_PER_SCENE, device
        self._scenes: queue.Queue[Scene | Exception] = queue.Queue(16)
        self._columns: list[Tensor] = []
        self._is_closed, self.frame_count = False, 0
        loader = DataLoader(
            dataset,
            None,
            sampler=range(first_index, 2**31),
            num_workers=worker_count,
            pin_memory=device.type == "cuda",
            in_order=False,
        )
        self._thread = threading.Thread(target=self._receive_scenes, args=(iter(loader),), daemon=True)
        self._thread.start()

    def _receive_scenes(self, scenes: Iterator[Scene]) -> None:
        try:
            while not self._is_closed:
                self._scenes.put(next(scenes))
        except Exception as error:  # `insert_scenes` raises it in the training thread.
            self._scenes.put(error)

    def close(self) -> None:
        """Stop the thread, which shuts the workers down."""
        self._is_closed = True
        while self._thread.is_alive():
            if not self._scenes.empty():
                self._scenes.get()
            self._thread.join(0.01)

    def insert_scenes(self, min_frame_count: int, max_frame_count: int) -> None:
        """Wait for `min_frame_count` frames in total, then take ready scenes up to `max_frame_count`."""
        while self.frame_count < (min_frame_count if self._scenes.empty() else max_frame_count):
            if isinstance(scene := self._scenes.get(), Exception):
                raise scene
            self._columns = self._columns or [
                column.new_empty(self._capacity, *column.shape[1:], device=self._device) for column in scene
            ]
            start = self.frame_count % self._capacity
            for column, rows in zip(self._columns, scene, strict=True):
                column[start : start + FRAMES_PER_SCENE].copy_(rows, non_blocking=True)
            self.frame_count += FRAMES_PER_SCENE

    def sample_batch(self, batch_size: int) -> Scene:
        """Return random frames with their labels. Half of them are mirrored."""
        indices = torch.randint(min(self.frame_count, self._capacity), (batch_size,), device=self._device)
        batch = [column[indices] for column in self._columns]
        for column in batch[:-1]:  # The last column is the pitch.
            column[::2] = column[::2].flip(2)
        return batch
