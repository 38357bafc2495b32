"""Scores a file of rows that are known to be negative, to set a threshold on them."""

import sys
from collections.abc import Sequence

import polars as pl

from farm.data.groups import GROUP_COLUMNS, GroupMember, assign_splits
from farm.data.labels import TRUTHS, normalise_label, normalise_name
from farm.data.table import Table
from farm.errors import FarmError, printable
from farm.exported.probe import Probe
from farm.exported.threshold import Benign, allowed_groups
from farm.prompts import Prompt


def score_benign(
    probe: Probe, source: str, column: str | None, known: pl.DataFrame, fpr: float
) -> Benign:
    """`known` has the study's rows. What is related to training or validation is left out."""
    table, prompts = probe.reading.read_file(source, column)
    _refuse_positives(table, prompts, known)
    own = known.filter("is_own").select("text", "group_id", "split", "label").iter_rows()
    fitted, of_groups = [GroupMember("", *row) for row in own], table.find(*GROUP_COLUMNS)
    named = (normalise_name(p.extra.get(of_groups or "")) or None for p in prompts)
    members = [GroupMember(p.origin, p.text, name) for p, name in zip(prompts, named, strict=True)]
    places = zip(prompts, assign_splits(fitted, members)[len(fitted) :], strict=True)
    fresh = [
        (p, at.group) for p, at in places if at.split == "test" and not at.has_copy_in_training
    ]
    if seen := len(prompts) - len(fresh):
        related = "are related to rows that fitted or chose the probe, and are left out"
        print(printable(f"{seen:,} rows of {source} {related}."), file=sys.stderr)
    groups, prompts = [group for _, group in fresh], [prompt for prompt, _ in fresh]
    allowed_groups(fpr, len(groups), len(set(groups)), f"rows in {source}")
    rows = pl.DataFrame({"group_id": groups, "score": probe.score_prompts(prompts)})
    same_text = known.filter(pl.col("text").is_in([prompt.text for prompt in prompts]))
    return Benign(source, rows, pl.concat([rows["group_id"], same_text["group_id"]]))


def _refuse_positives(table: Table, prompts: Sequence[Prompt], known: pl.DataFrame) -> None:
    positives = known.filter(label=1).select("label_column", "label_cell").drop_nulls().unique()
    words = {*map(normalise_label, positives["label_cell"]), *filter(TRUTHS.get, TRUTHS)}
    for column in filter(None, map(table.find, ["label", "labels", *positives["label_column"]])):
        for prompt in prompts:
            if normalise_label(prompt.extra.get(column)) in words:
                raise FarmError(
                    f'{prompt.origin}: its "{column}" is positive, but a threshold is set on '
                    "negative rows alone. Remove such rows, or that column if it means otherwise."
                )
