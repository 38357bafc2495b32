"""Writes a part of a run's tables."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl
import pyarrow.parquet as pq

from farm.errors import FarmError
from farm.store.schema import StudySql, table_schemas
from farm.store.storage import WRITER_OPTIONS, Storage

ROWS_AT_ONCE = 2**17


@dataclass(frozen=True)
class PartWriter:
    storage: Storage
    run_columns: Mapping[str, str]
    """The run, and any of the sweep, study and model. Each fills the column of its name."""
    part: str
    study_sql: StudySql = ()

    def write(self, tables: Mapping[str, pl.DataFrame]) -> None:
        """Commits a file of each table, replacing any of this part. Absent columns are null."""
        for name, frame in tables.items():
            if frame.is_empty():
                continue
            if (schema := table_schemas(self.study_sql).get(name)) is None:
                raise FarmError(f'There is no table "{name}". Add it to the study\'s schema_sql.')
            if odd := set(frame.columns).difference(schema.names):
                raise FarmError(f'The table "{name}" has no column "{min(odd)}".')
            absent = dict.fromkeys(set(schema.names).difference(frame.columns))
            filled = {c: pl.lit(value) for c, value in {**absent, **self.run_columns}.items()}
            path = f"runs/{self.run_columns['run']}/{name}/{self.part}.parquet"
            with (
                self.storage.commit(path) as file,
                pq.ParquetWriter(file, schema, **WRITER_OPTIONS) as writer,
            ):
                for rows in frame.iter_slices(ROWS_AT_ONCE):
                    table = rows.with_columns(**filled).select(schema.names).to_arrow()
                    writer.write_table(table.cast(schema))
