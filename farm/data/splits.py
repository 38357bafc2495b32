"""Splits decided by a hash of the group, so a row keeps its split when data grows."""

from farm.prompts import Split
from farm.util.hashing import seed


def split_of(group: str, *, train: float, validation: float) -> Split:
    draw = seed("split", group) / 2**60
    return "train" if draw < train else "validation" if draw < train + validation else "test"
