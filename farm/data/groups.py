"""Splits by group, across all of a study's files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from farm.data.splits import split_of
from farm.data.table import fold_case
from farm.errors import FarmError
from farm.prompts import SPLITS, Split
from farm.util.hashing import digest

SPLIT_NAMES: dict[str, Split] = {
    **{split: split for split in SPLITS},
    **dict.fromkeys(["val", "valid", "dev"], "validation"),
    "training": "train",
    "testing": "test",
}


@dataclass(frozen=True)
class GroupMember:
    origin: str
    text: str
    group: str | None = None
    split: Split | None = None
    """The split that the user gave it, if any."""

    @property
    def links(self) -> list[tuple[int, str]]:
        """Returns keys that relate the rows which share one. A group's name sorts before a text."""
        text = (1, digest(fold_case(self.text).split())[:16])
        return [text] if self.group is None else [text, (0, self.group)]


def assign_splits(
    fitted: Sequence[GroupMember], tested: Sequence[GroupMember]
) -> Iterator[tuple[str, Split]]:
    """Yields the group and split of each row of the files, and then of the test files.

    A test file's row never moves another. If it is related to a training row it takes that split,
    and so counts in no test metric.
    """
    links = [member.links for member in fitted]
    related = DisjointSet(link for row_links in links for link in row_links)
    for row_links in links:
        related.merge(row_links[0], row_links[-1])
    name_of = {link: min(group)[1] for group in related.subsets() for link in group}
    groups = [name_of[row_links[0]] for row_links in links]
    splits = _splits(fitted, groups)
    yield from ((group, splits[group]) for group in groups)
    for member in tested:
        known = [name_of[link] for link in member.links if link in name_of]
        group = min(known, key=lambda g: SPLITS.index(splits[g]), default=member.links[-1][1])
        yield group, splits[group] if known else "test"


def _splits(members: Sequence[GroupMember], groups: Sequence[str]) -> dict[str, Split]:
    given: dict[str, GroupMember] = {}
    for member, group in zip(members, groups, strict=True):
        if member.split and (first := given.setdefault(group, member)).split != member.split:
            raise FarmError(
                f"{member.origin} is in {member.split}, but shares its text or group with "
                f"{first.origin}, in {first.split}. Move one, or ignore your splits: --split none."
            )
    # A split that the user's lack is taken from their training rows.
    present = {member.split for member in given.values()}
    splits = {group: split_of(group, train=0.6, validation=0.2) for group in set(groups)}
    for group, member in given.items():
        if member.split and (member.split != "train" or splits[group] in present):
            splits[group] = member.split
    return splits
