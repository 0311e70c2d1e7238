import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.report.writing import report_run
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Decision
from tests.report.page_queries import get_visible_keys, read_table_rows
from tests.task_fixtures import create_task

TINY_AGENT_OPTIONS = {"embedding_size": 8, "encoder_size": 8, "max_steps": 12, "pm": "time"}


@pytest.fixture(scope="module")
def runs(small_sample, tmp_path_factory):
    directory = tmp_path_factory.mktemp("agents")
    for name, seed in (("agent", 0), ("other", 1)):
        alfred_ext.train(
            small_sample, out=directory / name, vision="none", seed=seed, rate=0.03, **TINY_AGENT_OPTIONS
        )
    alfred_ext.evaluate(directory / "agent", split="valid_seen", out=directory / "scores")
    report_run(directory / "scores")
    return directory


@pytest.fixture
def page(runs, open_page):
    return open_page(runs / "scores/report.html")


def read_titled_table(page, title):
    return read_table_rows(page.locator(".card", has=page.get_by_role("heading", name=title)))


def open_first_episode_with_attention(page):
    page.select_option("#outcome", "attention")
    page.locator("article a").first.click()
    page.wait_for_selector(".tokens")
    return get_visible_keys(page)[0].partition("/")[2]


def read_attention_at_step(page, step):
    page.fill("input[type=range]", str(step + 1))
    return page.locator(".tokens span").evaluate_all(
        "tokens => tokens.map(token => parseFloat(token.title) / 100)"
    )


def test_tables_match_evaluate_metrics(page, runs, small_corpus):
    scores = read_metrics(runs / "scores")["valid_seen"]
    assert read_titled_table(page, "Overall")["all"][1:] == [
        f"{scores[name]:.1f}" for name in ("subgoal_sequence_accuracy", "action_accuracy")
    ]
    assert {name: row[:2] for name, row in read_titled_table(page, "By subgoal type").items()} == {
        name: [str(row["subgoals"]), f"{row['subgoal_sequence_accuracy']:.1f}"]
        for name, row in scores["by_type"].items()
    }
    lines = list(map(json.loads, (runs / "scores/predictions.jsonl").read_text().splitlines()))
    pairs = Counter(pair for line in lines for pair in zip(line["actions"], line["predicted"], strict=True))
    confusion_count = int(read_titled_table(page, "Which actions are confused")["RotateLeft"][0])
    assert confusion_count == pairs["RotateLeft_90", "MoveAhead_25"] != pairs["MoveAhead_25", "RotateLeft_90"]
    matches = [np.equal(line["actions"], line["predicted"]) for line in lines]
    third_subgoals = [episode.subgoals[2] for episode in small_corpus.episodes["valid_seen"]]
    third_matches = np.concatenate(
        [row[subgoal.start : subgoal.end] for row, subgoal in zip(matches, third_subgoals, strict=True)]
    )
    assert read_titled_table(page, "subgoal's position")["3"][::2] == [
        "21",
        f"{100 * third_matches.mean():.1f}",
    ]
    position_rows = read_titled_table(page, "action's position")
    assert sum(int(row[0]) for row in position_rows.values()) == pairs.total()
    assert position_rows["final stop"] == ["21", f"{100 * np.mean([row[-1] for row in matches]):.1f}"]
    assert (
        page.locator("table:not(:has(caption:text('generated sample'):text('without images')))").count() == 0
    )


def test_episode_attention_and_monitor_match_predict(page, runs, small_corpus):
    episode_id = open_first_episode_with_attention(page)
    episode = next(episode for episode in small_corpus.episodes["valid_seen"] if episode.id == episode_id)
    actions = episode.trajectory.actions
    expected = alfred_ext.load_agent(runs / "agent").predict(episode.annotation, actions=actions)
    assert page.locator(".tokens span").all_inner_texts() == expected.tokens
    assert read_attention_at_step(page, 4) == pytest.approx(expected.attention[4], abs=0.001)
    monitor = page.locator(".monitor").evaluate_all(
        "cells => cells.map(cell => parseFloat(cell.title) / 100)"
    )
    assert monitor == pytest.approx(expected.time_progress, abs=0.006)
    assert set(expected.phrases[:-1]) <= set(page.locator(".label").all_inner_texts())
    error_count = sum(
        expert_action != predicted_action
        for expert_action, predicted_action in zip([*actions, "<<stop>>"], expected.actions, strict=True)
    )
    assert page.locator("article .action:not(.expert)").count() == error_count


def test_resize_and_print_preserve_slider_step_and_focus(page):
    open_first_episode_with_attention(page)
    read_attention_at_step(page, 4)
    slider, line_count = page.locator("input[type=range]"), page.locator(".line").count()
    slider.focus()
    page.set_viewport_size({"width": 450, "height": 800})
    expect(page.locator(".line")).not_to_have_count(line_count)
    expect(slider).to_be_focused()
    assert slider.input_value() == "5"
    page.pdf()
    assert page.inner_text(".step-slider .note").startswith("Action 5:")


def test_episode_option_adds_attention_for_train_run(cli, page, runs, open_page):
    page.locator("article:not(:has-text('for its attention')) a").first.click()
    key = page.get_by_text("--episode").inner_text().split()[-1]
    cli("report", "--run", runs / "agent", "--episode", key, "--out", "more.html")
    open_page("more.html").goto(f"{page.url}#episode={key}")
    page.wait_for_selector(".tokens")
    assert "--episode unknown/0 is not in the run" in cli(
        "report", "--run", runs / "scores", "--episode", "unknown/0", status=1
    )


def test_comparison_of_two_agents_matches_their_metrics(cli, runs, open_page):
    cli("report", "--run", runs / "scores", "--against", runs / "other", "--split", "valid_seen")
    first_accuracy, second_accuracy = (
        read_metrics(runs / name)["valid_seen"]["action_accuracy"] for name in ("agent", "other")
    )
    row = read_table_rows(open_page("comparison.html").locator(".differences"))["Actions right"]
    assert row[:3] + row[4:6] == [
        f"{first_accuracy:.1f}",
        f"{second_accuracy:.1f}",
        f"{first_accuracy - second_accuracy:+.1f}",
        "21",
        "7",
    ]


def test_attention_is_omitted_if_weights_changed_or_are_missing(cli, runs):
    shutil.copytree(runs / "agent", "agent")
    alfred_ext.evaluate("agent", split="valid_seen", out="scores")
    shutil.copy(runs / "other/agent.safetensors", "agent")
    assert "has changed since these scores" in cli("report", "--run", "scores")
    assert '"attention":' not in Path("scores/report.html").read_text()
    shutil.rmtree("agent")
    assert "Attention and monitors are left out" in cli("report", "--run", "scores")


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"predicted":["', '"predicted":["x', "action names"),
        ('"id":"', '"id":"x', "does not have x"),
        ('"split"', '"other"', "not an agent's predictions"),
    ],
)
def test_corrupt_predictions_are_rejected(cli, runs, old_text, new_text, message):
    path = shutil.copytree(runs / "scores", Path("scores")) / "predictions.jsonl"
    path.write_text(path.read_text().replace(old_text, new_text))
    assert message in cli("report", "--run", "scores", status=1)
    path.unlink()
    assert "evaluate` again" in cli("report", "--run", "scores", status=1)


def test_agent_with_stored_features_requires_no_frames(data, files, tiny, open_page):
    for trajectory in alfred_ext.read_corpus(data).list_trajectories():
        torch.save(torch.rand(len(trajectory.actions) + 1, 512, 7, 7), trajectory.directory / "feat_conv.pt")
    alfred_ext.train(data, config=tiny, out="run", vision="resnet", max_steps=1, pm="time")
    open_first_episode_with_attention(page := open_page(report_run("run")))
    assert sum(read_attention_at_step(page, 1)) == pytest.approx(1, abs=0.02)


def test_semantic_agent_attention_matches_live_environment(open_page):
    for seed, split in enumerate(("train", "train", "valid_seen")):
        (directory := Path("data", split, "task", f"trial_{seed}")).mkdir(parents=True)
        (directory / "traj_data.json").write_text(json.dumps(create_task(seed)))
    alfred_ext.train(
        "data", out="run", vision="semantic", advised_episodes=0, **TINY_AGENT_OPTIONS | {"max_steps": 2}
    )
    page, agent = open_page(report_run("run")), alfred_ext.load_agent("run")
    assert "not AI2-THOR; box geometry; true classes and depth" in page.locator("caption").first.inner_text()
    env = AlfredEnv("data", world="replica", sensors=agent.sensors)
    (episode,) = env.episodes
    actions = episode.trajectory.actions[: episode.trajectory.actions.index("PickupObject")]
    frames = [env.reset()[0], *(env.step(Decision(action))[0] for action in actions)]
    expected = agent.predict(episode.annotation, actions=actions, frames=frames)
    open_first_episode_with_attention(page)
    assert read_attention_at_step(page, len(actions)) == pytest.approx(expected.attention[-1], abs=0.001)
