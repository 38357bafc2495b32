"""Keeps pruning away from what a running sweep may use.

A run leases a model and then looks for a pruner. A pruner announces itself and then looks for
leases. Whichever way the two interleave, one of them sees the other.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from farm.errors import FarmError
from farm.store.storage import Storage

HEARTBEAT_INTERVAL_SECONDS = 30
# Generous, as the clocks of a node and of its storage can differ.
HEARTBEAT_TIMEOUT_SECONDS = 600


def start_heartbeat(storage: Storage, name: str) -> Callable[[], None]:
    """Writes a file, and returns a function to call often, which renews it now and then."""
    last = time.monotonic()
    storage.write_bytes(name)

    def beat() -> None:
        nonlocal last
        if time.monotonic() - last > HEARTBEAT_INTERVAL_SECONDS:
            last = time.monotonic()
            storage.write_bytes(name)

    return beat


async def acquire(storage: Storage, run: str, model_key: str, say: Callable[[str], None]) -> None:
    """Leases a model's activations for a run, and waits until no prune is under way."""
    storage.write_bytes(f"runs/{run}/claims/{model_key}")
    if is_alive(storage, "pruning"):
        say("Waiting for `farm store prune` to end.")
        while is_alive(storage, "pruning"):
            await asyncio.sleep(1)


def leased_models(storage: Storage, run: str) -> list[str]:
    return [name.rpartition("/")[2] for name in storage.entries(f"runs/{run}/claims")]


def is_alive(storage: Storage, name: str) -> bool:
    """Tells whether anything in that part of the store was written recently."""
    return any(entry.age < HEARTBEAT_TIMEOUT_SECONDS for entry in storage.walk(name))


@contextmanager
def announce_pruning(storage: Storage) -> Iterator[Callable[[], None]]:
    name = f"pruning/{secrets.token_hex(8)}"
    beat, last = start_heartbeat(storage, name), time.time()

    def beat_unless_stalled() -> None:
        nonlocal last
        if time.time() - last > HEARTBEAT_TIMEOUT_SECONDS / 2:
            stalled = "Pruning stalled for so long that runs may not have waited. Run it again."
            raise FarmError(stalled)
        last = time.time()
        beat()

    try:
        yield beat_unless_stalled
    finally:
        storage.delete(name)
