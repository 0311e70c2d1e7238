"""The interface between an agent and the code that trains, scores and runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from alfred_ext.agents.policy import AgentPolicy
from alfred_ext.core.provenance import Fingerprint
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.trajectory import Episode, Trajectory
from alfred_ext.perception.extractor import Extractor
from alfred_ext.perception.feature_sources import FeatureSource
from alfred_ext.worlds.settings import RoomGeometryName
from seq2seq.checkpoint import Checkpoint
from seq2seq.devices import ProcessGroup
from seq2seq.models.base import AgentModel
from seq2seq.records import Example, Shape
from seq2seq.settings import ModelSettings
from seq2seq.trainer import Augmentation, ExampleSource, RandomAugmentation
from seq2seq.vocabulary import Vocabulary


class OnPolicyData(NamedTuple):
    get_examples: ExampleSource
    growth_per_epoch: float
    """The expected number of examples that each epoch adds."""


@dataclass(frozen=True)
class Agent(ABC):
    """Defines what a model observes in training and in acting."""

    settings: ModelSettings
    features: FeatureSource | None = None
    room_geometry: RoomGeometryName | None = None
    """The replica's geometry for the demonstrations, or None for the default."""

    policy_class: ClassVar[type[AgentPolicy]]
    """The policy class declares the sensors. Its keyword arguments are the options of `load_agent`."""
    caveats: ClassVar[tuple[str, ...]] = ()
    """Reported with every score of this agent."""
    training_notice: ClassVar[str] = ""
    """Logged before training."""

    @property
    def validation_rollout_count(self) -> int:
        """The number of validation episodes that the agent runs during training."""
        return 0

    @property
    def acts_by_imitation(self) -> bool:
        """Whether the agent acts with the head that is scored offline, so that score can select weights."""
        return True

    @abstractmethod
    def get_observation_shapes(self, extractor: Extractor | None) -> dict[str, Shape]:
        """Return the shape of each observation but `POSE`. The names determine the model architecture."""

    @abstractmethod
    def resolve_training_world(self, corpus: Corpus, trained_in: str | None) -> str | None:
        """Return the world that renders the demonstrations. `trained_in` is that of the initial weights."""

    @abstractmethod
    def fingerprint_observations(self, trajectories: Sequence[Trajectory]) -> Fingerprint:
        """Return the inputs, besides the trajectories, that the result of `build_examples` depends on."""

    @abstractmethod
    def build_examples(self, demonstrations: Sequence[tuple[Trajectory, Example]]) -> list[Example]:
        """Return each trajectory's example with this agent's observations, masks and head labels added."""

    def create_policy(self, run_directory: Path, checkpoint: Checkpoint, **options: Any) -> AgentPolicy:
        """Return a policy for the model in `checkpoint`, on the device that the model is on."""
        return self.policy_class(run_directory, checkpoint, **options)

    def create_mirror(self, vocabulary: Vocabulary) -> Augmentation | None:
        """Return the augmentation for `--mirrored-share`, if the agent supports it."""
        return None

    def create_splicer(
        self, vocabulary: Vocabulary, examples: Sequence[Example]
    ) -> RandomAugmentation | None:
        """Return the augmentation for `--spliced-share`, if the agent supports it."""
        return None

    def initialize_model(self, model: AgentModel, examples: Sequence[Example]) -> None:  # noqa: B027
        """Set the parts of a new `model` that are computed from the training `examples` and not trained."""

    def create_dagger(
        self,
        checkpoint: Checkpoint,
        episodes: Sequence[Episode],
        examples: Sequence[Example],
        run_directory: Path,
        group: ProcessGroup,
    ) -> OnPolicyData | None:
        """Return the data for `--advised-episodes`, if the agent supports it. `examples` match `episodes`."""
        return None
