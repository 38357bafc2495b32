"""Finds the rows that have each length, and each value of the columns that the user names."""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from farm.data.labels import normalise_name
from farm.errors import FarmError
from farm.stats.rows import Indices
from farm.studies.classify.corpus import Corpus
from farm.studies.classify.summary import Breakdown, Lengths

MOST_VALUES = 100
SHORTEST_BIN = 64


def breakdown(corpus: Corpus, columns: Sequence[str]) -> Breakdown:
    """Values match as groups do, and keep their first spelling. A file may lack a column."""
    parts = dict[tuple[str, str], Indices]()
    for name in columns:
        if not any(file.table.find(name) for file in corpus.files):
            corpus.files[0].table.column([name], "Fix --by.")
        rows, spellings, start = defaultdict(list), dict[str, str](), 0
        for file in corpus.files:
            column = file.table.find(name)
            for number, prompt in enumerate(file.prompts if column else (), start):
                word = _word(prompt.extra.get(str(column))).strip()
                rows[spellings.setdefault(normalise_name(word), word)].append(number)
            start += len(file.prompts)
        if len(rows) > MOST_VALUES:
            raise FarmError(
                f'"{name}" has {len(rows):,} values, and results can be broken down by at most '
                f"{MOST_VALUES}. Name a coarser column with --by."
            )
        parts |= {(name, value): np.array(rows[value]) for value in sorted(rows)}
    return parts


def by_length(corpus: Corpus) -> Lengths:
    """Each bin holds texts of up to twice the characters of the one before."""
    characters = corpus.prompts.frame["text"].str.len_chars().to_numpy().clip(SHORTEST_BIN)
    bins = 2 ** np.ceil(np.log2(characters)).astype(int)
    return {int(up_to): np.flatnonzero(bins == up_to) for up_to in np.unique(bins)}


def _word(cell: object) -> str:
    return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell, default=str)
