"""Splits by group, across all of a study's files."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from farm.data.near_copies import near_copies
from farm.data.splits import split_of
from farm.data.table import fold_case
from farm.errors import FarmError
from farm.prompt_table import frame_in_chunks
from farm.prompts import SPLITS, Split
from farm.util.hashing import digest

GROUP_COLUMNS = ("group", "group_id")
SPLIT_NAMES: dict[str, Split] = {
    **{split: split for split in SPLITS},
    **dict.fromkeys(["val", "valid", "dev"], "validation"),
    "training": "train",
    "testing": "test",
}

Link = tuple[int, str]


@dataclass(frozen=True, slots=True)
class GroupMember:
    origin: str
    text: str
    group: str | None = None
    split: Split | None = None
    """The split that the user gave it, if any."""
    label: int = 0

    @property
    def links(self) -> list[Link]:
        """Returns keys that relate the rows which share one. A group's name sorts before a text."""
        text = (1, digest(fold_case(self.text).split())[:16])
        return [text] if self.group is None else [text, (0, self.group)]


class Placement(NamedTuple):
    group: str
    split: Split
    is_joined: bool = False
    """Whether the row shares its group with another only because they are near-copies."""
    has_copy_in_training: bool = False
    """Whether the user's groups or splits hold it out, though a near-copy of it is trained on."""


def assign_splits(fitted: Sequence[GroupMember], tested: Sequence[GroupMember]) -> list[Placement]:
    """Gives the group and split of each row of the files, and then of the test files.

    Rows are related by an equal text or group, or as near-copies. Near-copies stay apart if the
    user gave both a group, or gave them different splits.

    A test file's row never moves another. If it is related to a training row it takes that split,
    and so counts in no test metric.
    """
    members = [*fitted, *tested]
    exact, name_of = _group_names(fitted, {link for member in tested for link in member.links})
    given = _given_splits(fitted, exact)
    named = {group for member, group in zip(fitted, exact, strict=True) if member.group is not None}

    copies = _copies(fitted)
    moves = dict(move for rows in copies for move in _moves({exact[r] for r in rows}, named, given))
    joined = {*moves, *moves.values()}
    present = set(given.values())

    def place_of(name: str) -> Placement:
        host = moves.get(name, name)
        return Placement(host, _split(host, given.get(host), present), name in joined)

    placed = [*map(place_of, exact)]
    _mark_leaks(copies, placed, 0)

    for row_links in (member.links for member in tested):
        known = [place_of(name_of[link]) for link in row_links if link in name_of]
        place = min(known, key=_training_first, default=Placement(row_links[-1][1], "test"))
        placed.append(place._replace(is_joined=False))
    # These sets are found anew, so that no test file has a say in the groups above.
    copies = _copies(members) if tested else []
    for rows in copies:
        _join_tested(rows, members, placed, len(fitted))
    _mark_leaks(copies, placed, len(fitted))
    return placed


def _copies(members: Sequence[GroupMember]) -> list[list[int]]:
    return near_copies([member.text for member in members], [member.label for member in members])


def _group_names(
    members: Sequence[GroupMember], wanted: Set[Link]
) -> tuple[list[str], dict[Link, str]]:
    """Names each set of related rows by its least link. Gives each row's name, and some links'."""
    # A row with no group has its text at both ends of its edge.
    ends = ([f"{kind}{name}" for kind, name in (m.links * 2)[:2]] for m in members)
    links = frame_in_chunks(ends, {"text": pl.String, "group": pl.String}).unpivot()["value"]
    distinct, numbers = links.unique().sort(), links.rank("dense").to_numpy().reshape(2, -1) - 1
    graph = coo_array((np.ones(len(members), bool), tuple(numbers)), shape=(len(distinct),) * 2)
    _, component = connected_components(graph, directed=False)
    _, least = np.unique(component, return_index=True)
    names = distinct.gather(least[component]).str.slice(1)
    is_wanted = distinct.is_in([f"{kind}{name}" for kind, name in wanted])
    found = zip(distinct.filter(is_wanted), names.filter(is_wanted), strict=True)
    return names.gather(numbers[0]).to_list(), {(int(k[0]), k[1:]): name for k, name in found}


def _given_splits(members: Sequence[GroupMember], groups: Sequence[str]) -> dict[str, Split]:
    given: dict[str, GroupMember] = {}
    for member, group in zip(members, groups, strict=True):
        if member.split and (first := given.setdefault(group, member)).split != member.split:
            raise FarmError(
                f"{member.origin} is in {member.split}, but shares its text or group with "
                f"{first.origin}, in {first.split}. Move one, or ignore your splits: --split none."
            )
    return {group: member.split for group, member in given.items() if member.split}


def _moves(
    groups: set[str], named: set[str], given: Mapping[str, Split]
) -> Iterator[tuple[str, str]]:
    """Yields each of these groups of near-copies that can join another, and the one it joins."""
    ranks = {split: rank for rank, split in enumerate([*SPLITS, None])}
    first: dict[Split | None, str] = {}
    for group in sorted(groups, key=lambda g: (ranks[given.get(g)], g not in named, g)):
        first.setdefault(None, group)  # One that was given no split can join any.
        host = first.setdefault(given.get(group), group)
        if group != host and group not in named:
            yield group, host


def _split(group: str, given: Split | None, present: Set[Split]) -> Split:
    # A split that the user's lack is taken from their training rows.
    drawn = split_of(group)
    return given if given and (given != "train" or drawn in present) else drawn


def _join_tested(
    rows: Sequence[int], members: Sequence[GroupMember], placed: list[Placement], fitted: int
) -> None:
    """Moves the test files' rows in a set of near-copies to the group that is nearest training."""

    def rank(row: int) -> tuple[int, bool, bool, str]:
        group, split, *_ = placed[row]
        return SPLITS.index(split), row >= fitted, members[row].group is None, group

    ranked = sorted(rows, key=rank)
    first = placed[ranked[0]]
    unnamed = next((placed[row] for row in ranked if members[row].group is None), None)
    for row in (row for row in rows if row >= fitted):
        if members[row].group is None:
            host = first
        elif unnamed and unnamed.split != "test":
            host = min(unnamed, placed[row], key=_training_first)
        else:
            continue
        if host.group != placed[row].group:
            placed[row] = Placement(host.group, host.split, is_joined=True)


def _mark_leaks(copies: Sequence[Sequence[int]], placed: list[Placement], start: int) -> None:
    for rows in copies:
        if any(placed[row].split == "train" for row in rows):
            for row in rows:
                if row >= start and placed[row].split == "test":
                    placed[row] = placed[row]._replace(has_copy_in_training=True)


def _training_first(placement: Placement) -> int:
    return SPLITS.index(placement.split)
