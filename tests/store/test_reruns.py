"""A run that repeats an earlier one shares its files, and shows as a run of its own."""

import shutil

import polars as pl
import pytest

import farm
from farm.prompts import Prompt
from farm.requests import Scope
from farm.store.reruns import finish
from farm.store.runs import Counts, Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter

QUERY = "SELECT run, prompt_id, text FROM prompts ORDER BY text"


def stored(storage, texts="abc", direction=(1.0, 2.0), settings="{}"):
    """Finishes a run, and gives it with the rows that it wrote."""
    run = Run.start(storage, "s", settings)
    scope, rows = Scope("s", run.run, "t"), []
    for part, text in enumerate(texts):
        prompt_id = scope.prompt_id(Prompt("d", text, "", "", "single", "test", 0, text, ""))
        tables = {"prompts": pl.DataFrame({"prompt_id": [prompt_id], "text": [text]})}
        tables["probes"] = pl.DataFrame({"direction": [list(direction)]})
        PartWriter(storage, {"run": run.run, "sweep": "s"}, str(part)).write(tables)
        rows.append((run.run, prompt_id, text))
    return finish(run, storage, Counts()), sorted(rows, key=lambda row: row[2])


@pytest.fixture
def storage(tmp_path):
    return Storage.create(tmp_path)


def test_a_rerun_keeps_only_its_record_and_shows_the_rows_that_it_wrote(storage):
    runs = [stored(storage, order) for order in ("abc", "cba", "bac")]
    assert [run.same_as for run, _ in runs] == [None, *[runs[0][0].run] * 2]
    assert [entry.name for entry in storage.walk(f"runs/{runs[2][0].run}")] == [runs[2][0].record]
    for run, rows in runs:
        assert farm.Store(storage.root, runs=[run.run]).sql(QUERY).rows() == rows
    together = farm.Store(storage.root, runs=[run.run for run, _ in runs])
    assert together.sql("SELECT count(DISTINCT prompt_id) FROM prompts").item() == 9
    assert together.verify().is_empty()


@pytest.mark.parametrize(
    "change", [{"texts": "abd"}, {"texts": "abcc"}, {"direction": (2.0, 1.0)}, {"settings": "[]"}]
)
def test_any_difference_gives_a_run_its_own_tables(storage, change):
    stored(storage)
    run, rows = stored(storage, **change)
    assert (run.same_as, farm.Store(storage.root).sql(QUERY).rows()) == (None, rows)


def test_pruning_spares_the_run_whose_files_are_shared_until_none_needs_them(storage):
    store, runs = farm.Store(storage.root), [stored(storage) for _ in range(3)]
    assert store.prune(lambda _: True, superseded=True).superseded[0].run == runs[1][0].run
    assert store.sql(QUERY).rows() == runs[2][1]
    last, _ = stored(storage, "x")
    store.prune(lambda _: True, superseded=True)
    assert {entry.name.split("/")[1] for entry in storage.walk("runs")} == {last.run}


def test_losing_the_shared_files_is_an_error_that_a_new_run_mends(storage):
    (first, _), _ = stored(storage), stored(storage)
    shutil.rmtree(storage.root / "runs" / first.run)
    with pytest.raises(farm.FarmError, match="missing or damaged"):
        farm.Store(storage.root).sql(QUERY)
    run, rows = stored(storage)
    assert (run.same_as, farm.Store(storage.root).sql(QUERY).rows()) == (None, rows)
