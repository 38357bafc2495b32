"""The findings in plain words. A claim is made only where its interval bears it out."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from farm.report.parts import CELL, Cell, Finding, Query, ranged

LISTED = 6

_RESULTS = """
    FROM results WHERE auroc IS NOT NULL
    ORDER BY study, model, run, method, position, trained_on, tested_on"""


def findings(query: Query) -> dict[Cell, list[Finding]]:
    unfitted = Finding("No probe could be fitted.", "The vectors are the same for every row.")
    cells = query("SELECT DISTINCT run, study, model FROM stored.files ORDER BY 2, 3, 1").rows()
    by_cell = {cell: [unfitted] for cell in cells}
    margins = query("FROM controls WHERE tested_on = trained_on ORDER BY control")
    for cell, rows in query(_RESULTS).group_by(CELL, maintain_order=True):
        own = rows.filter(pl.col("tested_on") == pl.col("trained_on"))
        for best in own.filter("is_best").to_dicts():
            controls = margins.filter(probe_id=best["probe_id"])
            same_probe = rows.filter(method=best["method"], position=best["position"])
            by_cell[cell] = [_works(best), *_controls(best, controls), *_transfer(best, same_probe)]
    return by_cell


def _works(best: Mapping[str, Any]) -> Finding:
    return Finding(
        f"A probe reads the label, best at layer {best['layer']}."
        if best["auroc_low"] > 0.5
        else "No probe clearly reads the label.",
        f"Trained on {best['trained_on']}, {best['method']} at position {best['position']} has an "
        f"AUROC of {ranged(best, 'auroc')} and an accuracy of {ranged(best, 'accuracy')} on "
        f"{best['n']:,} rows.",
    )


def _controls(best: Mapping[str, Any], controls: pl.DataFrame) -> Iterator[Finding]:
    if (unbeaten := best["unbeaten"]) is not None:
        aurocs = (f"{row['control']} {row['control_auroc']:.2f}" for row in controls.to_dicts())
        yield Finding(
            f"It does not clearly beat {', '.join(unbeaten)}, so it may read no more than that."
            if unbeaten
            else "It beats every control.",
            f"Their AUROC: {'; '.join(aurocs)}.",
        )


def _transfer(best: Mapping[str, Any], same_probe: pl.DataFrame) -> Iterator[Finding]:
    trained, tested = pl.col("trained_on"), pl.col("tested_on")
    is_file = trained.is_in(same_probe.filter(trained != tested)["tested_on"].implode())
    sets = {
        "From one file to another": same_probe.filter(
            is_file, trained != tested, is_test_file=False
        ),
        "From all other files to the one left out": same_probe.filter(
            trained == "all-but-" + tested
        ),
        "On the test files": same_probe.filter(trained_on=best["trained_on"], is_test_file=True),
    }
    for words, rows in sets.items():
        if not rows.is_empty():
            holds, inverts = (rows["auroc_low"] > 0.5).sum(), (rows["auroc_high"] < 0.5).sum()
            worst = (
                f"{row['trained_on']} → {row['tested_on']} {ranged(row, 'auroc')}"
                for row in rows.sort("auroc", maintain_order=True).head(LISTED).to_dicts()
            )
            yield Finding(
                f"{words}, it stays above chance in {holds} of {len(rows)} cases, and is reversed "
                f"in {inverts}.",
                f"The lowest AUROC: {'; '.join(worst)}.",
            )
