"""The agent that builds a semantic map from ground-truth class and depth images. It trains in the replica."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch

from alfred_ext.agents.base import Agent, OnPolicyData
from alfred_ext.agents.imitation import replay_cache
from alfred_ext.agents.imitation.dagger import Dagger
from alfred_ext.agents.imitation.labels import build_head_labels, get_map_shapes, select_observations
from alfred_ext.agents.imitation.mirroring import Mirror
from alfred_ext.agents.imitation.splicing import Splicer
from alfred_ext.agents.imitation.word_scores import compute_word_scores
from alfred_ext.agents.policy import AgentPolicy
from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import Fingerprint
from alfred_ext.data.actions import INTERACTIONS
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.schema import Annotation
from alfred_ext.data.trajectory import Episode, Trajectory
from alfred_ext.navigation.action_selection import ACTION_NAMES, select_action
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.navigation.navigator import Navigator
from alfred_ext.navigation.observation import encode_observation
from alfred_ext.perception.extractor import Extractor
from alfred_ext.worlds import get_world_spec, resolve_world
from alfred_ext.worlds.alfred_env import TRUE_SENSORS_CAVEAT
from alfred_ext.worlds.contract import Observation, Sensors
from alfred_ext.worlds.settings import parse_world_settings
from seq2seq.checkpoint import Checkpoint
from seq2seq.devices import ProcessGroup
from seq2seq.models.base import AgentModel
from seq2seq.models.semantic import SemanticModel
from seq2seq.policy import PolicyOutput
from seq2seq.records import Array, Example, Shape
from seq2seq.trainer import Augmentation, RandomAugmentation
from seq2seq.vocabulary import Vocabulary


class SemanticPolicy(AgentPolicy):
    """Keeps one map per episode. For other inputs, override `sensors` and `predict_classes_and_depth`."""

    transient_attributes = (*AgentPolicy.transient_attributes, "_navigators", "_targets")

    def __init__(self, run_directory: Path, checkpoint: Checkpoint, **options: Any) -> None:
        super().__init__(run_directory, checkpoint, **options)
        self._navigators: dict[int, Navigator] = {}
        self._targets: dict[int, int] = {}
        """Maps each slot to the latest predicted target, which is also used for an expert's actions."""

    @property
    def sensors(self) -> Sensors:
        return Sensors(frame=False, semantic_size=VIEW_SIZE)

    def predict_classes_and_depth(self, observations: Sequence[Observation]) -> Sequence[Observation]:
        """Return `observations` with `classes` and `depth`, and with any `frame` they were predicted from."""
        for observation in observations:
            if any(
                getattr(observation.get(name), "shape", None) != (VIEW_SIZE, VIEW_SIZE)
                for name in ("classes", "depth")
            ):
                raise UserError(
                    "this agent needs observations with `classes` and `depth`, "
                    f"as an environment gives with Sensors(semantic_size={VIEW_SIZE})"
                )
        return [
            {
                "previous_action": observation["previous_action"],
                "classes": observation["classes"],
                "depth": observation["depth"],
            }
            for observation in observations
        ]

    def start(self, slot: int, instruction: Annotation | str) -> None:
        super().start(slot, instruction)
        self._navigators[slot], self._targets[slot] = Navigator(), 0

    def start_next_task(self, slot: int, instruction: Annotation | str) -> None:
        """Replace the instruction and keep the map. The next observation has no `previous_action`."""
        super().start(slot, instruction)
        navigator = self._navigators[slot]
        navigator.idle_step_count = navigator.last_target_class = 0

    def select_actions(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[PolicyOutput]:
        observations = self.predict_classes_and_depth(observations)
        outputs = self._run_model(slots, observations, list(map(self._update_navigator, slots, observations)))
        return list(map(self._complete_output, slots, outputs))

    def _update_navigator(self, slot: int, observation: Observation) -> dict[str, Array]:
        navigator, target, action = (
            self._navigators[slot],
            self._targets[slot],
            observation["previous_action"],
        )
        pixel = int(navigator.detected.pixels[target]) if action in INTERACTIONS else -1
        navigator.update(
            observation["classes"], observation["depth"], action, target, pixel, observation.get("frame")
        )
        return select_observations(encode_observation(navigator), self.header.model)

    def _complete_output(self, slot: int, output: PolicyOutput) -> PolicyOutput:
        """Replace the action by the most probable one that the navigator allows, and add its mask."""
        assert output.targets is not None
        navigator, target = self._navigators[slot], int(output.targets.argmax())
        action, self._targets[slot] = select_action(navigator, output.probabilities, target), target
        if output.phrase_scores is not None:
            # The pointer does not know the action yet, and the agent often interacts earlier than the expert.
            output = output._replace(phrase=int(output.phrase_scores[:, ACTION_NAMES.index(action)].argmax()))
        return output._replace(
            action=action, mask=navigator.create_mask(target) if action in INTERACTIONS else None
        )


class SemanticAgent(Agent):
    policy_class: ClassVar[type[AgentPolicy]] = SemanticPolicy
    caveats: ClassVar[tuple[str, ...]] = (TRUE_SENSORS_CAVEAT,)
    training_notice = "This agent sees true classes and depth in the replica of ALFRED's rooms."

    @property
    def validation_rollout_count(self) -> int:
        return 48

    @property
    def acts_by_imitation(self) -> bool:
        return not self.settings.advice

    def get_observation_shapes(self, extractor: Extractor | None) -> dict[str, Shape]:
        return get_map_shapes(self.settings)

    def resolve_training_world(self, corpus: Corpus, trained_in: str | None) -> str | None:
        return get_world_spec(
            resolve_world(parse_world_settings("replica", self.room_geometry), corpus.root, trained_in),
            corpus.root,
        ).name

    def fingerprint_observations(self, trajectories: Sequence[Trajectory]) -> Fingerprint:
        return replay_cache.fingerprint_replay(self.room_geometry or "box")

    def build_examples(self, demonstrations: Sequence[tuple[Trajectory, Example]]) -> list[Example]:
        steps = replay_cache.load_recordings(
            [trajectory for trajectory, _ in demonstrations], self.room_geometry or "box"
        )
        return [
            replace(
                example,
                observations={
                    **select_observations(steps[trajectory.path], self.settings),
                    **example.observations,
                },
                head_labels=build_head_labels(steps[trajectory.path], is_expert=True),
            )
            for trajectory, example in demonstrations
        ]

    def create_mirror(self, vocabulary: Vocabulary) -> Augmentation | None:
        return Mirror(vocabulary)

    def create_splicer(
        self, vocabulary: Vocabulary, examples: Sequence[Example]
    ) -> RandomAugmentation | None:
        return Splicer(vocabulary, examples)

    def initialize_model(self, model: AgentModel, examples: Sequence[Example]) -> None:
        if lexicon := cast(SemanticModel, model).lexicon:
            lexicon.scores.copy_(torch.from_numpy(compute_word_scores(model.vocabulary, examples)))

    def create_dagger(
        self,
        checkpoint: Checkpoint,
        episodes: Sequence[Episode],
        examples: Sequence[Example],
        run_directory: Path,
        group: ProcessGroup,
    ) -> OnPolicyData | None:
        training = checkpoint.header.training
        if not (self.settings.advice and training.advised_episodes):
            return None
        dagger = Dagger(
            checkpoint.agent, episodes, examples, training, run_directory, group, self.room_geometry or "box"
        )
        # Each epoch adds one round, and each episode of a round is paired with all of its instructions.
        trajectory_count = len({episode.trajectory.path for episode in episodes})
        round_size = min(training.advised_episodes, trajectory_count) * len(episodes) / trajectory_count
        return OnPolicyData(dagger, round_size)
