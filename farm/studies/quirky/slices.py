"""The rows that probes are trained and tested on, by character and difficulty."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int

from farm.prompts import Split
from farm.stats.bootstrap import Bootstrap, Mask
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

Indices = Int[np.ndarray, " row"]


def members(items: Sequence[Item], split: Split, name: str) -> Iterator[Row]:
    characters = [each for each in CHARACTERS if name == "all" or each[0] == name[0]]
    low, high = {"E": (0, EASY), "H": (HARD, 1)}.get(name[1:], (0, 1))
    for item in items:
        if item.split == split and low <= (0.5 if item.quantile is None else item.quantile) <= high:
            yield from (Row(item, character) for character in characters)


@dataclass(frozen=True, eq=False)
class Part:
    """The rows of one split that some slice holds, each once."""

    example_ids: Sequence[str]
    groups: Sequence[str]
    characters: Sequence[str]
    alice: Mask
    bob: Mask
    slices: Mapping[str, Indices]

    @classmethod
    def of(cls, slices: Mapping[str, Sequence[Row]]) -> tuple[Self, list[Row]]:
        def key(row: Row) -> tuple[str, str]:
            return row.item.example_id, row.character

        distinct = {key(row): row for rows in slices.values() for row in rows}
        places, rows = {each: n for n, each in enumerate(distinct)}, list(distinct.values())
        part = cls(
            [example_id for example_id, _ in distinct],
            [row.item.group for row in rows],
            [row.character for row in rows],
            np.array([row.item.alice for row in rows], bool),
            np.array([row.item.bob for row in rows], bool),
            {name: np.array([places[key(r)] for r in each], int) for name, each in slices.items()},
        )
        return part, rows

    @property
    def labels(self) -> Mask:
        """The named character's."""
        return np.where(np.array(self.characters) == "Alice", self.alice, self.bob)

    def targets(self, trained_on: str) -> Mask:
        """The labels that a probe of that training slice is given."""
        return self.bob if trained_on == "B" else self.alice

    def disagreements(self, rows: Indices) -> Indices:
        return rows.compress(self.alice[rows] != self.bob[rows])

    def bootstrap(self, rows: Indices) -> Bootstrap:
        return Bootstrap.over([self.groups[row] for row in rows])
