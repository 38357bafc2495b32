"""The report in headless Chromium."""

import json
import shutil
from functools import partial
from xml.etree import ElementTree

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import farm
from farm.api.report import built_in_chapters
from farm.report.charts import by_method, ranges
from farm.report.document import Report
from farm.report.parts import Chapter, Figure, Table
from farm.store.storage import Storage
from tests.helpers import UNRULY_NAME
from tests.scored_store import scored_store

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
    assert page.locator("article").count() == 11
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


@pytest.fixture(scope="module")
def made_up(browser, tmp_path_factory):
    """Seven methods, of which m0 has no interval, and transfers among 2 and among 20 files."""
    folder = tmp_path_factory.mktemp("made-up")
    row = {"dataset": ["own"], "split": "test", "label": 0, "score": 0.0}
    report = Report(scored_store(folder / "store", pl.DataFrame(row)).sql, [])
    curves = """
        SELECT run, 'study' AS study, model, 'm' || m AS method, layer, layer = m + 1 AS chosen,
            (0.5 + m / 20) AS value, if(m > 0, value - 0.1, NULL) AS low, low + 0.2 AS high
        FROM models, range(7) a(m), range(1, 13) b(layer)"""
    bare = f"FROM ({curves}) WHERE method = 'm0' AND layer < 4"
    transfers = """
        SELECT files || ' files' AS size, 'p' AS probe, 'a_rather_long_name_' || a AS source,
            'f' || b AS tested_on, 0.5::DOUBLE AS value
        FROM unnest([2, 20]) t(files), range(20) x(a), range(20) y(b)
        WHERE greatest(a, b) < files"""
    (matrix,) = (f for c in built_in_chapters() for f in c.figures if f.name == "matrix")
    figures = [
        Figure("seven", "", "", curves, by_method),
        Figure("bare", "", "", bare, partial(by_method, stretch=True)),
        Figure("points", "", "", bare, partial(ranges, by="layer", title="AUROC")),
        Figure("heat", "", "", transfers, matrix.draw, ("size", "probe")),
    ]
    ends = f"SELECT *, low AS value_low, high AS value_high FROM ({curves}) WHERE chosen ORDER BY 4"
    chapter = Chapter("", "", [Table("table", "", "", ends, {"value": "V"})], figures)
    (path := folder / "report.html").write_text(report.render([report.draw(chapter, report.cells)]))
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    page.goto(path.as_uri())
    page.wait_for_selector("body[aria-busy=false]")
    yield page
    page.close()


def boxes(page, selector):
    return page.locator(selector).evaluate_all(
        "all => all.filter(e => e.getAttribute('opacity') !== '0')"
        ".map(e => e.getBoundingClientRect().toJSON()).filter(box => box.height > 0)"
    )


def test_a_value_with_no_interval_is_shown_with_none(made_up):
    assert made_up.locator("#table td").all_text_contents()[:2] == ["0.50", "0.550.45–0.65"]
    for name, points in [("bare", 3 + 1), ("points", 3)]:
        assert len(boxes(made_up, f"#{name} .mark-symbol.role-mark path")) == points
        assert boxes(made_up, f"#{name} .mark-area path, #{name} .mark-rule.role-mark line") == []


def test_of_seven_curves_each_marks_its_layer_and_one_can_be_highlighted(made_up):
    points = boxes(made_up, "#seven .mark-symbol.role-mark path")
    layers = sorted({round(box["x"] + box["width"] / 2) for box in points if box["width"] < 6})
    rings = sorted((box for box in points if box["width"] > 6), key=lambda box: -box["y"])
    assert [box["x"] + box["width"] / 2 for box in rings] == pytest.approx(layers[:7], abs=1)
    assert len(boxes(made_up, "#seven .mark-rule.role-mark line")) == 6
    assert boxes(made_up, "#seven .mark-area path") == []
    made_up.locator("#seven select").select_option("m3")
    (band,) = boxes(made_up, "#seven .mark-area path")
    assert band["y"] + band["height"] / 2 == pytest.approx(rings[3]["y"] + 5, abs=2)


def test_a_heat_map_grows_with_its_cells_and_keeps_its_names(made_up):
    cells = boxes(made_up, "#heat .mark-rect.role-mark path")
    assert len(cells) == 2 * 2 + 20 * 20
    sizes = {(round(box["width"]), round(box["height"])) for box in cells}
    assert all(34 <= width <= 70 and 24 <= height <= 30 for width, height in sizes), sizes
    assert made_up.locator("#heat text", has_text="a_rather_long_name_19").count() == 1
