import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from alfred_ext.cli.main import main
from alfred_ext.data.corpus import read_corpus
from alfred_ext.report.writing import report_alignments
from tests.report.page_queries import (
    expand_and_get_keys,
    get_visible_keys,
    measure_max_overflow,
    print_to_pdf,
)

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!-- {{ 7 * 7 }}"
PAGE_PATH = Path("report.html")


@pytest.fixture(scope="module")
def segmented_directory(small_sample, tmp_path_factory):
    """A directory with a sample that has two annotation sets, and HTML markup in one goal."""
    directory = tmp_path_factory.mktemp("report")
    shutil.copytree(small_sample, directory / "data")
    path = min((directory / "data/valid_seen").rglob("traj_data.json"))
    trajectory = json.loads(path.read_text())
    trajectory["turk_annotations"]["anns"][0]["task_desc"] = MARKUP
    path.write_text(json.dumps(trajectory, indent=4))
    for method in ("a2lctc-plus", "uniform"):
        assert (
            main(
                [
                    "segment",
                    "--data",
                    f"{directory}/data",
                    "--method",
                    method,
                    "--out",
                    f"{directory}/{method}",
                ]
            )
            == 0
        )
    return directory


@pytest.fixture(scope="module")
def report_path(segmented_directory):
    return report_alignments(segmented_directory / "data", segmented_directory)


@pytest.fixture
def page(report_path, open_page):
    return open_page(report_path)


@pytest.fixture(scope="module")
def episodes(segmented_directory):
    corpus = read_corpus(segmented_directory / "data", None, ["valid_seen", "valid_unseen"])
    return {f"{split}/{episode.id}": episode for split, group in corpus.episodes.items() for episode in group}


def read_stored_subtasks(segmented_directory, method="a2lctc-plus"):
    """Map each episode key to its sub-tasks, parsed directly from traj_data.json."""
    return {
        f"{path.parts[-4]}/{content['task_id']}/{index}": subtasks
        for path in (segmented_directory / "data").glob("valid_*/*/*/traj_data.json")
        for content in [json.loads(path.read_text())]
        for index, subtasks in enumerate(content["subtasks"]["methods"][method])
    }


def test_page_matches_segment_scores_and_has_no_external_resources(cli, segmented_directory):
    cli("report", "--data", segmented_directory / "data")
    page = PAGE_PATH.read_text()
    for method in ("a2lctc-plus", "uniform"):
        scores = json.loads((segmented_directory / method / "metrics.json").read_text())["valid_unseen"]
        cells = f"{method}</td>\\s*<td>{scores['em']:.1f}</td><td>{scores['f1']:.1f}</td>"
        assert re.search(f'valid_unseen</td><td class="text">{cells}', page)
    assert "generated sample, not ALFRED" in page
    assert "Accuracy by confidence" in page
    assert "<img" not in page
    assert not re.search(r"https?:|<link|<script[^>]* src", page)


def test_all_metrics_and_methods_have_visible_definitions(page):
    defined_terms = page.locator("dt:visible").all_inner_texts()
    assert {"EM", "F1", "Cues", "Phrases", "Mean", "Step right", "a2lctc-plus", "uniform"} <= set(
        defined_terms
    )
    assert all(len(definition.split()) > 4 for definition in page.locator("dd:visible").all_inner_texts())
    assert page.locator("table:not(:has(caption:text('generated sample')))").count() == 0


def test_markup_is_escaped(page):
    page.fill("#search", "ONERROR  img")
    assert page.locator("article h3 a").all_inner_texts() == [MARKUP]
    assert page.locator("img").count() == 0


def test_mismatch_is_described_and_spans_align_with_actions(page, segmented_directory, episodes):
    page.select_option("#set", "uniform")
    page.check("#misses")
    card, key = page.locator("article").first, get_visible_keys(page)[0]
    episode, subtasks = episodes[key], read_stored_subtasks(segmented_directory, "uniform")[key]
    page.evaluate("document.body.style.maxWidth = 'none'")
    page.set_viewport_size({"width": 4000, "height": 800})
    expect(card.locator(".line")).to_have_count(1)
    step_labels = card.locator(".cell[style*='grid-area: 2 /'] .step").all_inner_texts()
    assert step_labels == [str(subtask["step"] + 1) for subtask in subtasks]
    assert card.locator(".action small").all_inner_texts() == list(filter(None, episode.trajectory.objects))
    end_by_step = {subtask["step"]: subtask["end"] for subtask in subtasks}
    step, offset = next(
        (index, end_by_step[index] - gold_subgoal.end)
        for index, gold_subgoal in enumerate(episode.subgoals)
        if end_by_step[index] != gold_subgoal.end
    )
    reason = f"In uniform, step {step + 1} ends {abs(offset)} actions? {'late' if offset > 0 else 'early'}"
    assert re.match(reason, card.locator(".reason").inner_text())
    read_edges_script = (
        "items => items.map(item => item.getBoundingClientRect()).map(box => [box.left, box.right])"
    )
    actions = card.locator(".action").evaluate_all(read_edges_script)
    cells = card.locator(".cell[style*='grid-area: 1 /']").evaluate_all(read_edges_script)
    for subtask, (left_edge, right_edge) in zip(
        read_stored_subtasks(segmented_directory)[key], cells, strict=True
    ):
        if subtask["start"] < subtask["end"]:
            expected_edges = actions[subtask["start"]][0], actions[subtask["end"] - 1][1]
            assert (left_edge, right_edge) == pytest.approx(expected_edges, abs=2)


def test_episode_link_opens_detail_and_back_restores_list(page):
    page.select_option("#split", "valid_unseen")
    query = "trial_valid_unseen_0_00001"
    page.fill("#search", query)
    listed_keys = get_visible_keys(page)
    assert 1 < len(listed_keys) < 20
    page.locator("article h3 a").nth(1).click()
    page.wait_for_selector("#list-link")
    link = page.url
    page.go_back()
    page.wait_for_selector("#search")
    assert (get_visible_keys(page), page.input_value("#search")) == (listed_keys, query)
    assert listed_keys[1] in page.locator("h3:has(:focus)").inner_text()
    page.goto("about:blank")
    page.go_back()
    assert (get_visible_keys(page), page.input_value("#split")) == (listed_keys, "valid_unseen")
    page.goto("about:blank")
    page.goto(link)
    assert get_visible_keys(page) == listed_keys[1:2]
    page.goto(link + "0")
    page.wait_for_selector("#not-found")
    assert get_visible_keys(page) == []


def test_search_matches_whole_words_and_ignores_punctuation(page, episodes):
    def get_search_text(episode):
        return " ".join(
            [episode.annotation.goal, *episode.annotation.steps, *episode.trajectory.objects]
        ).lower()

    def match_patterns(*patterns):
        return {
            key
            for key, episode in episodes.items()
            if all(re.search(pattern, get_search_text(episode)) for pattern in patterns)
        }

    def search_page(query):
        page.fill("#search", query)
        return set(expand_and_get_keys(page))

    assert search_page("Microwave, open!") == match_patterns(r"\bmicrowave\b", r"\bopen\b") != set()
    assert search_page("pen") == match_patterns(r"\bpens?\b") != match_patterns("pen")
    assert search_page("micro*") == match_patterns(r"\bmicro") != set()
    assert search_page(min(episodes).partition("/")[2]) == {min(episodes)}


def test_sort_by_confidence_is_disabled_without_confidences(page, segmented_directory):
    page.select_option("#order", "least")
    subtasks = read_stored_subtasks(segmented_directory)
    sorted_keys = expand_and_get_keys(page)
    min_confidences = [min(subtask["confidence"] for subtask in subtasks[key]) for key in sorted_keys]
    assert (sorted(sorted_keys), min_confidences) == (sorted(subtasks), sorted(min_confidences))
    page.select_option("#set", "uniform")
    assert page.input_value("#order") == "listed"
    assert page.locator("#order option:disabled").count() == 3
    assert page.get_by_text("uniform gives no confidence").is_visible()


def test_show_more_focuses_first_new_episode(page):
    page.press("#show-more", "Enter")
    assert get_visible_keys(page)[20] in page.locator("h3:has(:focus)").inner_text()


@pytest.mark.parametrize("width", [400, 800])
def test_long_episode_wraps_without_overflow(page, episodes, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.select_option("#order", "longest")
    card = page.locator("article").first
    assert card.locator(".line").count() > 1
    assert card.locator(".action").count() == max(
        len(episode.trajectory.actions) for episode in episodes.values()
    )
    assert measure_max_overflow(page, "html, .timeline, .action") <= 1


def test_print_preserves_action_colours(page):
    page.fill("#search", "onerror")
    assert b".7412 .3725 .0157 rg" in print_to_pdf(page)  # The PickupObject colour, #bd5f04.


def test_options_select_split_set_and_output_directory(cli, segmented_directory):
    cli(
        "report",
        "--data",
        segmented_directory / "data",
        "--split",
        "train",
        "--segments",
        "uniform",
        "--out",
        "pages",
    )
    page = Path("pages/report.html").read_text()
    assert "trial_train" in page
    assert not re.search("valid_seen|a2lctc-plus|Accuracy by confidence", page)


def test_incomplete_set_is_skipped_unless_requested(cli, segmented_directory):
    shutil.copytree(segmented_directory / "data", "data", ignore=shutil.ignore_patterns("raw_images"))
    path = min(Path("data/valid_unseen").rglob("traj_data.json"))
    trajectory = json.loads(path.read_text())
    del trajectory["subtasks"]["methods"]["uniform"]
    path.write_text(json.dumps(trajectory))
    assert "Skipped uniform" in cli("report", "--data", "data")
    assert "Skipped uniform" in PAGE_PATH.read_text()
    assert "--method uniform" in cli("report", "--data", "data", "--segments", "uniform", status=1)


def test_missing_annotations_error_names_segment_command(cli, segmented_directory):
    shutil.copytree(segmented_directory / "data", "data", ignore=shutil.ignore_patterns("raw_images"))
    cli("segment", "--data", "data", "--remove")
    assert "alfred-ext segment --data data" in cli("report", "--data", "data", status=1)
    assert not PAGE_PATH.exists()


def test_segment_run_is_rejected(cli, segmented_directory):
    assert "pass --data" in cli("report", "--run", segmented_directory / "uniform", status=1)


def test_lowest_log_likelihood_ratios_are_listed_linked_and_sortable(page, segmented_directory):
    ratios_by_key = {
        f"{path.parts[-4]}/{content['task_id']}/{index}": log_likelihood_ratio
        for path in (segmented_directory / "data").glob("valid_*/*/*/traj_data.json")
        for content in [json.loads(path.read_text())]
        for index, log_likelihood_ratio in enumerate(content["subtasks"]["sources"]["a2lctc-plus"]["fits"])
    }
    listed_keys = page.locator("#lowest-fit a").all_inner_texts()
    assert [ratios_by_key[key] for key in listed_keys] == sorted(ratios_by_key.values())[:10]
    page.select_option("#order", "fit")
    assert [ratios_by_key[key] for key in expand_and_get_keys(page)] == sorted(ratios_by_key.values())
    page.locator("#lowest-fit a").first.click()
    page.wait_for_selector("#list-link")
    assert get_visible_keys(page) == listed_keys[:1]


def test_align_output_is_rendered_and_validated(cli, open_page):
    lines = [
        {"id": "a", "instruction": "Peel it. Fry it.", "actions": ["peel", "fry"], "gold": [[0, 1], [1, 2]]},
        {"id": "a", "phrases": [MARKUP, "wait"], "actions": ["peel", "<b>"], "gold": [[0, 2], [2, 2]]},
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "report --data out.jsonl" in cli(
        "align", "in.jsonl", "--output", "out.jsonl", "--method", "uniform"
    )
    cli("report", "--data", "out.jsonl")
    page = open_page(PAGE_PATH)
    assert get_visible_keys(page) == ["a", "a (2)"]
    assert page.locator("#scores td").all_inner_texts()[2] == "50.0"
    assert page.locator("article .action").all_inner_texts() == ["peel", "fry", "peel", "<b>"]
    page.check("#misses")
    assert get_visible_keys(page) == ["a (2)"] and page.locator("img").count() == 0

    assert "`subtasks`" in cli("report", "--data", "in.jsonl", status=1)
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace('"end":2', '"end":9'))
    assert "episode a: span 1 ends at 9" in cli("report", "--data", "out.jsonl", status=1)
