"""Whole sweeps: what Ray costs, and how time and memory grow."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import farm
from benchmarks.direct import run_directly
from benchmarks.shapes import save_llama
from benchmarks.timing import Options, Times, heading, row, worker_peaks
from farm.cluster.connection import embedded
from farm.pipeline import extraction


def against_no_ray(options: Options) -> None:
    sweep = farm.Sweep.given(options.sweep)
    with TemporaryDirectory() as scratch:
        ways = [
            lambda repeat: farm.run(sweep, store=Path(scratch, f"ray-{repeat}")),
            lambda repeat: run_directly(sweep, Path(scratch, f"direct-{repeat}")),
        ]
        whole, direct = Times.interleaved(ways, range(options.repeats))

    def start_and_stop() -> None:
        with embedded():
            pass

    heading(f'The sweep "{sweep.name}"', "Way", "Seconds", "Ratio")
    row("the same stages with no Ray", direct, 1)
    row("`farm run`", whole, whole.median / direct.median)
    row("of which starting and stopping Ray", Times.of(start_and_stop), "")


def ten_times(_options: Options) -> None:
    """Times ten times the work, on a narrow model and small shards so that overheads show."""
    columns = ("Prompts", "Layers", "Shards", "Probes", "Seconds", "Less start-up")
    heading("Ten times the work", *columns, "Replica, GB", "Probe worker, GB")
    with patch.object(extraction, "SHARD_NODES", 512):
        start_up = min(_sweep_of(40, 1)[0] for _ in range(2))
        row("start-up", "", "", "", start_up, "", "", "")
        for samples, layers in [(1500, 2), (15000, 2), (100, 30), (100, 300)]:
            seconds, counts, peaks = _sweep_of(samples, layers)
            row(*counts, seconds, seconds - start_up, *peaks.values())


def _sweep_of(samples: int, layers: int) -> tuple[float, list[int], dict[str, float]]:
    study = {"kind": "truth-judgment", "dataset": "geography", "samples": samples}
    study |= {"intervene": False, "stability": False}
    with TemporaryDirectory() as scratch, worker_peaks() as peaks:
        model, store = save_llama(Path(scratch, "model"), layers, 128, 256), Path(scratch, "store")
        times = Times.of(partial(farm.run, {"models": [model], "studies": [study]}, store=store))
        query = "SELECT prompts, probes_fitted FROM studies, runs"
        prompts, probes = farm.Store(store).sql(query).row(0)
        shards = len(list(store.glob("activations/*/*")))
    return times.median, [prompts, layers, shards, probes], peaks
