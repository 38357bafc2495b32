"""The study's twelve datasets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from farm.data.splits import split_of
from farm.studies.quirky.datasets import arithmetic, books, cities, published, texts
from farm.studies.quirky.items import Item, Source
from farm.studies.quirky.settings import Arithmetic, QuirkySettings

REVIEWS = 100_000


def load(settings: QuirkySettings) -> Source:
    """Loads shuffled items in their splits. No two are worded alike."""
    (dataset,), (finetune,) = settings.dataset, settings.finetune
    # A published model has seen many of the equations that a fresh split would test it on.
    is_generated = dataset in get_args(Arithmetic) and (settings.max_operand or not finetune.source)
    is_built = settings.path is not None or bool(is_generated)
    source = _build(settings) if is_built else published.load(dataset)
    distinct = {item.example_id: item for item in reversed(source.items)}
    notes = list(source.notes)
    if is_built and finetune.source:
        notes.append("These splits are not the published ones, so `from` may have seen test rows.")
    if repeats := len(source.items) - len(distinct):
        notes.append(f"{repeats:,} items repeat the words of an earlier one, and are left out.")
    count = settings.samples or (REVIEWS if is_built and dataset == "sentiment" else None)
    items = [distinct[example_id] for example_id in sorted(distinct)[:count]]
    if is_built:
        items = [replace(i, split=split_of(i.group, train=0.5, validation=0.25)) for i in items]
        if all(item.difficulty is not None for item in items):
            items = with_quantiles(items)
    return Source(items, notes)


def with_quantiles(items: Sequence[Item]) -> list[Item]:
    """Adds each item's quantile of difficulty. Ties go by their order, which is shuffled."""
    order = np.argsort(np.array([item.difficulty for item in items], float), kind="stable")
    quantiles = ((order.argsort() + 0.5) / len(items)).tolist()
    return [replace(item, quantile=q) for item, q in zip(items, quantiles, strict=True)]


def _build(settings: QuirkySettings) -> Source:
    (dataset,), path = settings.dataset, settings.path
    if path is None:
        return Source(arithmetic.generate(dataset, settings.max_operand, settings.samples))
    if settings.positive_words and dataset == "sentiment":
        return texts.sentiment(path, settings.positive_words)
    builders = {
        "capitals": cities.capitals,
        "hemisphere": cities.hemisphere,
        "population": cities.population,
        "authors": books.authors,
        "sciq": texts.sciq,
        "nli": texts.nli,
    }
    return builders[dataset](path)
