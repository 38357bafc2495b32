from importlib.resources import files

import duckdb
import polars as pl
import pytest

from farm.studies.quirky.report.findings import findings

CELL = {"run": "r", "study": "s", "model": "m"}


def recovery(aurocs, floor, ceiling):
    probes = [
        {"method": f"method {n}", "auroc": each, "low": each - 0.1, "high": each + 0.04}
        for n, each in enumerate(aurocs)
    ]
    where = CELL | {"subset": "all", "floor_auroc": floor, "ceiling_auroc": ceiling}
    rows = [where | each | {"transfer": "AE->BH", "is_eil": True} for each in probes]
    rows += [
        rows[0] | {"auroc": 0.0} | other for other in ({"is_eil": False}, {"transfer": "A->A"})
    ]
    own = dict.fromkeys(["alice_auroc", "bob_auroc", "named_auroc"])
    database = duckdb.connect()
    database.execute((files("farm") / "schemas/macros.sql").read_text())
    database.register("transfers", pl.DataFrame(rows).cast({"floor_auroc": float}))
    database.register("quirkiness", pl.DataFrame([CELL | own | {"is_quirky": True, "n": 9}]))
    database.execute("CREATE VIEW anomalies AS SELECT *, '' AS detector FROM transfers")
    return findings(lambda sql: database.sql(sql).pl())["r", "s", "m"][-1].claim


@pytest.mark.parametrize(
    ("floor", "words"),
    [
        (0.5, "recover 75% (50% to 85%) of the gap"),
        (0.85, "too small to give a PGR"),
        (None, "no easy-to-hard result"),
    ],
)
def test_the_gap_recovered_pools_the_methods_at_their_earliest_layers(floor, words):
    assert words in recovery([0.7, 0.9], floor, ceiling=0.9)
