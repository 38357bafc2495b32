"""Extraction: from a request to shards of missing work, and from such a shard to the store."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from farm.models.model import Model
from farm.models.passes import Outputs, Pass
from farm.models.tokens import Encoding, Tokenizer
from farm.models.trie import cut, sharing_order
from farm.pipeline.contrasts import AnswerFinder
from farm.pipeline.pass_table import COLUMNS, PassTable, Symbols, pack, pack_read
from farm.prompt_table import frame_in_chunks
from farm.prompts import EachToken, Prompt, vector_count
from farm.requests import Extract, Extracted, Slice
from farm.store.caches import write_answers
from farm.store.index import Index
from farm.store.shards import Shard, write_shard
from farm.store.storage import Storage
from farm.util.chunks import in_chunks

SHARD_BYTES = 256 * 2**20
"""Of vectors as float32."""
SHARD_NODES = 8192
"""In a request of up to `SMALL_REQUEST_NODES`. It bounds the work that a kill loses."""
SMALL_REQUEST_NODES = 2**16
PROMPTS_AT_ONCE = 1024
# About a minute of an H100's passes, which is when compiling has paid for itself.
COMPILE_OPERATIONS = 3e16
# A narrower model is held back by its small kernels, and takes about as long as one of this width.
MIN_EFFECTIVE_WIDTH = 2048

_PROMPTS = {"name": pl.String, "symbols": pl.Binary, "edit": pl.UInt32}
# A read's `source` is its position's number. An answer's is its place among the contrasts' answers.
_OUTPUTS = {"source": pl.UInt32, "prompt": pl.UInt32, "span": pl.Binary, "key": pl.String}
_READS = _OUTPUTS | {"vectors": pl.UInt32}


@dataclass(frozen=True)
class ShardTask:
    """Passes, each of whose reads is missing at all of `layers`."""

    passes: Sequence[Pass]
    layers: tuple[int, ...]
    nodes: int
    """The distinct prefixes that go through the model's blocks, less those of other tasks."""
    compiled: bool
    """Whether the whole request is large enough to pay for compiling."""
    vectors: int = 0
    """How many it stores, at all layers together."""


@dataclass(frozen=True)
class ShardReceipt:
    shards: Sequence[Shard]
    log_probs: Mapping[str, float]


class ExtractionPlan:
    """A request in tokens and keys, as tables of its distinct passes, reads and answers."""

    def __init__(self, request: Extract, model: Model, tokenizer: Tokenizer) -> None:
        self.layers, self._key = tuple(sorted(set(request.layers))), model.key
        self._edits = dict(enumerate(dict.fromkeys(request.edits)))
        self._symbols = Symbols(self._edits.values())
        prompts, reads, answers = self._tabulate(request, tokenizer)
        self.vectors, self._encoding = {}, partial(_encode_one, tokenizer, request.prompts)
        for number, position in enumerate(request.positions):
            own = reads.filter(source=number)
            lengths = own["vectors"].to_numpy().astype(int) if position.pool == "each" else None
            self.vectors[position.name] = Slice(own["key"], lengths)
        self._contrast_keys = answers.sort("source")["key"]

        # Prompts with the same tokens and edit make one pass. Passes are numbered in prefix order.
        numbers = (prompts["symbols"].rank("dense") - 1).alias("pass")
        self._passes = prompts.with_columns(numbers).unique("pass", keep="first").sort("pass")
        self._lengths = self._passes["symbols"].bin.size().to_numpy() // self._symbols.size
        self._reads, self._answers = (
            outputs.select(pl.exclude("source", "prompt"), numbers.gather(outputs["prompt"]))
            .unique("key")
            .sort("pass", "span")
            for outputs in (reads, answers)
        )
        self.vector_count = len(self.layers) * int(self._reads["vectors"].cast(pl.Int64).sum())
        # Both are decided before anything stored is left out, so that packing and kernels, and
        # with them rounding, are the same on any number of workers and after any kill.
        shared, width = self._shared(np.arange(len(self._passes))), model.checkpoint.width
        nodes = int(self._lengths.sum()) - sum(shared)
        depth = model.checkpoint.layers if request.contrasts else max(self.layers, default=0)
        self._compiled = pays_to_compile(nodes, width, depth)
        self._places = self._cut(shared, shard_limits(nodes, 4 * width * len(self.layers)))

    def tasks(self, index: Index, log_probs: Mapping[str, float]) -> Iterator[ShardTask]:
        """Yields the work that the store lacks, shard by shard."""
        layer_sets, lacking = self._lacking(index, log_probs)
        by_set = (rows.sort("pass") for rows in lacking.partition_by("layers"))
        counted = [rows.with_columns(nodes=self._new_nodes(rows["pass"])) for rows in by_set]
        if not counted:
            return
        work = pl.concat(counted).join(self._places, "pass").sort("place", "layers")
        for rows in work.partition_by("shard", "layers"):
            layers, passes = layer_sets[rows["layers"][0]], self._passes[rows["pass"]]
            table = passes.hstack(rows.select("reads", "answers")).select(COLUMNS).to_arrow()
            edits = {number: self._edits[number] for number in passes["edit"].drop_nulls().unique()}
            is_lookup = layers == (0,) and rows["answers"].is_null().all()
            nodes = 0 if is_lookup else int(rows["nodes"].sum())
            vectors = len(layers) * int(rows["vectors"].sum())
            yield ShardTask(PassTable(table, edits), layers, nodes, self._compiled, vectors)

    def result(self, log_probs: Mapping[str, float]) -> Extracted:
        values = np.fromiter(map(log_probs.__getitem__, self._contrast_keys), float)
        return Extracted(self.vectors, values[::2] - values[1::2], self._encoding)

    def _tabulate(self, request: Extract, tokenizer: Tokenizer) -> list[pl.DataFrame]:
        """Gives a row for each prompt, for each read and for each answer."""
        finder = AnswerFinder(request.contrasts, len(request.prompts))
        edit_numbers = {edit: number for number, edit in self._edits.items()}
        if request.edits and len(request.edits) != len(request.prompts):
            raise ValueError("A request has no edits, or one for each prompt.")

        def pass_of(prompt: int, encoding: Encoding) -> Pass:
            edit = request.edits[prompt] if request.edits else None
            edited = encoding.edited(edit) if edit else ()
            return Pass(encoding.name, encoding.tokens, edit=edit, edited=edited)

        schemas = _PROMPTS, _READS, _OUTPUTS
        frames = [[pl.DataFrame(schema=schema)] for schema in schemas]
        for chunk in in_chunks(enumerate(tokenizer.stream(request.prompts)), PROMPTS_AT_ONCE):
            prompts, reads, answers = tables = [list[Any]() for _ in schemas]
            for n, encoding in chunk:
                whole = pass_of(n, encoding)
                number = whole.edit and edit_numbers[whole.edit]
                prompts.append((whole.name, self._symbols.pack(whole), number))
                for source, position in enumerate(request.positions):
                    key = whole.key(self._key, read := encoding.locate(position))
                    reads.append((source, n, pack_read(read), key, vector_count(read)))
                for source, side, its_encoding, span in finder.add(n, encoding):
                    key = (whole if side == n else pass_of(side, its_encoding)).key(self._key, span)
                    answers.append((source, side, pack(span), key))
            for parts, rows, schema in zip(frames, tables, schemas, strict=True):
                parts.append(frame_in_chunks(rows, schema))
        return [pl.concat(parts, rechunk=True) for parts in frames]

    def _shared(self, passes: Any) -> list[int]:
        return self._symbols.shared_with_previous(self._passes["symbols"].gather(passes))

    def _new_nodes(self, passes: pl.Series) -> pl.Series:
        return pl.Series(self._lengths[passes.to_numpy()] - np.array(self._shared(passes)))

    def _cut(self, shared: Sequence[int], limits: tuple[int, int]) -> pl.DataFrame:
        """Gives each pass its shard. Those that share nothing go by length, to need no padding."""
        order = np.concatenate(sharing_order(self._lengths.tolist(), shared))
        passes, vectors = (self._reads[column].to_numpy() for column in ("pass", "vectors"))
        counts = np.bincount(passes, vectors, len(order)).astype(int)[order]
        runs = cut(self._lengths[order].tolist(), self._shared(order), counts.tolist(), *limits)
        shards = np.arange(len(runs)).repeat([run.stop - run.start for run in runs])
        places = pl.DataFrame({"pass": order, "shard": shards}).cast(pl.UInt32)
        return places.with_row_index("place")

    def _lacking(
        self, index: Index, log_probs: Mapping[str, float]
    ) -> tuple[list[tuple[int, ...]], pl.DataFrame]:
        """Gives what is left of each pass, once for each set of layers that some reads lack.

        The column `layers` numbers those sets. A pass's answers go with the first of them.
        """
        layer_sets, numbers = index.missing(self._reads["key"], self.layers)
        is_missing = np.array([bool(layers) for layers in layer_sets], bool)[numbers]
        reads = self._reads.with_columns(layers=numbers).filter(is_missing)
        by_pass = reads.group_by("pass", "layers", maintain_order=True)
        reads = by_pass.agg(pl.sum("vectors"), reads="span")
        unknown = np.fromiter((key not in log_probs for key in self._answers["key"]), bool)
        answers = self._answers.filter(unknown).group_by("pass").agg(answers="span")
        firsts = reads.select("pass", "layers").unique("pass", keep="first")
        answers = answers.join(firsts, "pass", "left")
        answers = answers.with_columns(pl.col("layers").fill_null(len(layer_sets)))
        return [*layer_sets, ()], reads.join(answers, ["pass", "layers"], "full", coalesce=True)


def _encode_one(tokenizer: Tokenizer, prompts: Sequence[Prompt], number: int) -> Encoding:
    return tokenizer.encode([prompts[number]])[0]


def pays_to_compile(tokens: int, width: int, depth: int) -> bool:
    return 24 * max(width, MIN_EFFECTIVE_WIDTH) ** 2 * depth * tokens >= COMPILE_OPERATIONS


def shard_limits(nodes: int, read_bytes: int) -> tuple[int, int]:
    """Gives the most nodes and reads in a shard of a request that has so many nodes in all."""
    # The number of files, and the work in each, both grow as the root of the request's size.
    most_nodes = int(SHARD_NODES * math.sqrt(max(1, nodes / SMALL_REQUEST_NODES)))
    return most_nodes, SHARD_BYTES // (read_bytes or 1)


def commit_shard(
    storage: Storage, model_key: str, layers: tuple[int, ...], outputs: Outputs
) -> ShardReceipt:
    answer_keys = [p.key(model_key, span) for p in outputs.passes for span in p.answers]
    log_probs = dict(zip(answer_keys, outputs.log_probs.tolist(), strict=True))
    # Answers go first: if the vectors do not follow, the same passes are packed the same way again.
    if log_probs:
        write_answers(storage, model_key, log_probs)
    reads = [(p.key(model_key, read), read) for p in outputs.passes for read in p.reads]
    counts, shards = [vector_count(read) for _, read in reads], []
    is_sequence = np.array([isinstance(read, EachToken) for _, read in reads], bool)
    for are_sequences in np.unique(is_sequence):
        is_own = is_sequence == are_sequences
        rows = slice(None) if is_own.all() else is_own.repeat(counts)
        keys, lengths = [key for key, _ in compress(reads, is_own)], [*compress(counts, is_own)]
        vectors = (matrix[rows] for matrix in outputs.by_layer())
        shard = write_shard(storage, model_key, keys, layers, vectors, lengths * int(are_sequences))
        shards.append(shard)
    return ShardReceipt(shards, log_probs)
