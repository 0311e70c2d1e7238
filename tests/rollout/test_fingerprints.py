"""A stored result is reused, extended or reported only if its input fingerprint matches."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from alfred_ext import UserError, rollout
from alfred_ext.core.provenance import hash_sources
from alfred_ext.data.actions import STOP
from alfred_ext.rollout.fingerprints import fingerprint_format_1_jobs
from alfred_ext.rollout.jobs import list_jobs
from alfred_ext.rollout.result_store import ResultStore
from alfred_ext.worlds.contract import Decision, Sensors
from tests.factories import edit_json, read_all_files
from tests.package_copy import SOURCE_ROOT, append_source, copy_packages, run_python

TRAJECTORY_EDITS = {
    "goals": lambda content: content["pddl_params"].update(object_target="Fridge"),
    "scenes": lambda content: content["scene"]["init_action"].update(horizon=0),
    "demonstrations": lambda content: content["plan"]["low_actions"][-1]["discrete_action"]["args"].update(
        mask=[[0, 1]]
    ),
}


@pytest.fixture
def data(small_sample):
    ignore_function = shutil.ignore_patterns("train", "tests_*", "valid_unseen", "raw_images")
    return Path(shutil.copytree(small_sample, "data", ignore=ignore_function))


@pytest.fixture
def command(data):
    return ("rollout", "--expert", "--data", data, "--limit", 1, "--workers", 1, "--out", "out")


def edit_trajectories(data, mutate):
    for path in data.rglob("traj_data.json"):
        edit_json(path, mutate)


@pytest.mark.parametrize("name", TRAJECTORY_EDITS)
def test_changed_trajectories_are_rejected_by_rollout_and_report(cli, command, data, name):
    cli(*command)
    original_files = read_all_files(Path("out"))
    edit_trajectories(data, TRAJECTORY_EDITS[name])
    assert f"(other {name})" in cli(*command, status=1)
    assert f"(other {name})" in cli("report", "--run", "out", status=1)
    assert read_all_files(Path("out")) == original_files


def test_changed_floor_layouts_are_rejected(cli, command, data):
    cli(*command)
    path = min(data.glob("layouts/*-layout.npy"))
    np.save(path, np.load(path)[1:])
    assert "(other floor layouts)" in cli(*command, status=1)


def test_moved_and_reformatted_data_resumes(cli, command, data):
    cli(*command)
    for path in data.rglob("traj_data.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=3, sort_keys=True))
    data.rename("moved")
    assert "Rolling out" not in cli(*command, "--data", "moved")


def test_runs_on_different_scenes_are_not_paired(cli, command, data):
    cli(*command)
    edit_trajectories(Path(shutil.copytree(data, "edited")), TRAJECTORY_EDITS["scenes"])
    cli(*command, "--data", "edited", "--out", "other")
    assert "no episode in common" in cli("report", "--run", "out", "--against", "other", status=1)


@pytest.mark.parametrize("arguments", [("rollout", "--expert", "--workers", 1), ("render", "--size", 8)])
def test_changed_simulator_code_is_rejected_and_a_comment_is_not(cli, data, tmp_path, arguments):
    command = (*arguments, "--data", data, "--limit", 1, "--out", "out")
    cli(*command)
    source_root = copy_packages(tmp_path / "source")
    simulation_path = source_root / "alfred_ext/worlds/simulation.py"
    append_source(simulation_path, '# A comment.\n"""A docstring."""')
    assert "error" not in run_python(source_root, "-m", "alfred_ext", *command)
    append_source(simulation_path, '_LOOK_DEGREES = {"LookUp": -30, "LookDown": 30}')
    assert "(other simulator code or data)" in run_python(source_root, "-m", "alfred_ext", *command)


class LinearPolicy:
    sensors = Sensors(frame=False)

    def __init__(self):
        self.network, self.step_count = torch.nn.Linear(1, 1), 0
        self.get_action = lambda: STOP

    def start(self, slot, instruction):
        pass

    def act(self, slots, observations):
        self.step_count += 1
        return [Decision(self.get_action()) for _ in slots]


@pytest.mark.parametrize(
    "mutate",
    [
        lambda policy: policy.network.weight.data.add_(1),
        lambda policy: setattr(policy, "get_action", lambda: "LookUp_15"),
    ],
)
def test_a_policy_object_resumes_until_it_is_changed(data, mutate):
    policy, options = LinearPolicy(), {"data": data, "limit": 1, "out": "out"}
    assert rollout(policy, **options) == rollout(policy, **options)
    assert policy.step_count == 1
    mutate(policy)
    with pytest.raises(UserError, match="other policy code or weights"):
        rollout(policy, **options)


def test_a_policy_object_cannot_resume_the_run_of_a_trained_agent(data):
    rollout(policy := LinearPolicy(), data=data, limit=1, out="out")

    def record_trained_agent(content):
        del content["fingerprint"]["policy code or weights"]
        content["fingerprint"]["weights"] = "0" * 64

    edit_json(Path("out/settings.json"), record_trained_agent)
    with pytest.raises(UserError, match="other weights"):
        rollout(policy, data=data, limit=1, out="out")


def test_hash_sources_rejects_a_missing_path():
    with pytest.raises(FileNotFoundError, match="missing_module"):
        hash_sources(["alfred_ext/missing_module.py"])


def test_a_policy_can_declare_the_state_that_identifies_it(data):
    class DeclaredPolicy(LinearPolicy):
        version = 1

        def get_fingerprint_state(self):
            return self.version

    options = {"data": data, "limit": 1, "out": "out"}
    assert rollout(DeclaredPolicy(), **options) == rollout(DeclaredPolicy(), **options)
    DeclaredPolicy.version = 2
    with pytest.raises(UserError, match="other policy code or weights"):
        rollout(DeclaredPolicy(), **options)


POLICY_SCRIPT = """
import logging, os, threading
from alfred_ext import rollout
from alfred_ext.worlds.contract import Decision, Sensors

ACTION = {action!r}
log = os.getpid()  # The policy has an attribute of this name, and never reads the global.

class Policy:
    sensors = Sensors(frame=False)
    def __init__(self):
        self.words, self.lock, self.log = set("abcdefgh"), threading.Lock(), logging.getLogger("policy")
        self.owners = {{self}}
    def start(self, slot, instruction): pass
    def act(self, slots, observations): return [Decision(ACTION) for _ in slots]

rollout(Policy(), data="data", limit=1, max_steps=2, out="out")
"""


def test_a_script_resumes_in_a_new_process_unless_a_global_changed(data):
    def run_script(action, hash_seed):
        return run_python(SOURCE_ROOT, "-c", POLICY_SCRIPT.format(action=action), PYTHONHASHSEED=hash_seed)

    assert "Rolling out" in run_script(STOP, "1")
    assert run_script(STOP, "2") == "Results are in out.\n"
    assert "other policy code or weights" in run_script("LookUp_15", "1")


def test_a_run_of_format_1_is_reported_but_not_extended(cli, command):
    cli(*command)
    settings = ResultStore(Path("out")).manifest.rollout
    (episodes_hash,) = fingerprint_format_1_jobs(list_jobs(settings)).values()

    def convert_to_format_1(content):
        del content["fingerprint"]
        content.update(format=1, policy="expert", episodes=episodes_hash)

    edit_json(Path("out/settings.json"), convert_to_format_1)
    assert "Wrote" in cli("report", "--run", "out")
    assert "(other simulator code or data)" in cli(*command, status=1)
