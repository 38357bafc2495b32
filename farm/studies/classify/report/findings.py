"""The findings in plain words. A claim is made only where its interval bears it out."""

from collections.abc import Iterator

import polars as pl

from farm.report.parts import CELL, Cell, Finding, Query, Row, ranged
from farm.stats.intervals import FEWEST_GROUPS

LISTED = 6


_CELLS = """
    SELECT run, study, model, any_value(auroc) AS auroc,
        list_sort(list_distinct(flatten(list(straddling)))) AS straddling, sum(copied)::BIGINT
    FROM stored.files
    LEFT JOIN (FROM results WHERE is_best AND tested_on = trained_on) USING (run, study, model)
    GROUP BY ALL ORDER BY study, model, run"""
_HELD_OUT = """
    SELECT h.*, p.method AS stored_method, r.auroc_low AS random_low, r.auroc_high AS random_high
    FROM held_out h JOIN probes p USING (probe_id)
    LEFT JOIN random_directions r
        ON (r.run, r.study, r.model, r.position, r.layer)
        = (h.run, h.study, h.model, h.position, h.layer)
    WHERE by_column IS NULL AND NOT is_control
    ORDER BY h.trained_on, tested_on"""


def findings(query: Query) -> dict[Cell, list[Finding]]:
    held_out = dict(query(_HELD_OUT).group_by(CELL))
    by_cell: dict[Cell, list[Finding]] = {}
    for run, study, model, auroc, straddling, copied in query(_CELLS).rows():
        rows = held_out.get(cell := (run, study, model))
        by_cell[cell] = [*_leaks(straddling, copied), *(() if rows is None else _of_probes(rows))]
        if rows is None:
            by_cell[cell].append(_without_findings(auroc))
    return by_cell


def _without_findings(auroc: float | None) -> Finding:
    if auroc is None:
        return Finding("No probe could be fitted.", "The vectors are the same for every row.")
    return Finding(
        "This run is from an earlier release, whose intervals could be too narrow.",
        f"Its best probe has a test AUROC of {auroc:.2f}. Run it again to get findings.",
    )


def _leaks(columns: list[str], copied: int | None) -> Iterator[Finding]:
    if copied:
        yield Finding(
            f"These results may be too good: {copied:,} test rows have a near-copy in training.",
            "Your own groups or splits keep them apart. If they are related, give them one group.",
        )
    if columns:
        yield Finding(
            f"These results may be too good: rows with the same {' or '.join(columns)} are on both "
            "sides of a split.",
            "If such rows are related, name the column with --group and run again.",
        )


def _of_probes(rows: pl.DataFrame) -> Iterator[Finding]:
    best = rows.filter(method="best")
    for own in best.filter(pl.col("tested_on") == pl.col("trained_on")).to_dicts():
        yield _works(own)
        yield from _controls(own)
        same_probe = rows.filter(method=own["stored_method"], position=own["position"])
        for words, tested in _transfers(same_probe, best.filter("is_test_file")).items():
            yield from _transfer(words, tested.drop_nulls("auroc"))
    one_label = (pl.col("positives") == 0) | (pl.col("negatives") == 0)
    yield from map(_flagged, best.filter("is_test_file", one_label).to_dicts())


def _works(best: Row) -> Finding:
    if best["auroc_low"] is None:
        claim = (
            "There is too little data to tell whether a probe reads the label. That takes "
            f"{FEWEST_GROUPS} held-out groups of each label."
        )
    elif best["auroc_low"] > 0.5:
        claim = "A probe reads the label."
    else:
        claim = "No probe clearly reads the label."
    probe = f"{best['stored_method']} at position {best['position']} and layer {best['layer']}"
    measures = (
        f"an AUROC of {ranged(best, 'auroc')} and a balanced accuracy of "
        f"{ranged(best, 'balanced_accuracy')}, on {best['positives']:,} positive and "
        f"{best['negatives']:,} negative rows"
    )
    if best["folds"] == 1:
        return Finding(claim, f"Trained on {best['trained_on']}, {probe} has {measures}.")
    return Finding(
        claim,
        f"Cross-validated on {best['trained_on']}, the probes that {best['folds']} folds chose "
        f"have {measures}. Their layers are {', '.join(map(str, sorted(best['layers'])))}. The one "
        f"to export is {probe}.",
    )


def _controls(best: Row) -> Iterator[Finding]:
    if best["compared"] is None or best["auroc_low"] <= 0.5:
        return
    aurocs = (f"{row['control']} {row['auroc']:.2f}" for row in best["compared"])
    evidence = f"Their AUROC: {'; '.join(aurocs)}."
    if best["random_low"] is not None:
        evidence += (
            f" On the test split, 95% of single random directions at layer {best['layer']} have "
            f"{best['random_low']:.2f} to {best['random_high']:.2f}."
        )
    yield Finding(
        f"It does not clearly beat {', '.join(best['unbeaten'])}, so it may read no more than that."
        if best["unbeaten"]
        else "On its own data, it beats every control.",
        evidence,
    )


def _transfers(same_probe: pl.DataFrame, test_files: pl.DataFrame) -> dict[str, pl.DataFrame]:
    trained, tested = pl.col("trained_on"), pl.col("tested_on")
    is_file = trained.is_in(same_probe.filter(trained != tested)["tested_on"].implode())
    between = same_probe.filter(is_file, trained != tested, is_test_file=False)
    left_out = same_probe.filter(trained == "all-but-" + tested)
    return {
        "From one file to another": between,
        "From all other files to the one left out": left_out,
        "On the test files": test_files,
    }


def _transfer(words: str, rows: pl.DataFrame) -> Iterator[Finding]:
    if rows.is_empty():
        return
    # A probe of noise has an arbitrary direction, which is far from chance on many files.
    readers = rows.filter("reads_own_data")
    # Each case is another try, so they share the 5%.
    tested = readers.drop_nulls("p_value")
    clear = tested.filter(pl.col("p_value") * len(tested) < 0.05)["auroc"]
    if len(tested):
        claim = (
            f"it is clearly above chance in {(clear > 0.5).sum()} of {len(tested)} cases, and "
            f"clearly reversed in {(clear < 0.5).sum()}"
        )
    elif len(readers):
        claim = "there is too little data to tell how it does"
    else:
        claim = "nothing is claimed, as no probe clearly reads its own data"
    worst = (
        f"{row['trained_on']} → {row['tested_on']} {ranged(row, 'auroc')}"
        for row in rows.sort("auroc", maintain_order=True).head(LISTED).to_dicts()
    )
    evidence = f"The lowest AUROC: {'; '.join(worst)}."
    if len(tested) and (others := len(rows) - len(readers)):
        evidence += f" In {others} more, the probe does not clearly read its own data."
    yield Finding(f"{words}, {claim}.", evidence)


def _flagged(row: Row) -> Finding:
    label, rate = (
        ("positive", "recall") if row["positives"] else ("negative", "false_positive_rate")
    )
    rows, ends = row["positives"] + row["negatives"], (row[f"{rate}_low"], row[f"{rate}_high"])
    interval = "" if None in ends else f" ({' to '.join(map(_percent, ends))})"
    return Finding(
        f"It flags {_percent(row[rate])} of {row['tested_on']}, whose rows are all {label}.",
        f"That is {round(row[rate] * rows):,} of {rows:,} rows{interval}, at the threshold of "
        f"{row['threshold']:.2f} that was set on validation rows.",
    )


def _percent(share: float) -> str:
    """Never rounds a small rate to 0%, nor a large one to 100%."""
    return f"{share:.0%}" if 0.095 < share < 0.99 else f"{100 * share:.{2 + 4 * (share > 0.5)}g}%"
