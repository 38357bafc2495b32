"""Gathers the vectors that version 0.1.0 stored under a key for each token into sequences."""

from collections.abc import Iterable

from farm.pipeline.extraction import ShardTask
from farm.prompts import EachToken, Span, tokens_of
from farm.store.index import Index
from farm.store.shards import read_vectors, write_shard
from farm.store.storage import Storage


def adopt_sequences(
    storage: Storage, model_key: str, index: Index, tasks: Iterable[ShardTask]
) -> bool:
    """Stores those of the tasks' sequences whose tokens are all stored. Tells if there were any."""

    def are_stored(keys: list[str], layers: tuple[int, ...]) -> list[bool]:
        sets, numbers = index.missing(keys, layers)
        return [not sets[number] for number in numbers]

    has_any = False
    for task in tasks:
        wanted = [(p, read) for p in task.passes for read in p.reads if isinstance(read, EachToken)]
        firsts = [p.key(model_key, Span(read.ranges[0], read.ranges[0] + 1)) for p, read in wanted]
        by_key = {
            p.key(model_key, read): [p.key(model_key, Span(at, at + 1)) for at in tokens_of(read)]
            for (p, read), has_first in zip(wanted, are_stored(firsts, task.layers), strict=True)
            if has_first
        }
        stored = iter(are_stored([key for keys in by_key.values() for key in keys], task.layers))
        whole = {name: keys for name, keys in by_key.items() if all([next(stored) for _ in keys])}  # noqa: C419
        if keys := [key for keys in whole.values() for key in keys]:
            vectors = (read_vectors(storage, index.locate(keys, layer)) for layer in task.layers)
            lengths, has_any = [*map(len, whole.values())], True
            index.add(write_shard(storage, model_key, [*whole], task.layers, vectors, lengths))
    return has_any
