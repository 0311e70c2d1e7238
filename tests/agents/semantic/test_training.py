import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alfred_ext
from alfred_ext.agents.examples import ExampleBuilder
from alfred_ext.agents.imitation.replay_cache import load_recordings
from alfred_ext.agents.trained_runs import find_run
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.training.settings import load_config_values
from seq2seq.batching import collate
from seq2seq.checkpoint import load_checkpoint
from seq2seq.observation_schema import ORACLE_ACTION, RUN_LENGTH, TARGET, VIEW
from seq2seq.policy import Policy
from tests.factories import edit_json

OPTIONS = {"epochs": 2, "advised_episodes": 4, "encoder_size": 16, "batch_size": 8, "optimizer": "adam"}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def load_weights(run_directory):
    return load_file(Path(run_directory) / "agent.safetensors")


@pytest.fixture(scope="module")
def trained_run(task_data, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("semantic") / "run"
    alfred_ext.train(
        task_data, out=output_directory, epochs=20, advised_episodes=4, batch_size=8, encoder_size=32
    )
    return output_directory


def read_actions(run_directory):
    return {
        path.name: json.loads(path.read_text())["actions"] for path in run_directory.glob("episodes/*/*.json")
    }


def test_json_alone_trains_the_semantic_agent_with_a_notice(cli, task_data):
    output = cli("train", "--data", task_data, "--pm", "subtask", *FLAGS, "--out", "run")
    assert "sees true classes and depth in the replica" in output
    assert read_metrics(Path("run"))["caveats"] == [
        "replica of ALFRED's rooms, not AI2-THOR",
        "box geometry",
        "true classes and depth",
    ]
    cli("evaluate", "--run", "run", "--out", "scores")
    assert read_metrics(Path("scores"))["valid_seen"] == read_metrics(Path("run"))["valid_seen"]
    assert read_metrics(Path("scores"))["caveats"] == read_metrics(Path("run"))["caveats"]
    tags = EventAccumulator("run").Reload().Tags()["scalars"]
    assert {
        f"loss/{ORACLE_ACTION}",
        f"loss/{TARGET}",
        f"loss/{RUN_LENGTH}",
        "loss/phrase",
        "loss/time_monitor",
        "loss/segments_monitor",
    } <= set(tags)


def test_other_vision_keeps_the_official_default(task_data):
    assert load_config_values(task_data, None, {})["model"]["vision"] == "semantic"
    for flags in ({"vision": "none"}, {"features": "store"}):
        assert load_config_values(task_data, None, flags)["model"]["encoder_size"] == 512


@pytest.mark.parametrize(("step", "is_mirrored"), [("Turn left, right?", True), ("Links, rechts?", False)])
def test_only_english_is_mirrored(task_data, step, is_mirrored):
    shutil.copytree(task_data / "train", "data/train")
    for path in Path("data").rglob("traj_data.json"):
        edit_json(path, lambda content: content["turk_annotations"]["anns"][0].update(task_desc=step))
    for fraction in (0.0, 0.5):
        alfred_ext.train("data", out=f"run{fraction}", mirrored_share=fraction, max_steps=2, **OPTIONS)
    unmirrored_weights, mirrored_weights = load_weights("run0.0"), load_weights("run0.5")
    assert (
        any(not torch.equal(unmirrored_weights[name], mirrored_weights[name]) for name in unmirrored_weights)
        == is_mirrored
    )


def test_trained_agent_reaches_the_success_threshold(trained_run):
    scores = alfred_ext.rollout(trained_run, workers=1)
    assert scores["valid_seen"]["success_rate"] > 60
    assert scores["world"] == "replica" and "true classes and depth" in scores["caveats"]


def test_stepwise_outputs_match_sequence_outputs(trained_run, task_data):
    agent = load_checkpoint(trained_run / "agent.safetensors").agent
    assert agent.settings.geometry and agent.looks_ahead
    builder = ExampleBuilder(agent.vocabulary, agent.settings, None)
    episodes = builder.preload_episodes(alfred_ext.read_corpus(task_data).require_episodes("valid_seen"))
    batch, policy = (
        collate(list(map(builder.build_scoring_example, episodes)), agent.vocabulary),
        Policy(agent),
    )
    observations, sequence_logits = batch.observations, agent(batch.text, batch.observations).acting_logits
    for slot, example in enumerate(batch.examples):
        policy.start(slot, example.instruction)
    for rows in torch.arange(len(sequence_logits)).split(observations.packing.sizes):
        arrays = {name: array[rows] for name, array in observations.arrays.items()}
        step = policy.step(range(len(rows)), observations.previous_actions[rows], arrays)
        torch.testing.assert_close(
            step.acting_logits.softmax(1), sequence_logits[rows].softmax(1), rtol=0, atol=1e-4
        )


def test_actions_are_independent_of_plan_and_goal(trained_run, task_data):
    shutil.copytree(task_data / "valid_seen", "other/valid_seen")

    def replace_goal_and_plan(content):
        content["pddl_params"] |= {"object_target": "Knife", "parent_target": "Fridge"}
        content["plan"]["low_actions"] = content["plan"]["low_actions"][:1]

    for path in Path("other").rglob("traj_data.json"):
        edit_json(path, replace_goal_and_plan)
    alfred_ext.rollout(trained_run, workers=1, out="true")
    assert (
        alfred_ext.rollout(trained_run, data="other", workers=1, out="misled")["valid_seen"]["success_rate"]
        == 0
    )
    assert read_actions(Path("true")) == read_actions(Path("misled")) != {}


def test_agent_receives_only_images_and_previous_action(trained_run):
    agent, received_keys = alfred_ext.load_agent(trained_run), set()
    select_actions = agent.select_actions
    agent.select_actions = lambda slots, observations: (
        received_keys.update(*observations) or select_actions(slots, observations)
    )
    alfred_ext.rollout(agent, data=json.loads((trained_run / "settings.json").read_text())["data"], limit=2)
    assert received_keys == {"classes", "depth", "previous_action"}


def test_the_bundled_agent_succeeds_also_through_the_real_client(task_data, request):
    assert (find_run(Path("alfred")) / "agent.safetensors").stat().st_size < 5e6
    assert alfred_ext.rollout("alfred", data=task_data, workers=1)["valid_seen"]["success_rate"] > 60
    request.getfixturevalue("thor_client")
    scores = alfred_ext.rollout("alfred", data=task_data, player="stand-in", max_steps=100)
    assert scores["world"] == "thor" and scores["valid_seen"]["success_rate"] > 60
    assert "true classes and depth" in scores["caveats"]


def test_the_bundled_agent_follows_alfreds_instructions(real_data):
    agent, data = alfred_ext.load_agent("alfred"), real_data / "json_2.1.0"
    options = {"data": data, "split": ("valid_seen",), "limit": 42}
    assert alfred_ext.rollout(agent, **options)["valid_seen"]["success_rate"] > 65
    unrelated_episodes = iter(
        alfred_ext.read_corpus(data, splits=["valid_unseen"]).require_episodes("valid_unseen")[::19]
    )
    start_episode = agent.start
    agent.start = lambda slot, _: start_episode(slot, next(unrelated_episodes).annotation)
    assert alfred_ext.rollout(agent, **options)["valid_seen"]["success_rate"] < 5


def test_resuming_is_exact(task_data):
    alfred_ext.train(task_data, out="whole", **OPTIONS)
    alfred_ext.train(task_data, out="parts", max_steps=6, **OPTIONS)
    alfred_ext.train(out="parts", resume=True)
    torch.testing.assert_close(load_weights("parts"), load_weights("whole"), rtol=0, atol=0)


def test_two_process_weights_match_single_process_weights(task_data):
    flags = [*FLAGS, "--language-dropout", "0", "--rate", "1e-3", "--precision", "fp32"]
    command = ["-m", "alfred_ext", "train", "--data", task_data, *flags, "--device", "cpu"]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    subprocess.run([sys.executable, *torchrun, *command, "--out", "two"], check=True, capture_output=True)
    alfred_ext.train(
        task_data, out="one", language_dropout=0, rate=1e-3, precision="fp32", device="cpu", **OPTIONS
    )
    torch.testing.assert_close(load_weights("two"), load_weights("one"), rtol=0, atol=2e-3)


def test_an_edited_scene_is_rendered_again(task_data):
    shutil.copytree(task_data / "valid_seen", "copy/valid_seen")
    trajectory = alfred_ext.read_corpus("copy").trajectories["valid_seen"][0]
    original_recording = load_recordings([trajectory])[trajectory.path]
    edit_json(trajectory.path, lambda content: content["scene"]["init_action"].update(rotation=270))
    assert (load_recordings([trajectory])[trajectory.path][VIEW][0] != original_recording[VIEW][0]).any()


def test_goal_only_share_changes_the_weights(task_data):
    options = OPTIONS | {"advised_episodes": 0, "max_steps": 2, "mirrored_share": 0.0}
    for fraction in (0.0, 0.5):
        alfred_ext.train(task_data, out=f"run{fraction}", goal_only_share=fraction, **options)
    default_weights, goal_only_weights = load_weights("run0.0"), load_weights("run0.5")
    assert any(not torch.equal(default_weights[name], goal_only_weights[name]) for name in default_weights)
