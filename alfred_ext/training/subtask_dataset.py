"""ALFRED's episodes with their sub-tasks, as a torch dataset for external models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from alfred_ext.agents.examples import ExampleBuilder, build_vocabulary
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.data.layout import TRAIN
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.revisions import select_set_name
from alfred_ext.training.demonstration_frames import FrameReader
from alfred_ext.worlds.settings import RoomGeometryName, parse_world_settings
from seq2seq.records import NO_PHRASE
from seq2seq.settings import ModelSettings
from seq2seq.vocabulary import Vocabulary

IGNORED = -100
"""The padding of `actions` and `action_phrases`, which is torch's default `ignore_index`."""
_PADDING = {"actions": IGNORED, "action_phrases": IGNORED, "token_phrases": NO_PHRASE}


class SubtaskDataset(Dataset[dict[str, Any]]):
    """One item for each episode of a split. An episode of N actions has N + 1 steps: the last is the stop.

    ALFRED stores no stop action, but an agent must learn when to end. The stop belongs to a separate last
    phrase, which is the token `<<stop>>`, and both progress targets are 1 there.

    - `id`: the trajectory's `task_id` and the annotation's number.
    - `tokens` [tokens]: indices into `words`, for the goal, `<<goal>>`, the steps and `<<stop>>`.
    - `token_phrases` [tokens]: each token's phrase, or -1 for the goal and between phrases.
    - `actions` [steps]: indices into `action_names`.
    - `action_phrases` [steps]: the index of each action's phrase.
    - `time_progress` [steps]: the fraction of steps completed after this one.
    - `subtask_progress` [steps]: the fraction of sub-tasks completed before this step.
    - `frames` [steps, size, size, 3], with `frames=True`: the uint8 RGB image before each step.
    - `replay_failed`, with `frames=True`: whether an action failed while the frames were rendered.
    """

    def __init__(
        self,
        data: PathLike | Corpus,
        split: str = TRAIN,
        *,
        splits: PathLike | None = None,
        segments: str | None = None,
        vocabulary: Vocabulary | None = None,
        frames: bool = False,
        frame_size: int = FRAME_SIZE,
        world: str | None = None,
        room_geometry: RoomGeometryName | None = None,
    ) -> None:
        """`segments` names an annotation set. The default vocabulary is built from the training split.

        Frames are read from the trial directories or, with `world` or `room_geometry`, rendered on access.
        """
        if not frames and (world or room_geometry or frame_size != FRAME_SIZE):
            raise UserError("frame_size, world and room_geometry require frames=True")
        split_names = [split] if vocabulary or split == TRAIN else [TRAIN, split]
        corpus = data if isinstance(data, Corpus) else read_corpus(data, splits, split_names)
        self.episodes = corpus.require_episodes(split)
        self._frame_reader = None
        if frames:
            trajectories = (episode.trajectory for episode in self.episodes)
            settings = parse_world_settings(world, room_geometry)
            self._frame_reader = FrameReader(corpus, trajectories, settings, frame_size)
        self.frame_caveats = self._frame_reader.caveats if self._frame_reader else ()
        """The notes to report with results on these frames. Empty for frames from Unity."""
        segments = select_set_name(corpus.list_trajectories(), segments)
        self.subtasks, self.source = read_subtasks(self.episodes, segments, corpus.root)
        self.vocabulary = vocabulary or build_vocabulary(corpus.episodes.get(TRAIN, self.episodes))
        self.words, self.action_names = self.vocabulary.words, list(self.vocabulary.action_ids)
        builder = ExampleBuilder(self.vocabulary, ModelSettings(vision="none"), None)
        self._examples = [
            builder.build_training_example(episode, subtasks, guided=True)
            for episode, subtasks in zip(self.episodes, self.subtasks, strict=True)
        ]

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = self._examples[index]
        arrays = {
            "tokens": example.instruction.tokens,
            "token_phrases": example.instruction.token_phrases,
            "actions": example.labels,
            "action_phrases": example.phrases,
            "time_progress": example.progress["time"],
            "subtask_progress": example.progress["segments"],
        }
        item: dict[str, Any] = {"id": self.episodes[index].id}
        if self._frame_reader:
            images, item["replay_failed"] = self._frame_reader.read_frames(self.episodes[index].trajectory)
            item["frames"] = torch.from_numpy(np.stack(images))
        return item | {name: torch.tensor(array) for name, array in arrays.items()}

    def close(self) -> None:
        """Stop the simulator that renders frames in this process, if any."""
        if self._frame_reader:
            self._frame_reader.close()

    @staticmethod
    def collate(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pad `items` to [episodes, length] and add `num_tokens` and `num_steps`. Use as `collate_fn`."""
        batch: dict[str, Any] = {name: [item[name] for item in items] for name in items[0]}
        lengths = {
            "num_tokens": torch.tensor([len(row) for row in batch["tokens"]]),
            "num_steps": torch.tensor([len(row) for row in batch["actions"]]),
        }
        return lengths | {
            name: pad_sequence(rows, True, _PADDING.get(name, 0)) if isinstance(rows[0], Tensor) else rows
            for name, rows in batch.items()
        }
