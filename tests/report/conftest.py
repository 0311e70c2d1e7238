import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright's event loop must not be running during other tests."""
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable)
        yield chromium.new_context(viewport={"width": 1300, "height": 800}, offline=True)


@pytest.fixture
def open_page(browser):
    """Return a function that opens an HTML file. A script or console error fails the test."""
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def load_file(path):
        page.goto(Path(path).resolve().as_uri())
        return page

    yield load_file
    page.close()
    assert not errors
