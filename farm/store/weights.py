"""Copies folders of fine-tuned weights between the store and a node's own disk."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from platformdirs import user_cache_path

from farm.models.fingerprints import hash_weights
from farm.store.storage import Storage

BYTES_AT_ONCE = 2**24


def put_weights(storage: Storage, name: str, source: Path) -> None:
    for path in source.iterdir():
        with path.open("rb") as original, storage.commit(f"{name}/{path.name}") as copy:
            shutil.copyfileobj(original, copy, BYTES_AT_ONCE)


def fetch_weights(storage: Storage, name: str, is_intact: Callable[[Path], bool]) -> Path | None:
    """Returns a folder that this node can load them from, or None if the store's are damaged."""
    if isinstance(storage.root, Path):
        return storage.root / name if is_intact(storage.root / name) else None
    cache = Storage(user_cache_path("probe-farm", ensure_exists=True))
    path = Path(cache.path(name))
    with FileLock(cache.path(f"{path.name}.lock")):
        if is_intact(path):
            return path
        shutil.rmtree(path, ignore_errors=True)
        _copy(storage, cache, name)
        return path if is_intact(path) else None


def are_damaged(storage: Storage, name: str) -> bool:
    """Tells whether the store's own weights, not a node's copy, differ from their name's hash."""
    with TemporaryDirectory(prefix="farm-") as scratch:
        local = storage if isinstance(storage.root, Path) else Storage(Path(scratch))
        if local is not storage:
            _copy(storage, local, name)
        path = Path(local.path(name))
        return hash_weights(path, allow_empty=True) != path.name


def _copy(source: Storage, target: Storage, name: str) -> None:
    for file in source.entries(name):
        with source.stream(file) as original, target.commit(file) as copy:
            shutil.copyfileobj(original, copy, BYTES_AT_ONCE)
