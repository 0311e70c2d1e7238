"""A trained agent as a batched policy, and `load_agent`, its Python entry point."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from a2lctc import split_instruction
from alfred_ext.agents.examples import encode_instruction, select_annotation
from alfred_ext.agents.provenance import Provenance
from alfred_ext.agents.registry import create_agent
from alfred_ext.agents.trained_runs import find_run
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike
from alfred_ext.data.actions import INTERACTIONS, STOP
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.schema import Annotation
from alfred_ext.perception.frames import read_frame
from alfred_ext.worlds.contract import Decision, Observation, Sensors
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, Checkpoint, load_checkpoint
from seq2seq.devices import choose_device
from seq2seq.policy import Policy, PolicyOutput
from seq2seq.records import Array

View = NDArray[np.uint8] | PathLike | Observation
"""An RGB frame [height, width, 3], the path of one, or an observation from the environment."""

_PREDICTION_SLOT = -1
"""Rollouts use non-negative slots, so `predict` does not interfere with them."""


@dataclass(frozen=True)
class Prediction:
    """The result of `predict`. Per-step lists and arrays have one entry for each of `actions`."""

    tokens: list[str]
    """The goal, `<<goal>>`, the instruction and `<<stop>>`. Out-of-vocabulary words are `<<unknown>>`."""
    phrases: list[str]
    """The instruction's phrases, followed by `<<stop>>`."""
    actions: list[str]
    probabilities: NDArray[np.float32]
    """[steps, actions], in the order of the agent's `action_names`."""
    masks: list[NDArray[np.bool_] | None]
    attention: NDArray[np.float32]
    """[steps, tokens]"""
    pointer: NDArray[np.float32] | None
    """[steps, phrases]: the probability that each phrase is the current one. None without `--pointer`."""
    time_progress: NDArray[np.float32] | None
    """[steps]. This and `subtask_progress` are None if the agent lacks that monitor."""
    subtask_progress: NDArray[np.float32] | None


class AgentPolicy:
    """A `BatchPolicy` whose torch module is `model`. Subclasses override `sensors` and `select_actions`."""

    transient_attributes: ClassVar[tuple[str, ...]] = ("run_directory", "_policy", "_phrases")
    """Episode state and caches, which `get_fingerprint_state` omits."""

    def __init__(
        self,
        run_directory: Path,
        checkpoint: Checkpoint,
        *,
        resnet: str | None = None,
        **unsupported_options: Any,
    ) -> None:
        """Reject every option that no subclass consumed, except `resnet`, which `train` always passes."""
        self.run_directory, (self.header, self.model, _) = run_directory, checkpoint
        if name := next((name for name, value in unsupported_options.items() if value is not None), None):
            raise UserError(
                f"{run_directory} has --vision {self.header.model.vision}, which accepts no `{name}`"
            )
        self.provenance = Provenance.from_header(self.header)
        self.caveats = self.provenance.list_caveats(self.header)
        self.trained_in = self.provenance.world
        self.alignment = self.provenance.describe_alignment()
        self._policy = Policy(self.model, (FRAME_SIZE, FRAME_SIZE))
        self._phrases: dict[int, list[str | None]] = {}

    @property
    def sensors(self) -> Sensors:
        raise UserError(
            f"{self.run_directory} has --vision {self.header.model.vision}, "
            "so it predicts no masks and cannot act"
        )

    @property
    def action_names(self) -> list[str]:
        return list(self.model.vocabulary.action_ids)

    def get_fingerprint_state(self) -> object:
        """Return the in-memory state that the decisions depend on."""
        return type(self), {
            name: value for name, value in vars(self).items() if name not in self.transient_attributes
        }

    def start(self, slot: int, instruction: Annotation | str) -> None:
        annotation, vocabulary = (
            select_annotation(self.header.model, _to_annotation(instruction, "")),
            self.model.vocabulary,
        )
        phrases = split_instruction(annotation.steps)
        self._phrases[slot] = [*(phrase.text for phrase in phrases), None]
        self._policy.start(slot, encode_instruction(vocabulary, annotation, phrases))

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[Decision]:
        return [
            Decision(
                action=output.action,
                mask=output.mask,
                target_class=self._get_target_class(output),
                phrase=self._phrases[slot][output.phrase],
                subtask_progress=output.progress.get("segments"),
                time_progress=output.progress.get("time"),
            )
            for slot, output in zip(slots, self.select_actions(slots, observations), strict=True)
        ]

    def select_actions(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[PolicyOutput]:
        """Run one step like `act`, but also return the attention, the pointer and the probabilities."""
        return self._run_model(slots, observations, [{}] * len(slots))

    def _run_model(
        self, slots: Sequence[int], observations: Sequence[Observation], arrays: Sequence[Mapping[str, Array]]
    ) -> list[PolicyOutput]:
        return self._policy.act(
            slots, [observation["previous_action"] for observation in observations], arrays
        )

    def _get_target_class(self, output: PolicyOutput) -> str | None:
        """Return the predicted class if `output` is an interaction without a mask."""
        if output.targets is None or output.mask is not None or output.action not in INTERACTIONS:
            return None
        return self.model.vocabulary.classes[output.targets.argmax()]

    def predict(
        self,
        instruction: str | Sequence[str] | Annotation,
        *,
        goal: str = "",
        actions: Sequence[str] | None = None,
        frames: Sequence[View] | None = None,
        max_steps: int = 100,
    ) -> Prediction:
        """Run the model on `instruction`, a text or a list of steps. `frames` precede each step.

        With `actions` as the history, predict each of them and one more. Otherwise feed back the model's
        predictions until it stops, `frames` end or `max_steps` is reached.
        """
        annotation, step_count = (
            select_annotation(self.header.model, _to_annotation(instruction, goal)),
            self._count_steps(actions, frames, max_steps),
        )
        self.start(_PREDICTION_SLOT, annotation)
        outputs: list[PolicyOutput] = []
        previous_action = None
        for step in range(step_count):
            observation = (
                _to_observation(frames[step]) if frames is not None else Observation(previous_action=None)
            )
            outputs += self.select_actions(
                [_PREDICTION_SLOT], [{**observation, "previous_action": previous_action}]
            )
            if actions is None and outputs[-1].action == STOP:
                break
            previous_action = (
                actions[step] if actions is not None and step < len(actions) else outputs[-1].action
            )
        vocabulary = self.model.vocabulary
        progress = {
            name: np.array([output.progress[name] for output in outputs], np.float32)
            for name in self.model.monitors
        }
        return Prediction(
            tokens=[
                vocabulary.words[token] for token in encode_instruction(vocabulary, annotation, ()).tokens
            ],
            phrases=[*(phrase.text for phrase in split_instruction(annotation.steps)), STOP],
            actions=[output.action for output in outputs],
            probabilities=np.array([output.probabilities for output in outputs]),
            masks=[output.mask for output in outputs],
            attention=np.array([output.attention for output in outputs]),
            pointer=np.array([output.pointer for output in outputs]) if self.model.pointer else None,
            time_progress=progress.get("time"),
            subtask_progress=progress.get("segments"),
        )

    def _count_steps(
        self, actions: Sequence[str] | None, frames: Sequence[View] | None, max_steps: int
    ) -> int:
        if unknown_actions := [name for name in actions or () if name not in self.action_names]:
            raise UserError(
                f"`actions` contains {unknown_actions[0]!r}, expected one of {', '.join(self.action_names)}"
            )
        if self.header.model.has_vision and (frames is None or not len(frames)):
            raise UserError(
                f"{self.run_directory} has --vision {self.header.model.vision}, so `predict` needs `frames`"
            )
        if max_steps < 1:
            raise UserError(f"`max_steps` is {max_steps}, expected at least 1")
        if actions is None:
            return max_steps if frames is None else min(len(frames), max_steps)
        if frames is not None and len(frames) != len(actions) + 1:
            raise UserError(
                f"`frames` has length {len(frames)}, expected len(actions) + 1 = {len(actions) + 1}"
            )
        return len(actions) + 1


def load_agent(run: PathLike, *, device: str = "auto", **options: Any) -> AgentPolicy:
    """Load the best checkpoint in the directory `run_directory`. `options` go to the agent's policy class.

    An agent with frame features accepts `resnet`, a copy of its ResNet weights; `extractor`, any other
    network that it was trained on; and, with `class_targets`, `detector`, the file of a Mask R-CNN.
    """
    run = find_run(Path(run))
    checkpoint = load_checkpoint(run / BEST_CHECKPOINT_FILE, choose_device(device))
    return create_agent(checkpoint.header.model).create_policy(run, checkpoint, **options)


def _to_annotation(instruction: str | Sequence[str] | Annotation, goal: str) -> Annotation:
    if isinstance(instruction, Annotation):
        return instruction
    return Annotation(goal, (instruction,) if isinstance(instruction, str) else tuple(instruction))


def _to_observation(view: View) -> Observation:
    if isinstance(view, dict):
        return view
    frame = read_frame(Path(view)) if isinstance(view, str | os.PathLike) else np.asarray(view)
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
        raise UserError(f"a frame is {frame.dtype} {list(frame.shape)}, expected uint8 [height, width, 3]")
    return {"previous_action": None, "frame": frame}
