"""ALFRED's CNN-LSTM agent, which observes features of colour frames, and its language-only ablation."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from boltons.cacheutils import LRU
from numpy.typing import ArrayLike, NDArray

from alfred_ext.agents.base import Agent
from alfred_ext.agents.policy import AgentPolicy
from alfred_ext.agents.trained_runs import read_input_paths
from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike
from alfred_ext.core.provenance import Fingerprint, hash_json
from alfred_ext.data.actions import INTERACTIONS
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.masks import FRAME_SIZE, decode_mask
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.perception.extractor import (
    IMAGENET,
    Extractor,
    Features,
    Frame,
    FrameExtractor,
    compute_channel_means,
    matches_channel_means,
)
from alfred_ext.perception.feat_conv import get_feat_conv_path, read_feat_conv
from alfred_ext.perception.feature_sources import get_frame_world
from alfred_ext.perception.feature_store import get_default_store, get_store_key, open_store
from alfred_ext.worlds.contract import Observation, Sensors
from alfred_ext.worlds.settings import THOR, get_room_geometry
from seq2seq.checkpoint import Checkpoint
from seq2seq.models.baseline import pool_masks
from seq2seq.observation_schema import FEATURES, TARGET
from seq2seq.policy import PolicyOutput
from seq2seq.records import NO_LABEL, Array, Example, IntArray, Shape

if TYPE_CHECKING:
    from alfred_ext.perception.resnet import ResNet

_UNCHECKED_CAVEAT = "trained on feat_conv.pt, and no stored features show that the network is the same"
_CACHE_BYTES = 400_000_000
# ResNet dominates a step's time, and frames recur after failed actions, across episodes and across agents.
_RESNET_CACHE = LRU(max_size=_CACHE_BYTES // IMAGENET.row_bytes)


class BaselinePolicy(AgentPolicy):
    transient_attributes = (*AgentPolicy.transient_attributes, "_feature_cache")

    def __init__(
        self,
        run_directory: Path,
        checkpoint: Checkpoint,
        *,
        resnet: str | None = None,
        extractor: FrameExtractor | None = None,
        detector: PathLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(run_directory, checkpoint, **options)
        self._network, self._feature_cache = self._load_network(resnet, extractor), _RESNET_CACHE
        if extractor is not None:  # `extractor` has no weight hash to use as a key of the shared cache.
            self._feature_cache = LRU(max_size=_CACHE_BYTES // extractor.extractor.row_bytes + 1)
        self._detector = None
        if detector is not None:
            if not self.header.model.class_targets:
                raise UserError(
                    f"--detector is for agents with --class-targets, which {run_directory} does not have"
                )
            from alfred_ext.perception.detector import Detector  # Importing torchvision takes seconds.

            self._detector = Detector(Path(detector), self.model.device)

    def _load_network(
        self, resnet: str | None, custom_extractor: FrameExtractor | None
    ) -> "ResNet | FrameExtractor | None":
        expected_extractor = self.provenance.extractor
        assert expected_extractor is not None
        if custom_extractor is not None:
            if not (
                expected_extractor.is_unnamed and expected_extractor.shape == custom_extractor.extractor.shape
            ):
                self.provenance.check_extractor(custom_extractor.extractor, "`extractor`")
            return custom_extractor
        if not expected_extractor.is_resnet:
            return None
        from alfred_ext.perception.resnet import ResNet

        network = ResNet(
            resnet or expected_extractor.presumed.name, self.model.device, expected_extractor.input_size
        )
        if expected_extractor.sha256:
            self.provenance.check_extractor(network.extractor, "--resnet")
        return network

    def _require_network(self) -> "ResNet | FrameExtractor":
        if self._network is None:
            raise UserError(
                f"{self.run_directory} was trained on {self.provenance.extractor}, so it acts only from "
                "Python, with that network: alfred_ext.rollout(alfred_ext.load_agent(run, extractor=...))"
            )
        return self._network

    @property
    def sensors(self) -> Sensors:
        frame_size = self._require_network().extractor.frame_size
        return Sensors(frame_size=FRAME_SIZE if self._detector else frame_size)

    def select_actions(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[PolicyOutput]:
        frames = [observation["frame"] for observation in observations]
        arrays = [{FEATURES: maps.transpose(1, 2, 0)} for maps in self.extract_features(frames)]
        outputs = self._run_model(slots, observations, arrays)
        for row, output in enumerate(outputs):
            if self._detector and (name := self._get_target_class(output)) is not None:
                outputs[row] = output._replace(mask=self._detector.predict_mask(frames[row], name))
        return outputs

    def extract_features(self, frames: Sequence[Frame]) -> list[Features]:
        """Return each frame's features, [channels, height, width]."""
        network, feature_cache = self._require_network(), self._feature_cache
        keys = [(network.extractor.identity, hashlib.sha256(frame.tobytes()).digest()) for frame in frames]
        features = {key: feature_cache[key] for key in keys if key in feature_cache}
        if uncached_frames := {
            key: frame for key, frame in zip(keys, frames, strict=True) if key not in features
        }:
            # Copy, because a cached view would keep its whole batch in memory.
            features |= {
                key: row.copy()
                for key, row in zip(uncached_frames, network([*uncached_frames.values()]), strict=True)
            }
            feature_cache.update(features)
        return [features[key] for key in keys]


class BaselineAgent(Agent):
    policy_class: ClassVar[type[AgentPolicy]] = BaselinePolicy

    @property
    def validation_rollout_count(self) -> int:
        return 12 if self.settings.vision == "resnet" else 0  # Training can load no other extractor.

    def get_observation_shapes(self, extractor: Extractor | None) -> dict[str, Shape]:
        return {FEATURES: extractor.row_shape} if extractor else {}

    def resolve_training_world(self, corpus: Corpus, trained_in: str | None) -> str | None:
        world, room_geometry = get_frame_world(corpus, self.features), self.room_geometry
        if room_geometry and self.features is None:
            raise UserError(f"--room-geometry {room_geometry} has no effect on an agent with --vision none")
        if room_geometry and room_geometry != get_room_geometry(world):
            raise UserError(
                f"--room-geometry is {room_geometry}, but the features show the world {world or THOR.name}. "
                f"Pass --features a store from `alfred-ext features --replay --room-geometry {room_geometry}`"
            )
        return world

    def fingerprint_observations(self, trajectories: Sequence[Trajectory]) -> Fingerprint:
        if self.features is None:
            return {}
        hashes = []
        with show_progress("Hashing frame features", len(trajectories)) as advance:
            for trajectory in trajectories:
                hashes.append(hash_json(self.features.hash_frames(trajectory)))
                advance(1)
        return {"frame features": hash_json(hashes)}

    def build_examples(self, demonstrations: Sequence[tuple[Trajectory, Example]]) -> list[Example]:
        examples = []
        for trajectory, example in demonstrations:
            if self.features is not None:
                load_features = partial(_load_channels_last, self.features.get_loader(trajectory))
                example = replace(example, observations={FEATURES: load_features, **example.observations})
                if self.settings.class_targets:
                    example = replace(example, head_labels={TARGET: _label_next_targets(trajectory)})
                else:
                    example = replace(
                        example, masks=_create_mask_loader(trajectory, self.settings.coarse_masks)
                    )
            examples.append(example)
        return examples


class LanguageOnlyAgent(BaselineAgent):
    policy_class = AgentPolicy
    caveats = ("agent without images",)


def _load_channels_last(load_features: Callable[[], Features]) -> Features:
    return load_features().transpose(0, 2, 3, 1)


def _label_next_targets(trajectory: Trajectory) -> IntArray:
    """Return, for each step, the class id of the next interaction's target."""
    labels = [NO_LABEL]
    for name in reversed(trajectory.objects):
        labels.append(CLASS_IDS.get(name, NO_LABEL) if name else labels[-1])
    return np.array(labels[::-1])


def _create_mask_loader(trajectory: Trajectory, is_coarse: bool) -> Callable[[], Array]:
    """Read the file on first use. Cache the pooled masks if `is_coarse`, else the run-length encodings."""

    def read_encodings() -> list[NDArray[np.int32]]:
        plan = trajectory.read_details().plan
        actions = [low_action.discrete_action for low_action in (plan.low_actions if plan else ())]
        masks = [action.args.mask for action in actions if action.action in INTERACTIONS]
        if None in masks:
            raise UserError(f"{trajectory.path}: interaction {masks.index(None)} has no mask")
        return [np.array(mask, np.int32) for mask in masks]

    def decode_masks(encodings: list[NDArray[np.int32]]) -> NDArray[np.bool_]:
        return np.array([*map(decode_mask, encodings)], np.bool_).reshape(-1, FRAME_SIZE, FRAME_SIZE)

    if is_coarse:
        return cache(lambda: pool_masks(decode_masks(read_encodings())))
    get_encodings = cache(read_encodings)
    return lambda: decode_masks(get_encodings())


class FirstFrameCheck:
    """Checks that a policy's features of a world's first frame match the stored features of that frame.

    It is separate from the policy, which must never receive a trajectory.
    """

    def __init__(
        self, policy: AgentPolicy, data: Path, world: str, trajectories: Iterable[Trajectory]
    ) -> None:
        self._policy, extractor = policy, policy.provenance.extractor
        self._store = open_store(
            read_input_paths(policy.run_directory, data).get("features") or get_default_store(data)
        )
        # Skip the check in another world, whose frames always differ. The scores' caveats report that.
        self._is_pending = extractor is not None and (policy.provenance.world or THOR.name) == world
        is_checkable = self._is_pending and any(
            self._find_stored_means(trajectory) is not None for trajectory in trajectories
        )
        self.caveats = [_UNCHECKED_CAVEAT] if extractor and extractor.is_unnamed and not is_checkable else []

    def __call__(self, trajectory: Trajectory, get_frame: Callable[[], Frame]) -> None:
        """Check the first `trajectory` that has stored features, and ignore later calls."""
        if not self._is_pending or (expected_means := self._find_stored_means(trajectory)) is None:
            return
        assert isinstance(self._policy, BaselinePolicy)
        if not matches_channel_means(self._policy.extract_features([get_frame()])[0], expected_means):
            raise UserError(
                f"{trajectory.directory}: its stored features are not those of the world's first frame. "
                "Pass the network that computed them as --resnet or `extractor`, "
                "or run `alfred-ext features --replay` and train again"
            )
        self._is_pending = False

    def _find_stored_means(self, trajectory: Trajectory) -> ArrayLike | None:
        first_views, extractor = self._policy.provenance.first_views, self._policy.provenance.extractor
        assert extractor is not None
        if (key := get_store_key(trajectory)) in first_views:
            return first_views[key]
        if (
            self._store
            and self._store.has_trajectory(trajectory)
            and self._store.extractor.matches(extractor)
        ):
            return compute_channel_means(self._store.get_loader(trajectory)()[0])
        # Checkpoint format 1 has no `first_views`, and records any feat_conv.pt as `IMAGENET`.
        if (extractor.is_unnamed or not first_views) and get_feat_conv_path(trajectory).is_file():
            return compute_channel_means(read_feat_conv(trajectory, expected_shape=extractor.shape)[0][0])
        return None
