"""Extraction: from a request to shards of missing work, and from such a shard to the store."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from farm.models.model import Model
from farm.models.passes import Outputs, Pass
from farm.models.tokens import Tokenizer, answer_spans
from farm.models.trie import count_nodes, in_prefix_order, partition, shared_length
from farm.prompts import Span
from farm.requests import Extract, Extracted, Slice
from farm.store.answers import write_answers
from farm.store.folder import Folder
from farm.store.shards import Index, Shard, write_shard

SHARD_BYTES = 256 * 2**20
# Bounds the work that a kill loses where vectors are few for their tokens.
SHARD_NODES = 8192


@dataclass(frozen=True)
class ShardTask:
    """Passes in prefix order, each of whose reads is missing at all of `layers`."""

    passes: Sequence[Pass]
    layers: tuple[int, ...]
    nodes: int
    """The distinct prefixes that go through the model's blocks, less those of the task before."""

    @property
    def vectors(self) -> int:
        return len(self.layers) * sum(len(one.reads) for one in self.passes)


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
        bare = [Pass(encoding.name, encoding.tokens) for encoding in encodings]
        if request.edits:
            bare = [
                replace(one, edit=edit, edited=encoding.edited(edit))
                for one, encoding, edit in zip(bare, encodings, request.edits, strict=True)
            ]
        # Prompts with the same tokens and edit make one pass.
        reads: dict[str, set[Span]] = defaultdict(set)
        answers: dict[str, set[Span]] = defaultdict(set)

        def want(wanted: dict[str, set[Span]], prompt: int, span: Span) -> str:
            wanted[bare[prompt].identity].add(span)
            return bare[prompt].key(self._key, span)

        self.vectors: dict[str, Slice] = {}
        self.rows: dict[str, list[int]] = {}
        for position in request.positions:
            found = [
                (n, span) for n, each in enumerate(encodings) for span in each.locate(position)
            ]
            self.vectors[position.name] = Slice(tuple(want(reads, *each) for each in found))
            self.rows[position.name] = [row for row, _ in found]
        self._contrasts = []
        for pair in request.contrasts:
            first, second = answer_spans(
                encodings[pair.first], encodings[pair.second], pair.span, pair.whole
            )
            self._contrasts.append(
                (want(answers, pair.first, first), want(answers, pair.second, second))
            )

        passes = in_prefix_order(
            replace(one, reads=tuple(sorted(reads[name])), answers=tuple(sorted(answers[name])))
            for name, one in {one.identity: one for one in reversed(bare)}.items()
        )
        self.vector_count = len(self.layers) * sum(len(one.reads) for one in passes)
        # Cut before anything stored is left out, so that packing, and with it rounding, is the
        # same however many workers there are and wherever an earlier run died.
        reads_each = -(-sum(map(len, self.rows.values())) // len(bare))
        pass_bytes = 4 * model.checkpoint.width * len(self.layers) * reads_each
        self._shards = partition(
            passes, nodes=SHARD_NODES, count=SHARD_BYTES // (pass_bytes or 1) or 1
        )

    def tasks(self, index: Index, log_probs: Mapping[str, float]) -> Iterator[ShardTask]:
        """The work that the store lacks."""
        last: dict[tuple[int, ...], tuple[int, ...]] = {}
        for shard in self._shards:
            by_layers = defaultdict(list)
            for one in shard:
                for layers, rest in self._missing(one, index, log_probs):
                    by_layers[layers].append(rest)
            for layers, passes in by_layers.items():
                nodes = count_nodes(passes) - shared_length(last.get(layers, ()), passes[0].symbols)
                last[layers] = passes[-1].symbols
                is_lookup = layers == (0,) and not any(one.answers for one in passes)
                yield ShardTask(passes, layers, 0 if is_lookup else nodes)

    def result(self, log_probs: Mapping[str, float]) -> Extracted:
        log_odds = [log_probs[first] - log_probs[second] for first, second in self._contrasts]
        return Extracted(self.vectors, self.rows, np.array(log_odds))

    def _missing(
        self, one: Pass, index: Index, log_probs: Mapping[str, float]
    ) -> Iterator[tuple[tuple[int, ...], Pass]]:
        """What is left of a pass, once for each set of layers that some of its reads lack."""
        reads = defaultdict(list)
        for span in one.reads:
            if layers := index.missing(one.key(self._key, span), self.layers):
                reads[layers].append(span)
        answers = tuple(span for span in one.answers if one.key(self._key, span) not in log_probs)
        for layers, spans in reads.items():
            yield layers, replace(one, reads=tuple(spans), answers=answers)
            answers = ()
        if answers:
            yield (), replace(one, reads=(), answers=answers)


def commit_shard(
    folder: Folder, model_key: str, layers: tuple[int, ...], outputs: Outputs
) -> ShardReceipt:
    keys = [one.key(model_key, span) for one in outputs.passes for span in one.reads]
    answer_keys = [one.key(model_key, span) for one in outputs.passes for span in one.answers]
    log_probs = dict(zip(answer_keys, outputs.log_probs.tolist(), strict=True))
    # Answers go first: if the vectors do not follow, the same passes are packed the same way again.
    if log_probs:
        write_answers(folder, model_key, log_probs)
    shard = write_shard(folder, model_key, keys, layers, outputs.vectors) if keys else None
    return ShardReceipt(shard, log_probs)
