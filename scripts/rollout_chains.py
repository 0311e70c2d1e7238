"""Measure a semantic agent's success on chains of tasks in one room of the replica.

Usage: rollout_chains.py DATA SPLIT_FILE SPLIT CHAIN_COUNT RUN [RUN ...]

A chain joins tasks of one room that use different classes of items. Each task's items are placed as in its
own scene. All goals must hold at the end, within ALFRED's limits for one task. Each later task starts where
the previous one ended, so its first directions are usually wrong.
"""

import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

import alfred_ext
from alfred_ext.agents.semantic import SemanticPolicy
from alfred_ext.core.file_io import write_json
from alfred_ext.data.actions import INTERACTIONS, STOP
from alfred_ext.data.schema import Annotation, Scene
from alfred_ext.data.trajectory import Episode, read_scene_number, read_trajectory
from alfred_ext.navigation.action_selection import ACTION_NAMES
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Decision, Observation
from alfred_ext.worlds.episode_runner import EpisodeRun, execute_runs
from alfred_ext.worlds.goals import LOOK_TASK, create_goal
from alfred_ext.worlds.settings import get_room_geometry
from seq2seq.checkpoint import Checkpoint
from seq2seq.pointer import LOG_ZERO
from seq2seq.policy import PolicyOutput

CHAIN_LENGTHS = (2, 3)
SLOT_COUNT, MAX_DRAWS_PER_CHAIN = 32, 1000
Chain = Sequence[Episode]


def list_item_classes(episode: Episode) -> set[str]:
    targets = zip(episode.trajectory.actions, episode.trajectory.objects, strict=True)
    return {
        name.removesuffix("Sliced") for action, name in targets if action in ("PickupObject", "SliceObject")
    }


def is_valid_chain(chain: Chain) -> bool:
    """A look task ends with a held item, so it can only come last. Goals match classes by substring."""
    classes = [name for episode in chain for name in list_item_classes(episode)]
    return not any(first in second for first, second in permutations(classes, 2)) and all(
        episode.trajectory.task_type != LOOK_TASK for episode in chain[:-1]
    )


def sample_chains(episodes: Sequence[Episode], length: int, chain_count: int) -> list[Chain]:
    episodes_by_room, rng = defaultdict(list), random.Random(length)
    for episode in episodes:
        episodes_by_room[read_scene_number(episode.trajectory.path)].append(episode)
    rooms = list(episodes_by_room.values())
    chains: list[Chain] = []
    for _ in range(MAX_DRAWS_PER_CHAIN * chain_count):
        if is_valid_chain(chain := rng.choices(rng.choice(rooms), k=length)):
            chains.append(chain)
        if len(chains) == chain_count:
            return chains
    sys.exit(f"found {len(chains)} chains of {length} tasks, expected {chain_count}")


def merge_scenes(chain: Chain) -> Scene:
    scene, *later_scenes = (episode.trajectory.read_details().scene for episode in chain)
    for episode, later_scene in zip(chain[1:], later_scenes, strict=True):
        prefixes = tuple(f"{name}_" for name in list_item_classes(episode))
        poses = [pose for pose in scene.object_poses if not pose["objectName"].startswith(prefixes)]
        poses += [pose for pose in later_scene.object_poses if pose["objectName"].startswith(prefixes)]
        scene = replace(
            scene,
            object_poses=poses,
            object_toggles=scene.object_toggles + later_scene.object_toggles,
            dirty_and_empty=scene.dirty_and_empty or later_scene.dirty_and_empty,
        )
    return scene


def join_annotations(chain: Chain) -> Annotation:
    annotations = [episode.annotation for episode in chain]
    steps = tuple(step for annotation in annotations for step in annotation.steps)
    return Annotation(" ".join(annotation.goal for annotation in annotations), steps)


class ChainRun(EpisodeRun):
    def __init__(self, chain: Chain, path: Path) -> None:
        annotations = {"anns": [join_annotations(chain)]}
        write_json(path, {"task_id": "chain", "scene": merge_scenes(chain), "turk_annotations": annotations})
        super().__init__(Episode(read_trajectory(path), 0))
        self._goals = [
            create_goal(episode.trajectory, episode.trajectory.read_details()) for episode in chain
        ]
        self.successes: list[bool] = []

    def reset(self, env: AlfredEnv) -> None:
        super().reset(env)
        self._goals = [goal.exclude_initial_state(env.simulation.metadata) for goal in self._goals]

    def step(self, env: AlfredEnv, decision: Decision) -> bool:
        if has_ended := super().step(env, decision):
            metadata, states = env.simulation.metadata, env.simulation.object_states
            self.successes = [goal.is_satisfied(metadata, states) for goal in self._goals]
        return has_ended


class TaskByTaskPolicy:
    """Gives `agent` the next task's instruction when it stops. This needs no sub-task labels."""

    def __init__(self, agent: SemanticPolicy, chains: Sequence[Chain]) -> None:
        self._agent, self.sensors, self.trained_in = agent, agent.sensors, agent.trained_in
        self._chains = {join_annotations(chain): chain for chain in chains}
        self._pending_tasks: dict[int, list[Episode]] = {}

    def start(self, slot: int, instruction: Annotation) -> None:
        first_task, *self._pending_tasks[slot] = self._chains[instruction]
        self._agent.start(slot, first_task.annotation)

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[Decision]:
        decisions = self._agent.act(slots, observations)
        for row, slot in enumerate(slots):
            while decisions[row].action == STOP and self._pending_tasks[slot]:
                self._agent.start_next_task(slot, self._pending_tasks[slot].pop(0).annotation)
                (decisions[row],) = self._agent.act([slot], [{**observations[row], "previous_action": None}])
        return decisions


class EffectPointerPolicy(SemanticPolicy):
    """Confines the pointer between the last phrase whose interaction was seen to succeed and the next one."""

    def __init__(self, agent: SemanticPolicy) -> None:
        super().__init__(agent.run_directory, Checkpoint(agent.header, agent.model, {}))
        self._progress: dict[int, tuple[int, int]] = {}
        """Maps each slot to the last phrase with a seen effect, and the first that the pointer may be on."""

    def start(self, slot: int, instruction: Annotation | str) -> None:
        super().start(slot, instruction)
        self._progress[slot] = -1, 0

    def _run_model(
        self, slots: Sequence[int], observations: Sequence[Observation], arrays: Any
    ) -> list[PolicyOutput]:
        pending_counts = list(map(self._confine_pointer, slots, observations))
        outputs = super()._run_model(slots, observations, arrays)
        for output, pending_count in zip(outputs, pending_counts, strict=True):
            output.probabilities[ACTION_NAMES.index(STOP)] *= pending_count <= 1
        return outputs

    def _confine_pointer(self, slot: int, observation: Observation) -> int:
        """Return the number of interaction phrases whose effect has not been seen."""
        episode, action = self._policy._episodes[slot], observation["previous_action"]
        if episode.action_log_likelihoods is None:
            return 0
        likelihoods = np.exp(episode.action_log_likelihoods)
        phrases = np.flatnonzero(likelihoods[:-1, np.isin(ACTION_NAMES, INTERACTIONS)].sum(1) > 0.5)
        if action in INTERACTIONS and not self._navigators[slot].idle_step_count:
            for phrase in phrases[phrases > self._progress[slot][0]][:2]:
                if (likelihood := likelihoods[phrase, ACTION_NAMES.index(action)]) > 0.1:
                    # A phrase such as "heat the egg" has further interactions, so the pointer may stay on it.
                    self._progress[slot] = phrase, phrase + (likelihood > 0.7)
                    break
        completed_phrase, first_phrase = self._progress[slot]
        pending_phrases = phrases[phrases > completed_phrase]
        last_phrase = pending_phrases[0] if len(pending_phrases) else len(likelihoods) - 1
        indices = torch.arange(len(likelihoods)).clamp(first_phrase, last_phrase)
        belief = torch.zeros(len(indices)).index_add(0, indices, episode.pointer.exp())
        episode.pointer = belief.log().clamp(min=LOG_ZERO)
        return len(pending_phrases)


def run_chains(policy: SemanticPolicy | TaskByTaskPolicy, chains: Sequence[Chain]) -> list[list[bool]]:
    """Return whether each task of each chain succeeded."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        runs = [ChainRun(chain, Path(directory, f"{index}.json")) for index, chain in enumerate(chains)]
        envs = [
            stack.enter_context(
                AlfredEnv(
                    directory,
                    room_geometry=get_room_geometry(policy.trained_in),
                    sensors=policy.sensors,
                    scored=False,
                )
            )
            for _ in runs[:SLOT_COUNT]
        ]
        execute_runs(envs, policy, runs)
    return [run.successes for run in runs]


def main(data_directory: str, split_file: str, split: str, chain_count: str, *run_directories: str) -> None:
    episodes = alfred_ext.read_corpus(data_directory, split_file, [split]).require_episodes(split)
    chains_by_length = {length: sample_chains(episodes, length, int(chain_count)) for length in CHAIN_LENGTHS}
    for run_directory in run_directories:
        agent = alfred_ext.load_agent(run_directory)
        for length, chains in chains_by_length.items():
            policies = {"one instruction": agent, "task by task": TaskByTaskPolicy(agent, chains)}
            if agent.header.model.pm == "subtask" and agent.model.looks_ahead:
                policies["effect pointer"] = EffectPointerPolicy(agent)
            for name, policy in policies.items():
                successes = run_chains(policy, chains)
                chain_rate, task_rate = (100 * fmean(map(score, successes)) for score in (all, fmean))
                print(
                    f"{run_directory}, {length}, {name}: chains {chain_rate:.1f}, tasks {task_rate:.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
