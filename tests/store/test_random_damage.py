"""One seeded change or deletion anywhere in a store gives the right answer, or an error."""

import random
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import farm
from farm.api.report import render_report
from farm.report import document
from farm.store.queries import query_frame
from farm.store.schema import views
from tests.helpers import contents
from tests.store.damage import flip, sealed_store, unsealed_store

SINCE_FORMAT_1 = {"held_out", "random_directions", "source_layers", "intervention_tests"}
SINCE_FORMAT_1 |= {"fit_inputs", "by_length", "token_errors"}
SEEDS = [pytest.param(n, marks=[pytest.mark.slowest] * (n >= 6)) for n in range(200)]


@pytest.fixture(scope="module", autouse=True)
def _draw_each_figure_once():
    """Altair is slow, and numbers its charts afresh each time. Other rows are drawn anew."""
    drawn, lay_out = {}, document.lay_out

    def remembered(figure, frame):
        key = figure.sql, *sorted(map(repr, frame.rows()))
        if key not in drawn:
            drawn[key] = lay_out(figure, frame)
        return drawn[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "lay_out", remembered)
        yield


def read_every_way(path):
    """Returns what each way of reading the store gives, or its error."""

    def attempt(read):
        try:
            return read()
        except farm.FarmError as error:
            return error

    def rows(connection, view):
        return sorted(map(repr, query_frame(connection, f"FROM {view}").rows()))

    def exported():
        with tempfile.TemporaryDirectory() as out:
            files = contents(farm.export(store, Path(out, "probe")))
            return {file.name: data for file, data in files.items()}

    def activations(study):
        vectors, frame = store.activations(layer=2, study=study)
        return vectors.tolist(), frame.rows()

    if isinstance(store := attempt(lambda: farm.Store(path)), farm.FarmError):
        return {"report": store}
    with store.connect() as connection:
        results = {view.name: attempt(partial(rows, connection, view.name)) for view in views()}
    return results | {
        "count": attempt(lambda: store.sql("SELECT count(*) FROM activations").item()),
        "report": attempt(lambda: render_report(store)),
        "export": attempt(exported),
        "vectors": attempt(lambda: activations("classify-cities")),
    }


@pytest.fixture(scope="module")
def intact_store(tmp_path_factory):
    path = sealed_store(tmp_path_factory.mktemp("random") / "store")
    expected = read_every_way(path)
    assert [name for name, result in expected.items() if isinstance(result, Exception)] == []
    assert {name for name, result in expected.items() if not result} == SINCE_FORMAT_1
    return path, expected


@pytest.mark.parametrize("seed", SEEDS)
def test_the_right_answer_or_an_error_that_names_the_file(intact_store, seed):
    (path, expected), generator = intact_store, random.Random(seed)
    files = contents(path)
    victim = generator.choice(sorted(files))
    try:
        if seed % 4:
            flip(victim, generator.randrange(len(files[victim])), generator.randrange(1, 256))
        else:
            victim.unlink()
        results = read_every_way(path)
        if victim.suffix == ".parquet" and "runs" in victim.relative_to(path).parts:
            assert [path / name for name in farm.Store(path).verify()["file"]] == [victim]
    finally:
        victim.write_bytes(files[victim])
    errors = {
        name: str(result) for name, result in results.items() if isinstance(result, Exception)
    }
    assert [
        name for name in results.keys() - errors.keys() if results[name] != expected[name]
    ] == []
    named = str(path if victim.name == "farm.json" else victim)
    assert [error for error in errors.values() if named not in error] == []


def test_an_export_does_not_depend_on_the_order_of_stored_rows(tmp_path):
    path, cards = unsealed_store(tmp_path / "store"), set()
    for seed in range(6):
        for file in path.glob("runs/*/scores/*.parquet"):
            table = pq.read_table(file)
            pq.write_table(table.take(np.random.default_rng(seed).permutation(len(table))), file)
        cards.add((farm.export(farm.Store(path), tmp_path / str(seed)) / "probe.json").read_text())
    assert len(cards) == 1
