"""The agent that builds its map from colour frames alone, with a perception network."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from alfred_ext.agents.policy import AgentPolicy
from alfred_ext.agents.semantic import SemanticAgent, SemanticPolicy
from alfred_ext.agents.trained_runs import find_perception_file
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path
from alfred_ext.data.classes import CLASSES
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.navigation.class_properties import CLASS_COUNT
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.perception.model import NetworkPerception, Perception
from alfred_ext.perception.region_filter import remove_unconfident_regions
from alfred_ext.worlds.contract import Observation, Sensors
from alfred_ext.worlds.sensors import resize_nearest
from alfred_ext.worlds.settings import MESH_REPLICA
from seq2seq.checkpoint import Checkpoint
from seq2seq.devices import choose_device
from seq2seq.policy import PolicyOutput

_MAX_PLAUSIBLE_DEPTH = 100
_MIN_CONFIDENCE = 0.65
"""One pixel of a predicted region must reach this probability."""
_SEARCH_STEPS, _SEARCH_CONFIDENCES = (20, 120), (_MIN_CONFIDENCE, 0.4)
_CONFIDENCE_PER_FAILURE, _MAX_CONFIDENCE = 0.12, 0.85


def load_perception(run: PathLike, *, device: str = "auto") -> NetworkPerception:
    """Load the network in `run`: `alfred-rgb`, or a directory that `alfred-ext perception` wrote."""
    path = find_perception_file(Path(run))
    assert path
    return NetworkPerception(path, choose_device(device))


class RgbPolicy(SemanticPolicy):
    transient_attributes = (*SemanticPolicy.transient_attributes, "_acting_slots")

    def __init__(
        self,
        run_directory: Path,
        checkpoint: Checkpoint,
        *,
        perception: Perception | PathLike | None = None,
        detector: PathLike | None = None,
        **options: Any,
    ) -> None:
        """`perception` is a model or a run directory. `detector` overrides its predicted classes."""
        super().__init__(run_directory, checkpoint, **options)
        if perception is None or isinstance(perception, str | os.PathLike):
            if not (path := find_perception_file(to_optional_path(perception), run_directory)):
                raise UserError(
                    f"{run_directory} has --vision rgb, so it needs --perception, "
                    "a run of `alfred-ext perception`"
                )
            perception = NetworkPerception(path, self.model.device)
        if isinstance(perception, NetworkPerception):
            self.trained_in = MESH_REPLICA.name
        self._perception, self._detector = perception, None
        self._acting_slots: Sequence[int] = ()
        if detector is not None:
            from alfred_ext.perception.detector import Detector

            self._detector = Detector(Path(detector), self.model.device)

    @property
    def sensors(self) -> Sensors:
        return Sensors()

    def select_actions(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[PolicyOutput]:
        self._acting_slots = slots
        return super().select_actions(slots, observations)

    def _run_network(
        self, network: NetworkPerception, observations: Sequence[Observation]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict with the pitches that follow from the agent's actions. Remove unconfident regions."""
        navigators = [self._navigators[slot] for slot in self._acting_slots]
        pitches = [
            navigator.predict_pitch(observation["previous_action"], observation["frame"])
            for navigator, observation in zip(navigators, observations, strict=True)
        ]
        predictions, class_images = (
            network.predict_cells([item["frame"] for item in observations], pitches),
            [],
        )
        for slot, navigator, (classes, confidences, _) in zip(
            self._acting_slots, navigators, predictions, strict=True
        ):
            thresholds = np.full(CLASS_COUNT, _MIN_CONFIDENCE)
            thresholds[self._targets[slot] % CLASS_COUNT] = _compute_target_threshold(navigator)
            class_images.append(remove_unconfident_regions(classes, confidences >= thresholds[classes]))
        return np.array(class_images), np.array([prediction.depth for prediction in predictions])

    def predict_classes_and_depth(self, observations: Sequence[Observation]) -> Sequence[Observation]:
        """Return new observations, so that only the frame and the previous action reach the agent."""
        frames = [observation["frame"] for observation in observations]
        if isinstance(self._perception, NetworkPerception):
            classes, depth = self._run_network(self._perception, observations)
        else:
            classes, depth = map(np.asarray, self._perception.predict(frames))
        _check_prediction(classes, depth, len(frames))
        if self._detector:
            classes = np.array(
                [
                    self._detector.predict_classes(frame, resize_nearest(image, len(frame)))
                    for frame, image in zip(frames, classes, strict=True)
                ]
            )
        return [
            {
                "previous_action": observation["previous_action"],
                "frame": np.array(observation["frame"]),
                "classes": resize_nearest(classes[index], VIEW_SIZE).astype(np.uint8),
                "depth": resize_nearest(depth[index], VIEW_SIZE).astype(np.float32),
            }
            for index, observation in enumerate(observations)
        ]


def _compute_target_threshold(navigator: Navigator) -> float:
    """Accept weaker detections of the target as the search gets longer, and stronger ones after failures."""
    threshold = np.interp(navigator.idle_step_count, _SEARCH_STEPS, _SEARCH_CONFIDENCES)
    return min(
        float(threshold) + _CONFIDENCE_PER_FAILURE * len(navigator.failed_interactions), _MAX_CONFIDENCE
    )


def _check_prediction(classes: np.ndarray, depth: np.ndarray, frame_count: int) -> None:
    for name, images in (("classes", classes), ("depth", depth)):
        if images.ndim != 3 or len(images) != frame_count or images.shape[1] != images.shape[2]:
            raise UserError(
                f"`perception.predict` returned {name} of shape {list(images.shape)}, "
                f"expected [{frame_count}, side, side]"
            )
    if classes.dtype.kind not in "iu" or classes.min() < 0 or classes.max() >= len(CLASSES):
        raise UserError(
            f"`perception.predict` returned {classes.dtype} classes from {classes.min()} to {classes.max()}, "
            f"expected integers from 0 to {len(CLASSES) - 1}"
        )
    if not (depth.min() >= 0 and depth.max() <= _MAX_PLAUSIBLE_DEPTH):
        raise UserError(
            f"`perception.predict` returned depth from {depth.min()} to {depth.max()}, expected metres"
        )


class RgbAgent(SemanticAgent):
    policy_class: ClassVar[type[AgentPolicy]] = RgbPolicy
    caveats: ClassVar[tuple[str, ...]] = ()
    training_notice = (
        "This agent trains in the replica on true classes and depth with simulated errors. "
        "It acts from colour frames, with a perception network."
    )

    @property
    def validation_rollout_count(self) -> int:
        return 0
