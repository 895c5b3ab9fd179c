"""The review page, in a real browser."""

import csv
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from aeroedge.video.outputs.review.writer import ReviewWriter
from tests.support.results import photo_result

HOSTILE = '=1+1</script><img src=x onerror="document.title=1">, "é"'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_review(browser):
    def open_it(result, width=1300):
        with closing(ReviewWriter(Path("review"))) as writer:
            writer.write(result)
            writer.finish()
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", errors.append)
        page.goto(Path("review/index.html").resolve().as_uri())
        return page

    errors = []
    with browser.new_context(offline=True) as context:
        yield open_it
    assert not errors


def exported(page, button):
    with page.expect_download() as download:
        page.click(button)
    return Path(download.value.path()).read_text(encoding="utf-8-sig")


@pytest.mark.parametrize("width", [1300, 360])
def test_filtering_deciding_and_exporting(open_review, width):
    page = open_review(photo_result(["car", HOSTILE], 10), width)
    cards = page.locator("#cards article")
    assert cards.count() == 10 and HOSTILE in cards.nth(1).inner_text() and page.title() == "Review of objects"
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (
        page.locator("#cards img").first.evaluate("async (image) => (await image.decode(), image.naturalWidth)") == 320
    )

    page.keyboard.press("k"), page.keyboard.press("k"), page.keyboard.press("r")
    cards.nth(5).get_by_text("Keep").click()
    cards.nth(0).get_by_text("Keep").click()  # undoes it
    page.reload()
    assert "2 kept, 1 rejected, 7 undecided" in page.inner_text("#tally")
    rows = list(csv.DictReader(exported(page, "#export-csv").splitlines()))
    assert [(row["id"], row["class_name"]) for row in rows] == [("2", f"'{HOSTILE}"), ("6", f"'{HOSTILE}")]
    (first, _) = json.loads(exported(page, "#export-geojson"))["features"]
    assert first["geometry"]["coordinates"] == [float(rows[0]["longitude"]), float(rows[0]["latitude"])]

    page.get_by_label("car (5)").uncheck()
    page.fill("#min-confidence", "60")
    assert [card.get_attribute("data-id") for card in cards.all()] == ["2", "4"]
    dot = page.evaluate("dots[1]")
    page.click("#plot", position={"x": dot["x"], "y": dot["y"]})
    page.keyboard.press("Enter")
    assert "#4" in page.inner_text("dialog h2")


def test_ten_thousand_objects_make_one_page_of_cards(open_review, monkeypatch):
    monkeypatch.setattr(ReviewWriter, "_save_crop", lambda *_: None)
    page = open_review(photo_result(["car", "van"], 10_000, placed=False))
    page.click("#keep-undecided"), page.click("#next")
    assert page.locator("article").count() == 96 and page.inner_text("#page-range") == "97 to 192 of 10000"
    assert "96 kept" in page.inner_text("#tally") and page.is_hidden("#export-geojson")


def test_a_run_that_found_nothing_says_so(open_review):
    assert open_review(photo_result(["car"], 0)).inner_text("#page-range") == "No object was found"
