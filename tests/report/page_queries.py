"""Queries on a report page that is open in Playwright."""

import re
import zlib


def get_visible_keys(page):
    return page.locator("article h3 .note").all_text_contents()


def expand_and_get_keys(page):
    while page.is_visible("#show-more"):
        page.dispatch_event("#show-more", "click")
    return get_visible_keys(page)


def read_table_rows(table):
    """Map the text of each row's first cell to the texts of its other cells."""
    rows = table.locator("tr:has(td)").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    )
    return {name: values for name, *values in rows}


def measure_max_overflow(page, selector):
    """Return the maximum horizontal overflow, in pixels, of the elements that match `selector`."""
    return max(
        page.locator(selector).evaluate_all("nodes => nodes.map(node => node.scrollWidth - node.clientWidth)")
    )


def print_to_pdf(page):
    """Return the PDF, printed with backgrounds disabled, followed by its decompressed streams."""
    pdf = page.pdf(print_background=False)
    streams = re.findall(rb"/FlateDecode[^>]*>>\s*stream\r?\n(.*?)endstream", pdf, re.DOTALL)
    return b"".join([pdf, *(zlib.decompressobj().decompress(stream) for stream in streams)])
