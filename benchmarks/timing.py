"""What the benchmarks share: their options, clocks and tables."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import psutil


@dataclass(frozen=True)
class Options:
    data: Path
    models: Sequence[str] | None
    repeats: int
    layers: int
    peers: Sequence[str]
    sweep: Path
    rows: Sequence[int]


@dataclass(frozen=True)
class Times:
    seconds: Sequence[float]

    @classmethod
    def of(cls, work: Callable[[], object], repeats: int = 1) -> Self:
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        return cls(seconds)

    @classmethod
    def interleaved(
        cls, ways: Sequence[Callable[[int], object]], cases: Sequence[int]
    ) -> tuple[Self, ...]:
        """Times each way on each case, in turn, so that the machine's drift falls on all alike."""
        rounds = [[cls.of(partial(way, case)).median for way in ways] for case in cases]
        return tuple(map(cls, zip(*rounds, strict=True)))

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        spread = f" ({min(self.seconds):.3g} to {max(self.seconds):.3g})"
        return f"{self.median:.3g}" + spread * (len(self.seconds) > 1)


@contextmanager
def worker_peaks() -> Iterator[dict[str, float]]:
    """Samples the most resident gigabytes of any replica and of any probe worker."""
    peaks, done = {"ray::ModelActor": 0.0, "ray::_probe": 0.0}, threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    for role in filter(" ".join(process.cmdline()).startswith, peaks):
                        peaks[role] = max(peaks[role], process.memory_info().rss / 1e9)

    threading.Thread(target=watch).start()
    try:
        yield peaks
    finally:
        done.set()


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )
