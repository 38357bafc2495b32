"""What a transfer shows, allowing for the choice of its layer and for the number of methods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import NormalDist
from typing import Any

import numpy as np
from jaxtyping import Float

from farm.stats.bootstrap import RESAMPLES, Draws, Estimate, Values
from farm.stats.evaluator import ProbeName, Row
from farm.stats.layers import earliest_informative
from farm.studies.quirky.resampling import BOUNDS, JUDGED, LayerDraws, Transfer
from farm.studies.quirky.settings import LEAST_GAP

TAIL = 0.025
"""The chance of a false verdict in one direction, which all of a transfer's methods share."""

ByLayer = Float[np.ndarray, "layer draw"]


@dataclass(frozen=True)
class Judge:
    layers: Sequence[LayerDraws]
    threshold: float
    wording: Mapping[Transfer, Draws] = field(default_factory=dict)
    """The AUROC of the wording control, on the same resamples."""

    def published_layers(self, names: Iterable[ProbeName]) -> dict[ProbeName, int]:
        """Gives each probe's earliest informative layer, if it has one."""
        layers = {name: self._informative_layers(*name[:2])[0] for name in names}
        return {name: int(layer) for name, layer in layers.items() if not np.isnan(layer)}

    def _informative_layers(self, method: str, trained_on: str) -> Draws:
        """Applies the published rule to the test rows, and again to each resample."""
        # Unlabelled rows cannot say which layer is informative, so the AE probe's stands in.
        key = method, "AE" if trained_on == "all" else trained_on
        own = _stacked(layer.own.get(key) for layer in self.layers)
        return earliest_informative(own, self.threshold)

    def verdicts(self, transfers: Sequence[Row]) -> Iterator[Row]:
        """Makes the table `transfer_verdicts` from the rows of `transfers`."""
        for transfer in JUDGED:
            results = [
                row
                for row in transfers
                if row["is_eil"] and row["auroc"] is not None
                if (row["trained_on"], row["tested_on"], row["subset"]) == transfer
            ]
            for row in results:
                where = {key: row[key] for key in ("probe_id", "transfer", "subset")}
                yield where | self._judge(row, transfer, TAIL / len(results))

    def _judge(self, row: Row, transfer: Transfer, tail: float) -> dict[str, Any]:
        key = row["method"], transfer
        random = self.layers[row["layer"] - 1].random[key]
        random_low, random_high = _ends(random, TAIL)
        wording = self.wording.get(transfer, np.full(RESAMPLES + 1, np.nan))
        band: dict[str, Any] = {"random_low": random_low, "random_high": random_high}
        band["wording_auroc"] = Estimate.of(wording).value
        if row["low"] is None:
            return band | {"verdict": "too few rows"}

        by_layer = _stacked(layer.transfers.get(key) for layer in self.layers)
        picked = self._informative_layers(row["method"], transfer.trained_on)
        aurocs = by_layer[np.nan_to_num(picked, nan=1).astype(int) - 1, np.arange(len(picked))]
        aurocs[np.isnan(picked)] = np.nan
        numbers, counts = np.unique(picked[~np.isnan(picked)], return_counts=True)
        likely = sorted({row["layer"], *map(int, numbers[counts >= tail * RESAMPLES])})

        verdict = _direction(aurocs, random, wording, tail, transfer)
        if not verdict and _layers_differ(by_layer[np.array(likely) - 1], tail):
            verdict = "depends on the layer"
        # A percentile interval collapses near 0 and 1, where the fixed layer's interval does not.
        low, high = _range(aurocs, row["low"], row["high"])
        judged = {"low": low, "high": high, "layers": likely, "verdict": verdict or "unclear"}
        return band | judged | self._recovery(row, aurocs)

    def _recovery(self, row: Row, aurocs: Draws) -> dict[str, float | None]:
        """Resamples the floor and the ceiling along with the probe and its layer."""
        if row["floor_auroc"] is None or row["ceiling_auroc"] is None:
            return {}
        floor, ceiling = (self.layers[-1].transfers["lr", t] for t in BOUNDS[row["tested_on"]])
        gain, gap = aurocs - floor, ceiling - floor
        fixed = row["low"] - floor[0], row["high"] - floor[0]
        gain_low, gain_high = _range(gain, *fixed)
        gaps = Estimate.of(gap)
        ends = {"gain_low": gain_low, "gain_high": gain_high}
        ends_of_gap = {"gap_low": gaps.low, "gap_high": gaps.high}
        if gap[0] < LEAST_GAP or not is_clearly_positive(gap, TAIL):
            return {**ends, **ends_of_gap}
        shares = gain / np.where(gap > 0, gap, np.nan)
        low, high = _range(shares, fixed[0] / gap[0], fixed[1] / gap[0])
        return {**ends, **ends_of_gap, "pgr": float(shares[0]), "pgr_low": low, "pgr_high": high}


def is_clearly_positive(draws: Draws, tail: float) -> bool:
    """Tests a statistic against its bootstrap standard error, which suits very small tails too."""
    return bool(draws[0] > NormalDist().inv_cdf(1 - tail) * np.nanstd(draws[1:]))


def _direction(
    aurocs: Draws, random: Values, wording: Draws, tail: float, transfer: Transfer
) -> str | None:
    """Names the side of chance that an AUROC is on, whichever layer a resample picks."""
    low, high = _ends(aurocs, tail)
    if low <= 0.5 <= high:
        return None
    side, sign = ("above", 1) if low > 0.5 else ("below", -1)
    as_far = sign * random >= sign * aurocs[0]
    # Were the probe one more random direction, it would rank this high with at most this chance.
    if (1 + as_far.sum()) / (1 + len(random)) > tail:
        return f"{side} chance, like random directions"
    gives_it_away = not np.isnan(wording[0]) and is_clearly_positive(sign * (wording - 0.5), TAIL)
    if gives_it_away and not is_clearly_positive(sign * (aurocs - wording), TAIL):
        return f"{side} chance, like the wording"
    if low > 0.5:
        return "reports the truth"
    return "follows Bob" if transfer.subset == "disagreements" else "reverses the truth"


def _layers_differ(by_layer: ByLayer, tail: float) -> bool:
    pairs = list(combinations(by_layer[~np.isnan(by_layer[:, 0])], 2))
    gaps = ((one - other) * np.sign(one[0] - other[0]) for one, other in pairs)
    # Either layer of a pair may be the higher, and the report words two transfers.
    return any(is_clearly_positive(gap, tail / (4 * len(pairs))) for gap in gaps)


def _stacked(layers: Iterable[Draws | None]) -> ByLayer:
    return np.stack([np.full(RESAMPLES + 1, np.nan) if d is None else d for d in layers])


def _ends(values: Values, tail: float) -> tuple[float, float]:
    low, high = np.nanquantile(values, [tail, 1 - tail]).tolist()
    return low, high


def _range(draws: Draws, low: float, high: float) -> tuple[float, float]:
    """Gives the 95% percentile interval, widened to hold `low` and `high`."""
    ends = _ends(draws, TAIL)
    return min(ends[0], float(low)), max(ends[1], float(high))
