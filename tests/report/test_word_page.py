from pathlib import Path

import pytest
from PIL import Image

from tests.report.page_queries import print_to_pdf

PAGE_PATH = Path("run/report.html")
OBJECT_NAMES = [f"{name}_{number}" for name in ("<b>cherry", "lime") for number in range(10)]


@pytest.fixture(autouse=True)
def _write_report(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["object,description"]
    for index, name in enumerate(OBJECT_NAMES):
        colour = "green" if "lime" in name else "red"
        Path("images", name).mkdir(parents=True)
        Image.new("RGB", (20 + index % 3, 20), colour).save(Path("images", name, "view.png"))
        lines.append(f"{name},a {colour} fruit")
    Path("table.csv").write_text("\n".join(lines))
    input_options = ("--descriptions", "table.csv", "--images", "images", "--resnet", "none")
    cli("ground", "train", *input_options, "--out", "run")
    cli("report", "--run", "run")


def test_names_are_escaped_and_skipped_words_are_listed():
    page = PAGE_PATH.read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;cherry" in page
    assert "could be their negative: fruit" in page


def test_examples_and_heat_map_are_rendered(open_page):
    page = open_page(PAGE_PATH)
    page.fill("#search", "RED")
    while page.locator("button:visible").count():
        page.locator("button:visible").first.click()
    read_titles_script = "lists => lists.map(list => [...list.children].map(tile => tile.title).sort())"
    assert page.locator(".word:visible .examples").evaluate_all(read_titles_script) == [
        OBJECT_NAMES[:10],
        OBJECT_NAMES[10:],
    ]
    assert page.locator("#heat-map thead span").all_inner_texts() == ["<b>cherry", "lime"]
    red_percent, green_percent = (
        int(text or 0) for text in page.locator("#heat-map td:visible").all_inner_texts()
    )
    assert red_percent > 90 > 10 > green_percent


def test_print_includes_thumbnails(open_page):
    assert b"/Subtype /Image" in print_to_pdf(open_page(PAGE_PATH))


def test_search_accepts_word_list_and_counts_matches(open_page):
    page = open_page(PAGE_PATH)
    for query, expected_count in {"red, green": 2, "red,": 1, "mauve": 0}.items():
        page.fill("#search", query)
        assert page.locator(".word:visible").count() == expected_count
        assert page.inner_text("#match-count") == f"{expected_count} of 2 words"


def test_expanding_examples_shows_captions_and_moves_focus(open_page):
    page = open_page(PAGE_PATH)
    page.fill("#search", "green")
    positives = page.locator(".word:visible .examples").first
    positives.locator("button").press("Enter")
    assert sorted(positives.locator("figcaption").all_inner_texts()) == OBJECT_NAMES[10:]
    assert positives.locator("figure:focus").count() == 1
