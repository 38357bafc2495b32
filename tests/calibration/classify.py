"""Runs the classify study on made-up vectors, with no model, no cluster and no store."""

from dataclasses import asdict
from functools import cache
from types import SimpleNamespace

import numpy as np
import polars as pl
import torch

from farm.pipeline.driver import advance
from farm.requests import Extract, Extracted, Layer, Scope, Slice
from farm.store.queries import query_frame
from farm.store.schema import empty_database, table_schemas, views
from farm.studies.classify.report.findings import findings
from farm.studies.classify.settings import ClassifySettings
from farm.studies.classify.study import Classify

LAYERS = 3
MODEL = SimpleNamespace(label="m", checkpoint=SimpleNamespace(layers=LAYERS))
STORED = ("files", "probes", "metrics", "choices", "controls", "held_out", "random_directions")


def run(vectors, **keys):
    """`vectors` gives each text's vector at each layer from 0. Returns the tables and the words."""
    settings = ClassifySettings(kind="classify", name="study", **keys)
    scope, tables, probes = Scope("sweep", "run", "study"), [], []
    rounds = Classify(settings).rounds(scope, MODEL)

    def serve(request):
        if isinstance(request, Extract):
            (position,), texts = request.positions, [prompt.text for prompt in request.prompts]
            return Extracted({position.name: Slice(tuple(texts))}, np.empty(0))
        slices = {
            name: torch.tensor(np.array([vectors[key][request.layer] for key in rows.keys])).float()
            for name, rows in request.slices.items()
        }
        fits = {
            name: fit.fitter([slices["single"][list(fit.rows)]], torch.tensor(fit.labels), 0)
            for name, fit in request.fits.items()
        }
        probes.extend((name, request.layer, found) for name, found in fits.items())
        written, result = request.score(
            Layer(request.layer, slices, fits, dict.fromkeys(fits, ("single",)))
        )
        tables.append(written)
        return result

    step = advance(rounds, None)
    while isinstance(step, tuple):
        step = advance(rounds, [*map(serve, step)])
    database, columns = _database(), asdict(scope) | {"model": "m"}
    for name in STORED:
        database.execute(f"DELETE FROM stored.{name}")
        if parts := [part[name] for part in [*tables, step] if len(part.get(name, ()))]:
            known = columns.keys() & table_schemas()[name].names
            part = pl.concat(parts, how="diagonal_relaxed")
            database.register("part", part.with_columns(**{c: pl.lit(columns[c]) for c in known}))
            database.execute(f"INSERT INTO stored.{name} BY NAME FROM part")

    def sql(query):
        return query_frame(database, query)

    (found,) = findings(sql).values()
    claims = " ".join(finding.claim for finding in found)
    return SimpleNamespace(sql=sql, claims=claims, findings=found, probes=probes)


@cache
def _database():
    database = empty_database()
    for view in views():
        if view.name in (*STORED, "results"):
            database.execute(view.sql)
    return database
