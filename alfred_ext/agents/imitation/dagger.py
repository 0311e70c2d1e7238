"""DAgger: before each epoch the agent runs training episodes, and the oracle labels them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from alfred_ext.agents.imitation.labels import build_on_policy_example, select_observations
from alfred_ext.agents.imitation.oracle_episode import OracleEpisode
from alfred_ext.agents.imitation.replay_cache import map_steps, write_steps
from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import INTERACTIONS, NAVIGATION, STOP
from alfred_ext.data.trajectory import Episode
from alfred_ext.navigation.action_selection import select_action
from alfred_ext.worlds.alfred_env import MAX_FAILURES
from alfred_ext.worlds.settings import RoomGeometryName
from seq2seq.devices import ProcessGroup
from seq2seq.models.base import AgentModel
from seq2seq.policy import Policy, PolicyOutput
from seq2seq.records import Array, Example
from seq2seq.settings import TrainingSettings

DIRECTORY_NAME = "advised"
_SLOT_COUNT, _MAX_STEPS, _MAX_IDLE_STEPS = 48, 160, 70


class Dagger:
    """Each round is stored in the run directory, so that a resumed run trains on the same episodes."""

    def __init__(
        self,
        model: AgentModel,
        episodes: Sequence[Episode],
        examples: Sequence[Example],
        settings: TrainingSettings,
        run_directory: Path,
        group: ProcessGroup,
        room_geometry: RoomGeometryName,
    ) -> None:
        self._model, self._episodes, self._examples, self._room_geometry = (
            model,
            episodes,
            examples,
            room_geometry,
        )
        self._settings, self._directory, self._group = settings, run_directory / DIRECTORY_NAME, group
        self._indices_by_path = defaultdict(list)
        for index, episode in enumerate(episodes):
            self._indices_by_path[episode.trajectory.path].append(index)
        self._rounds: list[list[Example]] = []

    def __call__(self, epoch: int) -> list[Example]:
        """Return the rounds up to `epoch`. Each episode is paired with all its trajectory's instructions."""
        while (round_number := len(self._rounds)) <= epoch:
            indices, path = self._select_episodes(round_number), self._directory / f"{round_number}.npy"
            steps = self._group.broadcast(self._load_round(indices, path) if self._group.is_main else None)
            recordings = np.split(steps, np.flatnonzero(steps["is_first"])[1:])
            self._rounds.append(
                [
                    build_on_policy_example(recording, self._examples[example_index], self._model)
                    for index, recording in zip(indices, recordings, strict=True)
                    for example_index in self._indices_by_path[self._episodes[index].trajectory.path]
                ]
            )
        return [example for examples in self._rounds for example in examples]

    def _select_episodes(self, round_number: int) -> list[int]:
        """Return the episode indices of `round_number`, sampling trajectories without replacement."""
        groups = list(self._indices_by_path.values())
        episode_count = min(self._settings.advised_episodes, len(groups))
        order = np.random.default_rng(self._settings.seed).permutation(len(groups))
        positions = range(round_number * episode_count, (round_number + 1) * episode_count)
        return [
            (group := groups[order[position % len(groups)]])[position % len(group)] for position in positions
        ]

    def _load_round(self, indices: list[int], path: Path) -> Array:
        if not path.exists():
            write_steps(path, np.concatenate(self._record_episodes(indices)))
        if (steps := map_steps(path)) is None:
            raise UserError(
                f"{path}: this DAgger round is truncated or corrupt. "
                "Restore it, or delete it to run the round again with the current weights"
            )
        return np.array(steps)

    def _record_episodes(self, indices: list[int]) -> list[Array]:
        """Record the episodes at `indices`. The oracle acts in round 0, when the model is untrained."""
        policy, pending_episodes, recordings = Policy(self._model), deque(enumerate(indices)), {}
        active_episodes: dict[int, tuple[int, OracleEpisode]] = {}
        with show_progress("Running training episodes", len(indices)) as advance:
            while pending_episodes or active_episodes:
                for slot in range(_SLOT_COUNT):
                    if pending_episodes and slot not in active_episodes:
                        position, index = pending_episodes.popleft()
                        active_episodes[slot] = (
                            position,
                            OracleEpisode(self._episodes[index].trajectory, self._room_geometry),
                        )
                        policy.start(slot, self._examples[index].instruction)
                slots, episodes = list(active_episodes), [episode for _, episode in active_episodes.values()]
                outputs: Sequence[PolicyOutput | None] = [None] * len(slots)
                if self._rounds:
                    arrays = [
                        select_observations(episode.observations[-1], self._model.settings)
                        for episode in episodes
                    ]
                    outputs = policy.act(
                        slots, [episode.navigator.last_action for episode in episodes], arrays
                    )
                for slot, episode, output in zip(slots, episodes, outputs, strict=True):
                    if _advance_episode(episode, output):
                        recordings[active_episodes.pop(slot)[0]] = episode.build_recording()
                        advance(1)
        return [recordings[position] for position in range(len(indices))]


def _advance_episode(episode: OracleEpisode, output: PolicyOutput | None) -> bool:
    """Execute one action, and return whether the episode has ended.

    The policy's navigation is executed. The oracle's action replaces a wrong interaction or stop, since
    no later observation would reveal that mistake.
    """
    navigator, oracle = episode.navigator, episode.oracle
    action, target = episode.labels.action or STOP, episode.labels.target
    if output is not None and action != STOP:
        assert output.targets is not None
        policy_target = int(output.targets.argmax())
        policy_action = select_action(navigator, output.probabilities, policy_target)
        if policy_action in NAVIGATION or (
            policy_action in INTERACTIONS
            and oracle.is_acceptable(
                policy_action,
                oracle.get_object_at(navigator.detected.pixels[policy_target]),
                oracle.get_requirement(),
            )
        ):
            action, target = policy_action, policy_target
    episode.execute_as_agent(action, target)
    is_stalled = navigator.idle_step_count > _MAX_IDLE_STEPS or episode.failure_count >= MAX_FAILURES
    return action == STOP or is_stalled or len(episode) >= _MAX_STEPS
