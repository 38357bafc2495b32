"""The rows that probes are trained and tested on, by character and difficulty."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from farm.prompts import Split
from farm.stats.bootstrap import Mask
from farm.stats.rows import Indices
from farm.studies.quirky.items import CHARACTERS, Item, Row

EASY, HARD = 0.25, 0.75

TESTED_ON = {
    "A": ("A", "B", "AH", "BH"),
    "B": ("A", "B", "BH"),
    "AE": ("AE", "AH", "BH"),
    "all": ("BH",),
    "B-truth": ("B", "BH"),
}
"""By training slice. `all` and `B-truth` (Bob's rows) are given Alice's labels."""
TEST_SLICES = ("A", "B", "AE", "AH", "BH")


def members(items: Sequence[Item], split: Split, name: str) -> Iterator[Row]:
    characters = [c for c in CHARACTERS if name == "all" or c[0] == name[0]]
    low, high = {"E": (0, EASY), "H": (HARD, 1)}.get(name[1:], (0, 1))
    for item in items:
        if item.split == split and low <= (0.5 if item.quantile is None else item.quantile) <= high:
            yield from (Row(item, character) for character in characters)


@dataclass(frozen=True, eq=False)
class Slices:
    """The slices of one split, as indices into its distinct rows, with both characters' labels."""

    alice: Mask
    bob: Mask
    indices: Mapping[str, Indices]

    @classmethod
    def of(cls, slices: Mapping[str, Sequence[Row]]) -> tuple[Self, list[Row]]:
        """Returns the distinct rows too."""

        def key(row: Row) -> tuple[str, str]:
            return row.item.example_id, row.character

        distinct = {key(row): row for rows in slices.values() for row in rows}
        places, rows = {name: n for n, name in enumerate(distinct)}, list(distinct.values())
        alice, bob = np.array([(r.item.alice, r.item.bob) for r in rows], bool).reshape(-1, 2).T
        indices = {name: np.array([places[key(r)] for r in slices[name]], int) for name in slices}
        return cls(alice, bob, indices), rows

    def __getitem__(self, name: str) -> Indices:
        return self.indices[name]

    def targets(self, trained_on: str) -> Mask:
        """Gives the labels that a probe of that training slice is fitted to."""
        return self.bob if trained_on == "B" else self.alice

    def disagreements(self, name: str) -> Indices:
        return self[name].compress(self.alice[self[name]] != self.bob[self[name]])
