"""The report in headless Chromium."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

import farm
from farm.api.report import built_in_chapters
from farm.store.storage import Storage
from tests.helpers import UNRULY_NAME

FIGURES = [figure.name for chapter in built_in_chapters() for figure in chapter.figures]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def report(farmed, tmp_path_factory):
    return farm.write_report(farmed.store, tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module", params=[1280, 390], ids=["laptop", "phone"])
def page(browser, report, request):
    page = browser.new_page(viewport={"width": request.param, "height": 800}, offline=True)
    page.trouble = []
    page.on("pageerror", page.trouble.append)
    page.on("console", lambda message: page.trouble.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or page.trouble.append(r.url))
    page.goto(report.as_uri())
    page.wait_for_selector("body[aria-busy=false]", timeout=120_000)
    yield page
    page.close()


def test_it_opens_offline_with_findings_first_and_fits_the_screen(page):
    assert page.trouble == []
    assert page.locator("article").count() == 10
    assert page.locator("article, table, figure").first.evaluate("e => e.tagName") == "ARTICLE"
    assert "belief" in page.locator("article").first.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    assert not page.locator(".chart").evaluate_all(
        "c => c.some(e => e.scrollWidth > e.clientWidth)"
    )


@pytest.mark.parametrize("name", FIGURES)
def test_a_figure_has_marks_a_caption_and_the_sql_of_its_data(page, farmed, name):
    figure = page.locator(f"figure#{name}")
    assert figure.locator(".role-mark path, .role-mark line").count() > 0
    assert len(figure.locator(".caption").inner_text()) > 40
    rows = farmed.store.sql(figure.locator("code").text_content())
    sections = json.loads(figure.locator("script").text_content())["vconcat"]
    column = "cosine" if name == "cosines" else "value"
    drawn = [row[column] for section in sections for row in section["data"]["values"]]
    expected = rows[column].drop_nulls().sort().to_list()
    assert sorted(value for value in drawn if value is not None) == pytest.approx(
        expected, rel=1e-3
    )


def test_edits_are_drawn_at_the_published_strength_and_say_so(page):
    titles = page.locator("#subtracting .role-title-text").all_text_contents()
    assert "whole · strength: 1 · ccr" in titles
    sections = json.loads(page.locator("#subtracting script").text_content())["vconcat"]
    assert {row["strength"] for s in sections for row in s["data"]["values"]} == {"strength: 1"}


def test_models_stand_side_by_side_where_there_is_room(page):
    early, late = (
        page.locator("#convergence").get_by_text(f"tiny@{name}").first.bounding_box()
        for name in ("early", "late")
    )
    assert (early["y"] == late["y"]) == (page.viewport_size["width"] > 1000)


def test_users_text_stays_text(page):
    assert page.locator("article h3", has_text=UNRULY_NAME).count() == 1
    assert page.locator("#errors td.text", has_text=UNRULY_NAME).count() > 0
    point = page.locator("#sensitivity .mark-symbol.role-mark path").first
    point.dispatch_event("pointermove", {"bubbles": True})
    assert UNRULY_NAME in page.locator("#vg-tooltip-element").inner_text()
    assert page.locator("img").count() == 0
    assert page.evaluate("window.ran") is None


def test_figures_export(page):
    def saved(kind):
        with page.expect_download() as download:
            page.locator("#sensitivity").get_by_role("button", name=kind).click()
        assert download.value.suggested_filename == f"sensitivity.{kind.lower()}"
        return download.value.path().read_bytes()

    assert "mean-diff" in ElementTree.fromstring(saved("SVG")).itertext()
    png = saved("PNG")
    assert png.startswith(b"\x89PNG")
    assert len(png) > 20_000


def test_every_run_ends_with_its_own_report(farmed):
    path = farmed.path / "runs" / farmed.runs[1]["run"] / "report.html"
    assert f"Report: {path}" in farmed.outputs[1].stdout
    assert "tiny@late" in path.read_text()
    assert "tiny@early" not in path.read_text()


def test_two_runs_of_one_sweep_are_told_apart(farmed, cli, tmp_path):
    runs, out = [farmed.runs[n]["run"] for n in (0, 2)], tmp_path / "both.html"
    result = cli("report", "--store", farmed.path, "--out", out, "--run", runs[0], "--run", runs[1])
    assert (result.status, result.out) == (0, f"{out}\n")
    assert all(f"tiny@late ({run}) on whole" in out.read_text() for run in runs)


def test_mistakes_get_one_line_and_overwrite_nothing(farmed, cli, tmp_path):
    (sweep := tmp_path / "sweep.yaml").write_text("kept")
    assert "ends in .html" in cli("report", "--store", farmed.path, "--out", sweep).status
    assert sweep.read_text() == "kept"
    empty = Storage.create(tmp_path / "empty").root
    assert "no finished run" in cli("report", "--store", empty, "--out", tmp_path / "r.html").status
