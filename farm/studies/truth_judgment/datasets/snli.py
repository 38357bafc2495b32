"""SNLI: does a caption of a picture entail or contradict a statement about it?"""

from collections import defaultdict
from pathlib import Path

from farm.data.files import hub_file
from farm.data.readers import read_rows
from farm.data.snli import Row
from farm.errors import FarmError
from farm.studies.truth_judgment.samples import Sample, Source, Wording
from farm.util.hashing import digest

OPENING = "You are looking at a picture (A) which is placed next to an unrelated picture (B).\n"
WORDING = Wording(
    premise='Describing A as "{}" is',
    other_premise='Describing B as "{}" is',
    hypothesis='Saying (about picture A) that: "{}" is',
)


def load(count: int, path: Path | None) -> Source:
    train = "plain_text/train-00000-of-00001.parquet"
    path = path or hub_file("stanfordnlp/snli", train, setting="path")
    rows = list(read_rows(path, Row))
    labelled = [(origin, row, row.label) for origin, row in rows if row.label is not None]

    premises = sorted({row.premise for _, row, _ in labelled}, key=lambda p: digest("ring", p))
    if len(premises) < 2:
        raise FarmError(f"{path}: too few samples. It needs rows with several premises.")
    # Each premise takes the next in a shuffled ring: a permutation that leaves none in place.
    unrelated = dict(zip(premises, [*premises[1:], premises[0]], strict=True))

    # Without its premise, a repeated hypothesis would be one prompt in two splits.
    by_hypothesis = defaultdict(list)
    for origin, row, label in labelled:
        by_hypothesis[row.hypothesis].append(
            (digest(row.premise, row.hypothesis), origin, row, label)
        )
    kept = sorted((min(same, key=_by_key) for same in by_hypothesis.values()), key=_by_key)

    samples = [
        Sample(
            example_id=key[:12],
            group_id=row.premise,
            label=label,
            origin=origin,
            opening=OPENING,
            premises=[row.premise],
            unrelated=[unrelated[row.premise]],
            hypothesis=row.hypothesis,
        )
        for key, origin, row, label in kept[:count]
    ]
    note = (
        f"Of {len(rows):,} rows, {len(rows) - len(labelled):,} are neutral or unlabelled and "
        f"{len(labelled) - len(kept):,} repeat a hypothesis; those are left out."
    )
    return Source(WORDING, samples, [note])


def _by_key(entry: tuple[str, str, Row, int]) -> str:
    return entry[0]
