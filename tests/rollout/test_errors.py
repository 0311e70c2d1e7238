"""Configuration errors and policy exceptions are distinguished from an agent's failures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.rollout import RolloutSettings, run_rollouts
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.replica import Replica


class ConstantPolicy:
    def __init__(self, decision):
        self.decision = decision

    def reset(self, episode):
        pass

    def act(self, frame, previous_action):
        return self.decision or 1 / 0


@pytest.fixture
def data(small_sample):
    shutil.copytree(small_sample, "data", ignore=shutil.ignore_patterns("train", "raw_images"))
    return Path("data")


def run_policy(data, policy=None, **options):
    settings = RolloutSettings(
        data=data, split=("valid_seen",), limit=7, expert=not policy, workers=1, **options
    )
    return run_rollouts(settings, Path("out"), policy)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(np.ones((224, 224), bool), r"shape \(224, 224\)"), (np.full((300, 300), 0.1), "threshold it")],
)
def test_malformed_mask_aborts_the_run(small_sample, mask, message):
    with pytest.raises(UserError, match=message):
        run_policy(small_sample, ConstantPolicy(Decision("PickupObject", mask)))
    assert not Path("out/metrics.json").exists()


def test_scene_restoration_failure_is_reported_as_an_error(data):
    path = min(data.glob("valid_seen/*/*/traj_data.json"))
    content = json.loads(path.read_text())
    content["scene"]["init_action"]["horizon"] = 120
    path.write_text(json.dumps(content))
    metrics = run_policy(data)
    assert metrics["valid_seen"]["errors"] == 1
    assert "could not be restored: TeleportFull failed" in metrics["caveats"][-1]


def test_simulator_exception_is_an_error_and_not_a_failed_action(small_sample, monkeypatch):
    original_step, errors = Replica.step, [ValueError("a bug")]

    def step_with_error(world, action):
        if action["action"] == "PickupObject" and errors:
            raise errors.pop()
        return original_step(world, action)

    monkeypatch.setattr(Replica, "step", step_with_error)
    assert "first: ValueError: a bug" in run_policy(small_sample)["caveats"][-1]


def test_faucet_toggle_succeeds_when_the_cleaning_call_fails(small_sample, monkeypatch):
    original_step = Replica.step

    def fail_cleaning(world, action):
        return original_step(
            world, action | {"objectId": "none"} if action["action"] == "CleanObject" else action
        )

    monkeypatch.setattr(Replica, "step", fail_cleaning)
    assert run_policy(small_sample)["valid_seen"]["success_rate"] == 100
    records = [json.loads(path.read_text()) for path in Path("out/episodes").glob("*/*.json")]
    assert [record["failed_actions"] for record in records] == [0] * 7


def test_run_with_only_errors_has_no_score_and_can_be_retried(small_sample):
    with pytest.raises(UserError, match=r"(?s)all 7 rollouts ended in an error.*ZeroDivisionError"):
        run_policy(small_sample, ConstantPolicy(None))
    assert not Path("out/metrics.json").exists()
    assert run_policy(small_sample, ConstantPolicy(Decision(STOP)))["valid_seen"]["errors"] == 0


def test_data_defaults_to_the_environment_variable(data, monkeypatch):
    monkeypatch.setenv("ALFRED_DATA", str(data))
    run_policy(None)
    assert json.loads(Path("out/settings.json").read_text())["rollout"]["data"] == str(data.resolve())


def test_metrics_file_without_settings_is_not_replaced(small_sample):
    Path("out").mkdir()
    Path("out/metrics.json").write_text("foreign")
    with pytest.raises(UserError, match="already holds metrics"):
        run_policy(small_sample)
    assert Path("out/metrics.json").read_text() == "foreign"
