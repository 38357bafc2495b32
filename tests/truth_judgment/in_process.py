"""Serves the study's rounds in this process, on vectors that a test supplies."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import polars as pl
import torch

from farm.pipeline.driver import advance
from farm.requests import Extract, Extracted, Layer, Scope, Slice
from farm.store.schema import empty_database, views
from farm.studies.truth_judgment.report.findings import findings
from farm.studies.truth_judgment.settings import TruthJudgmentSettings

SCOPE = Scope("sweep", "run", "study")
VIEWS = "probes metrics edits coherence interventions intervention_tests source_layers"
VIEWS += " main_table verdicts stability"


def model(label="model", depth=1):
    return SimpleNamespace(label=label, checkpoint=SimpleNamespace(layers=depth))


class Results:
    """Tables in a database with the real views."""

    def __init__(self):
        self._tables = defaultdict(list)

    def add(self, tables, label="model"):
        columns = {name: pl.lit(value) for name, value in (vars(SCOPE) | {"model": label}).items()}
        for name, frame in tables.items():
            if len(frame):
                self._tables[name].append(frame.with_columns(**columns))

    def query(self):
        database = empty_database()
        for name, frames in self._tables.items():
            rows = pl.concat(frames, how="diagonal_relaxed")
            declared = database.sql(f"FROM stored.{name}").columns
            database.register("given", rows if "model" in declared else rows.drop("model"))
            database.execute(f"INSERT INTO stored.{name} BY NAME FROM given")
        for view in views():
            if view.name in VIEWS.split():
                database.execute(view.sql)
        return lambda sql: database.sql(sql).pl()


def claims(query):
    """Gives each model's claims as one text."""
    return [" ".join(finding.claim for finding in cell) for cell in findings(query).values()]


def run(vectors_of, depth, **keys):
    """`vectors_of` takes an extraction, and gives an array by prompt, layer from 1, and channel."""
    given = {"kind": "truth-judgment", "dataset": "geography", "stability": False} | keys
    study, subject = TruthJudgmentSettings(**given).build(), model(depth=depth)
    results, stored = Results(), []

    def extract(request):
        first = len(stored)
        stored.extend(vectors_of(request))
        edits = {SCOPE.edit_id(subject, edit): list(edit.layers) for edit in set(request.edits)}
        results.add({"edits": pl.DataFrame({"edit_id": [*edits], "layers": [*edits.values()]})})
        gaps = np.random.default_rng(0).normal(size=len(request.contrasts))
        return Extracted({"last": Slice(tuple(range(first, len(stored))))}, gaps)

    def probe(request):
        slices = {
            name: torch.tensor(np.stack([stored[key][request.layer - 1] for key in rows.keys]))
            for name, rows in request.slices.items()
        }
        fits = {}
        for name, fit in request.fits.items():
            sides = [slices[side][list(fit.rows or range(len(fit.labels)))] for side in fit.sides]
            fits[name] = fit.fitter(sides, torch.tensor(fit.labels), 0)
        tables, summary = request.score(Layer(request.layer, slices, fits, {}))
        results.add(tables)
        return summary

    rounds = study.rounds(SCOPE, subject)
    step = advance(rounds, None)
    while isinstance(step, Sequence):
        step = advance(rounds, [(extract if isinstance(r, Extract) else probe)(r) for r in step])
    results.add(step)
    return results.query()
