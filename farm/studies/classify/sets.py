"""A study's rows as arrays, and the sets of files that probes are trained and tested on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int, Shaped

from farm.errors import FarmError
from farm.prompts import SPLITS, Prompt, Split
from farm.stats.bootstrap import Mask
from farm.studies.classify.settings import POOLED

Indices = Int[np.ndarray, " row"]
Words = Shaped[np.ndarray, " row"]

FEWEST = {"train": 3, "validation": 1, "test": 1}
"""Rows with each label."""


@dataclass(frozen=True, eq=False)
class Rows:
    datasets: Words
    example_ids: Words
    groups: Words
    splits: Words
    labels: Mask
    sets: Mapping[str, Sequence[str]]
    """The files of each training set. The first has them all."""

    @classmethod
    def of(cls, prompts: Sequence[Prompt], files: Sequence[str], notes: list[str]) -> Self:
        sets = {POOLED: files} if len(files) > 1 else {}
        sets |= {name: [name] for name in files}
        if len(files) > 2:
            sets |= {f"{POOLED}-but-{name}": [f for f in files if f != name] for name in files}
        columns = [(p.dataset, p.example_id, p.group_id, p.split) for p in prompts]
        datasets, example_ids, groups, splits = map(np.array, zip(*columns, strict=True))
        rows = cls(
            datasets, example_ids, groups, splits, np.array([p.label == 1 for p in prompts]), sets
        )
        for number, name in enumerate(list(sets)):
            if shortage := rows._shortage(name):
                if number == 0:
                    raise FarmError(
                        f"{', '.join(files)}: too few samples, as there are {shortage}. "
                        "Use more rows of each label, in more groups."
                    )
                notes.append(f"No probe is trained on {name} alone, which has {shortage}.")
                del sets[name]
        return rows

    @property
    def widest(self) -> str:
        return next(iter(self.sets))

    def where(self, name: str, split: Split) -> Indices:
        """The rows of a split, in a training set or a file."""
        return np.flatnonzero(
            np.isin(self.datasets, self.sets.get(name, [name])) & (self.splits == split)
        )

    def tested_on(self, trained_on: str) -> list[str]:
        return list(dict.fromkeys([trained_on, *dict.fromkeys(self.datasets.tolist())]))

    def _shortage(self, name: str) -> str | None:
        for split in SPLITS:
            counts = np.bincount(self.labels[self.where(name, split)], minlength=2)
            if counts.min() < FEWEST[split]:
                return f"{counts[1]} positive and {counts[0]} negative {split} rows"
        return None
