"""Makes a batch of fits on a replica's device, and commits them to the cache of fits."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import repeat
from typing import Any, cast

import torch

from farm.errors import first_line
from farm.models.devices import tf32
from farm.models.network import free_memory
from farm.pipeline.fit_batches import BatchLayer, BatchTask
from farm.pipeline.probing import columns_of
from farm.pipeline.stored_sequences import SequencePlaces, StoredSequences
from farm.probes.batch import Training, fit_layers
from farm.probes.device_check import check_solvers
from farm.probes.probe import Vectors
from farm.probes.sequences import SequenceFitter, Sequences
from farm.store.caches import Candidates, write_fits
from farm.store.shards import read_vectors
from farm.store.storage import Storage
from farm.util.hashing import seed

Fits = dict[str, Candidates]


class BatchFitting:
    """Any thread may call it. One batch is read or written while the device fits another."""

    def __init__(self, device: torch.device, device_thread: Executor) -> None:
        self._device, self._thread, self._is_checked = device, device_thread, False

    def run(self, storage: Storage, task: BatchTask, cores: int, say: Callable[[str], None]) -> int:
        """Returns how many fits it has stored. If the device fails, the CPU pool makes them."""

        def read(layer: BatchLayer) -> Vectors | Sequences:
            if task.lengths is not None:
                return StoredSequences(storage, SequencePlaces(layer.locations, task.lengths))
            return torch.from_numpy(read_vectors(storage, layer.locations))

        def write(layer: BatchLayer, fits: Fits) -> int:
            if layer.lacking:
                write_fits(storage, layer.input_key, {key: fits[key] for key in layer.lacking})
            return len(layer.lacking)

        with ThreadPoolExecutor(cores) as threads:
            fitting = self._thread.submit(self._fit, task, [*threads.map(read, task.layers)])
            if error := fitting.exception():
                say(f"Some probes are fitted on CPUs, as the GPU failed ({first_line(error)}).")
                del fitting, error  # Their frames hold the device's memory.
                free_memory()
                return 0
            return sum(threads.map(write, task.layers, fitting.result()))

    def _fit(self, task: BatchTask, inputs: list[Any]) -> list[Fits]:
        with tf32(False):
            if not self._is_checked:
                check_solvers(self._device)
                self._is_checked = True
            labels = torch.tensor(task.labels).to(self._device)
            seeds, fitters = [seed(layer.input_key) for layer in task.layers], task.fitters.values()
            fitted: list[Any] = []
            if task.lengths is None:
                sides = (matrix.to(self._device).chunk(task.sides) for matrix in inputs)
                fitted = fit_layers([*fitters], [*map(Training, sides, repeat(labels), seeds)])
            for rows, own_seed in zip(inputs, seeds, strict=True) if not fitted else ():
                rows.device, pooling = self._device, cast("Iterable[SequenceFitter]", fitters)
                fitted.append([fitter.fit_rows(rows, labels, own_seed) for fitter in pooling])
        return [dict(zip(task.fitters, map(columns_of, fits), strict=True)) for fits in fitted]
