"""`farm probe` on many short rows and a tiny model: its time, and each process's peak memory."""

import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import psutil

from benchmarks.shapes import save_llama
from benchmarks.timing import Options, heading, row

ROLES = {"ray::ModelActor": "replica", "ray::_probe": "probe worker"}


def write_rows(path: Path, count: int) -> None:
    """Writes eight words a row. Three labels in four say whether the last word is short."""
    generator = random.Random(0)
    vocabulary = (Path(__file__).parents[1] / "LICENSE").read_text().lower().split()
    words = sorted({word for word in vocabulary if word.isalpha()})
    rows = [generator.choices(words, k=8) for _ in range(count)]
    labels = [int((len(text[-1]) < 7) != (generator.random() < 0.25)) for text in rows]
    pl.DataFrame({"text": [*map(" ".join, rows)], "label": labels}).write_csv(path)


def measure(command: list[str | Path]) -> tuple[float, Counter[str]]:
    """Gives a command's seconds, and the most resident gigabytes of each kind of process."""
    start, peaks = time.perf_counter(), Counter[str]()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                for process in [driver, *driver.children(recursive=True)]:
                    kind = process.name().partition(".")[0]  # Ray adds the method that is running.
                    role = "driver" if process is driver else ROLES.get(kind, "other")
                    peaks[role] = max(peaks[role], _peak_bytes(process))
            time.sleep(1)
    if driver.returncode:
        raise SystemExit("The run failed.")
    return time.perf_counter() - start, peaks


def _peak_bytes(process: psutil.Process) -> int:
    """Reads Linux's own record of the peak, which no sampling can miss."""
    with suppress(OSError, IndexError):
        return 1024 * int(
            Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        )
    return int(process.memory_info().rss)


def main(options: Options) -> None:
    roles = ["driver", *ROLES.values(), "other"]
    heading("Many rows", "Rows", "Seconds", *(f"{role}, GB" for role in roles))
    for count in options.rows:
        with TemporaryDirectory() as scratch:
            model, path = save_llama(Path(scratch, "model"), 2, 32, 64), Path(scratch, "rows.csv")
            write_rows(path, count)
            farm = Path(sys.executable).with_name("farm")
            seconds, peaks = measure(
                [farm, "probe", path, "--model", model, "--store", f"{scratch}/store"]
            )
        row(f"{count:,}", seconds, *(peaks[role] / 1e9 for role in roles))
