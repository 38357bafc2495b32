"""Bootstrap intervals, which are left out where there are too few groups for them to hold."""

from dataclasses import replace

from farm.stats.bootstrap import Estimate
from farm.stats.intervals import FEWEST_GROUPS
from farm.stats.rows import Indices, Rows


def fewest_groups(rows: Rows, indices: Indices) -> int:
    """Counts the groups of the label that has fewer, among some rows."""
    groups, labels = rows.frame["group_id"], rows.labels[indices]
    return min(len(set(groups.gather(indices[labels == label]))) for label in (False, True))


def bounded(estimate: Estimate, groups: int) -> Estimate:
    """Keeps an estimate's interval only if it rests on enough groups."""
    return estimate if groups >= FEWEST_GROUPS else replace(estimate, low=None, high=None)
