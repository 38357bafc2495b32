"""The time and the memory that one long text takes on a CPU, against plain transformers."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from transformers import AutoModel
from transformers.utils import logging

from benchmarks.shapes import SMOL
from benchmarks.timing import Options, heading, row
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.network import load_network
from farm.models.passes import Pass
from farm.prompts import Span

LENGTHS = (8000, 16000, 32000)
# Memory peaks within a block, so more of them would only take longer.
BLOCKS = 2
WAYS = ("plain transformers", "the farm", "the farm, with two endings")


def main(_options: Options) -> None:
    heading(f"One text through {BLOCKS} blocks of {SMOL}", "Tokens", "Way", "Seconds", "Peak, GB")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for length in LENGTHS:
            for way in WAYS:
                row(f"{length:,}", way, *fresh.submit(_measure, way, length).result())


def _measure(way: str, length: int) -> tuple[float, float]:
    tokens = tuple(np.random.default_rng(0).integers(1000, size=length).tolist())
    if way == WAYS[0]:
        logging.set_verbosity_error()
        logging.disable_progress_bar()

        plain = AutoModel.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=BLOCKS)
        start = time.perf_counter()
        with torch.inference_mode():
            plain(torch.tensor([tokens]), use_cache=False)
    else:
        model = Model(SMOL, find_checkpoint(SMOL), "float32")
        backend = TransformersBackend(load_network(model, torch.device("cpu"), blocks=BLOCKS))
        texts = [tokens, (*tokens[:-1], 1000)][: WAYS.index(way)]
        start = time.perf_counter()
        passes = [Pass("", text, (Span(length - 1, length),)) for text in texts]
        backend.run(passes, range(1, BLOCKS + 1))
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
