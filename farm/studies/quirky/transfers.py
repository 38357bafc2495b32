"""The rows of `transfers`: a probe's AUROC against the truth on other slices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from farm.stats.bootstrap import Estimate
from farm.stats.evaluator import Evaluator, ProbeName, Row, ScoredProbe
from farm.studies.quirky.resampling import BOUNDS
from farm.studies.quirky.slices import TESTED_ON, Slices


def transfer_rows(
    evaluator: Evaluator, test: Slices, probes: Iterable[ScoredProbe]
) -> Iterator[Row]:
    for probe in probes:
        naming = evaluator.naming(probe.name, probe.layer)
        for tested_on in TESTED_ON[probe.name.trained_on]:
            subsets = {"all": test[tested_on]}
            if {probe.name.trained_on, tested_on} <= {"A", "B"}:
                subsets["disagreements"] = test.disagreements(tested_on)
            for subset, indices in subsets.items():
                auroc = evaluator.estimate("auroc", probe.scores, indices, test.alice)
                yield transfer_row(naming, tested_on, subset, auroc, len(indices))


def transfer_row(naming: Row, tested_on: str, subset: str, auroc: Estimate, n: int) -> Row:
    row = {key: value for key, value in naming.items() if key != "position"}
    row |= {"tested_on": tested_on, "transfer": f"{naming['trained_on']}->{tested_on}"}
    return row | {"subset": subset, "n": n} | auroc.columns("auroc", prefixed=False)


def with_bounds(rows: Sequence[Row], chosen: Mapping[ProbeName, int], depth: int) -> Iterator[Row]:
    """Adds what needs all layers: the floor, the ceiling, and whether a layer is the chosen one."""
    layers = {(name.method, name.trained_on): layer for name, layer in chosen.items()}
    last = {
        (row["trained_on"], row["tested_on"], row["subset"]): row["auroc"]
        for row in rows
        if (row["method"], row["layer"]) == ("lr", depth)
    }
    for row in rows:
        # Its easy rows are all true and its hard rows all false, so it is left out of every PGR.
        bounded = row["subset"] == "all" and row["dataset"] != "population"
        floor, ceiling = [last.get(t) for t in BOUNDS.get(row["tested_on"], ()) if bounded] or [
            None
        ] * 2
        is_eil = layers.get((row["method"], row["trained_on"]), -1) == row["layer"]
        yield {**row, "is_eil": is_eil, "floor_auroc": floor, "ceiling_auroc": ceiling}
