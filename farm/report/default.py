"""The chapter of the studies that have none of their own. It shows metrics, and claims nothing."""

from collections.abc import Collection
from functools import partial

from farm.report.charts import by_method
from farm.report.parts import Cell, Chapter, Figure, Table


def default_chapter(cells: Collection[Cell]) -> Chapter:
    names = sorted({f"{run}/{study}".replace("'", "''") for run, study, _ in cells})
    ours = "split = 'test' AND run || '/' || study IN ('" + "', '".join(names) + "')"
    columns = [
        "method",
        "trained_on",
        "tested_on",
        "variant",
        "position",
        "layer",
        "metric",
        "value",
    ]
    table = Table(
        "metrics",
        "Metrics",
        "Test rows, at the layers that the study chose, or at every layer if it chose none.",
        f"""
        SELECT *, low AS value_low, high AS value_high FROM metrics WHERE {ours}
        QUALIFY chosen OR layer IS NULL OR NOT bool_or(chosen) OVER (PARTITION BY run, study, model)
        ORDER BY ALL""",
        {column: column.replace("_", " ").capitalize() for column in [*columns, "n"]},
    )
    figure = Figure(
        "metrics-by-layer",
        "Metrics by layer",
        "Each metric on test rows, with a line for each method. Rings mark any chosen layers.",
        f"""
        SELECT run, study, model, metric, method, layer, value, low, high, chosen,
            concat_ws(' ', trained_on, position, '→ ' || tested_on, variant) AS data
        FROM metrics WHERE {ours} AND value IS NOT NULL ORDER BY ALL""",
        partial(by_method, title="value", reference=None, stretch=True),
        ("study", "metric", "data", "model"),
    )
    introduction = "These studies have no chapter of their own. Ranges are their intervals."
    return Chapter("Other studies", introduction, [table], [figure])
