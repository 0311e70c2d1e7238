"""Measure how perception errors change an agent's success among the imported meshes, on valid_seen.

Usage: rollout_with_errors.py RUN DATA SPLIT_FILE EPISODE_COUNT [PERCEPTION]

A semantic agent gets true images with simulated errors. With PERCEPTION, a run of `alfred-ext perception`,
an RGB agent gets the true classes or the true depth in place of the predicted ones, then its predictions with
another task's instruction.
"""

import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import alfred_ext
from alfred_ext.data.schema import Annotation
from alfred_ext.data.trajectory import read_scene_number
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.perception.simulated_errors import ErrorRates, add_errors
from alfred_ext.worlds.contract import Sensors

ERROR_RATES = {
    "true images": ErrorRates(0, 0, 0),
    "10% depth error": ErrorRates(0.1, 0, 0),
    "5% depth error, 20% missed, 5% confused": ErrorRates(0.05, 0.2, 0.05),
}
OTHER_INSTRUCTION = "another task's instruction"
TRUE_IMAGES = {"true classes": ("classes",), "true depth": ("depth",), OTHER_INSTRUCTION: ()}


class ModifiedPolicy:
    """Applies `modify_observation(prediction, ground_truth)` to each observation of `agent`."""

    def __init__(self, agent: Any, modify_observation: Callable[[dict, dict], dict]) -> None:
        self.sensors = Sensors(frame=agent.sensors.frame, semantic_size=VIEW_SIZE)
        self.start, self.act, predict_images = agent.start, agent.act, agent.predict_classes_and_depth
        agent.predict_classes_and_depth = lambda observations: list(
            map(modify_observation, predict_images(observations), observations)
        )

    def get_fingerprint_state(self) -> None:
        """Each rollout has a new directory, so there is nothing to compare."""


def swap_instructions(policy: ModifiedPolicy, data_directory: str, split_file: str) -> None:
    """Give each episode the instruction of a random other task in a room of the same type."""
    episodes = alfred_ext.read_corpus(data_directory, split_file, ["valid_seen"]).episodes["valid_seen"]
    room_types = {
        episode.annotation: read_scene_number(episode.trajectory.path) // 100 for episode in episodes
    }
    tasks = {
        episode.annotation: episode.trajectory.directory.parent.name.rpartition("-")[0]
        for episode in episodes
    }
    start_episode = policy.start

    def start_with_other_instruction(slot: int, annotation: Annotation) -> None:
        candidates = [
            other
            for other in tasks
            if room_types[other] == room_types[annotation] and tasks[other] != tasks[annotation]
        ]
        start_episode(slot, random.Random(annotation.goal).choice(candidates))

    policy.start = start_with_other_instruction


def simulate_errors(rates: ErrorRates, prediction: dict, ground_truth: dict) -> dict:
    classes, depth = add_errors(ground_truth["classes"], ground_truth["depth"], rates)
    return prediction | {"classes": classes, "depth": depth}


def substitute_images(names: Sequence[str], prediction: dict, ground_truth: dict) -> dict:
    return prediction | {name: ground_truth[name] for name in names}


def main(
    run_directory: str,
    data_directory: str,
    split_file: str,
    episode_count: str,
    perception: str | None = None,
) -> None:
    modify_observation, conditions = (
        (substitute_images, TRUE_IMAGES) if perception else (simulate_errors, ERROR_RATES)
    )
    options = {
        "data": data_directory,
        "splits": split_file,
        "split": "valid_seen",
        "limit": int(episode_count),
    }
    for name, argument in conditions.items():
        policy = ModifiedPolicy(
            alfred_ext.load_agent(run_directory, perception=perception), partial(modify_observation, argument)
        )
        if name == OTHER_INSTRUCTION:
            swap_instructions(policy, data_directory, split_file)
        with tempfile.TemporaryDirectory() as directory:
            scores = alfred_ext.rollout(policy, room_geometry="mesh", out=directory, **options)["valid_seen"]
        causes = {cause: count for cause, count in scores["failures_by_cause"].items() if count}
        print(f"{name}: success {scores['success_rate']:.1f}, failures {causes}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
