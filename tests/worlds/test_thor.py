"""The real ai2thor client against the mock player, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.worlds import open_world, requirements
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.sensors import get_semantic_images
from alfred_ext.worlds.settings import WorldSettings
from alfred_ext.worlds.simulation import Simulation, replay_demonstration, replay_frames

client = pytest.importorskip("ai2thor.controller")
ORIGINAL_DOWNLOAD_BINARY = client.Controller.download_binary
MOCK_SETTINGS = WorldSettings(world="thor", player="stand-in")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    def raise_connection_error(_):
        raise ConnectionError("no network in tests")

    monkeypatch.setattr(client.Controller, "download_binary", raise_connection_error)
    monkeypatch.setattr(client.Controller, "base_dir", lambda _: str(tmp_path / "ai2thor"))


@pytest.fixture
def run_expert(cli, small_sample):
    def run_rollout(output_directory, *options, status=0):
        common_arguments = (
            "--expert",
            "--data",
            small_sample,
            "--split",
            "valid_seen",
            "--out",
            output_directory,
        )
        output = cli("rollout", *common_arguments, *options, status=status)
        return output if status else json.loads(next(Path(output_directory).glob("*_results_*")).read_text())

    return run_rollout


def assert_exited(process_ids):
    for process_id in process_ids:
        with pytest.raises(ProcessLookupError):
            os.kill(process_id, 0)


@pytest.mark.parametrize("extra_options", [("--limit", 3), ("--limit", 7, "--subgoals", "CleanObject")])
def test_client_and_replica_give_equal_results(run_expert, extra_options):
    direct_result, client_result = (
        run_expert("direct", *extra_options),
        run_expert("via_client", *extra_options, "--world", "thor", "--player", "stand-in"),
    )
    assert client_result == direct_result
    assert client_result["successes"]
    assert client_result["failures"] in ([], {"CleanObject": []})
    assert "stand-in player, not Unity" in json.loads(Path("via_client/metrics.json").read_text())["caveats"]


def test_frames_and_rejections_are_equal_through_the_client(small_corpus):
    trajectory = next(
        item for item in small_corpus.trajectories["valid_seen"] if "OpenObject" in item.actions
    )
    details = trajectory.read_details()
    with open_world(MOCK_SETTINGS) as thor:
        assert np.array_equal(replay_frames(thor, trajectory), replay_frames(Replica(), trajectory))
        simulations = [Simulation(world, details.scene) for world in (thor, Replica())]
        actions = [
            low_action.api_action
            for low_action in details.plan.low_actions[: trajectory.actions.index("OpenObject") + 1]
        ]
        for action in (*actions, {"action": "Pass"}, actions[-1]):
            client_result, direct_result = (
                (item.replay(action).success, item.metadata["lastAction"]) for item in simulations
            )
            assert client_result == direct_result
        assert client_result == (False, "Pass")
        for item in simulations:
            with pytest.raises(ValueError, match="Fly"):
                item.replay({"action": "Fly"})


@pytest.mark.parametrize(("signal_name", "timeout"), [("SIGKILL", 60), ("SIGSTOP", 6)], ids=["dies", "hangs"])
def test_player_is_restarted_after_one_failure(run_expert, faulty_player, signal_name, timeout):
    player, list_process_ids = faulty_player(signal_name, "PickupObject", failure_count=1)
    assert run_expert("via_client", "--limit", 2, "--player", player, "--deadline", timeout) == run_expert(
        "direct", "--limit", 2
    )
    assert len(list_process_ids()) == 2
    assert_exited(list_process_ids())


def test_episode_that_always_crashes_the_player_counts_as_an_error(run_expert, faulty_player):
    player, list_process_ids = faulty_player("SIGKILL", "SetObjectToggles", failure_count=99)
    results = run_expert("out", "--limit", 2, "--player", player)
    assert [entry["error"] for entry in results["failures"]] == [
        "WorldError: the player ended (exited with -9)"
    ]
    assert results["results"]["all"]["success"] == {"num_successes": 1, "num_evals": 2, "success_rate": 0.5}
    assert json.loads(Path("out/metrics.json").read_text())["valid_seen"]["errors"] == 1
    assert len(list_process_ids()) == 3 + 1


@pytest.mark.parametrize(
    ("shell", "workers", "message"),
    [
        ("exit 3", 1, "exited with 3"),
        ("exit 3", 2, "exited with 3"),
        ("exec sleep 60", 1, "did not respond within --deadline 0.3 s"),
    ],
)
def test_player_start_failure_aborts_the_run_without_episode_results(
    run_expert, script, shell, workers, message
):
    script("xdpyinfo", shell="exit 0")
    options = (
        "--player",
        script("player", shell=shell),
        "--deadline",
        0.3 if "sleep" in shell else 60,
        "--workers",
        workers,
    )
    output = run_expert("out", *options, status=1)
    assert "AI2-THOR did not start" in output
    assert message in output
    assert not list(Path("out/episodes").glob("*/*.json"))
    assert run_expert("out", "--limit", 1)["successes"]  # The directory accepts corrected settings.


def test_display_is_validated_and_passed_to_the_player(run_expert, script):
    player = script("player", shell='echo "$DISPLAY $*" > arguments')
    script("xdpyinfo", shell='test "$DISPLAY" = :7')
    assert "no X server responds on display :8" in run_expert(
        "out", "--player", player, "--display", 8, status=1
    )
    assert not Path("arguments").exists()
    run_expert("out", "--player", player, "--display", ":7", status=1)
    assert (
        Path("arguments").read_text()
        == ":7 -screen-fullscreen 0 -screen-quality 4 -screen-width 300 -screen-height 300\n"
    )


def test_download_failure_raises_a_user_error(script):
    script("xdpyinfo", shell="exit 0")
    with (
        pytest.raises(UserError, match="Pass a local copy as --player"),
        open_world(WorldSettings(world="thor")) as world,
    ):
        world.reset("FloorPlan1")


def test_stalled_download_times_out(script, monkeypatch):
    script("xdpyinfo", shell="exit 0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client.Controller, "download_binary", ORIGINAL_DOWNLOAD_BINARY)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        address = f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}/build.zip"
        monkeypatch.setattr(client.Controller, "build_url", lambda _: (address, ""))
        with (
            pytest.raises(UserError, match="timed out"),
            open_world(WorldSettings(world="thor", deadline=0.2)) as world,
        ):
            world.reset("FloorPlan1")


@pytest.mark.skipif(sys.platform != "linux", reason="the parent death signal is Linux-only")
def test_player_exits_when_its_parent_is_killed(script, small_sample):
    script("xdpyinfo", shell="exit 0")
    script("setpriv", shell="exit 1")  # As on RHEL 8, where it lacks --pdeathsig.
    player = script("player", shell="echo started; exec sleep 600")
    options = ["--expert", "--data", small_sample, "--workers", "1", "--player", player]
    with subprocess.Popen(
        [sys.executable, "-m", "alfred_ext", "rollout", *options], stdout=subprocess.PIPE, text=True
    ) as process:
        assert "started\n" in process.stdout
        process.kill()
        process.communicate(timeout=30)  # A surviving player would keep the pipe open.


def test_unpinned_package_version_is_rejected_before_launch(run_expert, monkeypatch):
    monkeypatch.setattr(requirements, "version", (requirements.PINNED_VERSIONS | {"werkzeug": "3.1.9"}).get)
    assert "werkzeug is 3.1.9" in run_expert("out", "--player", "stand-in", status=1)


def test_unsupported_python_version_is_rejected_before_launch(run_expert, monkeypatch):
    monkeypatch.setattr(requirements, "sys", SimpleNamespace(version_info=(3, 14, 0)), raising=False)
    assert "Python 3.14" in run_expert("out", "--limit", 1, "--player", "stand-in", status=1)


def test_client_start_exception_aborts_the_run_without_metrics(run_expert, monkeypatch):
    def raise_attribute_error(*_, **__):
        raise AttributeError("module 'ast' has no attribute 'Str'")

    monkeypatch.setattr("ai2thor.server.Server", raise_attribute_error)
    output = run_expert("out", "--limit", 2, "--player", "stand-in", status=1)
    assert "client did not start: AttributeError" in output
    assert not Path("out/metrics.json").exists()
    assert not list(Path("out/episodes").glob("*/*.json"))


def test_classes_and_depth_are_equal_through_the_client_after_a_look(small_corpus):
    trajectory = min(
        (item for item in small_corpus.list_trajectories() if "LookUp_15" in item.actions),
        key=lambda item: len(item.actions),
    )
    with open_world(MOCK_SETTINGS) as thor:
        client_result, direct_result = (
            replay_demonstration(item, trajectory, lambda event: get_semantic_images(event, 100))[0]
            for item in (thor, Replica())
        )
    for (classes, depth), (expected_classes, expected_depth) in zip(
        client_result, direct_result, strict=True
    ):
        assert np.array_equal(classes, expected_classes)
        assert np.allclose(depth, expected_depth.clip(max=10), atol=1e-5)  # The wire format ends at 10 m.
    assert any(classes.any() for classes, _ in client_result)
