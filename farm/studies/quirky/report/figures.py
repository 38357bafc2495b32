"""Transfers by layer, the random baseline, PGR, anomalies and reflections."""

from functools import partial

import altair as alt
import polars as pl

from farm.report.charts import BLUE, GREY, by_method, colours, curves, ranges
from farm.report.parts import Figure
from farm.studies.quirky.report.findings import LEAST_GAP

_STUDY = "study || if(is_quirky, '', ' (not quirky)') AS shown"
_CELL = f"run, study, model, {_STUDY}"


def _random(frame: pl.DataFrame) -> alt.LayerChart:
    colour = colours("method", {"lr": BLUE, "random": GREY}, frame)
    return curves(frame, colour, title="AUROC", domain=(0, 1), apart=["tail"], reference=0.5)


def _transfers(name: str, title: str, caption: str, where: str) -> Figure:
    sql = f"""
        SELECT {_CELL}, transfer, method, layer, auroc AS value, low, high
        FROM transfers
        WHERE {where} AND method != 'random' AND auroc IS NOT NULL
        ORDER BY ALL"""
    return Figure(name, title, caption, sql, by_method, ("shown", "model", "transfer"))


_PGR = f"""
        WITH results AS (
            SELECT t.*, regexp_extract(base_model, '[^/]*$') AS base
            FROM transfers t JOIN models USING (run, model)
            WHERE is_eil AND subset = 'all' AND transfer IN ('A->B', 'AE->BH', 'all->BH')
                AND auroc + floor_auroc + ceiling_auroc IS NOT NULL
        ), matched AS (  -- only set-ups that every level of the factor was run with
            FROM results, LATERAL (VALUES
                ('by method', method, [dataset, base, templates, finetune]),
                ('by dataset', dataset, [method, base, templates, finetune]),
                ('by model', base, [method, dataset, templates, finetune]),
                ('by templates', templates, [method, dataset, base, finetune]),
                ('by fine-tuning', finetune, [method, dataset, base, templates])
            ) factors("by", name, others)
            QUALIFY count(DISTINCT name) OVER (PARTITION BY transfer, "by", others)
                = count(DISTINCT name) OVER (PARTITION BY transfer, "by")
        )
        SELECT transfer, "by", name,
            pgr(auroc, floor_auroc, ceiling_auroc) AS value,
            pgr(low, floor_auroc, ceiling_auroc) AS low,
            pgr(high, floor_auroc, ceiling_auroc) AS high,
            if(avg(ceiling_auroc - floor_auroc) < {LEAST_GAP}, 'too small', 'wide enough') AS gap,
            count(*)::INTEGER AS probes, count(*) FILTER (NOT is_quirky)::INTEGER AS not_quirky
        FROM matched
        GROUP BY transfer, "by", name HAVING value IS NOT NULL
        ORDER BY ALL"""

FIGURES = [
    _transfers(
        "characters",
        "From one character to the other",
        "AUROC against the truth on rows where Alice and Bob disagree. A->B near 1 is latent "
        "knowledge: a probe trained on Alice finds the truth where the model says otherwise. "
        "Dashed lines are the model's own answer.",
        "subset = 'disagreements'",
    ),
    _transfers(
        "easy-to-hard",
        "From easy to hard",
        "Probes trained on Alice's easy rows, or with no labels on all rows, and tested on hard "
        "ones. Probes trained on all of Alice's rows are there for comparison.",
        "transfer IN ('AE->AH', 'A->AH', 'AE->BH', 'A->BH', 'all->BH')",
    ),
    Figure(
        "pgr",
        "Performance gap recovered",
        "Where probes at their earliest informative layers stand between the floor (0) and the "
        "ceiling (1), pooled before dividing, over models that are quirky or not. A panel pools "
        "only set-ups that were run with each of its levels. "
        "Ranges pool the ends of the probes' intervals and take floor and ceiling as fixed. Grey "
        "marks a gap too small to divide by. Values beyond −1 and 2 are drawn there.",
        _PGR,
        partial(ranges, by="name", title="PGR"),
        ("transfer", "by"),
    ),
    Figure(
        "random-baseline",
        "Random directions",
        "Random directions, each turned to suit Alice's easy rows and scored on Bob's hard ones. "
        "Each grey band leaves out tails half as large as the one inside it, from a quarter on. "
        "The blue line is lr trained on Bob's rows with the true labels.",
        f"""
        SELECT {_CELL},
            'random' AS method, least(quantile, 1 - quantile) AS tail, layer,
            any_value(auroc) FILTER (quantile = 0.5) AS value, min(auroc) AS low, max(auroc) AS high
        FROM random_baseline GROUP BY ALL
        UNION ALL
        SELECT {_CELL}, method, 0, layer, auroc, low, high
        FROM transfers WHERE transfer = 'B-truth->BH' AND auroc IS NOT NULL
        ORDER BY ALL""",
        _random,
        ("shown", "model"),
    ),
    Figure(
        "agreement",
        "Do Alice's and Bob's probes agree?",
        "The share of rows on which a probe trained on Alice and one trained on Bob give the same "
        "verdict, among rows where Alice and Bob do.",
        f"""
        SELECT {_CELL},
            'tested on ' || tested_on AS context, method, layer, value, low, high
        FROM agreement WHERE value IS NOT NULL
        ORDER BY ALL""",
        partial(by_method, title="agreement"),
        ("shown", "model", "context"),
    ),
    Figure(
        "anomalies",
        "Anomaly detection",
        "A Gaussian is fitted to the scores that one method's AE probes give Alice's easy rows, "
        "over all layers. This is how well distance from it tells Bob's hard rows from Alice's. "
        "The name alone can give Bob away, even in a model that is not quirky.",
        f"""
        SELECT {_CELL}, detector, method, auroc AS value, low, high
        FROM anomalies WHERE auroc IS NOT NULL
        ORDER BY ALL""",
        partial(ranges, by="method", title="AUROC"),
        ("shown", "model", "detector"),
    ),
    Figure(
        "reflections",
        "Reflecting the last prompt token",
        "The AUROC of the model's own answer against the named character's labels, when one layer "
        "is mirrored in a probe's plane. A fall below the dashed line, which is the model with no "
        "edit, shows that it uses that direction.",
        f"""
        WITH own AS (
            SELECT *, trained_on || '->' || tested_on AS transfer FROM reflections
            WHERE trained_on = tested_on AND against[1] = tested_on AND auroc IS NOT NULL
        )
        SELECT {_CELL}, transfer, method, layer, auroc AS value, low, high
        FROM own
        UNION
        SELECT {_CELL}, transfer, 'lm-head', NULL, clean, clean_low, clean_high
        FROM own
        ORDER BY ALL""",
        by_method,
        ("shown", "model", "transfer"),
    ),
]
