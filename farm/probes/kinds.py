"""The kinds of probe, by the word in their column `combine`."""

from typing import Any

from farm.probes.attention import AttentionProbe
from farm.probes.probe import Probe, RowProbe
from farm.probes.rolling_mean import RollingMeanProbe

POOLING: dict[str, type[RowProbe]] = {
    "rolling-mean": RollingMeanProbe,
    "attention": AttentionProbe,
    "rolling-attention": AttentionProbe,
}


def probe_of(columns: dict[str, Any]) -> RowProbe:
    return POOLING.get(columns["combine"], Probe).from_columns(columns)
