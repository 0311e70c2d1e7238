"""Conversion of ALFRED's episodes to `seq2seq` examples: the part that is the same for every agent."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from a2lctc import Phrase, Subtask, split_instruction
from alfred_ext.agents.registry import create_agent
from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import INTERACTIONS, STOP
from alfred_ext.data.classes import CLASSES
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.schema import Annotation
from alfred_ext.data.trajectory import Episode
from alfred_ext.perception.extractor import Extractor
from alfred_ext.perception.feature_sources import FeatureSource
from alfred_ext.worlds.settings import WORLDS, RoomGeometryName
from seq2seq.observation_schema import POSE
from seq2seq.odometry import POSE_SIZE, encode_poses
from seq2seq.records import NO_LABEL, Example, Instruction, IntArray, Shape, Subgoal
from seq2seq.settings import ModelSettings
from seq2seq.vocabulary import Action, Vocabulary, remove_example_steps

AGENT_ACTIONS = (
    Action("MoveAhead_25", forward=1),
    Action("RotateLeft_90", turn=-1),
    Action("RotateRight_90", turn=1),
    Action("LookUp_15", pitch=-1),
    Action("LookDown_15", pitch=1),
    *(Action(name, takes_mask=True) for name in INTERACTIONS),
    Action(STOP),
)


def build_vocabulary(
    episodes: Sequence[Episode], with_classes: bool = False, base_vocabulary: Vocabulary | None = None
) -> Vocabulary:
    """Extend `base_vocabulary`, keeping its ids, with the words of `episodes`."""
    texts = (text for episode in episodes for text in (episode.annotation.goal, *episode.annotation.steps))
    base_vocabulary = base_vocabulary or Vocabulary.from_texts((), AGENT_ACTIONS)
    classes = base_vocabulary.classes or list(CLASSES) if with_classes else []
    return structs.replace(base_vocabulary.extend_words(texts), classes=classes)


def get_observation_shapes(model: ModelSettings, extractor: Extractor | None = None) -> dict[str, Shape]:
    return create_agent(model).get_observation_shapes(extractor) | (
        {POSE: (POSE_SIZE,)} if model.pose else {}
    )


def select_annotation(model: ModelSettings, annotation: Annotation) -> Annotation:
    """Return the part of `annotation` that `model` reads."""
    return Annotation(annotation.goal, ()) if model.goal_only else annotation


def encode_instruction(
    vocabulary: Vocabulary, annotation: Annotation, phrases: Sequence[Phrase]
) -> Instruction:
    spans = [(phrase.step, *phrase.chars) for phrase in phrases]
    return vocabulary.encode(annotation.goal, annotation.steps, spans)


class ExampleBuilder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        model: ModelSettings,
        features: FeatureSource | None,
        room_geometry: RoomGeometryName | None = None,
    ) -> None:
        """`room_geometry`, `box` by default, applies to agents whose observations the replica renders."""
        self._agent = create_agent(model, features, room_geometry)
        self._vocabulary, self._model, self._features = vocabulary, model, features
        self._demonstrations: dict[Path, Example] = {}

    def preload_episodes(self, episodes: Sequence[Episode]) -> Sequence[Episode]:
        """Build the observations of `episodes` in one batch, which is faster. Return `episodes`."""
        trajectories_by_path = {episode.trajectory.path: episode.trajectory for episode in episodes}
        paths = [
            path
            for path in sorted(trajectories_by_path)
            if not (self._features and self._features.has_replay_failed(trajectories_by_path[path]))
        ]
        demonstrations = [
            (trajectories_by_path[path], self._encode_actions(trajectories_by_path[path].actions))
            for path in paths
        ]
        self._demonstrations |= zip(paths, self._agent.build_examples(demonstrations), strict=True)
        return episodes

    def build_scoring_example(self, episode: Episode) -> Example:
        """Return an example without masks. Its subgoals group the scores, and are no input of the model."""
        phrases = split_instruction(episode.annotation.steps) if self._model.pointer else ()
        subgoals = tuple(Subgoal(subgoal.type, subgoal.start, subgoal.end) for subgoal in episode.subgoals)
        return self._select_text(
            replace(self._build_example(episode, phrases), masks=None, subgoals=subgoals)
        )

    def build_training_example(
        self, episode: Episode, subtasks: Sequence[Subtask] | None, guided: bool, min_confidence: float = 0.0
    ) -> Example:
        """Return an example with monitor targets and, if `guided`, the phrase index of each action.

        The actions of a sub-task below `min_confidence` get neither.
        """
        phrases = split_instruction(episode.annotation.steps) if guided or self._model.pointer else ()
        example = self._build_example(episode, phrases)
        if self._model.pm == "subgoal":
            if not episode.subgoals:
                raise UserError(
                    f"{episode.trajectory.path}: --pm subgoal needs `high_idx` to number the steps in order"
                )
            lengths = [subgoal.end - subgoal.start for subgoal in episode.subgoals]
            example = _add_segment_progress(example, _expand_segments(lengths))
        if subtasks is not None:
            indices = _expand_segments([subtask.end - subtask.start for subtask in subtasks])
            is_labelled = np.array([*(is_confident(subtask, min_confidence) for subtask in subtasks), True])[
                indices
            ]
            example = _add_segment_progress(example, indices, is_labelled)
            if guided:
                # Match by text position, because the sub-tasks may come from another splitter.
                starts = [(phrase.step, phrase.chars[0]) for phrase in phrases]
                matches = [
                    max(bisect_right(starts, (subtask.step, subtask.chars[0])) - 1, 0) for subtask in subtasks
                ]
                phrase_indices = np.array([*matches, len(phrases)])[indices]
                example = replace(example, phrases=np.where(is_labelled, phrase_indices, NO_LABEL))
        return self._select_text(example)

    def _select_text(self, example: Example) -> Example:
        return remove_example_steps(example) if self._model.goal_only else example

    def _build_example(self, episode: Episode, phrases: Sequence[Phrase]) -> Example:
        if episode.trajectory.path not in self._demonstrations:
            self.preload_episodes([episode])
        instruction = encode_instruction(self._vocabulary, episode.annotation, phrases)
        return replace(self._demonstrations[episode.trajectory.path], instruction=instruction)

    def _encode_actions(self, names: Sequence[str]) -> Example:
        """Return the example of a demonstration, with an empty instruction and no observation but `POSE`."""
        vocabulary = self._vocabulary
        actions = np.array([vocabulary.action_ids[name] for name in (*names, STOP)])
        pose = (
            {POSE: encode_poses([vocabulary.actions[index] for index in actions])} if self._model.pose else {}
        )
        time_progress = (np.arange(1, len(actions) + 1) / len(actions)).astype(np.float32)
        return Example(vocabulary.encode("", ()), actions, actions, pose, progress={"time": time_progress})


def is_confident(subtask: Subtask, min_confidence: float) -> bool:
    """Return whether `subtask` reaches `min_confidence` or, as after a correction, has no confidence."""
    return subtask.confidence is None or subtask.confidence >= min_confidence


def _expand_segments(lengths: list[int]) -> IntArray:
    """Return each step's segment index. The stop gets the index `len(lengths)`."""
    return np.repeat(np.arange(len(lengths) + 1), [*lengths, 1])


def _add_segment_progress(
    example: Example, indices: IntArray, is_labelled: NDArray[np.bool_] | bool = True
) -> Example:
    """Add the fraction of segments completed before each step, which is 1 at the stop."""
    completed_fractions = np.where(is_labelled, indices / indices[-1], NO_LABEL).astype(np.float32)
    return replace(example, progress={**example.progress, "segments": completed_fractions})


def list_data_caveats(corpus: Corpus, world: str | None) -> list[str]:
    return list(dict.fromkeys([*corpus.caveats, *(WORLDS[world].caveats if world in WORLDS else ())]))


def drop_failed_replays(
    corpus: Corpus, split: str, features: FeatureSource | None, caveats: list[str]
) -> list[Episode]:
    """Return the episodes of `split` that have frames, and append the number of the others to `caveats`."""
    episodes = corpus.require_episodes(split)
    replayed_episodes = [
        episode for episode in episodes if not (features and features.has_replay_failed(episode.trajectory))
    ]
    if not replayed_episodes:
        raise UserError(f"no demonstration of {split} could be replayed, so there are no frames")
    if dropped_count := len(episodes) - len(replayed_episodes):
        caveats.append(f"{dropped_count:,} episodes of {split} left out: they could not be replayed")
    return replayed_episodes
