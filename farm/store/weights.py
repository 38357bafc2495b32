"""Folders of fine-tuned weights, between the store and a node's own disk."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from platformdirs import user_cache_path

from farm.models.fingerprints import hash_weights
from farm.store.storage import Storage

BYTES_AT_ONCE = 2**24


def put_weights(folder: Storage, name: str, source: Path) -> None:
    for path in source.iterdir():
        with path.open("rb") as original, folder.commit(f"{name}/{path.name}") as copy:
            shutil.copyfileobj(original, copy, BYTES_AT_ONCE)


def fetch_weights(folder: Storage, name: str, is_sound: Callable[[Path], bool]) -> Path | None:
    """Where this node can load them from; None if the store's own are not sound."""
    if isinstance(folder.root, Path):
        return folder.root / name if is_sound(folder.root / name) else None
    cache = Storage(user_cache_path("probe-farm", ensure_exists=True))
    path = Path(cache.path(name))
    with FileLock(cache.path(f"{path.name}.lock")):
        if is_sound(path):
            return path
        shutil.rmtree(path, ignore_errors=True)
        _copy(folder, cache, name)
        return path if is_sound(path) else None


def have_changed(folder: Storage, name: str) -> bool:
    """Whether the store's own weights, and no node's copy, differ from the hash in their name."""
    with TemporaryDirectory(prefix="farm-") as scratch:
        local = folder if isinstance(folder.root, Path) else Storage(Path(scratch))
        if local is not folder:
            _copy(folder, local, name)
        path = Path(local.path(name))
        return hash_weights(path, allow_empty=True) != path.name


def _copy(source: Storage, target: Storage, name: str) -> None:
    for file in source.entries(name):
        with source.stream(file) as original, target.commit(file) as copy:
            shutil.copyfileobj(original, copy, BYTES_AT_ONCE)
