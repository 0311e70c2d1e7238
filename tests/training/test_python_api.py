"""`alfred_ext.train`, `evaluate`, `load_agent` and `SubtaskDataset`."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.actions import STOP
from tests.factories import edit_json


@pytest.mark.parametrize(
    "program",
    [
        "import alfred_ext; first = alfred_ext.rollout; from alfred_ext.rollout import run_rollouts",
        "from alfred_ext.rollout import run_rollouts; import alfred_ext; first = alfred_ext.rollout",
        "from alfred_ext import rollout as first; import alfred_ext.rollout.settings",
    ],
)
def test_rollout_is_a_callable_package_that_does_not_import_torch(program):
    checks = "; import sys; assert callable(first) and first is alfred_ext.rollout and first.run_rollouts"
    subprocess.run(
        [sys.executable, "-c", f"{program}{checks}; assert 'torch' not in sys.modules"], check=True
    )


def test_python_api_trains_and_resumes_like_the_command(train, data, tiny):
    train("--vision", "none", "--pm", "time", "--seed", 3, "--out", "command")
    first_metrics = alfred_ext.train(
        str(data), config=str(tiny), vision="none", pm="time", seed=3, max_steps=4, out="run"
    )
    assert first_metrics["train"]["steps"] == 4 and first_metrics["run"] == Path("run")
    alfred_ext.train(out="run", resume=True)
    torch.testing.assert_close(
        *(load_file(f"{run_directory}/last.safetensors") for run_directory in ("run", "command")),
        rtol=0,
        atol=0,
    )
    assert (
        alfred_ext.evaluate("run", split="valid_unseen")["valid_unseen"]
        == read_metrics(Path("command"))["valid_unseen"]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epocs": 3}, "unknown field `epocs`"),
        ({"epochs": 0}, "training.epochs"),
        ({"pm": "x"}, "model.pm"),
        ({"vision": "x"}, "--vision is 'x', expected one of resnet"),
    ],
)
def test_invalid_option_is_reported(data, files, options, cause):
    with pytest.raises(alfred_ext.UserError, match=cause):
        alfred_ext.train(data, **options)


def test_predict_matches_evaluate_without_vision(data, files, tiny):
    alfred_ext.segment(data, method="kind")
    run_directory = alfred_ext.train(
        data, config=tiny, vision="none", segments="kind", pointer=True, pose=True
    )["run"]
    scores = alfred_ext.evaluate(run_directory, split="valid_seen")
    line = json.loads((scores["run"] / "predictions.jsonl").read_text().splitlines()[0])
    agent, episode = (
        alfred_ext.load_agent(str(run_directory)),
        alfred_ext.read_corpus(data).episodes["valid_seen"][0],
    )
    teacher_forced_prediction = agent.predict(
        episode.annotation.steps, goal=episode.annotation.goal, actions=episode.trajectory.actions
    )
    assert teacher_forced_prediction.actions == line["predicted"]

    greedy_prediction = agent.predict("Turn left, then fly.", max_steps=5)
    assert greedy_prediction.tokens == [
        "<<goal>>",
        "turn",
        "left",
        ",",
        "then",
        "<<unknown>>",
        ".",
        "<<stop>>",
    ]
    assert greedy_prediction.attention.shape == (
        len(greedy_prediction.actions),
        8,
    ) and greedy_prediction.pointer.shape[1] == len(greedy_prediction.phrases)
    np.testing.assert_allclose(
        [greedy_prediction.attention.sum(1), greedy_prediction.pointer.sum(1)], 1, atol=1e-5
    )
    replayed_prediction = agent.predict("Turn left, then fly.", actions=greedy_prediction.actions[:-1])
    np.testing.assert_allclose(replayed_prediction.subtask_progress, greedy_prediction.subtask_progress)
    with pytest.raises(alfred_ext.UserError, match="`actions` contains 'Fly'"):
        agent.predict("Fly.", actions=["Fly"])


def test_dataset_yields_phrase_indices_and_progress_targets(data, files):
    def truncate_plan(content):
        content["plan"]["low_actions"] = content["plan"]["low_actions"][:4]
        for low_action, name in zip(content["plan"]["low_actions"], names, strict=True):
            low_action["discrete_action"]["action"] = name
        for annotation in content["turk_annotations"]["anns"]:
            annotation["high_descs"] = ["Walk forward.", "Pick up the mug."]

    names = ["MoveAhead_25"] * 3 + ["PickupObject"]
    edit_json(files[12], truncate_plan)
    alfred_ext.segment(data, method="kind")
    dataset = alfred_ext.SubtaskDataset(str(data), "valid_seen", segments="kind")
    item = dataset[0]
    assert [dataset.action_names[index] for index in item["actions"]] == [*names, STOP]
    assert item["action_phrases"].tolist() == [0, 0, 0, 1, 2]
    assert item["time_progress"].tolist() == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert item["subtask_progress"].tolist() == [0, 0, 0, 0.5, 1]
    phrases = [
        " ".join(dataset.words[token] for token in item["tokens"][item["token_phrases"] == index])
        for index in range(3)
    ]
    assert phrases == ["walk forward", "pick up the mug", "<<stop>>"]
    assert dataset.words == alfred_ext.SubtaskDataset(data, segments="kind").words

    (batch,) = DataLoader(pickle.loads(pickle.dumps(dataset)), len(dataset), collate_fn=dataset.collate)
    assert batch["id"][0] == "trial_12/0" and batch["num_steps"][0] == 5
    assert batch["actions"][0, 4:].tolist() == [item["actions"][4]] + [-100] * (batch["actions"].shape[1] - 5)
