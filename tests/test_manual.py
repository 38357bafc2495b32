"""The manual's commands and programs, run as written but on a tiny model."""

import os
import re
import shlex

import pytest

from farm.cluster.connection import embedded
from tests.helpers import ROOT, labelled_rows, write_csv


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_csv(folder / "cities.csv", labelled_rows("City", 200))
    write_csv(folder / "neg_cities.csv", labelled_rows("No city"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        # Workers must import this checkout, even if `farm` is installed from another.
        patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))
        with embedded(num_cpus=2, num_gpus=0):
            yield folder


@pytest.fixture
def blocks(folder, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_STORE", str(tmp_path / "store"))

    def of(page, language):
        text = re.sub(r"HuggingFaceTB/SmolLM2-[\w-]+", str(model_folder), (ROOT / page).read_text())
        return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)

    return of


@pytest.mark.parametrize(
    "page", ["README.md", pytest.param("docs/own-data.md", marks=pytest.mark.slow)]
)
def test_from_a_csv_to_an_exported_probe(blocks, cli, folder, tmp_path, page):
    (block,) = [each for each in blocks(page, "sh") if "farm probe" in each]
    for line in re.sub(r"\w+-probe", str(tmp_path / "probe"), block).splitlines():
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.status == 0, line
        assert line.split()[1] != "score" or "score" in result.out.splitlines()[0]


def test_the_tutorial(blocks, cli, folder):
    page = "docs/tutorial.md"
    (make_data,), (first_rows, new_rows) = blocks(page, "python"), blocks(page, "csv")
    exec(make_data, {})
    assert (folder / "larger.csv").read_text().startswith(first_rows)
    (folder / "new.csv").write_text(new_rows)

    results = [cli(*shlex.split(command)[1:]) for command in blocks(page, "sh")]
    assert [result.status for result in results] == [0] * len(results)
    assert "446 of 600 rows of smaller" in results[0].err

    # The tiny model's numbers differ from the page's, so compare columns and the names of rows.
    printed = [line.split() for result in results for line in result.out.splitlines()]
    for table in blocks(page, "text"):
        header, _rule, *rows = map(str.split, table.splitlines())
        ours = printed[printed.index(header) + 2 :][: len(rows)]
        assert sorted(row[0] for row in ours) == sorted(row[0] for row in rows)

    report = (folder / "report.html").read_text()
    assert "By layer" in report
    assert "The worst errors" in report


@pytest.mark.slow
def test_the_python_examples(blocks):
    for code in blocks("docs/own-data.md", "python") + blocks("docs/sweeps.md", "python"):
        exec(code, names := {})
        assert len(names["vectors"]) > 0


def test_the_stores_maintenance(blocks, cli, farmed, monkeypatch):
    monkeypatch.setenv("FARM_STORE", str(farmed.path))
    for line in blocks("docs/store.md", "sh")[0].splitlines():
        assert cli(*shlex.split(line, comments=True)[1:]).status == 0
