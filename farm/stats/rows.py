"""The rows that a study fits and scores, and their resamples."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from jaxtyping import Int

from farm.probes.probe import Fitter
from farm.prompt_table import columns_of
from farm.prompts import Prompt, Split
from farm.requests import Fit
from farm.stats.bootstrap import Bootstrap, Mask

Indices = Int[np.ndarray, " row"]

COLUMNS = ("dataset", "example_id", "variant", "split", "label", "group_id")


class Subset(NamedTuple):
    """Rows that a probe is measured on, with the columns that name them in `metrics`."""

    tested_on: str
    variant: str | None
    split: Split
    indices: Indices


class Rows:
    """A row for each sample in each variant. Scores are arrays in the same order."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self._indices: dict[Hashable, Indices] = {}
        self._bootstraps: dict[bytes, Bootstrap] = {}

    @classmethod
    def of(cls, prompts: Iterable[Prompt]) -> Self:
        """Takes one prompt for each row; of a contrast pair, either side."""
        return cls(columns_of(prompts, *COLUMNS))

    def __reduce__(self) -> tuple[Any, ...]:
        # The resamples are large, and a worker draws the same ones again.
        return type(self), (self.frame,)

    @cached_property
    def labels(self) -> Mask:
        return self.frame["label"].to_numpy().astype(bool)

    def where(self, **values: str | tuple[str, ...]) -> Indices:
        """Finds the rows whose columns have the given value, or one of the given values."""
        if (key := tuple(values.items())) not in self._indices:
            tests = (pl.col(name).is_in([v] if isinstance(v, str) else v) for name, v in key)
            matches = self.frame.select(pl.all_horizontal(tests)).to_series()
            self._indices[key] = np.flatnonzero(matches.to_numpy())
        return self._indices[key]

    def subsets(self, tested_on: str) -> list[Subset]:
        """Gives the usual subsets, which are all validation rows and all test rows."""
        splits: list[Split] = ["validation", "test"]
        return [Subset(tested_on, None, split, self.where(split=split)) for split in splits]

    def fit(self, fitter: Fitter, sides: Sequence[Hashable], train: Indices) -> Fit:
        """Describes a fit of some rows' labels on the named slices."""
        labels = self.labels[train].astype(int)
        return Fit(fitter, tuple(sides), tuple(labels.tolist()), tuple(train.tolist()))

    def bootstrap(self, indices: Indices) -> Bootstrap:
        """Resamples the groups of some rows. All probes share the draws, so they are paired."""
        if (key := self._group_numbers[indices].tobytes()) not in self._bootstraps:
            self._bootstraps[key] = Bootstrap.over(self.frame["group_id"][indices].to_list())
        return self._bootstraps[key]

    @cached_property
    def _group_numbers(self) -> Indices:
        return self.frame["group_id"].rank("dense").to_numpy()
