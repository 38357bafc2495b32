"""The hash that stands for a folder of weights."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from farm.errors import FarmError
from farm.util.hashing import digest

ADAPTER = "adapter_config.json"
# These are hashed too, as an exported probe must find its texts tokenised as they were.
TOKENIZER_FILES = ("token*", "vocab*", "merges*", "chat_template*")
CONFIG_FILES = ("config.json", ADAPTER, "*.index.json", "*.py", *TOKENIZER_FILES)
# File times can be this coarse, so a younger file could change again and keep them.
SETTLED_SECONDS = 2


def hash_weights(folder: Path, *, allow_empty: bool = False) -> str:
    """Hashes every byte of a folder's weights, configuration and tokenizer."""
    return _hash_files(_files(folder, allow_empty))


def cached_hash(folder: Path, *, allow_empty: bool = False) -> str:
    """Returns `hash_weights`, cached while the files keep their sizes, times and inodes."""
    files, start = _files(folder, allow_empty), time.time()
    state = _file_stats(files)
    cache_file = user_cache_path("probe-farm") / "hashes" / digest(str(folder))
    with suppress(OSError, ValueError):
        cached_state, cached = json.loads(cache_file.read_bytes())
        if cached_state == digest(state, cached):
            return str(cached)
    hashed = _hash_files(files)
    is_settled = all(path.stat().st_ctime < start - SETTLED_SECONDS for path in files)
    if is_settled and state == _file_stats(files):
        with suppress(OSError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            cache_file.write_text(json.dumps([digest(state, hashed), hashed]))
    return hashed


def _files(folder: Path, allow_empty: bool) -> list[Path]:
    weights = sorted([*folder.glob("*.safetensors"), *folder.glob("*_model*.bin")])
    if not weights and not allow_empty:
        raise FarmError(f"{folder} holds no weights. Name a folder written by save_pretrained.")
    settings = sorted(path for name in CONFIG_FILES for path in folder.glob(name) if path.is_file())
    return [*settings, *weights]


def _file_stats(files: list[Path]) -> list[tuple[object, ...]]:
    # A program can put a file's modification time back, but not its change time.
    stats = ((path.name, path.stat()) for path in files)
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]


def _hash_files(files: list[Path]) -> str:
    def hash_file(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return path.name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return digest(dict(threads.map(hash_file, files)))
