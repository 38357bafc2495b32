"""The summed log-probabilities of answers, by key."""

from collections.abc import Mapping

import pyarrow as pa

from farm.store.storage import Storage
from farm.util.hashing import digest

SCHEMA = pa.schema([("key", pa.string()), ("log_prob", pa.float64())])


def write_answers(folder: Storage, model_key: str, log_probs: Mapping[str, float]) -> None:
    keys = list(log_probs)
    table = pa.table([keys, list(log_probs.values())], schema=SCHEMA)
    folder.write(f"answers/{model_key}/{digest(keys)}.parquet", table)


def read_answers(folder: Storage, model_key: str) -> dict[str, float]:
    tables = folder.intact(f"answers/{model_key}", lambda file: file.read()).values()
    return {row["key"]: row["log_prob"] for table in tables for row in table.to_pylist()}
