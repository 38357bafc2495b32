"""What a file's name says of its form."""

from pathlib import PurePath

COMPRESSED = (".gz", ".zst", ".bz2", ".lz4")
JSON = (".json", ".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLES = (".csv", ".tsv", *JSON, *PARQUET, ".arrow", *WORKBOOKS)


def form_of(path: PurePath) -> str:
    """Its suffix, apart from that of any compression."""
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()
