"""What the study extracts, from its own model and from any others, as one list of rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from farm.data.prompt_format import ANSWER
from farm.prompt_table import PromptTable
from farm.prompts import Position
from farm.requests import Contrast, Extract, Extracted, Rounds, Slice, ask
from farm.stats.bootstrap import Values

SINGLES, OPENINGS, PAIRS = "singles", "openings", "pairs"
"""The wordings of a row: as it is, up to where the model would answer, and with each answer."""


class Reading(NamedTuple):
    wording: str
    position: Position


class Readings:
    def __init__(self, parts: Mapping[Reading, Sequence[Extracted]]) -> None:
        self._parts = parts

    @classmethod
    def extract(
        cls,
        wordings: Mapping[str, PromptTable],
        datasets: Mapping[str | None, Sequence[str]],
        wanted: Mapping[Reading, Iterable[int]],
    ) -> Rounds[Self]:
        """`datasets` are those that each model reads, in the order of the rows."""
        together = defaultdict(list)
        for reading, layers in wanted.items():
            together[reading.wording, tuple(layers)].append(reading)
        requests, asked = [], []
        for (wording, layers), readings in together.items():
            for model, names in datasets.items():
                prompts, positions = wordings[wording], [reading.position for reading in readings]
                if len(datasets) > 1:
                    prompts = PromptTable(prompts.frame.filter(pl.col("dataset").is_in(names)))
                contrasts = Contrast.between_sides(prompts, ANSWER) if wording == PAIRS else ()
                requests.append(Extract(prompts, positions, layers, contrasts, (), True, model))
                asked.append(readings)
        parts = defaultdict(list)
        for readings, extracted in zip(asked, (yield from ask(*requests)), strict=True):
            for reading in readings:
                parts[reading].append(extracted)
        return cls(parts)

    def vectors(self, reading: Reading) -> Slice:
        return Slice.joined([part.vectors[reading.position.name] for part in self._parts[reading]])

    def log_odds(self, reading: Reading) -> Values:
        return np.concatenate([part.log_odds for part in self._parts[reading]])

    def tokens(self, reading: Reading, row: int, scores: Values) -> list[tuple[str, float | None]]:
        """Pairs each token of a row with its score, if the position reads it."""
        for part in self._parts[reading]:
            if row < (count := len(part.vectors[reading.position.name].keys)):
                break
            row -= count
        assert part.encoding
        encoding = part.encoding(row)
        aligned = encoding.aligned(encoding.locate(reading.position), scores.tolist())
        return list(zip(encoding.pieces(), aligned, strict=True))
