"""Fitted probes, by key. They are filed under their input, so a worker finds them with no index."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from farm.store.storage import Storage
from farm.util.hashing import digest

Candidates = list[dict[str, Any]]

_PROBE = pa.struct(
    [
        ("direction", pa.list_(pa.float32())),
        ("bias", pa.float64()),
        ("neg_direction", pa.list_(pa.float32())),
        ("neg_bias", pa.float64()),
        ("combine", pa.string()),
        ("scale", pa.float64()),
    ]
)
_CANDIDATE = pa.struct(
    [
        ("probe", _PROBE),
        ("seed", pa.int32()),
        ("steps", pa.int32()),
        ("loss", pa.float64()),
        ("penalty", pa.float64()),
    ]
)
SCHEMA = pa.schema([("key", pa.string()), ("candidates", pa.list_(_CANDIDATE))])


def write_fits(folder: Storage, input_key: str, fits: Mapping[str, Candidates]) -> None:
    keys = list(fits)
    table = pa.table([keys, list(fits.values())], schema=SCHEMA)
    folder.write(f"fits/{input_key}/{digest(keys)}.parquet", table)


def read_fits(folder: Storage, input_key: str) -> dict[str, Candidates]:
    tables = folder.intact(f"fits/{input_key}", lambda file: file.read(use_threads=False)).values()
    return {row["key"]: row["candidates"] for table in tables for row in table.to_pylist()}
