"""The manual's examples work, and its tables keep up with the code."""

import re
import shlex

import pytest

from farm.api.sweep import ModelSettings, Sweep, json_schema
from farm.store.schema import views
from farm.studies import KINDS
from farm.studies.classify.settings import FileSettings
from farm.studies.quirky.settings import FinetuneSettings, ReflectionSettings
from farm.studies.truth_judgment.settings import (
    InterventionSettings,
    StabilitySettings,
)
from tests.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "extending.md")


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    assert found
    return [pytest.param(block, id=str(number)) for number, block in enumerate(found)]


@pytest.mark.parametrize("text", blocks("yaml"))
def test_sweeps_load(text, tmp_path):
    (tmp_path / "sweep.yaml").write_text(text)
    assert Sweep.load(tmp_path / "sweep.yaml").studies


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_ready_sweeps_load(path):
    assert Sweep.load(path).studies


@pytest.mark.parametrize("query", blocks("sql"))
def test_queries_give_rows(query, farmed):
    assert len(farmed.store.sql(query)) > 0


@pytest.mark.parametrize("session", blocks("console"))
def test_commands_print_the_columns_shown(session, farmed, cli):
    line, header = re.match(r'\$ farm (sql ".*?")\n(.*?)\n', session, re.DOTALL).groups()
    printed = cli(*shlex.split(line.replace("'demo'", "'first'")), "--store", farmed.path).out
    assert printed.splitlines()[0].split() == header.split()


def test_every_view_and_setting_is_in_a_table():
    settings = (Sweep, ModelSettings, *KINDS.values(), InterventionSettings, StabilitySettings)
    settings += (FinetuneSettings, ReflectionSettings, FileSettings)
    names = [view.name for view in views()]
    names += [field.alias or key for s in settings for key, field in s.model_fields.items()]
    assert [name for name in names if f"| `{name}` |" not in MANUAL] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    """Lists the anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_anchors_lead_to_headings(page):
    links = re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text())
    broken = [(to, at) for to, at in links if at not in anchors(page.parent / (to or page.name))]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/*.md") if f"](docs/{p.name})" not in readme] == []


def test_the_json_schema_is_current():
    assert (ROOT / "schemas/sweep.schema.json").read_text() == json_schema() + "\n"
