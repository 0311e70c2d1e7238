"""A synthetic demonstration in a replica room, run through every command that accepts it."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.data.layout import TEST_SPLITS
from alfred_ext.rollout import rollout
from alfred_ext.worlds.contract import Decision, Sensors
from alfred_ext.worlds.replica import Replica
from tests.factories import make_trajectory

TURN_ACTIONS = ("RotateLeft_90", "LookUp_15", "RotateLeft_90", "LookDown_15", "RotateLeft_90")


def write_demonstration(scene_number, split="valid_seen"):
    content, replica = make_trajectory(scene_number, annotations=1), Replica()
    replica.reset("FloorPlan7")
    x, z = np.array(min(replica.get_floor_plan()[1])) / 4
    apple_pose = {"position": {"x": x, "y": 0.1, "z": z}, "rotation": dict.fromkeys("xyz", 0)}
    init_action = {"action": "TeleportFull", "x": x, "y": 0.9, "z": z, "rotation": 0, "horizon": 30}
    content["task_id"] = f"trial_{split}"
    content["scene"] |= {
        "floor_plan": f"FloorPlan{scene_number}",
        "scene_num": scene_number,
        "init_action": init_action,
    }
    content["scene"]["object_poses"] = [{"objectName": "Apple_1"} | apple_pose]
    content["turk_annotations"]["anns"][0]["high_descs"] = ["Turn around."]
    targets = {"object_target": "Apple", "parent_target": "Fridge", "object_sliced": False}
    content["pddl_params"] = targets | {"mrecep_target": "", "toggle_target": ""}
    content["plan"]["high_pddl"] = content["plan"]["high_pddl"][:1]
    content["plan"]["low_actions"] = [
        {
            "discrete_action": {"action": name, "args": {}},
            "api_action": {"action": name.partition("_")[0]},
            "high_idx": 0,
        }
        for name in TURN_ACTIONS
    ]
    directory = Path("data", split, "task", "trial")
    if split in TEST_SPLITS:
        directory = directory.parent
        del content["plan"], content["pddl_params"]
    directory.mkdir(parents=True)
    (directory / "traj_data.json").write_text(json.dumps(content))
    return Path("data")


@pytest.fixture
def data():
    return write_demonstration(7)


class TurningPolicy:
    sensors = Sensors(semantic_size=30)

    def __init__(self):
        self.observations = []

    def start(self, slot, instruction):
        self.actions = iter(TURN_ACTIONS)

    def act(self, slots, observations):
        self.observations += observations
        return [Decision(next(self.actions, STOP))]


def test_scores_and_images_include_the_replica_caveat(cli, data):
    common_options = ("--world", "replica", "--data", data, "--limit", 1)
    assert "Note: replica" in cli(
        "rollout", "--expert", *common_options, "--animate", 1, "--workers", 1, "--out", "out"
    )
    for pattern in ("metrics.json", "task_results_*"):
        assert "replica" in json.loads(next(Path("out").glob(pattern)).read_text())["caveats"][0]
    assert b"replica" in Image.open(next(Path("out").rglob("*.gif"))).info["comment"]
    assert "Note: replica" in cli("render", *common_options, "--size", 400, "--out", "frames")
    images = [Image.open(path) for path in Path("frames").rglob("*.png")]
    assert len(images) == 3 * (len(TURN_ACTIONS) + 1)
    assert all(image.size == (400, 400) and "replica" in image.info["Comment"] for image in images)


def test_gymnasium_checker_passes(data):
    env = gymnasium.make("alfred_ext:Alfred-v0", data=data, world="replica", sensors=TurningPolicy.sensors)
    check_env(env.unwrapped)
    assert "replica" in env.reset()[1]["caveats"][0]
    assert (
        "replica"
        in gymnasium.make("alfred_ext:Alfred-v0", data=data, world=Replica()).reset()[1]["caveats"][0]
    )


def test_semantic_observations_match_through_the_thor_client(data, thor_client):
    rollout(direct_policy := TurningPolicy(), data=data, limit=1, world="replica")
    caveats = rollout(client_policy := TurningPolicy(), data=data, limit=1, player="stand-in")["caveats"]
    assert "replica" in caveats[0] and "stand-in player, not Unity" in caveats
    assert len(client_policy.observations) == len(TURN_ACTIONS) + 1
    for client_observation, direct_observation in zip(
        client_policy.observations, direct_policy.observations, strict=True
    ):
        assert np.array_equal(client_observation["frame"], direct_observation["frame"])
        # The replica samples at low-resolution pixel centres, half a full-resolution pixel from the client.
        assert np.mean(client_observation["classes"] == direct_observation["classes"]) > 0.9
        assert np.median(abs(client_observation["depth"] - direct_observation["depth"].clip(max=5))) < 0.02
    assert any(observation["classes"].any() for observation in client_policy.observations)


def test_unknown_room_is_named_in_the_error(cli):
    common_options = ("--world", "replica", "--data", write_demonstration(77))
    for command in (("rollout", "--expert", "--workers", 1), ("render", "--out", "frames"), ("doctor",)):
        assert "no FloorPlan77" in cli(*command, *common_options, status=1)


class FrameTurningPolicy(TurningPolicy):
    sensors = Sensors()


@pytest.mark.parametrize("simulator", [{"world": "replica"}, {"player": "stand-in"}])
def test_a_leaderboard_run_in_the_test_rooms_is_a_dry_run(simulator, request, capsys):
    if "player" in simulator:
        request.getfixturevalue("thor_client")
    write_demonstration(7, "tests_seen")
    data = write_demonstration(9, "tests_unseen")
    metrics = rollout(FrameTurningPolicy(), data=data, leaderboard=True, batch_size=1, out="out", **simulator)
    (path,) = Path("out").glob("rehearsal_not_for_submission_*.json")
    assert f"{path} is a rehearsal. Do not submit it" in capsys.readouterr().out
    assert not list(Path("out").glob("tests_actseqs*"))
    assert any(caveat.startswith("rehearsal, not a submission") for caveat in metrics["caveats"])
    dump = json.loads(path.read_text())
    assert list(dump) == list(TEST_SPLITS)
    for split, (entry,) in dump.items():
        actions = [action["action"] for action in entry[f"trial_{split}"]]
        assert actions == [name.partition("_")[0] for name in TURN_ACTIONS]


def test_dry_run_rejects_privileged_sensors():
    data = write_demonstration(7, "tests_seen")
    with pytest.raises(UserError, match="only colour frames and masks"):
        rollout(TurningPolicy(), data=data, leaderboard=True, split="tests_seen", world="replica")
