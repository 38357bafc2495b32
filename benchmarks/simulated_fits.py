"""The simulated machine's probe tasks, which only sleep, and its log of who was busy when."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from farm.pipeline.probing import LayerTask
from farm.store.runs import Counts
from farm.store.tables import PartWriter
from farm.studies.truth_judgment.intervention import DirectionFinder
from farm.studies.truth_judgment.scoring import LayerScorer, LayerSummary

LOG = "FARM_SIMULATION_LOG"
WIDTH = 5120
ONE_FIT_SECONDS = 13
# A layer took 60 core-seconds on average. How the six with stability fits differ is a guess.
LAYER_SECONDS, STABILITY_LAYER_SECONDS = 50, 117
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


def probe(
    _writer: PartWriter, task: LayerTask[Any], score: Any, _version: str
) -> tuple[Any, Counts]:
    start, names = time.time(), [name for fits in task.fits.values() for name in fits]
    summary: Any = None
    if isinstance(score, DirectionFinder):
        noise, names = np.random.default_rng(0), [*names, *score.controls]
        summary = {name: noise.standard_normal(WIDTH, np.float32) for name in names}
        kind, seconds = "the one fit", float(ONE_FIT_SECONDS)
    elif isinstance(score, LayerScorer):
        is_long = any("stability" in name for name in names)
        kind, seconds = "fits", STABILITY_LAYER_SECONDS if is_long else LAYER_SECONDS
        summary = LayerSummary([], {})
    else:
        kind, seconds = "scoring edits", sum(task.sizes.values()) * WIDTH / VALUES_READ_PER_SECOND
    time.sleep(seconds)
    record(kind, start, time.time())
    return summary, Counts()
