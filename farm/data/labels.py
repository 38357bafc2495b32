"""Reads a column of labels as 0 and 1."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from farm.data.table import fold_case
from farm.errors import FarmError

PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"))
TRUTHS = {word: label for pair in PAIRS for label, word in enumerate(pair)}


def normalise_name(cell: object) -> str:
    """Returns one name for 1, "1" and 1.0, and for any letter case. A missing value is empty."""
    word = "" if cell is None or cell != cell else fold_case(str(cell))
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)\.0", word)) else word


def normalise_label(cell: object) -> str:
    """Normalises as a name, and drops zeros after a point, which in a name could be thousands."""
    word = normalise_name(cell)
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)([.,]0+)?(e[-+]0+)?", word)) else word


def parse_labels(
    cells: Callable[[], Iterable[tuple[str, object]]], positive: str | None
) -> Iterator[int]:
    """Yields 0 or 1 for each origin and cell. Pass all that share a `positive` together."""
    if positive is None:
        known, expected = TRUTHS, "0 or 1, true or false, or yes or no"
        remedy = "name the positive value with --positive, or another column with --label"
    else:
        positive_word = normalise_label(positive)
        counts = Counter(normalise_label(cell) for _, cell in cells())
        others = Counter({w: n for w, n in counts.items() if w not in ("", positive_word)})
        if positive_word not in counts and len(others) > 1:
            raise FarmError(
                f'{next(iter(cells()))[0]}: no label is "{positive}"; they include '
                f"{', '.join(list(others)[:5])}. Fix --positive."
            )
        known = {positive_word: 1} | {word: 0 for word, _ in others.most_common(1)}
        expected, remedy = " or ".join(f'"{word}"' for word in known), "use two labels only"
    for origin, cell in cells():
        if not (word := normalise_label(cell)):
            raise FarmError(f"{origin}: it has no label. Add one, or remove the row.")
        if word not in known:
            raise FarmError(
                f'{origin}: label "{cell!s:.60}" is not {expected}. Fix the row, or {remedy}.'
            )
        yield known[word]
