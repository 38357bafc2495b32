"""Whole sweeps: what Ray costs, and how time and memory grow."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import farm
from benchmarks.direct import run_directly
from benchmarks.shapes import save_llama
from benchmarks.timing import Options, Times, heading, row, worker_peaks
from farm.cluster.connection import embedded
from farm.stages import extraction


def against_no_ray(options: Options) -> None:
    sweep = farm.Sweep.given(options.sweep)
    with TemporaryDirectory() as scratch:
        whole = Times.of(lambda: farm.run(sweep, store=Path(scratch, "ray")))
        direct = Times.of(lambda: run_directly(sweep, Path(scratch, "direct")))

    def start_and_stop() -> None:
        with embedded():
            pass

    heading(f'The sweep "{sweep.name}"', "Way", "Seconds", "Ratio")
    row("the same stages with no Ray", direct, 1)
    row("`farm run`", whole, whole.median / direct.median)
    row("of which starting and stopping Ray", Times.of(start_and_stop), "")


def ten_times(_options: Options) -> None:
    """A narrow model and small shards, so that the pipeline's own costs are what grows."""
    heading(
        "Ten times the work",
        "Run",
        "Shards",
        "Probes",
        "Seconds",
        "Extractor, GB",
        "Probe worker, GB",
    )
    with TemporaryDirectory() as scratch, patch.object(extraction, "SHARD_NODES", 512):
        for name, samples, layers in [
            ("start-up, with next to no work", 40, 1),
            ("7,000 prompts", 500, 2),
            ("70,000 prompts", 5000, 2),
            ("6 layers", 100, 6),
            ("60 layers", 100, 60),
        ]:
            folder = Path(scratch, name)
            study: dict[str, Any] = {
                "kind": "truth-judgment",
                "dataset": "geography",
                "samples": samples,
            }
            study |= {"intervene": False, "stability": False}
            sweep = {"models": [save_llama(folder / "model", layers, 128, 256)], "studies": [study]}
            with worker_peaks() as peaks:
                times = Times.of(partial(farm.run, sweep, store=folder / "store"))
            probes = farm.Store(folder / "store").sql("SELECT probes_fitted FROM runs").item()
            row(
                name,
                len(list(folder.glob("store/activations/*/*"))),
                probes,
                times,
                *peaks.values(),
            )
