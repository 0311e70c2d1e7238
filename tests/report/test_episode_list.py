"""Navigation and search in a long episode list."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from alfred_ext.report.writing import report_alignments
from tests.report.page_queries import get_visible_keys

EPISODE_COUNT = 1500
INSTRUCTIONS = [
    "Microwave the apple.",
    "Put apples and a knife by the microwave.",
    "Wash both knives in the pan.",
    "Take the tapes.",
    "Turn the tap.",
]


@pytest.fixture
def page(cli, open_page):
    """A report whose log-likelihood ratio decreases with the episode index, so the lowest ones are last."""
    texts = INSTRUCTIONS + ["Wait."] * (EPISODE_COUNT - len(INSTRUCTIONS))
    records = [{"id": f"e{index}", "phrases": [text], "actions": ["go"]} for index, text in enumerate(texts)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    cli("align", "in.jsonl", "--output", "out.jsonl", "--method", "uniform")
    lines = Path("out.jsonl").read_text().splitlines()
    lines = [json.dumps(json.loads(line) | {"fit": -index}) for index, line in enumerate(lines)]
    Path("out.jsonl").write_text("\n".join(lines))
    return open_page(report_alignments("out.jsonl"))


def test_leaving_episode_restores_cards_scroll_position_and_focus(page):
    page.select_option("#order", "shortest")
    page.click("#show-more")
    expected_keys = get_visible_keys(page)
    assert len(expected_keys) == 40
    for link in (page.locator("#lowest-fit a").first, page.locator("article a").nth(30)):
        for leave_episode in (page.go_back, lambda: page.click("#list-link")):
            link.evaluate("link => link.scrollIntoView({block: 'center'})")
            scroll_position = page.evaluate("scrollY")
            link.click()
            expect(page.locator("article")).to_have_count(1)
            leave_episode()
            expect(link).to_be_focused()
            assert get_visible_keys(page) == expected_keys
            assert page.input_value("#order") == "shortest"
            assert page.evaluate("scrollY") == pytest.approx(scroll_position, abs=1)
    page.click("#show-more")
    expect(page.locator("article")).to_have_count(60)


def test_all_episodes_from_shared_link_renders_only_first_page(page):
    url = f"{page.url}#episode=e{EPISODE_COUNT - 1}"
    page.goto("about:blank")
    page.goto(url)
    page.click("#list-link")
    expect(page.locator("#list-heading")).to_be_focused()
    assert get_visible_keys(page) == [f"e{index}" for index in range(20)]


def test_search_ignores_stop_words_and_matches_singular_and_plural(page):
    expected_keys_by_query = {
        "microwave and apple": ["e0", "e1"],
        "apples microwave": ["e0", "e1"],
        "knife": ["e1", "e2"],
        "knives": ["e1", "e2"],
        "tapes": ["e3"],
        "tap": ["e4"],
        "and": ["e1"],
    }
    for query, expected_keys in expected_keys_by_query.items():
        page.fill("#search", query)
        assert get_visible_keys(page) == expected_keys, query
