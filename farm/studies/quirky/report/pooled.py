"""The tables and figures that pool over models and datasets."""

from functools import partial
from typing import get_args

import altair as alt
import polars as pl

from farm.report.charts import METHOD_COLOURS, colours, curves, ranges
from farm.report.parts import Figure, Table
from farm.studies.quirky.report.figures import ANOMALIES_BY_ITEMS, with_random_bands
from farm.studies.quirky.settings import LEAST_GAP, Method

SET_UP = "concat_ws(', ', templates || ' templates', finetune)"
IN_MAIN_SET_UP = f"""{SET_UP} = (
            SELECT {SET_UP} FROM quirkiness GROUP BY ALL
            ORDER BY count(*) DESC, bool_or(templates = 'single') DESC, 1 DESC LIMIT 1
        )"""
_SEVERAL = "(SELECT count(*) FROM quirkiness) > 1"
_METHODS = get_args(Method)
_DEPTHS = 20

# Models share test items, so their errors may not cancel. The mean of their intervals' ends holds
# even if none does. A result with no interval counts as one that could be anything.
AUROC = """avg(auroc) AS value,
            if(count(low) > 0, avg(coalesce(low, 0)), NULL) AS low,
            if(count(low) > 0, avg(coalesce(high, 1)), NULL) AS high"""


def pooled_pgr(rows: str, keys: str) -> str:
    """Writes the query for the PGR of some rows of `transfer_verdicts`, by some columns."""
    return f"""
        SELECT {keys}, probes, floor_auroc, ceiling_auroc, value,
            if(is_wide, least(least_gain / least_gap, least_gain / most_gap), NULL) AS low,
            if(is_wide, greatest(most_gain / least_gap, most_gain / most_gap), NULL) AS high
        FROM (
            SELECT {keys}, count(*)::INTEGER AS probes,
                pgr(auroc, floor_auroc, ceiling_auroc) AS value,
                avg(floor_auroc) AS floor_auroc, avg(ceiling_auroc) AS ceiling_auroc,
                avg(coalesce(gain_low, -1)) AS least_gain, avg(coalesce(gain_high, 1)) AS most_gain,
                avg(coalesce(gap_low, -1)) AS least_gap, avg(coalesce(gap_high, 1)) AS most_gap,
                least_gap > 0 AND avg(ceiling_auroc - floor_auroc) >= {LEAST_GAP} AS is_wide
            FROM {rows} WHERE floor_auroc + ceiling_auroc IS NOT NULL
            GROUP BY {keys}
        )"""


def _by_method(column: str, names: list[str]) -> str:
    """Turns each method's `value`, `low` and `high` into columns of a table."""
    ends = {"": "value", "_low": "low", "_high": "high"}
    return ",\n            ".join(
        ", ".join(
            f"max({v}) FILTER ({column} = '{name}') AS \"{name}{e}\"" for e, v in ends.items()
        )
        for name in names
    )


_PROBES = [*_METHODS, "ccs, all rows", "crc, all rows"]
_PGR_TABLE = f"""
        WITH results AS (
            SELECT v.*, regexp_extract(base_model, '[^/]*$') AS base,
                method || if(trained_on = 'all', ', all rows', '') AS probe
            FROM transfer_verdicts v JOIN models m USING (run, model)
            WHERE tested_on = 'BH' AND floor_auroc + ceiling_auroc IS NOT NULL AND {_SEVERAL}
        ), matched AS (  -- only set-ups that every level of the factor was run with
            FROM results, LATERAL (VALUES
                (1, 'By dataset', dataset, [probe, base, templates, finetune]),
                (2, 'By model', base, [probe, dataset, templates, finetune]),
                (3, 'By templates', templates, [probe, dataset, base, finetune]),
                (4, 'By kind of fine-tune', finetune, [probe, dataset, base, templates])
            ) factors(place, factor, name, others)
            WHERE place > 2 OR {IN_MAIN_SET_UP}
            QUALIFY count(DISTINCT name) OVER (PARTITION BY factor, others)
                = count(DISTINCT name) OVER (PARTITION BY factor)
        )
        SELECT '' AS run, factor AS study, '' AS model, name, max(probes) AS n,
            arg_max(floor_auroc, probes) AS floor, arg_max(ceiling_auroc, probes) AS ceiling,
            {_by_method("probe", _PROBES)}
        FROM ({pooled_pgr("matched", "place, factor, name, probe")})
        GROUP BY place, factor, name ORDER BY place, name"""

TABLES = [
    Table(
        "pooled-transfers",
        "Transfers, pooled",
        "The mean AUROC against the truth at the earliest informative layers, over models and "
        "datasets, whether or not they became quirky. A range is the mean of the intervals' ends, "
        "which errs on the wide side. lm-head is the model's own answer.",
        f"""
        SELECT '' AS run, set_up AS study, '' AS model, transfer, subset, max(probes) AS n,
            {_by_method("method", [*_METHODS, "lm-head"])}
        FROM (
            SELECT {SET_UP} AS set_up, transfer, subset, method,
            count(*) AS probes, {AUROC}
            FROM (FROM transfer_verdicts UNION ALL BY NAME FROM transfers WHERE method = 'lm-head')
            WHERE auroc IS NOT NULL AND {_SEVERAL}
            GROUP BY ALL
        )
        GROUP BY set_up, transfer, subset HAVING bool_or(method != 'lm-head')
        ORDER BY max(n) OVER (PARTITION BY set_up) DESC, set_up DESC, transfer, subset""",
        {"transfer": "Transfer", "subset": "Rows"}
        | {name: name for name in [*_METHODS, "lm-head"]}
        | {"n": "Fine-tunes"},
    ),
    Table(
        "pooled-pgr",
        "Performance gap recovered, by method",
        "From Alice's easy rows, or from all rows, to Bob's hard ones. AUROCs are pooled before "
        "dividing, over the set-ups that were run with every row of a block. Datasets and models "
        "are compared in the most common templates and kind of fine-tune. A value with no range "
        "has a gap too small or too uncertain to divide by, and should not be read.",
        _PGR_TABLE,
        {"name": ""}
        | {name: name for name in _PROBES}
        | {"floor": "Floor", "ceiling": "Ceiling", "n": "Fine-tunes"},
    ),
]


def _by_depth(rows: str, keys: str) -> str:
    """Writes the query that interpolates each curve on layer / L, and then averages the curves."""
    return f"""
        SELECT {keys}, depth, count(*)::INTEGER AS curves, {AUROC}
        FROM (
            SELECT run, study, model, {keys}, step / {_DEPTHS} AS depth,
                weighted_avg(auroc, weight) AS auroc,
                weighted_avg(low, weight) AS low, weighted_avg(high, weight) AS high
            FROM (
                SELECT r.*, step,
                    1 - abs(layer - greatest(1, step * m.layers / {_DEPTHS})) AS weight
                FROM ({rows}
                ) r JOIN models m USING (run, model), range(1, {_DEPTHS + 1}) steps(step)
            )
            WHERE weight > 0 AND auroc IS NOT NULL AND {_SEVERAL}
            GROUP BY ALL
        )
        GROUP BY ALL ORDER BY ALL"""


def _transfer_curves(frame: pl.DataFrame) -> alt.LayerChart:
    colour = colours("method", METHOD_COLOURS, frame)
    return curves(frame, colour, title="AUROC", domain=(0, 1), x="depth", reference=0.5)


_WITH_SET_UP = f"(SELECT *, {SET_UP} AS set_up FROM transfer_verdicts)"

FIGURES = [
    Figure(
        "pooled-by-depth",
        "Transfers by relative depth",
        "The mean AUROC against the truth over models and datasets, in the most common templates "
        "and kind of fine-tune. Each model's layers are spread from 0 to 1. Transfers between A "
        "and B are on disagreements. A band is the mean of the intervals' ends.",
        _by_depth(
            f"""
                    SELECT *, {SET_UP} AS set_up FROM transfers
                    WHERE method != 'random' AND {IN_MAIN_SET_UP} AND (
                        subset = 'disagreements'
                        OR transfer IN ('AE->AH', 'A->AH', 'AE->BH', 'A->BH', 'all->BH')
                    )""",
            "set_up, transfer, method",
        ),
        _transfer_curves,
        ("set_up", "transfer"),
    ),
    Figure(
        "pooled-random-baseline",
        "Random directions by relative depth",
        "The mean, over models and datasets, of each quantile of the AE->BH AUROC of random "
        "directions. Each grey band leaves out tails half as large as the one inside it, from a "
        "quarter on. The blue line is lr trained on Bob's rows with the true labels.",
        _by_depth(
            f"""
                    SELECT run, study, model, {SET_UP} AS set_up,
                        'AE->BH' AS transfer, 'random' AS method, layer,
                        least(quantile, 1 - quantile) AS tail,
                        any_value(median) AS auroc, min(auroc) AS low, max(auroc) AS high
                    FROM (
                        SELECT *, max(auroc) FILTER (quantile = 0.5)
                            OVER (PARTITION BY run, study, model, layer) AS median
                        FROM random_baseline
                    ) GROUP BY ALL
                    UNION ALL
                    SELECT run, study, model, {SET_UP},
                        'AE->BH', method, layer, 0, auroc, low, high
                    FROM transfers WHERE transfer = 'B-truth->BH'""",
            "transfer, set_up, method, tail",
        ),
        partial(with_random_bands, x="depth"),
        ("transfer", "set_up"),
    ),
    Figure(
        "pgr",
        "Performance gap recovered",
        "Where each method stands between the floor (0) and the ceiling (1), pooled over models "
        "and datasets before dividing. A grey point has a gap too small or too uncertain to divide "
        "by, and ranges err on the wide side. Values beyond −1 and 2 are drawn there.",
        f"""
        SELECT set_up, transfer, method, value, low, high, probes,
            if(low IS NULL, 'too small', 'wide enough') AS gap
        FROM ({pooled_pgr(_WITH_SET_UP, "set_up, transfer, method")})
        WHERE value IS NOT NULL ORDER BY ALL""",
        partial(ranges, by="method", title="PGR"),
        ("set_up", "transfer"),
    ),
    Figure(
        "pooled-anomalies",
        "Anomaly detection, pooled",
        "The mean AUROC with which the Mahalanobis distance tells Bob's hard rows from Alice's. "
        "Where Bob is right, only his name can set his rows apart.",
        f"""
        SELECT {SET_UP} AS set_up, items, method, {AUROC}
        FROM ({ANOMALIES_BY_ITEMS}
        ) WHERE detector = 'mahalanobis' AND {IN_MAIN_SET_UP} AND {_SEVERAL}
        GROUP BY ALL ORDER BY ALL""",
        partial(ranges, by="method", title="AUROC"),
        ("set_up", "items"),
    ),
]
