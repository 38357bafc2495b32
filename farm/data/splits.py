"""Splits decided by a hash of the group, so a row keeps its split when data grows."""

from farm.prompts import Split
from farm.util.hashing import seed


def split_of(
    group: str, *, train: float = 0.6, validation: float = 0.2, rotation: float = 0
) -> Split:
    """`rotation` moves the splits round by that share of the groups, for cross-validation."""
    draw = (seed("split", group) / 2**60 + rotation) % 1
    return "train" if draw < train else "validation" if draw < train + validation else "test"
