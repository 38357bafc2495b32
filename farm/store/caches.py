"""Caches the summed log-probabilities of answers, and fitted probes, by key.

Probes are filed under their input, so a worker finds them with no index.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from farm.store.storage import Storage
from farm.util.hashing import digest

Candidates = list[dict[str, Any]]

_TENSOR = {"name": pa.string(), "shape": pa.list_(pa.int32()), "data": pa.list_(pa.float32())}
_PROBE = {
    "direction": pa.list_(pa.float32()),
    "bias": pa.float64(),
    "neg_direction": pa.list_(pa.float32()),
    "neg_bias": pa.float64(),
    "combine": pa.string(),
    "scale": pa.float64(),
    "window_size": pa.int32(),
    "tensors": pa.list_(pa.struct(_TENSOR)),
}
_TRAINING = {"seed": pa.int32(), "steps": pa.int32(), "loss": pa.float64(), "penalty": pa.float64()}
_CANDIDATE = pa.struct({"probe": pa.struct(_PROBE), **_TRAINING})
_FITS = pa.schema({"key": pa.string(), "candidates": pa.list_(_CANDIDATE)})
_ANSWERS = pa.schema({"key": pa.string(), "log_prob": pa.float64()})


def write_answers(storage: Storage, model_key: str, log_probs: Mapping[str, float]) -> None:
    _write(storage, f"answers/{model_key}", log_probs, _ANSWERS)


def read_answers(storage: Storage, model_key: str) -> dict[str, float]:
    return _read(storage, f"answers/{model_key}", "log_prob")


def write_fits(storage: Storage, input_key: str, fits: Mapping[str, Candidates]) -> None:
    _write(storage, f"fits/{input_key}", fits, _FITS)


def read_fits(storage: Storage, input_key: str) -> dict[str, Candidates]:
    return _read(storage, f"fits/{input_key}", "candidates")


def fit_keys(storage: Storage, input_key: str) -> set[str]:
    tables = storage.read_intact(f"fits/{input_key}", lambda file: file.read(["key"])).values()
    return {key for table in tables for key in table["key"].to_pylist()}


def _write(storage: Storage, prefix: str, by_key: Mapping[str, Any], schema: pa.Schema) -> None:
    table = pa.table([list(by_key), list(by_key.values())], schema=schema)
    storage.write(f"{prefix}/{digest(list(by_key))}.parquet", table)


def _read(storage: Storage, prefix: str, column: str) -> dict[str, Any]:
    tables = storage.read_intact(prefix, lambda file: file.read(use_threads=False)).values()
    return {row["key"]: row[column] for table in tables for row in table.to_pylist()}
