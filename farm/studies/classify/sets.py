"""The sets of files that probes are trained and tested on."""

from collections.abc import Mapping, Sequence

import numpy as np

from farm.errors import FarmError
from farm.prompts import SPLITS, Split
from farm.stats.rows import Rows, Subset
from farm.studies.classify.settings import POOLED

Sets = Mapping[str, tuple[str, ...]]
"""The files of each training set. The first has them all."""

FEWEST_WITH_EACH_LABEL = {"train": 3, "validation": 1, "test": 1}


def training_sets(rows: Rows, files: Sequence[str], notes: list[str]) -> Sets:
    """Lists the pool, each file, and all but each file. It notes those that are too small."""
    sets = {POOLED: tuple(files)} if len(files) > 1 else {}
    sets |= {name: (name,) for name in files}
    if len(files) > 2:
        sets |= {f"{POOLED}-but-{name}": tuple(f for f in files if f != name) for name in files}
    for number, name in enumerate(list(sets)):
        if shortage := shortage_of(rows, sets[name]):
            if number == 0:
                raise FarmError(
                    f"{', '.join(files)}: too few samples, as there are {shortage}. "
                    "Use more rows of each label, in more groups."
                )
            notes.append(f"No probe is trained on {name} alone, which has {shortage}.")
            del sets[name]
    return sets


def subsets_of(rows: Rows, sets: Sets, trained_on: str) -> list[Subset]:
    """Lists a training set's own validation and test rows, and the test rows of every file."""
    tested = dict.fromkeys([trained_on, *rows.frame["dataset"].unique(maintain_order=True)])
    places: list[tuple[str, Split]] = [(trained_on, "validation"), *((t, "test") for t in tested)]
    return [
        Subset(name, "plain", split, rows.where(dataset=sets.get(name, name), split=split))
        for name, split in places
    ]


def shortage_of(rows: Rows, files: tuple[str, ...]) -> str | None:
    """Words what some files lack, if a split has too few rows of a label to fit or choose on."""
    for split in SPLITS:
        counts = np.bincount(rows.labels[rows.where(dataset=files, split=split)], minlength=2)
        if counts.min() < FEWEST_WITH_EACH_LABEL[split]:
            return f"{counts[1]} positive and {counts[0]} negative {split} rows"
    return None
