"""Folders of fine-tuned weights, between the store and a node's own disk."""

import shutil
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from farm.store.folder import Folder

BYTES_AT_ONCE = 2**24


def put_weights(folder: Folder, name: str, source: Path) -> None:
    for path in source.iterdir():
        with path.open("rb") as original, folder.commit(f"{name}/{path.name}") as copy:
            shutil.copyfileobj(original, copy, BYTES_AT_ONCE)


def fetch_weights(folder: Folder, name: str, *, afresh: bool) -> Path:
    """Where this node can load them from. Their name is their hash, so no copy goes stale."""
    if isinstance(folder.root, Path):
        return folder.root / name
    cache = Folder(user_cache_path("probe-farm", ensure_exists=True))
    with FileLock(cache.path(f"{Path(name).name}.lock")):
        if afresh:
            shutil.rmtree(cache.path(name), ignore_errors=True)
        for file in folder.entries(name):
            if not cache.exists(file):
                with folder.stream(file) as original, cache.commit(file) as copy:
                    shutil.copyfileobj(original, copy, BYTES_AT_ONCE)
    return Path(cache.path(name))
