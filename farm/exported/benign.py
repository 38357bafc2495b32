"""Scores a file of rows that are known to be negative, to set a threshold on them."""

import sys
from collections.abc import Sequence

import polars as pl

from farm.data.groups import GROUP_COLUMNS, GroupMember, assign_splits
from farm.data.labels import TRUTHS, normalise_label, normalise_name
from farm.data.table import Table
from farm.errors import FarmError, printable
from farm.exported.card import Card, Weights
from farm.exported.probe import Probe
from farm.exported.threshold import Benign, allowed_groups
from farm.prompts import Prompt


def score_benign(
    card: Card, weights: Weights, source: str, known: pl.DataFrame, fpr: float, trust: bool
) -> Benign:
    """`known` has the text, split and group_id of each row of the probe's own files."""
    probe = Probe(card, weights, trust_remote_code=trust)
    table, prompts = probe.reading.read_file(source)
    _refuse_positives(table, prompts)
    used = set(known.filter(pl.col("split") != "test")["text"])
    fresh = [prompt for prompt in prompts if prompt.text not in used]
    if seen := len(prompts) - len(fresh):
        left_out = f"{seen:,} rows of {source} fitted or chose the probe, and are left out."
        print(printable(left_out), file=sys.stderr)
    column = table.find(*GROUP_COLUMNS)
    members = [
        GroupMember(p.origin, p.text, normalise_name(p.extra.get(column or "")) or None)
        for p in fresh
    ]
    groups = [place.group for place in assign_splits(members, [])] if members else []
    allowed_groups(fpr, len(groups), len(set(groups)), f"rows in {source}")
    rows = pl.DataFrame({"group_id": groups, "score": probe.score_prompts(fresh)})
    tested = known.filter(pl.col("text").is_in([prompt.text for prompt in fresh]))
    return Benign(source, rows, tested["group_id"])


def _refuse_positives(table: Table, prompts: Sequence[Prompt]) -> None:
    for prompt in prompts if (column := table.find("label", "labels")) else ():
        if TRUTHS.get(normalise_label(prompt.extra.get(str(column)))):
            raise FarmError(
                f'{prompt.origin}: its "{column}" is positive, but a threshold is set on negative '
                "rows alone. Remove such rows, or that column if it means something else."
            )
