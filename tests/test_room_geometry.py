"""`--room-geometry` in each command: its default, the rendered frames and the stored metadata."""

import copy
import pickle
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

import alfred_ext
from alfred_ext.agents.imitation import replay_cache
from alfred_ext.agents.imitation.oracle_episode import record_demonstration
from alfred_ext.agents.trained_runs import read_training_world
from alfred_ext.core.run_directory import read_metrics, read_settings
from alfred_ext.perception.feature_store import FeatureStore
from alfred_ext.training import callbacks
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.settings import REPLICA_CAVEAT, WorldSettings, get_scene_directory
from tests.external_data import copy_trials
from tests.factories import write_data

FAST_TRAINING_FLAGS = (
    "--advised-episodes",
    1,
    "--encoder-size",
    16,
    "--batch-size",
    4,
    "--optimizer",
    "adam",
    "--epochs",
    1,
)
EXPERT_ROLLOUT_ARGUMENTS = ("rollout", "--expert", "--split", "valid_seen")


@pytest.fixture
def data(real_data, imported_scenes):
    return copy_trials(real_data, 406, train=1, valid_seen=1)


@pytest.fixture
def train(cli, data):
    return lambda *flags, **options: cli(
        "train", "--data", data, "--pm", "time", *FAST_TRAINING_FLAGS, *flags, **options
    )


def get_first_frame(data, **options):
    with AlfredEnv(data, **options) as env:
        return env.reset()[0]["frame"]


def assert_geometry(run_directory, expected_geometry):
    metrics = read_metrics(Path(run_directory))
    assert metrics["room_geometry"] == expected_geometry
    assert {REPLICA_CAVEAT, f"{expected_geometry} geometry"} <= set(metrics["caveats"])


def test_environment_defaults_to_imported_meshes(data):
    mesh_frame = get_first_frame(data, world=Replica("mesh"))
    assert np.array_equal(get_first_frame(data, world="replica"), mesh_frame)
    assert not np.array_equal(get_first_frame(data, room_geometry="box"), mesh_frame)
    with gymnasium.make("Alfred-v0", data=data, room_geometry="box") as env:
        assert "box geometry" in env.reset()[1]["caveats"]


@pytest.mark.parametrize("geometry", ["box", "mesh"])
def test_copies_keep_the_geometry_without_the_cache_variable(data, geometry, monkeypatch, tmp_path):
    with AlfredEnv(data, room_geometry=geometry) as env:
        env.reset()
        monkeypatch.setenv("ALFRED_EXT_CACHE", str(tmp_path / "empty"))
        copies = copy.deepcopy(env), pickle.loads(pickle.dumps(env))
        expected_frame = env.step(Decision("RotateLeft_90"))[0]["frame"]
        for copied_env in copies:
            assert np.array_equal(copied_env.step(Decision("RotateLeft_90"))[0]["frame"], expected_frame)


@pytest.mark.parametrize("geometry", ["box", "mesh"])
def test_mock_player_serves_the_requested_geometry(data, thor_client, geometry):
    expected_frame = get_first_frame(data, room_geometry=geometry)
    settings = WorldSettings(player="stand-in", room_geometry=geometry)
    assert np.array_equal(get_first_frame(data, world=settings), expected_frame)


def test_rollout_records_the_geometry_and_rejects_a_change_on_resume(cli, data, monkeypatch, tmp_path):
    cli(*EXPERT_ROLLOUT_ARGUMENTS, "--data", data, "--world", "replica", "--workers", 1, "--out", "out")
    assert_geometry("out", "mesh")
    output = cli(
        *EXPERT_ROLLOUT_ARGUMENTS, "--data", data, "--room-geometry", "box", "--out", "out", status=1
    )
    assert "--room-geometry mesh, not box" in output
    monkeypatch.setenv("ALFRED_EXT_CACHE", str(tmp_path / "empty"))
    cli("report", "--run", "out")
    assert "data:image/png" in Path("out/report.html").read_text()


def test_rollout_workers_render_the_requested_geometry(cli, data):
    arguments = (*EXPERT_ROLLOUT_ARGUMENTS, "--data", data, "--room-geometry", "box", "--animate", 1)
    cli(*arguments, "--workers", 2, "--out", "two")
    cli(*arguments, "--workers", 1, "--out", "one")
    assert next(Path("two").rglob("*.gif")).read_bytes() == next(Path("one").rglob("*.gif")).read_bytes()


def test_bundled_agent_defaults_to_boxes_and_has_a_caveat_with_meshes(cli, data):
    caveat = "trained on box geometry but run on mesh geometry"
    for command in (("evaluate",), ("rollout", "--max-steps", 2, "--workers", 1)):
        arguments = (*command, "--run", "alfred", "--data", data, "--split", "valid_seen", "--out")
        assert caveat not in cli(*arguments, f"{command[0]}-box")
        assert caveat in cli(*arguments, f"{command[0]}-mesh", "--room-geometry", "mesh")
        assert_geometry(f"{command[0]}-box", "box")
        assert_geometry(f"{command[0]}-mesh", "mesh")
    assert "left out" not in cli("report", "--run", "evaluate-mesh")
    cli("report", "--run", "alfred", "--data", data, "--room-geometry", "mesh")
    assert caveat in Path("report.html").read_text()
    assert "holds finished scores" in cli(
        "report", "--run", "rollout-box", "--room-geometry", "mesh", status=1
    )


def test_training_defaults_to_meshes(cli, train, monkeypatch):
    geometries, original_reset = [], Replica.reset
    monkeypatch.setattr(
        Replica,
        "reset",
        lambda self, name: geometries.append(self.geometry.name) or original_reset(self, name),
    )
    monkeypatch.setattr(callbacks, "_MAX_ROLLOUT_STEPS", 2)
    train("--play-share", 1e6, "--out", "run")
    assert set(geometries) == {"mesh"} and Path("run/advised/0.npy").exists()
    assert b"valid_seen_in_replica-mesh" in next(Path("run").glob("events.*")).read_bytes()
    assert (
        read_training_world(Path("run")) == "replica-mesh"
        and read_settings(Path("run"))["room_geometry"] == "mesh"
    )
    assert_geometry("run", "mesh")
    output = cli("evaluate", "--run", "run", "--room-geometry", "box")
    assert "trained on mesh geometry but run on box geometry" in output


def test_resume_and_init_inherit_the_geometry(cli, train):
    train("--room-geometry", "box", "--max-steps", 1, "--out", "run")
    output = cli("train", "--resume", "--out", "run", "--room-geometry", "mesh", status=1)
    assert "--room-geometry box, not mesh" in output
    cli("train", "--resume", "--out", "run")
    cli("train", "--init", "run", "--out", "kept")
    cli("train", "--init", "run", "--room-geometry", "mesh", "--out", "changed")
    assert [read_training_world(Path(run_directory)) for run_directory in ("run", "kept", "changed")] == [
        "replica"
    ] * 2 + ["replica-mesh"]


def test_config_selects_the_geometry_from_python(data):
    Path("box.toml").write_text('room_geometry = "box"')
    metrics = alfred_ext.train(data, config="box.toml", pm="time", advised_episodes=0, max_steps=1)
    assert metrics["room_geometry"] == "box"


def test_replay_workers_record_the_requested_geometry(data, real_data, monkeypatch):
    copy_trials(real_data, 3, train=1)
    shutil.copytree(min(data.glob("train/*-3/*")), data / "train/copy/trial")
    # A third cache file, so that two workers start.
    monkeypatch.setattr(replay_cache, "read_scene_number", lambda path: path.parts[-3])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    trajectories = alfred_ext.read_corpus(data).trajectories["train"]
    recordings = replay_cache.load_recordings(trajectories, "mesh")
    for trajectory in trajectories:
        views = recordings[trajectory.path]["view"]
        assert np.array_equal(views, record_demonstration(trajectory, "mesh")["view"])
        assert not np.array_equal(
            views, replay_cache.load_recordings([trajectory], "box")[trajectory.path]["view"]
        )


def test_pipeline_uses_one_geometry_for_training_and_rollout(cli, data):
    cli(
        "pipeline",
        "--data",
        data,
        *FAST_TRAINING_FLAGS,
        "--segments",
        "uniform",
        "--room-geometry",
        "box",
        "--limit",
        1,
        "--out",
        "out",
    )
    for run_directory in ("out", "out/train", "out/rollout"):
        assert_geometry(run_directory, "box")


def test_compare_keeps_its_geometry_when_resumed(cli, data):
    command = (
        "compare",
        "--data",
        data,
        *FAST_TRAINING_FLAGS,
        "--conditions",
        "none",
        "--seeds",
        1,
        "--out",
        "out",
    )
    cli(*command, "--room-geometry", "box")
    cli(*command, "--world", "replica", "--limit", 1, "--workers", 1)
    for run_directory in ("out", "out/agents/none-0/rollout"):
        assert_geometry(run_directory, "box")
    assert "--room-geometry box, not mesh" in cli(*command, "--room-geometry", "mesh", status=1)


def test_render_rejects_a_geometry_change(cli, data):
    command = ("render", "--data", data, "--split", "valid_seen", "--size", 30, "--out", "frames")
    cli(*command, "--world", "replica")
    assert read_settings(Path("frames"))["room_geometry"] == "mesh"
    assert "mesh geometry" in Image.open(next(Path("frames").rglob("*.png"))).info["Comment"]
    assert "--room-geometry mesh, not box" in cli(*command, "--room-geometry", "box", status=1)


def test_feature_store_has_one_geometry_that_its_agent_inherits(cli, data, tiny):
    extractor = alfred_ext.FrameExtractor("thumbnail", lambda frames: frames[:, ::100, ::100].reshape(-1, 27))
    alfred_ext.build_store(data, extractor=extractor, replay=WorldSettings(world="replica"))
    assert FeatureStore(data / "features").world == "replica-mesh"
    output = cli("features", "--data", data, "--room-geometry", "box", status=1)
    assert "replica-mesh, not of replica" in output and "or pass --room-geometry mesh" in output
    command = ("train", "--data", data, "--config", tiny, "--pm", "none", "--max-steps", 1, "--out", "run")
    assert "features show the world replica-mesh" in cli(*command, "--room-geometry", "box", status=1)
    cli(*command)
    assert_geometry("run", "mesh")
    agent = alfred_ext.load_agent("run", extractor=extractor)
    assert alfred_ext.rollout(agent, data=data, split="valid_seen", max_steps=1)["room_geometry"] == "mesh"


def test_doctor_reports_the_scene_cache_and_missing_rooms(cli, data, real_data):
    output = cli("doctor", "--data", data, "--world", "replica")
    assert f"rooms in {get_scene_directory()}" in output and "mesh geometry" in output
    copy_trials(real_data, 7, train=1)
    assert "have no FloorPlan7" in cli("doctor", "--data", data, "--room-geometry", "mesh", status=1)
    assert "box geometry" in cli("doctor", "--data", data, "--room-geometry", "box")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"{command} --room-geometry mesh", "needs imported scenes")
            for command in (
                "train --pm time",
                "evaluate --run alfred",
                "report --run alfred",
                "rollout --expert",
                "rollout --expert --player stand-in",
                "render --out frames",
                "features",
                "pipeline",
                "compare",
                "doctor",
            )
        ),
        ("rollout --expert --world thor --room-geometry box", "is for --world replica"),
        ("doctor --world thor --room-geometry box", "is for --world replica"),
        ("train --vision none --pm time --room-geometry box", "no effect on an agent with --vision none"),
        ("train --config small --pm time", "--replay --room-geometry mesh"),
        ("report --room-geometry box", "needs --run"),
    ],
)
def test_invalid_geometry_option_is_rejected(cli, arguments, message):
    write_data(Path("data"), train=1, valid=1)
    assert message in cli(*arguments.split(), "--data", "data", status=1)


def test_python_arguments_are_validated():
    write_data(Path("data"), train=1, valid=1)
    with pytest.raises(alfred_ext.UserError, match="room_geometry is 'cubes'"):
        alfred_ext.train("data", pm="time", room_geometry="cubes")
    with pytest.raises(alfred_ext.UserError, match="Replica object selects its own geometry"):
        AlfredEnv("data", world=Replica(), room_geometry="box")
