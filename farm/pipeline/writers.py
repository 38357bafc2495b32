"""The threads that commit a replica's shards, and the memory that waiting shards may hold."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Condition
from typing import TypeVar

from farm.pipeline import extraction

Receipt = TypeVar("Receipt")

# Together they write 510 million values a second, which keeps up with a 13B model on an H100.
MAX_WRITERS = 12
# Beside a shard for each writer, one is being computed and one is ready to be.
SPARE_SHARDS = 2


def writer_count(cores: int) -> int:
    """Returns the number of writer threads, which leaves one core to the model's thread."""
    return max(1, min(MAX_WRITERS, cores - 1))


class Writers:
    def __init__(self, count: int) -> None:
        self.count = count
        self.budget = (count + SPARE_SHARDS) * extraction.SHARD_BYTES
        """Of vectors that are computed and not yet written, counted as float32."""
        self._threads = ThreadPoolExecutor(count, "writer")
        self._held = 0
        self._freed = Condition()

    def submit(self, size: int, launch: Callable[[], Callable[[], Receipt]]) -> Future[Receipt]:
        """Waits for room for `size` bytes, and calls `launch`. A writer runs what that returns.

        A shard that is larger than the budget goes alone.
        """
        with self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + size <= self.budget)
            self._held += size
        try:
            written = self._threads.submit(launch())
        except BaseException:
            self._release(size)
            raise
        written.add_done_callback(lambda _: self._release(size))
        return written

    def _release(self, size: int) -> None:
        with self._freed:
            self._held -= size
            self._freed.notify_all()
