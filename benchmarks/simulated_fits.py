"""The simulated machine's fits, which only sleep, and its log of who was busy when."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from farm.pipeline.batch_fitting import BatchFitting
from farm.pipeline.fit_batches import BatchTask
from farm.pipeline.probing import LayerTask
from farm.store.runs import Counts
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from farm.studies.truth_judgment.intervention import DirectionFinder
from farm.studies.truth_judgment.scoring import LayerScorer, LayerSummary

LOG = "FARM_SIMULATION_LOG"
WIDTH = 5120
# A layer took 60 core-seconds with version 0.1.0. What is left to a CPU now takes an eighth of that
# version's time on the benchmarks' own machine.
LAYER_SECONDS, ONE_FIT_SECONDS = 60 / 8, 13 / 8
# 1,000 steps of ccs or of ccr took 1.2 s, for up to 40 layers and 30 starts.
BATCH_SECONDS = 2 * 1.2
VECTORS_IN_A_LAYER = 17_500
VALUES_READ_PER_SECOND = 175e6


def record(kind: str, start: float, stop: float) -> None:
    with Path(os.environ[LOG]).open("a") as log:
        log.write(json.dumps([kind, start, stop]) + "\n")


def wait_for_all(folder: Path, count: int) -> None:
    """Keeps its worker until so many have imported this module."""
    folder.mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.5)


def fit_batch(fitting: BatchFitting, _storage: Storage, task: BatchTask, cores: int, _: Any) -> int:
    def on_the_gpu() -> None:
        time.sleep(BATCH_SECONDS)
        record("batches of fits", time.time() - BATCH_SECONDS, time.time())

    time.sleep(-(-len(task.layers) // cores) * VECTORS_IN_A_LAYER * WIDTH / VALUES_READ_PER_SECOND)
    fitting._thread.submit(on_the_gpu).result()
    return 0


def probe(
    _writer: PartWriter, task: LayerTask[Any], score: Any, _version: str
) -> tuple[Any, Counts]:
    start, names = time.time(), [name for fits in task.fits.values() for name in fits]
    summary: Any = None
    if isinstance(score, DirectionFinder):
        noise, names = np.random.default_rng(0), [*names, *score.controls]
        summary = {name: noise.standard_normal(WIDTH, np.float32) for name in names}
        kind, seconds = "the one fit", ONE_FIT_SECONDS
    elif isinstance(score, LayerScorer):
        kind, seconds = "other fits and scores", LAYER_SECONDS
        summary = LayerSummary([], {})
    else:
        kind, seconds = "scoring edits", sum(task.sizes.values()) * WIDTH / VALUES_READ_PER_SECOND
    time.sleep(seconds)
    record(kind, start, time.time())
    return summary, Counts()
