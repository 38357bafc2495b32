"""One copy of a model's weights, which serves extraction, edits, fine-tunes, fits and scoring."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from farm.errors import FarmError
from farm.models.adapters import attach, checksums, share_weights
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.devices import CPU
from farm.models.model import Model
from farm.models.network import best_device, free_memory, load_network
from farm.models.parity import open_vllm, trees_are_safe
from farm.models.passes import Backend, Outputs, Pass
from farm.models.reference import CheckPrompts
from farm.pipeline.batch_fitting import BatchFitting
from farm.pipeline.extraction import ShardReceipt, ShardTask, commit_shard
from farm.pipeline.fit_batches import BatchTask
from farm.pipeline.tuning import TuningJob, TuningPlan, fetch_fine_tune
from farm.pipeline.writers import Writers, writer_count
from farm.store.storage import Storage

Result = TypeVar("Result")


@dataclass
class _Base:
    """Weights with no adapter."""

    load_key: str
    network: PreTrainedModel
    trees: bool | None = None
    """Whether prefix trees are safe, once that has been checked."""
    sums: list[int] | None = None
    """The weights' checksums, from before they were first shared with an adapter or a fine-tune."""

    def can_serve(self, model: Model) -> bool:
        is_same = self.load_key == model.load_key
        return is_same and (self.sums is None or self.sums == checksums(self.network))

    def share(self) -> PreTrainedModel:
        self.sums = self.sums or checksums(self.network)
        return share_weights(self.network)


class Replica:
    """Any thread may call it. The model has a thread of its own, which only launches work.

    `open` is for a replica that has no shard under way.
    """

    def __init__(self, gpus: int) -> None:
        self._gpus, self._device = gpus, best_device(gpus)
        self._is_on_gpu = self._device != CPU
        self._thread = ThreadPoolExecutor(1, "model")
        self._writers = Writers(1)
        self._fitting = BatchFitting(torch.device("cuda") if self._is_on_gpu else CPU, self._thread)
        self._base: _Base | None = None
        self._model: Model | None = None
        self._backend: Backend | None = None
        self._job: TuningJob | None = None
        self._loads = 0
        self._notes: list[str] = []

    def preload(self, model: Model) -> None:
        """Loads weights before their prompts are known. `open` meets any error again."""
        self._thread.submit(lambda: self._base or self._load(model))

    def open(
        self, storage: Storage, model: Model, check_prompts: CheckPrompts, cores: int
    ) -> tuple[int, str]:
        """Checks the model and makes it the one that runs.

        Returns the loads of whole weights since the last call, and what it runs on, in words.
        """
        self._storage = storage.require_visible()
        # A model on a CPU computes on all its cores. Beside a GPU, they are the writers'.
        count = writer_count(cores) if self._is_on_gpu else 1
        if count != self._writers.count:
            self._writers = Writers(count)
        device = self._on_thread(lambda: self._set_up_device(cores))
        remark = self._on_thread(lambda: self._open(model, check_prompts))
        loads, self._loads = self._loads, 0
        return loads, f"{device}.{remark}"

    def extract(self, task: ShardTask) -> Future[ShardReceipt]:
        """Returns once the passes are launched. The caller's thread lays them out."""
        backend, model, storage = self._backend, self._model, self._storage
        assert backend and model, "No model is open."
        prepared = backend.prepare(list(task.passes))
        launch_passes = partial(backend.launch, prepared, task.layers, compiled=task.compiled)

        def launch() -> Callable[[], ShardReceipt]:
            outputs = self._on_thread(launch_passes)
            return lambda: commit_shard(storage, model.key, task.layers, outputs())

        return self._writers.submit(4 * model.checkpoint.width * task.vectors, launch)

    def run(self, passes: Sequence[Pass], layers: Sequence[int], *, compiled: bool) -> Outputs:
        """Stores nothing. The caller's thread lays the passes out, and waits for the outputs."""
        assert self._backend, "No model is open."
        prepared = self._backend.prepare(list(passes))
        return self._on_thread(partial(self._backend.launch, prepared, layers, compiled=compiled))()

    def fit(self, storage: Storage, task: BatchTask, cores: int) -> tuple[int, list[str]]:
        """Needs no open model. Returns how many fits it has stored, and what a user should know."""
        notes: list[str] = []
        return self._fitting.run(storage.require_visible(), task, cores, notes.append), notes

    def notes(self) -> list[str]:
        """Returns what a user should know, such as a fast path that fell back."""
        return list(self._notes)

    def start_tuning(self, plan: TuningPlan) -> int:
        """Starts or resumes a fine-tune on the open model, and returns how many steps are done."""
        return self._while_tuning(lambda: self._start_tuning(plan))

    def train(self, seconds: float = 0) -> int:
        """Takes steps for so long, and at least one. Returns how many are done."""
        return self._while_tuning(lambda: self._train(time.monotonic() + seconds))

    def _while_tuning(self, work: Callable[[], Result]) -> Result:
        try:
            return self._on_thread(work)
        except torch.OutOfMemoryError as error:
            raise FarmError("The GPU has too little memory to fine-tune. Raise `gpus`.") from error

    def _on_thread(self, work: Callable[[], Result]) -> Result:
        return self._thread.submit(work).result()

    def _set_up_device(self, cores: int) -> str:
        if self._is_on_gpu:
            # Or else each writer would widen its vectors on a team of threads.
            torch.set_num_threads(1)
            name = torch.cuda.get_device_name()
            return f"{self._gpus} {name}, with {self._writers.count} writer(s)"
        torch.set_num_threads(cores)
        because = ", as this torch cannot use the GPU that Ray gave" if self._gpus else ""
        return f"{torch.get_num_threads()} CPU thread(s){because}"

    def _open(self, model: Model, check_prompts: CheckPrompts) -> str:
        if self._model and self._model.key == model.key:
            return ""
        self._model = self._backend = self._job = None
        local, passes, remark = fetch_fine_tune(self._storage, model), check_prompts.passes, ""
        if model.backend == "vllm":
            self._backend = open_vllm(local, passes, self._gpus, check_prompts.longest)
            self._loads += 1
        else:
            base = self._load(local)
            if base.trees is None:
                base.trees, remark = trees_are_safe(local.without_adapter(), self._device, passes)
            network = base.network
            if local.adapter:
                network = attach(base.share(), local.adapter, is_shared=True)
            self._backend = TransformersBackend(
                network, trees=base.trees, tf32=model.dtype == "tf32", log=self._notes.append
            )
        self._model = model
        return remark

    def _load(self, model: Model) -> _Base:
        if self._base and not self._base.can_serve(model):
            self._base = None
            torch.compiler.reset()
            free_memory()
        if not self._base:
            self._base = _Base(model.load_key, load_network(model.without_adapter(), self._device))
            self._loads += 1
        return self._base

    def _start_tuning(self, plan: TuningPlan) -> int:
        assert self._base, "No model is open."
        self._model = self._backend = None
        trees = bool(self._base.trees)
        if plan.schedule.method == "full":
            network, self._base = self._base.network, None
        else:
            network = self._base.share()
        self._job = TuningJob(self._storage, plan, network, trees=trees, log=self._notes.append)
        return self._job.step

    def _train(self, until: float) -> int:
        assert self._job, "No fine-tune has started."
        step = self._job.advance()
        while not self._job.is_done and time.monotonic() < until:
            step = self._job.advance()
        if self._job.is_done:
            self._job = None
            free_memory()
        return step
