"""Reads, scores and commits one part of a corpus. A bad row gets an error, and stops nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from farm.corpus.folder import count_rows
from farm.corpus.survey import holding
from farm.data.input_file import InputFile
from farm.data.prompt_format import PromptFormat
from farm.data.suffixes import PARQUET
from farm.data.table import Record, Table
from farm.errors import FarmError, printable
from farm.exported.frames import Types, table_with
from farm.exported.scorer import EncodedRow, Run, Scorer
from farm.models.tokens import Tokenizer
from farm.store.storage import Storage
from farm.util.chunks import in_chunks

ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Source:
    file: InputFile
    stamp: tuple[int, int]
    table: Table
    forms: Sequence[PromptFormat]


@dataclass(frozen=True)
class PartTask:
    name: str
    source: Source
    rows: range
    scorer: Scorer
    types: Types
    on_model: str | None
    compiled: bool


class Cursor:
    """Keeps its place in a file, as a worker's parts come in order and text has no index."""

    def __init__(self) -> None:
        self._file, self._row, self._records = "", 0, iter(list[Record]())

    def read(self, source: Source, rows: range) -> list[Record]:
        if source.file.stamp()[0] != source.stamp[0]:
            raise FarmError(f"{source.file} has changed, or differs from node to node.")
        can_seek = source.file.suffix in PARQUET and rows.start > self._row
        if str(source.file) != self._file or rows.start < self._row or can_seek:
            self._file, self._row = str(source.file), rows.start
            self._records = source.table.read(rows.start)
        records = [*islice(self._records, rows.start - self._row, rows.stop - self._row)]
        self._row = rows.stop
        if len(records) != len(rows):
            raise FarmError(f"{source.file} has changed while it was being scored.")
        return records


def score_part(
    storage: Storage, task: PartTask, records: Sequence[Record], tokenizer: Tokenizer, run: Run
) -> Counter[str]:
    parts = [_score(task, chunk, tokenizer, run) for chunk in in_chunks(records, ROWS_AT_ONCE)]
    added = pa.concat_tables(parts)
    added = added.add_column(0, "file", pa.repeat(task.source.table.source, len(added)))
    added = added.add_column(1, "row", pa.array(range(task.rows.start + 1, task.rows.stop + 1)))
    if task.on_model:
        added = added.append_column("on_model", pa.repeat(task.on_model, len(added)))
    storage.write(task.name, table_with([record.cells for record in records], task.types, added))
    return count_rows(added)


def encode_rows(
    source: Source, scorer: Scorer, records: Sequence[Record], tokenizer: Tokenizer
) -> list[EncodedRow | str]:
    """Gives each row's tokens, or else its error."""

    def encode(some: Sequence[Record]) -> list[EncodedRow]:
        table, readings = holding(source.table, some), scorer.readings.values()
        by_probe = zip(readings, source.forms, strict=True)
        return scorer.encode([[*r.prompts(table, form)] for r, form in by_probe], tokenizer)

    encoded = _isolating(encode, [record for record in records if not record.error])
    return [record.error or next(encoded) for record in records]


def _score(task: PartTask, records: Sequence[Record], tokenizer: Tokenizer, run: Run) -> pa.Table:
    rows = encode_rows(task.source, task.scorer, records, tokenizer)
    names = [printable(f"{record.origin}:") for record in records]
    tables, waiting = [], [range(len(rows))]
    while waiting:
        numbers = waiting.pop()
        good = {n: row for n in numbers if not isinstance(row := rows[n], str)}
        try:
            tables.append(task.scorer.score([*good.values()], run))
        except FarmError as error:
            # Only an error that names a row, such as NaN or too little memory, is that row's.
            if (bad := next((n for n in good if str(error).startswith(names[n])), None)) is None:
                raise
            rows[bad] = str(error)
            waiting += numbers[len(numbers) // 2 :], numbers[: len(numbers) // 2]
    scored = pa.concat_tables(tables)
    places = iter(range(len(scored)))
    scored = scored.take(
        pa.array([None if isinstance(r, str) else next(places) for r in rows], "int64")
    )
    errors = [printable(row) if isinstance(row, str) else None for row in rows]
    return scored.append_column("error", pa.array(errors, pa.string()))


def _isolating(
    work: Callable[[Sequence[Record]], list[EncodedRow]], records: Sequence[Record]
) -> Iterator[EncodedRow | str]:
    try:
        yield from work(records) if records else ()
    except FarmError as error:
        if len(records) == 1:
            yield str(error)
            return
        for part in in_chunks(records, -(-len(records) // 16)):
            yield from _isolating(work, part)
