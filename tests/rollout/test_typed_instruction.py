"""`rollout --room --instruction`."""

import json
from pathlib import Path

import pytest
from PIL import Image

import alfred_ext
from alfred_ext.data.actions import STOP
from alfred_ext.worlds.contract import Decision

STEPS = (
    "Walk to the desk.",
    "Pick up the pencil.",
    "Walk to the trash can.",
    "Put the pencil in the trash can.",
)


class RecordingPolicy:
    def reset(self, info):
        self.instruction, self.frames = info.annotation, []

    def act(self, frame, previous_action):
        self.frames.append(frame)
        return Decision("RotateLeft_90" if previous_action is None else STOP)


def test_the_bundled_agent_follows_an_instruction_without_data_or_a_score(cli, monkeypatch):
    monkeypatch.setenv("ALFRED_DATA", "missing")
    output = cli(
        "rollout", "--room", 308, "--instruction", "Put a pencil in the bin.", *STEPS, "--out", "run"
    )
    assert "PickupObject Pencil, PutObject GarbageCan" in output and "not scored" in output
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert "success" not in json.dumps(metrics) and "true classes and depth" in metrics["caveats"]
    assert {"Bed", "Pencil"} <= set(metrics["room_objects"])
    with Image.open("run/animation.gif") as animation:
        assert animation.n_frames == metrics["steps"] + 1
    assert "another --out" in cli(
        "rollout", "--room", 308, "--instruction", "Go on.", "--out", "run", status=1
    )


def test_a_policy_object_gets_the_text_and_the_seed_sets_the_start_pose():
    policies = [RecordingPolicy() for _ in range(3)]
    for policy, seed in zip(policies, (0, 0, 1), strict=True):
        metrics = alfred_ext.rollout(policy, room=7, instruction="Dreh dich um 🙂", seed=seed)
        assert (metrics["steps"], metrics["has_stopped"], metrics["interactions"]) == (2, True, [])
    assert (policies[0].instruction.goal, policies[0].instruction.steps) == ("Dreh dich um 🙂", ())
    first_frame, repeated_frame, other_frame = (policy.frames[0] for policy in policies)
    assert (first_frame == repeated_frame).all() and (first_frame != other_frame).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--room", 308), "need each other"),
        (("--instruction", "Take a pen."), "need each other"),
        (("--room", 31, "--instruction", "Take a pen."), "ALFRED's rooms are 1 to 30"),
        (("--room", 308, "--instruction", " "), "empty text"),
        (("--room", 308, "--instruction", "Take", "a", "pen."), "put quotes"),
        (("--room", 308, "--instruction", "Take a pen.", "--limit", 3), "--limit is for a data set"),
        (("--room", 308, "--instruction", "Take a pen.", "--world", "thor"), "only in the replica"),
    ],
)
def test_invalid_arguments_are_reported_and_write_nothing(cli, arguments, message):
    assert message in cli("rollout", *arguments, "--out", "run", status=1)
    assert not Path("run").exists()
