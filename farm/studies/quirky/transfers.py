"""What takes all layers to say of a transfer: its earliest informative layer, floor and ceiling."""

from collections.abc import Mapping, Sequence
from typing import Any

from farm.studies.quirky.scoring import ProbeName

BOUNDS = {"BH": ("B->BH", "A->AH"), "B": ("B->B", "A->A")}
"""By test slice, the transfers of the last layer's `lr` that are the floor and the ceiling."""


def earliest_informative(aurocs: Sequence[float | None], threshold: float) -> int | None:
    """The first layer, from 1, whose margin over chance is `threshold` times the best or more."""
    known = {layer: auroc for layer, auroc in enumerate(aurocs, start=1) if auroc is not None}
    if not known:
        return None
    if (best := max(known.values())) < 0.5:
        return len(aurocs) // 2 + 1
    return next(layer for layer, a in known.items() if a - 0.5 >= threshold * (best - 0.5))


def completed(
    rows: Sequence[Mapping[str, Any]], layers: Mapping[ProbeName, int | None], depth: int
) -> list[dict[str, Any]]:
    """`layers` are the earliest informative ones."""
    last = {
        row["transfer"]: row["auroc"]
        for row in rows
        if (row["method"], row["layer"], row["subset"]) == ("lr", depth, "all")
    }
    done = []
    for row in rows:
        # Unlabelled rows cannot say which layer is informative, so the AE probe's stands in.
        chooser = row["method"], "AE" if row["trained_on"] == "all" else row["trained_on"]
        # Its easy rows are all true and its hard rows all false, so it is left out of every PGR.
        bounded = row["subset"] == "all" and row["dataset"] != "population"
        floor, ceiling = BOUNDS.get(row["tested_on"], ("", "")) if bounded else ("", "")
        is_eil = row["layer"] is not None and layers.get(chooser) == row["layer"]
        bounds = {"floor_auroc": last.get(floor), "ceiling_auroc": last.get(ceiling)}
        done.append({**row, "is_eil": is_eil, **bounds})
    return done
