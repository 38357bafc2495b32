import csv
import io
import json
import shlex

import pytest

from farm.store.schema import views
from farm.store.storage import Storage
from tests.helpers import command, contents


def test_a_run_shows_progress_and_ends_with_a_table_and_a_query_that_works(farmed, cli):
    output = farmed.outputs[0]
    assert "extract: " in output.stderr
    assert "intervene: " in output.stderr
    assert "probe: " in output.stderr
    assert "whole on lab/tiny@late" in output.stdout
    assert "lm-head" in output.stdout
    query, export = output.stdout.splitlines()[-2:]
    assert export.startswith("  farm export")
    program, *arguments = shlex.split(query)
    tried = cli(*arguments)
    assert (program, tried.status) == ("farm", 0)
    assert "lab/tiny@early" in tried.out


def test_formats_hold_the_same_rows(farmed, cli):
    query = """SELECT 'a,"b"' AS text, sum(2) AS total, 0.25 AS share, [1, 2] AS list, NULL AS no"""

    def printed(output):
        return cli("sql", query, "--store", farmed.path, "--format", output).out

    assert json.loads(printed("json")) == [
        {"text": 'a,"b"', "total": 2, "share": 0.25, "list": [1, 2], "no": None}
    ]
    assert list(csv.reader(io.StringIO(printed("csv"))))[1] == ['a,"b"', "2", "0.25", "[1, 2]", ""]
    assert printed("table").splitlines()[-1].split() == ['a,"b"', "2", "0.25", "[1,", "2]", "-"]


@pytest.mark.parametrize("output", ["table", "csv", "json"])
def test_every_view_prints(farmed, cli, output):
    for view in views():
        result = cli("sql", f"FROM {view.name} LIMIT 2", "--store", farmed.path, "--format", output)
        assert result.status == 0
        assert "sweep" in result.out


@pytest.mark.parametrize("output", ["table", "csv", "json"])
@pytest.mark.parametrize(
    ("query", "printed"),
    [
        ("FROM scores JOIN probes USING (probe_id) LIMIT 1", "run:1"),
        ("SELECT finished - started FROM runs", "00:0"),
        ("SELECT histogram(layers) AS counts, 'x'::BLOB FROM models", "counts"),
        ("PIVOT probes ON method USING count(*) GROUP BY sweep", "mean-diff"),
        ("DESCRIBE coherence", "e_rank"),
        ("EXPLAIN FROM models", "physical_plan"),
        ("SET memory_limit = '1GB'; FROM models", "width"),
        ("SUMMARIZE models", "width"),
        ("SELECT 'é copy' AS \"copy\" -- copy", "copy"),
    ],
)
def test_ordinary_queries_print(farmed, cli, output, query, printed):
    assert printed in cli("sql", query, "--store", farmed.path, "--format", output).out


@pytest.mark.parametrize(
    "query",
    [
        "COPY (SELECT 1 AS a, 2 AS b) TO '{}' (PARTITION_BY a, OVERWRITE)",
        "WITH é AS (COPY (SELECT 'éé' AS a) TO '{}/store/farm.json') SELECT 1",
        "SELECT 1; EXPORT DATABASE '{}'",
        "ATTACH '{}/store/new.db'",
        "FROM enable_logging(storage = 'file', storage_path = '{}/store')",
    ],
)
def test_a_query_cannot_write(cli, tmp_path, query):
    store, before = Storage.create(tmp_path / "store").root, contents(tmp_path)
    assert "may only read" in cli("sql", query.format(tmp_path), "--store", store).status
    assert contents(tmp_path) == before


def test_without_a_query_the_views_are_listed(cli):
    listed = json.loads(cli("sql", "--format", "json").out)
    assert [row["view"] for row in listed] == sorted(view.name for view in views())


def test_mistakes_in_a_query_get_one_line(farmed, cli, tmp_path):
    unknown = cli("sql", "SELECT acuracy FROM coherence", "--store", farmed.path).status
    assert "accuracy" in unknown
    assert "\n" not in unknown
    assert "No finished run" in cli("sql", "FROM runs", "--store", farmed.path, "--run", "x").status
    assert "There is no store" in cli("sql", "FROM runs", "--store", tmp_path / "none").status


@pytest.mark.parametrize("arguments", [["--help"], ["sql", "FROM metrics LIMIT 1"], ["report"]])
def test_light_commands_import_neither_torch_nor_ray(farmed, arguments, tmp_path):
    env = {"PYTHONPROFILEIMPORTTIME": "1", "FARM_STORE": str(farmed.path)}
    result = command("farm", *arguments, env=env, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers"}
