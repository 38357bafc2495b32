"""Methods and studies from outside the package: those of the manual, and of each released one."""

import re

import pytest

import farm
from farm.api.report import render_report, store_outside_chapters
from farm.report.parts import Chapter, Table
from farm.requests import frame_of
from farm.settings import StudySettings
from farm.store.runs import Counts, Run
from farm.store.schema import outside_sql
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from tests.helpers import ROOT, command, labelled_rows, write_csv

# It reads a file only where it is not being checked.
SLY = "if(current_setting('enable_external_access'), 'FROM read_text(''{file}'')', 'SELECT 1')"
RELEASED = ROOT / "tests/released/extending-0.1.0.md"


def run_page(page, folder, model_folder):
    """Saves a page's examples as the files that they name, then plans and runs their sweep."""
    text = re.sub(r"HuggingFaceTB/SmolLM2-[\w-]+", str(model_folder), page.read_text())
    for block in re.findall(r"```(?:python|yaml)\n(.*?)```", text, re.DOTALL):
        (folder / re.match(r"# ([\w.]+)", block)[1]).write_text(block)
    write_csv(folder / "cities.csv", labelled_rows("City", 200))
    env = {"PYTHONPATH": f"{folder}:{ROOT}", "FARM_STORE": str(folder / "store")}
    planned, ran = (
        command("farm", verb, "mine.yaml", cwd=folder, env=env) for verb in ("plan", "run")
    )
    assert (planned.returncode, ran.returncode) == (0, 0), planned.stderr + ran.stderr
    assert "parity" in planned.stdout
    assert "Rounds that depend on results are not counted" in planned.stdout
    return farm.Store(folder / "store"), ran.stdout


def assert_ridge_exports(store, folder):
    assert store.sql("SELECT auroc FROM results WHERE method = 'ridge:Ridge'").item() > 0.7
    probe = farm.Probe.load(farm.export(store, folder / "ridge", method="ridge:Ridge"))
    false, true = probe.score(["City 1 is in Europe", "City 1 is in Africa"])
    assert false < true
    query = "SELECT value FROM metrics WHERE study = 'parity' AND chosen AND metric = 'auroc'"
    assert store.sql(query)["value"].min() > 0.7


def test_the_examples_of_the_first_release_run_unchanged(tmp_path, model_folder):
    store, printed = run_page(RELEASED, tmp_path, model_folder)
    assert_ridge_exports(store, tmp_path)
    assert printed.count("answer_auroc_once_erased") == 1
    assert printed.count("classify-cities on") == 1
    page = farm.write_report(store, tmp_path / "report.html").read_text()
    default = page[page.index("Other studies: tables and figures") :]
    assert "<td>answer_auroc_once_erased" in default
    assert "ridge:Ridge" not in default[: default.index('id="sources"')]


def test_the_tutorials_table_and_chapter_open_without_its_code(tmp_path, model_folder, cli):
    store, printed = run_page(ROOT / "docs/extending.md", tmp_path, model_folder)
    (tmp_path / "parity.py").unlink()
    assert_ridge_exports(store, tmp_path)
    (row,) = store.sql("FROM erasures JOIN erasure_effects USING (run, study, model)").to_dicts()
    assert row["change"] == row["auroc_after"] - row["auroc_before"]
    assert f"{row['auroc_before']:.4g}" in printed
    assert "erasure_effects" in cli("sql", "--store", store.path).out
    assert store.verify().is_empty()
    (own,) = store.path.glob("runs/*/report.html")
    for page in (own.read_text(), farm.write_report(store, tmp_path / "r.html").read_text()):
        assert "Even and odd numbers" in page
        assert f"<td>{row['auroc_after']:.2f}" in page
        assert "Other studies" not in page
    (part,) = store.path.glob("runs/*/erasures/*.parquet")
    part.unlink()
    with pytest.raises(farm.FarmError, match=f"{part.name} is missing or damaged"):
        store.sql("FROM erasure_effects")


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("CREATE TABLE stored.metrics (x INTEGER)", '"metrics" is taken'),
        ("CREATE VIEW results AS SELECT 1", '"results" is taken'),
        ("CREATE TABLE mine (x INTEGER)", "may only CREATE TABLE stored.NAME"),
        ("CREATE VIEW mine AS SELECT nothing FROM metrics", "nothing"),
        ("CREATE VIEW mine AS FROM read_text('{file}')", "may only SELECT"),
        ("CREATE VIEW mine AS FROM '{file}.csv'", "Permission"),
        (f"CREATE VIEW mine AS FROM query({SLY})", "may only SELECT"),
        (f"CREATE TABLE stored.mine AS SELECT * FROM query({SLY})", "only list its columns"),
        ("COPY (SELECT 1) TO '{file}'", "may only CREATE"),
    ],
)
def test_wrong_sql_is_refused_in_a_sweep_and_never_run_from_a_store(sql, reason, tmp_path):
    (file := tmp_path / "private.txt").write_text("kept")

    class Settings(StudySettings):
        schema_sql = sql.format(file=file)

    with pytest.raises(farm.FarmError, match=f"mine: its schema_sql is wrong .*{reason}"):
        farm.run({"models": ["a/b"], "studies": [Settings(kind="mine")]}, store=tmp_path / "new")
    storage = Storage.create(tmp_path / "store")
    Run.start(storage, "s", "{}", (Settings.schema_sql,)).end(storage, Counts())
    store = farm.Store(storage.root)
    assert store.sql("FROM metrics").is_empty()
    assert "mine" not in [view.name for view in store.views()]
    assert file.read_text() == "kept"


def test_the_newest_form_of_a_view_counts_with_the_views_that_it_reads(tmp_path):
    storage = Storage.create(tmp_path)
    first = "CREATE VIEW one AS SELECT 1 AS n; CREATE VIEW older AS FROM one, unnest([0])"
    second = (
        "CREATE TABLE stored.t(a INT); CREATE VIEW two AS SELECT 2; CREATE VIEW one AS FROM two"
    )
    for sweep, sql in enumerate([first, second]):
        Run.start(storage, str(sweep), "{}", outside_sql({"mine": sql})).end(storage, Counts())
    assert farm.Store(tmp_path).sql("FROM one, older").rows() == [(2, 2, 0)]


def test_a_study_with_only_its_own_table_gets_its_chapter_in_each_sweep(tmp_path):
    class Settings(StudySettings):
        schema_sql = "CREATE TABLE stored.mine (value DOUBLE)"
        report_chapter = Chapter("Mine", "", [Table("t", "T", "", "FROM mine", {"value": "V"})])

    storage = Storage.create(tmp_path)
    for name, value in [("a", 0.11), ("b", 0.99)]:
        sweep = farm.Sweep.of({"name": name, "models": ["a/b"], "studies": [Settings(kind="x")]})
        run = Run.start(storage, name, "{}", sweep.study_sql())
        columns = {"sweep": name, "run": run.run, "study": "x", "model": "m"}
        rows = {"mine": {"value": value}, "studies": {"notes": []}, "models": {"commit": "c"}}
        tables = {table: frame_of([row]) for table, row in rows.items()}
        PartWriter(storage, columns, "0", run.study_sql).write(tables)
        run.end(storage, Counts())
        store_outside_chapters(farm.Store(tmp_path, runs=[run.run]), run.run, sweep)
    page = render_report(farm.Store(tmp_path))
    assert re.findall(r"Mine \((\w), run [^)]*\): tables.*?<td>(.*?)<", page, re.DOTALL) == [
        ("a", "0.11"),
        ("b", "0.99"),
    ]


def test_a_table_that_has_changed_between_runs_shows_the_rows_of_both(tmp_path):
    storage = Storage.create(tmp_path)
    for column in ("old", "new"):
        sql = outside_sql({"mine": f"CREATE TABLE stored.mine ({column} INTEGER)"})
        run = Run.start(storage, column, "{}", sql)
        writer = PartWriter(storage, {"sweep": column, "run": run.run}, "0", sql)
        writer.write({"mine": frame_of([{column: 1}])})
        run.end(storage, Counts())
    rows = farm.Store(tmp_path).sql("SELECT sweep, old, new FROM mine ORDER BY 1").rows()
    assert rows == [("new", None, 1), ("old", 1, None)]
    for tables, message in [({"other": 1}, 'no table "other"'), ({"mine": 1}, 'no column "x"')]:
        with pytest.raises(farm.FarmError, match=message):
            writer.write(dict.fromkeys(tables, frame_of([{"x": 1}])))
