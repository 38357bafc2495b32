"""The suffixes of the file formats that can be read."""

from pathlib import PurePath

COMPRESSED = (".gz", ".zst", ".bz2", ".lz4")
JSON = (".json", ".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLES = (".csv", ".tsv", *JSON, *PARQUET, ".arrow", *WORKBOOKS)


def format_suffix(path: PurePath) -> str:
    """Returns a file's suffix, apart from that of any compression."""
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()
