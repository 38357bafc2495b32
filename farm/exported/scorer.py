"""Scores rows with several probes in one pass of their model, whatever runs it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from farm.exported.reading import Reading
from farm.models.passes import Outputs, Pass
from farm.models.tokens import Encoding, Tokenizer
from farm.probes.probe import Lengths, Probe, Vectors
from farm.prompts import Prompt, Read, vector_count
from farm.util.ragged import cut_by_size, ranges

Run = Callable[[Sequence[Pass], Sequence[int]], Outputs]
"""Runs passes, and reads them at some layers."""

BYTES_AT_ONCE = 2**27
"""Of vectors as float32."""
_TYPES = {"score": pa.float64(), "flagged": pa.bool_()}
_TYPES |= {"tokens": pa.list_(pa.string()), "token_scores": pa.list_(pa.float64())}


class Wanted(NamedTuple):
    encoding: Encoding
    read: Read


EncodedRow = Sequence[Sequence[Wanted]]
"""For each probe: the read of each side, and then that of the tokens to be shaded, if any."""


@dataclass(frozen=True)
class Scorer:
    readings: Mapping[str, Reading]
    """By the ending of their columns' names."""
    with_tokens: bool = False

    @property
    def layers(self) -> list[int]:
        return sorted({reading.card.layer for reading in self.readings.values()})

    @property
    def schema(self) -> pa.Schema:
        fields = []
        for ending, reading in self.readings.items():
            names = ["score", *["flagged"] * (reading.card.threshold is not None)]
            names += ["tokens", "token_scores"] * bool(self.with_tokens and reading.shaded)
            fields += [(name + ending, _TYPES[name]) for name in names]
        return pa.schema(fields)

    def encode(self, prompts: Sequence[Sequence[Prompt]], tokenizer: Tokenizer) -> list[EncodedRow]:
        """`prompts` has each probe's prompt for each row."""
        tokenizer, by_probe = tokenizer.with_cache(), []
        for reading, own in zip(self.readings.values(), prompts, strict=True):
            wordings = [*map(reading.wordings, own)]
            encodings = tokenizer.stream([prompt for sides in wordings for prompt in sides])
            positions = [reading.position, *([reading.shaded] if self.with_tokens else ())]
            by_row = ([next(encodings) for _ in sides] for sides in wordings)
            by_probe.append(
                [[Wanted(e, e.locate(p)) for p in positions for e in r] for r in by_row]
            )
        return [*zip(*by_probe, strict=True)]

    def score(self, rows: Sequence[EncodedRow], run: Run) -> pa.Table:
        width = next(iter(self.readings.values())).card.model.width
        most = BYTES_AT_ONCE // (4 * width * len(self.layers))
        sizes = (sum(vector_count(w.read) for wanted in row for w in wanted) for row in rows)
        columns = [[*self._columns(rows[part], run)] for part in cut_by_size(sizes, most)]
        schema = self.schema
        return pa.concat_tables(
            [schema.empty_table(), *(pa.table(c, schema=schema) for c in columns)]
        )

    def _columns(self, rows: Sequence[EncodedRow], run: Run) -> Iterator[Any]:
        vectors = _Vectors([w for row in rows for wanted in row for w in wanted], self.layers, run)
        for reading, own in zip(self.readings.values(), zip(*rows, strict=True), strict=True):
            probe, card = reading.probe, reading.card
            reads = [vectors.of(wanted, card.layer) for wanted in zip(*own, strict=True)]
            if card.is_pair and isinstance(probe, Probe):
                yield (scores := probe(*(side for side, _ in reads)).numpy())
            else:
                yield (scores := probe.score(*reads[0]).numpy())
            if card.threshold is not None:
                yield scores > card.threshold
            if self.with_tokens:
                features = probe.features(reads[1][0]).split(reads[1][1].tolist())
                shaded = zip((wanted[1] for wanted in own), features, strict=True)
                yield [wanted[1].encoding.pieces() for wanted in own]
                yield [e.aligned(read, probe.token_scores(f).tolist()) for (e, read), f in shaded]


class _Vectors:
    """Runs each distinct list of tokens once, with all that is wanted of it."""

    def __init__(self, wanted: Sequence[Wanted], layers: Sequence[int], run: Run) -> None:
        reads: dict[tuple[int, ...], dict[Read, str]] = defaultdict(dict)
        for encoding, read in wanted:
            reads[encoding.tokens].setdefault(read, encoding.name)
        passes = [Pass(next(iter(own.values())), tokens, (*own,)) for tokens, own in reads.items()]
        outputs, start = run(passes, layers), 0
        self._matrices, self._starts = dict(zip(layers, outputs.by_layer(), strict=True)), {}
        for forward_pass in outputs.passes:
            for read in forward_pass.reads:
                self._starts[forward_pass.tokens, read] = start
                start += vector_count(read)

    def of(self, wanted: Sequence[Wanted], layer: int) -> tuple[Vectors, Lengths]:
        starts = np.array([self._starts[encoding.tokens, read] for encoding, read in wanted])
        lengths = np.array([vector_count(read) for _, read in wanted])
        vectors = self._matrices[layer][ranges(starts, lengths)]
        return torch.from_numpy(vectors), torch.from_numpy(lengths)
