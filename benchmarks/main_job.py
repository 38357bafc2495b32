"""The SNLI half of the truth-judgment paper's sweep on a 13B model, and how busy its GPU is."""

import statistics
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import farm
from benchmarks.shapes import SHAPES, save_llama
from benchmarks.timing import Options, heading, row

PAPER = Path(__file__).parents[1] / "jobs/paper-truth-judgment.yaml"


def snli_sweep(model: Path, data: Path) -> farm.Sweep:
    (study,) = (s for s in farm.Sweep.load(PAPER).studies if s.name.endswith("snli"))
    keys: dict[str, Any] = study.model_dump() | {"path": data / "snli/dev.jsonl"}
    keys["intervene"] |= {"controls": 1}  # The same work as in the H100's timing.
    return farm.Sweep.of({"models": [model], "studies": [keys]})


def on_a_gpu(options: Options) -> None:
    if not torch.cuda.is_available():
        print("\nsweep is skipped, as it needs a GPU. The part `simulated` does not.")
        return
    with TemporaryDirectory() as scratch:
        sweep = snli_sweep(save_llama(Path(scratch, "model"), *SHAPES["13b"]), options.data)
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
        with Path(scratch, "busy").open("w") as log:
            sampler, start = subprocess.Popen(["nvidia-smi", *query], stdout=log), time.time()
            try:
                counts = farm.run(sweep, store=Path(scratch, "store")).record.counts
            finally:
                sampler.terminate()
        seconds = time.time() - start
        busy = statistics.mean(map(int, Path(scratch, "busy").read_text().split())) / 100
    title = f"The SNLI sweep at 13B, on {torch.cuda.get_device_name()}"
    heading(title, "Seconds", "Tokens", "Loads", "Share of the run that the GPUs are busy")
    row(seconds, f"{counts.tokens_computed:,}", counts.model_loads, busy)
