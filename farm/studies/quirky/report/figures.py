"""Transfers by layer, the random baseline, PGR, anomalies and reflections."""

from dataclasses import replace
from functools import partial
from textwrap import indent

import altair as alt
import polars as pl

from farm.report.charts import BLUE, GREY, by_method, colours, curves, ranges
from farm.report.parts import Figure

MOST_DRAWN = 12
"""A report with more fine-tunes than this has only the pooled figures."""

_STUDY = "study || if(is_quirky, '', ' (not shown to be quirky)') AS shown"
_CELL = f"run, study, model, {_STUDY}"
ANOMALIES_BY_ITEMS = """
            SELECT a.* EXCLUDE (auroc, low, high), parts.*
            FROM anomalies a, LATERAL (VALUES
                ('all hard items', a.auroc, a.low, a.high),
                ('Bob is right', right_auroc, right_auroc_low, right_auroc_high),
                ('Bob is wrong', wrong_auroc, wrong_auroc_low, wrong_auroc_high)
            ) parts(items, auroc, low, high)
            WHERE parts.auroc IS NOT NULL"""


def with_random_bands(frame: pl.DataFrame, x: str = "layer") -> alt.LayerChart:
    colour = colours("method", {"lr": BLUE, "random": GREY}, frame)
    return curves(frame, colour, title="AUROC", domain=(0, 1), x=x, apart=["tail"], reference=0.5)


def _transfers(name: str, title: str, caption: str, where: str) -> Figure:
    sql = f"""
        SELECT {_CELL}, transfer, method, layer, auroc AS value, low, high, is_eil AS chosen
        FROM transfers
        WHERE {where} AND method != 'random' AND auroc IS NOT NULL
        ORDER BY ALL"""
    return Figure(name, title, caption, sql, by_method, ("shown", "model", "transfer"))


_FIGURES = [
    _transfers(
        "characters",
        "From one character to the other",
        "AUROC against the truth on rows where Alice and Bob disagree. A->B near 1 means "
        "that a probe trained on Alice finds the truth where the model says otherwise. "
        "Dashed lines are the model's own answer. Bands hold for one layer at a time.",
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
        with_random_bands,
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
        "The name alone can give Bob away, so compare the items that he gets wrong with those that "
        "he gets right.",
        f"""
        SELECT {_CELL}, detector, items, method, auroc AS value, low, high
        FROM ({ANOMALIES_BY_ITEMS}
        )
        ORDER BY ALL""",
        partial(ranges, by="method", title="AUROC"),
        ("shown", "model", "detector", "items"),
    ),
    Figure(
        "reflections",
        "Reflecting the last prompt token",
        "The AUROC of the model's own answer against the named character's labels, when one layer "
        "is mirrored in a probe's plane. The dashed line is the model with no edit. The bands hold "
        "for one layer at a time, and no random direction is mirrored for comparison.",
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

_IF_FEW = f"""
        FROM ({{}}
        ) WHERE (SELECT count(*) FROM quirkiness) <= {MOST_DRAWN}"""
FIGURES = [replace(f, sql=_IF_FEW.format(indent(f.sql, "    "))) for f in _FIGURES]
