import base64
import io
import json
import shutil
import tarfile
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy.stats import ttest_rel

from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.actions import STOP
from alfred_ext.report.writing import compare_runs, report_run
from alfred_ext.rollout import rollout
from alfred_ext.sample import write_sample
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Decision, Sensors
from alfred_ext.worlds.episode_runner import iter_expert_decisions
from alfred_ext.worlds.goals import COOL_TASK, HEAT_TASK, LOOK_TASK
from tests.report.page_queries import (
    expand_and_get_keys,
    get_visible_keys,
    measure_max_overflow,
    print_to_pdf,
    read_table_rows,
)
from tests.rollout.test_in_replica import TurningPolicy, write_demonstration

MARKUP = "<img src=x></script>"


class FailingPolicy:
    """Replays the expert, but stops early in HEAT, repeats a failing pickup in COOL and loops in LOOK."""

    sensors = Sensors()

    def __init__(self, corpus):
        self._episodes, self._decisions = (
            {episode.annotation: episode for episode in corpus.list_episodes()},
            {},
        )

    def start(self, slot, instruction):
        trajectory = self._episodes[instruction].trajectory
        expert_decisions = list(iter_expert_decisions(trajectory.read_details().plan, instruction))
        expert_decisions = [
            replace(decision, time_progress=index / 100) for index, decision in enumerate(expert_decisions)
        ]
        decisions_by_type = {
            HEAT_TASK: expert_decisions[: trajectory.actions.index("PickupObject") + 1],
            COOL_TASK: repeat(Decision("PickupObject", phrase=MARKUP)),
            LOOK_TASK: [*expert_decisions[:-1], *[Decision("RotateLeft_90")] * 200],
        }
        self._decisions[slot] = iter(decisions_by_type.get(trajectory.task_type, expert_decisions))

    def act(self, slots, observations):
        return [next(self._decisions[slot], Decision(STOP)) for slot in slots]


@pytest.fixture(scope="module")
def runs(small_sample, small_corpus, tmp_path_factory):
    directory, options = tmp_path_factory.mktemp("rollouts"), {"data": small_sample, "max_steps": 150}
    rollout(
        FailingPolicy(small_corpus), split="valid_seen", out=directory / "failing", failure_views=4, **options
    )
    rollout(expert=True, out=directory / "expert", **options)
    rollout(
        FailingPolicy(small_corpus),
        split="valid_seen",
        subgoals=(),
        limit=7,
        out=directory / "subgoals",
        **options,
    )
    report_run(directory / "failing")
    return directory


@pytest.fixture
def page(runs, open_page):
    return open_page(runs / "failing/report.html")


def test_tables_match_metrics_and_show_caveats(page, runs):
    scores = read_metrics(runs / "failing")["valid_seen"]
    names = ["success_rate", "goal_condition_success_rate"]
    names += [f"path_weighted_{name}" for name in names]
    assert read_table_rows(page.locator(".scores")) == {
        name: [str(row["episodes"]), *(f"{row[score]:.1f}" for score in names)]
        for name, row in (scores["by_type"] | {"all": scores}).items()
    }
    counts = {cause: row[0] for cause, row in read_table_rows(page.locator(".causes")).items()}
    assert counts == {"stopped early": "3", "out of tries": "3", "out of steps": "3"}
    assert set(counts) <= set(page.locator("dt").all_inner_texts())
    assert page.locator("table:not(:has(caption:text('generated sample')))").count() == 0


def test_cause_link_lists_episodes_with_phrases_monitors_and_path(page, small_corpus):
    page.get_by_role("link", name="stopped early").click()
    page.wait_for_selector("#match-count:text('3 of')")
    heat_episodes = [
        episode
        for episode in small_corpus.episodes["valid_seen"]
        if episode.trajectory.task_type == HEAT_TASK
    ]
    assert get_visible_keys(page) == [f"valid_seen/{episode.id}" for episode in heat_episodes]
    card, action_count = (
        page.locator("article").first,
        heat_episodes[0].trajectory.actions.index("PickupObject") + 1,
    )
    assert "The next milestone was Put Microwave" in card.inner_text()
    assert card.locator(".span").all_inner_texts() == list(heat_episodes[0].annotation.steps[:2])
    assert card.locator(".action").count() == action_count + 1
    monitor = card.locator(".monitor").evaluate_all("cells => cells.map(cell => cell.title)")
    assert monitor[:action_count] == [f"{index}%" for index in range(action_count)]
    agent_coordinates, expert_coordinates = (
        card.locator(f"polyline.{name}").get_attribute("points").split() for name in ("agent", "expert")
    )
    assert agent_coordinates == expert_coordinates[: len(agent_coordinates)]
    assert (
        len(agent_coordinates) / 2
        == heat_episodes[0].trajectory.actions[:action_count].count("MoveAhead_25") + 1
        > 1
    )
    assert b"/Subtype /Image" in print_to_pdf(page)


def test_views_are_kept_for_the_first_failures_only(page, runs):
    paths = sorted((runs / "failing/episodes/valid_seen").iterdir())
    failure_names = [path.name for path in paths if not json.loads(path.read_text())["success"]]
    assert sorted(path.name for path in (runs / "failing/views/valid_seen").iterdir()) == failure_names[:4]
    page.select_option("#outcome", "views")
    assert len(get_visible_keys(page)) == 4


def test_stepper_shows_view_pose_and_action_and_returns_to_the_fault(page, small_sample, small_corpus):
    page.select_option("#outcome", "views")
    card = page.locator("article", has_text="stopped early").first
    key = card.locator("h3 .note").inner_text()
    (episode,) = (item for item in small_corpus.episodes["valid_seen"] if key == f"valid_seen/{item.id}")
    card.locator("a").click()
    slider, caption = page.get_by_role("slider"), page.locator(".step-caption")
    action_count = episode.trajectory.actions.index("PickupObject") + 2
    expect(caption).to_contain_text(f"Action {action_count} of {action_count}: stop")

    env = AlfredEnv(small_sample)
    observation, _ = env.reset(options={"episode": episode})
    points = np.array(page.locator("polyline.expert").get_attribute("points").split(), int).reshape(-1, 2)
    for step, action in enumerate(episode.trajectory.actions[: action_count - 2]):
        slider.fill(str(step + 1))
        expect(caption).to_contain_text(f"Action {step + 1} of")
        assert (
            page.locator(".action.selected").get_attribute("title").startswith(f"action {step + 1}: {action}")
        )
        x, y = points[episode.trajectory.actions[:step].count("MoveAhead_25")]
        yaw = round(env.simulation.metadata["agent"]["rotation"]["y"]) % 360
        assert page.locator("path.end").get_attribute("transform") == f"translate({x} {y}) rotate({yaw})"
        view = Image.open(
            io.BytesIO(base64.b64decode(page.locator(".view").get_attribute("src").partition(",")[2]))
        )
        assert (
            abs(np.asarray(view, float) - observation["frame"].reshape(150, 2, 150, 2, 3).mean((1, 3))).mean()
            < 8
        )
        observation = env.step(Decision(action))[0]

    page.set_viewport_size({"width": 700, "height": 800})
    expect(caption).to_contain_text(f"Action {action_count - 2} of")
    page.get_by_role("button", name="Go to where it went wrong").click()
    expect(caption).to_contain_text(f"Action {action_count} of")
    page.locator("article .action").first.click()
    expect(slider).to_have_value("1")


def test_cause_link_moves_focus_to_episode_list(page):
    for _ in range(2):  # The second activation does not change the URL.
        page.get_by_role("link", name="stopped early").press("Enter")
        page.wait_for_selector("#match-count:text('3 of')")
        expect(page.locator("#list-heading")).to_be_focused()
        expect(page.locator("article").first).to_be_in_viewport()
        page.keyboard.press("Tab")
        expect(page.locator("#search")).to_be_focused()


def test_tables_fit_printed_page(page):
    page.set_viewport_size({"width": 718, "height": 1000})  # A4 width minus margins.
    page.emulate_media(media="print")
    assert measure_max_overflow(page, "html, #summary .card") <= 1


def test_detail_shows_all_actions_without_overflow_on_narrow_viewport(page):
    page.set_viewport_size({"width": 400, "height": 800})
    page.select_option("#outcome", "out_of_steps")
    assert page.locator("article").first.locator(".action").count() == 120
    page.locator("article a").first.click()
    page.wait_for_selector("#list-link")
    assert page.locator(".timeline").first.locator(".action").count() == 150
    assert measure_max_overflow(page, "html, .timeline") <= 1


def test_failed_actions_show_errors_and_policy_text_is_escaped(page):
    page.select_option("#outcome", "out_of_tries")
    card = page.locator("article").first
    assert card.locator(".failed-action").count() == 10
    assert {text.removeprefix("… ") for text in card.locator(".span").all_inner_texts()} == {MARKUP}
    assert "the mask selects no object" in card.locator(".reason").inner_text()
    assert page.locator("img").count() == 0


def test_subgoal_run_shows_subgoal_metrics(cli, runs, open_page):
    cli("report", "--run", runs / "subgoals", "--out", "subgoals.html")
    page, scores = open_page("subgoals.html"), read_metrics(runs / "subgoals")["valid_seen"]
    names = ("subgoal_success_rate", "path_weighted_subgoal_success_rate")
    assert read_table_rows(page.locator(".scores"))["all"][1:] == [f"{scores[name]:.1f}" for name in names]
    assert len(set(expand_and_get_keys(page))) == scores["subgoals"]


def test_comparison_clusters_common_episodes_by_trajectory(cli, runs, open_page):
    output = cli("report", "--run", runs / "failing", "--against", runs / "expert")
    lower_bound, upper_bound = ttest_rel([100] * 4 + [0] * 3, [100] * 7).confidence_interval()
    assert "Skipped 21 episodes" in output and f"{lower_bound:+.1f} to {upper_bound:+.1f}" in output
    assert "-42.9*" not in output
    page = open_page("comparison.html")
    table = page.locator(".differences")
    assert read_table_rows(table)["Success"] == [
        "57.1",
        "100.0",
        "-42.9",
        f"{lower_bound:+.1f} to {upper_bound:+.1f}",
        "21",
        "7",
        "no",
    ]
    assert "official 1000; B: the expert's" in table.locator("caption").inner_text()
    page.select_option("#outcome", "worse")
    results = page.locator(".result").all_inner_texts()
    assert [text[:9] for text in results] == ["A Failure", "B Success"] * 9


def test_comparison_marks_significance_and_lists_episodes_solved_by_one_run(
    cli, runs, small_sample, open_page
):
    rollout(expert=True, data=small_sample, split="valid_seen", max_steps=2, out="truncated")
    assert "+57.1*" in cli("report", "--run", runs / "failing", "--against", "truncated")
    page = open_page("comparison.html")
    assert read_table_rows(page.locator(".differences"))["Success"][-1] == "A is better"
    assert page.locator(".significant td").first.inner_text() == "Success"
    expected_counts = {"only A": 12, "only B": 0, "both": 0, "neither": 9}
    assert read_table_rows(page.locator(".solved")) == {
        label: [str(count)] for label, count in expected_counts.items()
    }
    for label, count in reversed(expected_counts.items()):
        page.get_by_role("link", name=label, exact=True).click()
        expect(page.locator("#match-count")).to_have_text(f"{count} of 21 episodes")
    assert [text[:9] for text in page.locator(".result").all_inner_texts()] == ["A Success", "B Failure"] * 12


def test_identical_runs_have_no_interval(runs):
    difference = compare_runs(runs / "expert", runs / "expert").differences["valid_unseen"]["success_rate"]
    assert (difference.difference, difference.interval, difference.is_significant) == (0, None, False)


def test_incompatible_runs_are_rejected(cli, runs):
    write_sample(Path("other"), size=7, seed=1)
    rollout(expert=True, data="other", limit=7, out="other_run")
    for other_directory, message in (
        (runs / "subgoals", "expected task rollouts"),
        ("other_run", "no episode in common"),
    ):
        assert message in cli("report", "--run", runs / "expert", "--against", other_directory, status=1)
    assert "does not have the episodes" in cli(
        "report", "--run", runs / "expert", "--data", "other", status=1
    )
    assert not list(Path().glob("*.html"))


def test_unfinished_corrupt_and_leaderboard_runs_are_rejected(cli, runs, small_sample):
    record_path = min(shutil.copytree(runs / "expert", Path("run")).glob("episodes/*/*.json"))
    record_path.write_text("[")
    assert record_path.name in cli("report", "--run", "run", status=1)
    record_path.unlink()
    assert "is not finished" in cli("report", "--run", "run", status=1)
    rollout(expert=True, data=small_sample, leaderboard=True, split="valid_seen", limit=1, out="leaderboard")
    assert "no scores" in cli("report", "--run", "leaderboard", status=1)
    assert "--split train has no rollouts" in cli(
        "report", "--run", runs / "expert", "--split", "train", status=1
    )


def test_replica_run_has_floor_plan_and_caveats(open_page):
    rollout(TurningPolicy(), data=write_demonstration(7), world="replica", limit=1, out="run")
    page = open_page(report_run("run"))
    assert page.locator("article image").get_attribute("href").startswith("data:image/png")
    assert (
        "not AI2-THOR; box geometry; true classes and depth" in page.locator(".scores caption").inner_text()
    )


def test_format_1_run_opens_with_relocated_data(cli, open_page):
    with tarfile.open(Path(__file__).parents[1] / "stored/1/runs.tar.xz") as archive:
        archive.extractall(filter="data")
    settings_path = Path("pipeline/rollout/settings.json")
    settings_path.write_text(settings_path.read_text().replace("/tmp/example", str(Path("gone").resolve())))
    assert "pass --data" in cli("report", "--run", settings_path.parent, status=1)
    assert "such as pipeline/rollout" in cli("report", "--run", "pipeline", status=1)
    cli("report", "--run", settings_path.parent, "--data", "sample")
    page = open_page("pipeline/rollout/report.html")
    (stored_record,) = (
        json.loads(path.read_text()) for path in settings_path.parent.glob("episodes/*/*.json")
    )
    assert list(read_table_rows(page.locator(".causes"))) == ["not recorded"]
    assert f"The agent took {stored_record['steps']} actions" in page.locator("article").inner_text()
