"""Extraction: from a request to shards of missing work, and from such a shard to the store."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from farm.models.edits import Edit
from farm.models.model import Model
from farm.models.passes import Outputs, Pass
from farm.models.tokens import Tokenizer, answer_spans
from farm.models.trie import in_prefix_order, new_nodes, partition, split_by_sharing
from farm.prompts import Read, Span
from farm.requests import Extract, Extracted, Slice
from farm.store.caches import write_answers
from farm.store.shards import Index, Shard, write_shard
from farm.store.storage import Storage

SHARD_BYTES = 256 * 2**20
"""Of vectors as float32."""
SHARD_NODES = 8192
"""In a request of up to `SMALL_REQUEST_NODES`. It bounds the work that a kill loses."""
SMALL_REQUEST_NODES = 2**16
# About a minute of an H100's passes, which is when compiling has paid for itself.
COMPILE_OPERATIONS = 3e16
# A narrower model is held back by its small kernels, and takes about as long as one of this width.
MIN_EFFECTIVE_WIDTH = 2048


@dataclass(frozen=True)
class ShardTask:
    """Passes, each of whose reads is missing at all of `layers`."""

    passes: Sequence[Pass]
    layers: tuple[int, ...]
    nodes: int
    """The distinct prefixes that go through the model's blocks, less those of other tasks."""
    compiled: bool
    """Whether the whole request is large enough to pay for compiling."""

    @property
    def vectors(self) -> int:
        return len(self.layers) * sum(len(p.reads) for p in self.passes)


@dataclass(frozen=True)
class ShardReceipt:
    shard: Shard | None
    log_probs: Mapping[str, float]


class ExtractionPlan:
    """A request in tokens and keys."""

    def __init__(self, request: Extract, model: Model, tokenizer: Tokenizer) -> None:
        self.layers = tuple(sorted(set(request.layers)))
        self._key = model.key
        encodings = tokenizer.encode(request.prompts)
        edits: Sequence[Edit | None] = request.edits or [None] * len(encodings)
        bare = [
            Pass(e.name, e.tokens, edit=edit, edited=e.edited(edit) if edit else ())
            for e, edit in zip(encodings, edits, strict=True)
        ]
        # Prompts with the same tokens and edit make one pass.
        reads: dict[str, set[Read]] = defaultdict(set)
        answers: dict[str, set[Span]] = defaultdict(set)

        def add_key(wanted: dict[str, set[Any]], prompt: int, span: Read) -> str:
            wanted[bare[prompt].identity].add(span)
            return bare[prompt].key(self._key, span)

        self.vectors: dict[str, Slice] = {}
        self.rows: dict[str, list[int]] = {}
        for position in request.positions:
            located = [(n, span) for n, e in enumerate(encodings) for span in e.locate(position)]
            self.vectors[position.name] = Slice(tuple(add_key(reads, *read) for read in located))
            self.rows[position.name] = [row for row, _ in located]
        self._contrasts = []
        for pair in request.contrasts:
            first, second = pair.first, pair.second
            spans = answer_spans(encodings[first], encodings[second], pair.span, pair.whole)
            keys = add_key(answers, first, spans[0]), add_key(answers, second, spans[1])
            self._contrasts.append(keys)

        self._passes = in_prefix_order(
            forward_pass.with_outputs(sorted(reads[name]), sorted(answers[name]))
            for name, forward_pass in {p.identity: p for p in reversed(bare)}.items()
        )
        self.vector_count = len(self.layers) * sum(len(p.reads) for p in self._passes)
        # Both are decided before anything stored is left out, so that packing and kernels, and
        # with them rounding, are the same on any number of workers and after any kill.
        nodes, width = sum(new_nodes(self._passes)), model.checkpoint.width
        depth = model.checkpoint.layers if request.contrasts else max(self.layers, default=0)
        operations = 24 * max(width, MIN_EFFECTIVE_WIDTH) ** 2 * depth * nodes
        self._compiled = operations >= COMPILE_OPERATIONS
        self._shards = _shards(self._passes, nodes, 4 * width * len(self.layers))

    def tasks(self, index: Index, log_probs: Mapping[str, float]) -> Iterator[ShardTask]:
        """Yields the work that the store lacks, shard by shard."""
        missing = {p.identity: dict(self._missing(p, index, log_probs)) for p in self._passes}
        nodes: dict[tuple[tuple[int, ...], str], int] = {}
        for layers, passes in _by_layers(self._passes, missing).items():
            names = ((layers, p.identity) for p in passes)
            nodes.update(zip(names, new_nodes(passes), strict=True))
        for shard in self._shards:
            for layers, passes in _by_layers(shard, missing).items():
                is_lookup = layers == (0,) and not any(p.answers for p in passes)
                count = 0 if is_lookup else sum(nodes[layers, p.identity] for p in passes)
                yield ShardTask(passes, layers, count, self._compiled)

    def result(self, log_probs: Mapping[str, float]) -> Extracted:
        log_odds = [log_probs[first] - log_probs[second] for first, second in self._contrasts]
        return Extracted(self.vectors, self.rows, np.array(log_odds))

    def _missing(
        self, forward_pass: Pass, index: Index, log_probs: Mapping[str, float]
    ) -> Iterator[tuple[tuple[int, ...], Pass]]:
        """Yields what is left of a pass, once for each set of layers that some reads lack."""
        reads, key = defaultdict(list), partial(forward_pass.key, self._key)
        for span in forward_pass.reads:
            if layers := index.missing(key(span), self.layers):
                reads[layers].append(span)
        answers = tuple(span for span in forward_pass.answers if key(span) not in log_probs)
        for layers, spans in reads.items():
            yield layers, forward_pass.with_outputs(spans, answers)
            answers = ()
        if answers:
            yield (), forward_pass.with_outputs((), answers)


def _shards(passes: Sequence[Pass], nodes: int, read_bytes: int) -> list[Sequence[Pass]]:
    """Cuts passes in prefix order. Those that share nothing go by length, to need no padding."""
    # The number of files, and the work in each, both grow as the root of the request's size.
    max_nodes = int(SHARD_NODES * math.sqrt(max(1, nodes / SMALL_REQUEST_NODES)))
    sharing, alone = split_by_sharing(passes)
    return partition([*sharing, *alone], nodes=max_nodes, reads=SHARD_BYTES // (read_bytes or 1))


def _by_layers(
    passes: Sequence[Pass], missing: Mapping[str, Mapping[tuple[int, ...], Pass]]
) -> dict[tuple[int, ...], list[Pass]]:
    groups = defaultdict(list)
    for forward_pass in passes:
        for layers, rest in missing[forward_pass.identity].items():
            groups[layers].append(rest)
    return groups


def commit_shard(
    storage: Storage, model_key: str, layers: tuple[int, ...], outputs: Outputs
) -> ShardReceipt:
    keys = [p.key(model_key, span) for p in outputs.passes for span in p.reads]
    answer_keys = [p.key(model_key, span) for p in outputs.passes for span in p.answers]
    log_probs = dict(zip(answer_keys, outputs.log_probs.tolist(), strict=True))
    # Answers go first: if the vectors do not follow, the same passes are packed the same way again.
    if log_probs:
        write_answers(storage, model_key, log_probs)
    shard = write_shard(storage, model_key, keys, layers, outputs.by_layer()) if keys else None
    return ShardReceipt(shard, log_probs)
