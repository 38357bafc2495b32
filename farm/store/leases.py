"""Keeps pruning away from what a running sweep may use.

A run claims a model and then looks for a pruner. A pruner announces itself and then looks for
claims. Whichever way the two interleave, one of them sees the other.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from farm.errors import FarmError
from farm.store.storage import Storage

SECONDS_BETWEEN_BEATS = 30
# Generous, as the clocks of a node and of its storage can differ.
SILENT_SECONDS_TO_DEATH = 600


def heart(folder: Storage, name: str) -> Callable[[], None]:
    """A function to call often, which renews the file now and then."""
    last = time.monotonic()
    folder.write_bytes(name)

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > SECONDS_BETWEEN_BEATS:
            last = time.monotonic()
            folder.write_bytes(name)

    return beat


async def claim(folder: Storage, run: str, model_key: str, say: Callable[[str], None]) -> None:
    folder.write_bytes(f"runs/{run}/claims/{model_key}")
    if is_alive(folder, "pruning"):
        say("Waiting for `farm store prune` to end.")
        while is_alive(folder, "pruning"):
            await asyncio.sleep(1)


def claimed(folder: Storage, run: str) -> list[str]:
    return [name.rpartition("/")[2] for name in folder.entries(f"runs/{run}/claims")]


def is_alive(folder: Storage, name: str) -> bool:
    """Whether anything in that part of the store was written of late."""
    return any(entry.age < SILENT_SECONDS_TO_DEATH for entry in folder.walk(name))


@contextmanager
def pruning(folder: Storage) -> Iterator[Callable[[], None]]:
    name = f"pruning/{secrets.token_hex(8)}"
    beat, last = heart(folder, name), time.time()

    def go_on() -> None:
        nonlocal last
        if time.time() - last > SILENT_SECONDS_TO_DEATH / 2:
            raise FarmError(
                "Pruning stalled for so long that runs may not have waited. Run it again."
            )
        last = time.time()
        beat()

    try:
        yield go_on
    finally:
        folder.delete(name)
