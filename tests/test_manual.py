"""The manual's commands and programs, run as written but on a tiny model."""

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
        patch.setenv("PYTHONPATH", str(folder))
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


@pytest.mark.slow
def test_the_python_examples(blocks):
    for code in blocks("docs/own-data.md", "python") + blocks("docs/sweeps.md", "python"):
        exec(code, names := {})
        assert len(names["vectors"]) > 0


def test_the_stores_upkeep(blocks, cli, farmed, monkeypatch):
    monkeypatch.setenv("FARM_STORE", str(farmed.path))
    for line in blocks("docs/store.md", "sh")[0].splitlines():
        assert cli(*shlex.split(line, comments=True)[1:]).status == 0
