"""Short names for studies and models that still tell all those of one report apart."""

from collections.abc import Collection, Mapping
from pathlib import PurePath

import polars as pl

from farm.report.parts import CELL, Cell


class Labels:
    def __init__(self, sweeps: Mapping[Cell, str]) -> None:
        """Takes the name of the sweep of each cell."""
        models = {model for _, _, model in sweeps}
        self._models = {}
        for cell, sweep in sweeps.items():
            run, study, model = cell
            namesakes = [name for other, name in sweeps.items() if other[1:] == (study, model)]
            where = run if namesakes.count(sweep) > 1 else sweep
            self._models[cell] = _short(model, models) + (
                f" ({where})" if len(namesakes) > 1 else ""
            )

    def title(self, cell: Cell) -> str:
        return f"{self._models[cell]} on {cell[1]}" if cell[0] else cell[1]

    def apply(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Replaces a frame's `run` and `model` with a `model` that tells runs apart too."""
        if "run" not in frame:
            return frame
        labels = [self._models[cell] for cell in frame.select(CELL).iter_rows()]
        return frame.with_columns(model=pl.Series(labels, dtype=pl.String)).drop("run")


def _short(model: str, models: Collection[str]) -> str:
    name = PurePath(model).name
    return name if name and sum(PurePath(other).name == name for other in models) == 1 else model
