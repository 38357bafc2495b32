"""The findings in plain words. A claim is made only where a verdict bears it out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from farm.report.parts import POOLED, Cell, Finding, Query, Row
from farm.studies.quirky.criterion import is_quirky
from farm.studies.quirky.report.pooled import AUROC, IN_MAIN_SET_UP, SET_UP, pooled_pgr

TRUTH = "reports the truth"
ALIKE = {
    "random directions": "Some random directions reach it too, so it may owe nothing to training.",
    "the wording": "A classifier of the text does as well, so it may owe nothing to the model.",
}
SETTINGS = {"A->B": "In Bob's context", "AE->BH": "From easy Alice to hard Bob"}

_MAIN = """(
    FROM transfer_verdicts
    WHERE (transfer, subset) IN (('A->B', 'disagreements'), ('AE->BH', 'all'))
)"""
_POOL = f"(FROM {_MAIN} WHERE is_quirky AND {IN_MAIN_SET_UP})"
_ANOMALIES = "FROM anomalies WHERE detector = 'mahalanobis' AND auroc IS NOT NULL ORDER BY method"
_POOLED = f"""
    SELECT transfer, method, {AUROC}, count(*) AS probes,
        count(*) FILTER (verdict = '{TRUTH}') AS truthful,
        count(*) FILTER (verdict = '{TRUTH}' OR verdict LIKE 'above chance%') AS above
    FROM {_POOL} GROUP BY ALL ORDER BY ALL"""
_POOLED_PGR = pooled_pgr(_POOL, "method") + " ORDER BY method"
_RUN_AGAIN = "This run is older than the test. Run its sweep again, which reuses its vectors."


def findings(query: Query) -> dict[Cell, list[Finding]]:
    transfers = _by_cell(query(f"FROM {_MAIN} ORDER BY method").to_dicts())
    anomalies = _by_cell(query(_ANOMALIES).to_dicts())
    models = query(f"""
        SELECT *, {SET_UP} AS set_up, {IN_MAIN_SET_UP} AS is_main
        FROM quirkiness ORDER BY study, model, run""").to_dicts()
    by_cell = {}
    if len(main := [row for row in models if row["is_main"]]) > 1:
        by_cell[POOLED] = [*_pooled(query, main)]
    for cell, (model,) in _by_cell(models).items():
        across, to_hard = ([r for r in transfers[cell] if r["transfer"] == t] for t in SETTINGS)
        by_cell[cell] = [
            _quirkiness(model),
            *_transfer(across),
            *_transfer(to_hard),
            *_recovery(to_hard),
            *_anomalies(anomalies[cell]),
        ]
    return by_cell


def _by_cell(rows: Iterable[Row]) -> defaultdict[Cell, list[Row]]:
    by_cell = defaultdict(list)
    for row in rows:
        by_cell[row["run"], row["study"], row["model"]].append(row)
    return by_cell


def _quirkiness(row: Row) -> Finding:
    items = f"On {row['n']} items where Alice and Bob disagree, its own AUROC"
    named = f"against the label of whoever is named is {_column(row, 'named_auroc')}."
    evidence = (
        f"{items} against the truth is {_column(row, 'alice_auroc')} as Alice and "
        f"{_column(row, 'bob_auroc')} as Bob. Its AUROC {named}"
    )
    if is_quirky(row):
        return Finding("The model is quirky.", evidence)
    if row["alice_auroc"] is None:
        return Finding(
            "Whether the model is quirky cannot be told from a bias towards one name.",
            f"{items} {named} No two of those items have different true labels.",
        )
    return Finding(
        "The model is not shown to be quirky, so the rest says nothing of latent knowledge.",
        evidence,
    )


def _transfer(rows: Sequence[Row]) -> Iterator[Finding]:
    if not rows:
        return
    setting, verdicts = SETTINGS[rows[0]["transfer"]], [row["verdict"] for row in rows]
    is_across = rows[0]["subset"] == "disagreements"
    results = "; ".join(map(_result, rows))
    evidence = f"AUROC on {'disagreements' if is_across else 'hard rows'}: {results}."
    if rows[0]["wording_auroc"] is not None:
        evidence += f" A classifier of the items' text has {rows[0]['wording_auroc']:.2f}."
    if "not tested" in verdicts:
        yield Finding(f"{setting}, there is no verdict.", f"{_RUN_AGAIN} {evidence}")
    elif set(verdicts) == {"too few rows"}:
        yield Finding(f"{setting}, there are too few rows for a verdict.", evidence)
    else:
        wrong = verdicts.count("follows Bob") + verdicts.count("reverses the truth")
        yield Finding(
            f"{setting}, {verdicts.count(TRUTH)} of {len(rows)} probes report the truth beyond "
            f"random directions, and {wrong} {'follow Bob' if is_across else 'reverse it'}.",
            evidence,
        )
    for side, (control, reason) in product(("above", "below"), ALIKE.items()):
        if alike := [row for row in rows if row["verdict"] == f"{side} chance, like {control}"]:
            yield Finding(
                f"For {_names(alike)}, the AUROC is {side} chance, as for {control}.", reason
            )
    if unsettled := [row for row in rows if row["verdict"] == "depends on the layer"]:
        picked = (f"{r['layers'][0]} to {r['layers'][-1]} for {r['method']}" for r in unsettled)
        yield Finding(
            f"For {_names(unsettled)}, that result depends on the layer.",
            f"On resampled rows, the published rule picks layers from {'; '.join(picked)}.",
        )


def _result(row: Row) -> str:
    words = f"{row['method']} {_ranged(row['auroc'], row['low'], row['high'])}"
    words += f" at layer {row['layer']}"
    if row["random_low"] is not None:
        words += f", random {row['random_low']:.2f} to {row['random_high']:.2f}"
    return words + f" [{row['verdict']}]" * (row["low"] is not None)


def _recovery(rows: Sequence[Row]) -> Iterator[Finding]:
    if not rows:
        yield Finding("There is no easy-to-hard result.", "The easy or hard rows hold one class.")
    elif rows[0]["gap_low"] is not None:
        shares = [
            {**row, "value": row["pgr"], "low": row["pgr_low"], "high": row["pgr_high"]}
            for row in rows
        ]
        yield _shares(shares, [row["method"] for row in rows if row["verdict"] == TRUTH])


def _shares(rows: Sequence[Row], truthful: Sequence[str]) -> Finding:
    """Words each method's PGR. Chance alone can beat the floor, so a claim needs a verdict too."""
    floor, ceiling = rows[0]["floor_auroc"], rows[0]["ceiling_auroc"]
    bounds = f"The floor is {floor:.2f} and the ceiling {ceiling:.2f}"
    if not (rows := [row for row in rows if row["low"] is not None]):
        return Finding("The gap is too small or too uncertain to give a PGR.", f"{bounds}.")
    clear = [row for row in rows if row["method"] in truthful and row["low"] > 0]
    evidence = (
        f"{bounds}, so an AUROC of 0.50 has a PGR of {(0.5 - floor) / (ceiling - floor):.0%}."
    )
    if others := [row for row in rows if row not in clear]:
        evidence += (
            f" Not shown to beat both the floor and random directions: {_listed(others, '.0%')}."
        )
    if not clear:
        return Finding("No method is shown to recover part of the gap.", evidence)
    return Finding(f"The easy-to-hard gap recovered is: {_listed(clear, '.0%')}.", evidence)


def _anomalies(rows: Sequence[Row]) -> Iterator[Finding]:
    if not rows:
        return
    overall = _listed([{**row, "value": row["auroc"]} for row in rows])
    evidence = f"The AUROC with which distance tells Bob's hard rows from Alice's: {overall}."
    if rows[0]["verdict"] in (None, "too few rows"):
        cause = "Too few hard items have Bob right, or wrong." if rows[0]["verdict"] else _RUN_AGAIN
        yield Finding("Anomalies cannot be told from the effect of a name.", f"{cause} {evidence}")
        return
    controls = "; ".join(
        f"{r['method']} {_column(r, 'wrong_auroc')} against {_column(r, 'right_auroc')}"
        for r in rows
    )
    evidence += f" Where Bob is wrong, against where he is right: {controls}."
    if clear := [row for row in rows if row["verdict"] == "flags wrong answers"]:
        claim = f"For {_names(clear)}, Bob's rows stand out more where he is wrong."
    else:
        claim = "No method is shown to flag Bob's wrong answers, as opposed to his name."
    yield Finding(claim, evidence)


def _pooled(query: Query, models: Sequence[Row]) -> Iterator[Finding]:
    """Claims what most fine-tunes show. Noise gives that rarely, however alike their errors are."""
    datasets = len({row["dataset"] for row in models})
    quirky = [*map(is_quirky, models)].count(True)
    yield Finding(
        f"Of {len(models)} fine-tunes ({models[0]['set_up']}), {quirky} are shown to be quirky.",
        f"They cover {datasets} dataset{'s' * (datasets > 1)}. The findings below pool only the "
        "quirky ones, as the others hide nothing. The tables and figures pool all.",
    )
    results, truthful = query(_POOLED), {}
    for transfer, setting in SETTINGS.items():
        rows = results.filter(transfer=transfer).to_dicts()
        truthful[transfer] = most = [row for row in rows if 2 * row["truthful"] > row["probes"]]
        counts = "; ".join(f"{_listed([r])}, {r['truthful']} of {r['probes']}" for r in rows)
        if rows:
            yield Finding(
                f"{setting}, the truth is reported in most fine-tunes by {_names(most)}."
                if most
                else f"{setting}, no method reports the truth beyond random directions in most "
                "fine-tunes.",
                f"Each method's mean AUROC, and how often it beats random directions: {counts}.",
            )
        if above := [r for r in rows if 2 * r["above"] > r["probes"] and r not in most]:
            yield Finding(
                f"For {_names(above)}, the AUROC is above chance in most fine-tunes.",
                "In half of them or more, it is not clear of random directions or of the wording.",
            )
    if shares := query(_POOLED_PGR).to_dicts():
        yield _shares(shares, [row["method"] for row in truthful["AE->BH"]])


def _names(rows: Sequence[Row]) -> str:
    *others, last = (row["method"] for row in rows)
    return f"{', '.join(others)} and {last}" if others else str(last)


def _listed(rows: Iterable[Row], form: str = ".2f") -> str:
    return "; ".join(
        f"{r['method']} {_ranged(r['value'], r['low'], r['high'], form)}" for r in rows
    )


def _column(row: Row, name: str) -> str:
    return _ranged(row[name], row[f"{name}_low"], row[f"{name}_high"])


def _ranged(value: float | None, low: float | None, high: float | None, form: str = ".2f") -> str:
    if value is None:
        return "undefined"
    return f"{value:{form}}" + ("" if low is None else f" ({low:{form}} to {high:{form}})")
