"""Rollouts with wrong actions and shifted masks, recorded by version 0.1.0. Never regenerate their files.

That version's API calls, records and rewards equalled those of the official evaluator, and `pinned.json.gz`
has them for each of `MODES`. `pinned_inputs.tar.xz` has the trajectories and the simulator's responses, so
the test covers ALFRED's rules and depends on no simulator.
"""

import gzip
import json
import random
import tarfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from alfred_ext.data.actions import ACTIONS, INTERACTIONS, STOP
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.masks import decode_mask
from alfred_ext.rollout import RolloutSettings, run_rollouts
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.settings import WorldSettings

MODES = {
    "tasks": {"limit": 84},
    "subgoals": {"limit": 14, "subgoals": ()},
    "leaderboard": {"limit": 14, "leaderboard": True},
}
RECORD_KEYS = ("success", "steps", "failed_actions", "conditions_met", "num_conditions", "reward", "actions")


def iter_noisy_decisions(episode):
    rng = random.Random(episode.id)
    noise_rate = rng.choice([0, 0.05, 0.15, 0.4])
    for action in episode.trajectory.read_details().plan.low_actions:
        mask_runs = action.discrete_action.args.mask
        mask = None if mask_runs is None else decode_mask(mask_runs)
        if rng.random() < noise_rate * (1 if mask is None else 2):
            wrong_action = rng.choice(ACTIONS if mask is None else INTERACTIONS)
            yield Decision(wrong_action, np.ones((300, 300), bool) if mask is None else mask)
        if mask is not None and rng.random() < 2 * noise_rate:
            mask = np.roll(mask, (rng.randint(-40, 40), rng.randint(-40, 40)), (0, 1))
        yield Decision(action.discrete_action.action, mask)


class NoisyExpert:
    def __init__(self, data):
        episodes = read_corpus(data).episodes["train"]
        self.episodes = {episode.annotation: episode for episode in episodes}
        assert len(self.episodes) == len(episodes)

    def reset(self, episode):
        self.decisions = iter_noisy_decisions(self.episodes[episode.annotation])

    def act(self, frame, previous_action):
        return next(self.decisions, Decision(STOP))


def collect_outcomes(data, mode, directory, policy, **options):
    run_rollouts(RolloutSettings(data=data, split=("train",), **MODES[mode] | options), directory, policy)
    records = [json.loads(path.read_text()) for path in sorted(directory.glob("episodes/train/*.json"))]
    (official_results,) = [json.loads(path.read_text()) for path in directory.glob("*_*.json")]
    official_results.pop("caveats", None)
    return {
        "records": [{key: record[key] for key in RECORD_KEYS} for record in records],
        "official": official_results,
    }


class RecordedWorld:
    """Returns the recorded events in order, and logs the calls."""

    def __init__(self, path):
        recording = json.loads(path.read_text())
        self._objects, self._events, self.calls = recording["objects"], iter(recording["events"]), []

    def reset(self, scene_name):
        return self._read_event()

    def step(self, action):
        event = self._read_event()
        self.calls.append([action, event.metadata["lastAction"], event.metadata["lastActionSuccess"]])
        return event

    def _read_event(self):
        stored_event = next(self._events)
        objects = [self._objects[index] for index in stored_event["metadata"]["objects"]]
        event = SimpleNamespace(metadata=stored_event["metadata"] | {"objects": objects}, frame=np.zeros(0))
        if "runs" in stored_event:  # Only events in which a mask was applied have an instance image.
            instances = np.repeat(*stored_event["runs"]).astype(np.uint8).reshape(300, 300)
            event.instance_segmentation_frame = np.stack([instances] * 3, -1)
            event.color_to_object_id = {
                (index,) * 3: name for index, name in enumerate(stored_event["instance_ids"])
            }
        return event


@pytest.fixture(scope="module")
def pinned_outcomes():
    return json.loads(gzip.decompress(Path(__file__).with_name("pinned.json.gz").read_bytes()))


@pytest.mark.parametrize("mode", MODES)
def test_the_pinned_rollouts_are_reproduced_exactly(pinned_outcomes, mode, monkeypatch):
    with tarfile.open(Path(__file__).with_name("pinned_inputs.tar.xz")) as archive:
        archive.extractall(filter="data")
    world, data = RecordedWorld(Path(f"{mode}.json")), Path("data")
    monkeypatch.setattr("alfred_ext.worlds.alfred_env.open_world", lambda _: nullcontext(world))
    actual_outcomes = collect_outcomes(
        data, mode, Path("out"), NoisyExpert(data), simulator=WorldSettings(world="replica")
    )
    for key, actual in json.loads(json.dumps({"calls": world.calls} | actual_outcomes)).items():
        if isinstance(actual, list):
            for index, (actual_item, expected_item) in enumerate(
                zip(actual, pinned_outcomes[mode][key], strict=False)
            ):
                assert actual_item == expected_item, f"{key}[{index}]"
        assert actual == pinned_outcomes[mode][key], key
