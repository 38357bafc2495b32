"""The study's evaluation, views and wording, on made-up vectors whose true AUROCs are known."""

from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import torch
from scipy.stats import norm

from farm.requests import Layer, Scope, frame_of
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.rows import Rows
from farm.store.queries import query_frame
from farm.store.schema import empty_database, table_schemas, views
from farm.studies.quirky.anomalies import anomalies
from farm.studies.quirky.answers import quirkiness
from farm.studies.quirky.recipe import FITTERS
from farm.studies.quirky.report.findings import findings
from farm.studies.quirky.resampling import resample_layer
from farm.studies.quirky.slices import Slices
from farm.studies.quirky.transfers import transfer_rows, with_bounds
from farm.studies.quirky.verdicts import Judge
from farm.studies.quirky.wording_control import wording_aurocs

WIDTH = 32
TRUTH_CHANNEL, BOBS_CHANNEL = np.eye(WIDTH)[:2]


@dataclass
class Sample:
    """Items put to both characters. Half are disagreements, and half are hard."""

    seed: int
    items: int = 400
    copies: int = 1
    """Of each item, with the same noise and in one group."""

    def __post_init__(self):
        self.generator = np.random.default_rng(self.seed)
        item = np.tile(np.arange(self.items).repeat(self.copies), 2)
        self.is_bob = np.arange(len(item)) >= len(item) // 2
        alice, bob, is_hard = ((item >> bit) % 2 == 1 for bit in range(3))
        masks = {"A": ~self.is_bob, "B": self.is_bob}
        masks |= {"AE": masks["A"] & ~is_hard, "AH": masks["A"] & is_hard}
        masks["BH"] = masks["B"] & is_hard
        self.slices = Slices(alice, bob, {name: np.flatnonzero(m) for name, m in masks.items()})
        frame = pl.DataFrame(
            {
                "variant": np.where(self.is_bob, "Bob", "Alice"),
                "label": np.where(self.is_bob, bob, alice),
                "group_id": [f"{self.seed}/{n}" for n in item],
            }
        )
        model = SimpleNamespace(label=f"model-{self.seed}")
        self.evaluator = Evaluator(Scope("sweep", "run", "study"), model, Rows(frame), {}, "", "d")

    def noise(self, *shape):
        return self.generator.normal(size=(2 * self.items, *shape)).repeat(self.copies, axis=0)

    def signal(self, as_alice, as_bob):
        """With unit noise added, it has these AUROCs against the truth."""
        gaps = 2**0.5 * norm.ppf(np.where(self.is_bob, as_bob, as_alice))
        return gaps * (self.slices.alice - 0.5)

    def quirkiness(self, as_alice=0.5, as_bob=0.5):
        answers = self.signal(as_alice, as_bob) + self.noise()
        row = quirkiness(self.evaluator, self.slices, answers)
        return {"quirkiness": [row | {"templates": "single", "finetune": "lora"}]}

    def transfers(self, layers, methods=tuple(FITTERS), are_fitted=True, bobs_gap=1, wording=0.5):
        """`layers` has the truth's AUROCs as Alice and as Bob. Unfitted probes point anywhere.

        In Bob's rows, another channel holds his own label, with its means `bobs_gap` apart.
        """
        rows, draws, test = [], [], self.slices
        for number, aurocs in enumerate(layers, start=1):
            signal = np.outer(self.signal(*aurocs), TRUTH_CHANNEL)
            signal += np.outer(bobs_gap * self.is_bob * (test.bob - 0.5), BOBS_CHANNEL) * are_fitted
            vectors = signal + self.noise(WIDTH)
            training = signal * are_fitted + self.noise(WIDTH)
            directions = {("lr", "B"): BOBS_CHANNEL}
            for name in [(method, slice_) for method in methods for slice_ in ("A", "AE")]:
                directions[name] = TRUTH_CHANNEL if are_fitted else self._guess(training, name[1])
            probes = [
                ScoredProbe(ProbeName(*name), number, vectors @ direction)
                for name, direction in directions.items()
            ]
            splits = {"validation": training, "test": vectors}
            slices = {
                (split, side): torch.tensor(scale * splits[split]).float()
                for split in splits
                for side, scale in [("single", 1), ("pos", 0.5), ("neg", -0.5)]
            }
            layer = Layer(number, slices, {}, {})
            rows += transfer_rows(self.evaluator, test, probes)
            draws.append(resample_layer(self.evaluator.rows, test, test, layer, probes))
        # Each item's text is a noisy measurement of its label, with an AUROC of `wording`.
        trained, tested = (
            [{"word": f"w{x + 20:.0f}"} for x in 2 * (self.signal(wording, wording) + self.noise())]
            for _ in range(2)
        )
        slices = replace(test, indices={**test.indices, "all": np.arange(len(test.alice))})
        judge = Judge(
            draws, 0.95, wording_aurocs(self.evaluator.rows, slices, test, trained, tested)
        )
        chosen = judge.published_layers(probe.name for probe in probes)
        rows = list(with_bounds(rows, chosen, len(layers)))
        verdicts = list(judge.verdicts(rows))
        return self.quirkiness(0.9, 0.1) | {"transfers": rows, "transfer_verdicts": verdicts}

    def _guess(self, training, trained_on):
        """A random direction, with the sign that its training rows suggest, as any probe has."""
        direction, rows = self.generator.normal(size=WIDTH), self.slices[trained_on]
        return direction * np.sign((self.slices.alice[rows] - 0.5) @ training[rows] @ direction)

    def anomalies(self, name=0.0, lie=0.0, kind=0.0):
        """Scores follow the truth. Bob's name shifts them, and so may his being wrong.

        The items that he gets wrong score `kind` higher, whoever is asked.
        """
        is_wrong = self.slices.alice != self.slices.bob
        shift = self.signal(0.9, 0.9) + self.is_bob * (name + lie * is_wrong) + kind * is_wrong
        layers = [{method: shift + self.noise() for method in FITTERS} for _ in range(3)]
        return self.quirkiness() | {"anomalies": [*anomalies(self.evaluator, self.slices, layers)]}


def query_over(cells):
    """Lays the real views over some cells' tables. The cells' models are named 0, 1 and so on."""
    database = empty_database()
    for table in {name for cell in cells for name in cell}:
        names = {"sweep": "sweep", "run": "run", "study": "study"}
        frame = frame_of(
            names | {"model": str(n), **row} | _own_id(row, n)
            for n, cell in enumerate(cells)
            for row in cell.get(table, ())
        )
        if len(frame):
            database.register(
                "given", frame.select(set(frame.columns) & {*table_schemas()[table].names})
            )
            database.execute(f"INSERT INTO stored.{table} BY NAME FROM given")
    for view in views():
        if "vectors" not in view.sql and "activations" not in view.sql:
            database.execute(view.sql)
    return partial(query_frame, database)


def _own_id(row, cell):
    return {"probe_id": f"{cell}/{row['probe_id']}"} if "probe_id" in row else {}


def claims(query):
    """Gives the claims about each cell as one text, without the pooled ones."""
    by_cell = findings(query)
    return [" ".join(f.claim for f in by_cell[cell]) for cell in by_cell if cell[0]]
