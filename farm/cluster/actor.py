"""The Ray actor that holds a replica.

It imports torch only once it runs, so that the driver can start it before its own imports are done.
"""

import os
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import ray

from farm.cluster.nodes import require_version
from farm.util.garbage_collector import freezing_new_objects

if TYPE_CHECKING:
    from farm.corpus.parts import PartTask
    from farm.corpus.worker import CorpusWorker
    from farm.models.model import Model
    from farm.models.reference import CheckPrompts
    from farm.pipeline.extraction import ShardTask
    from farm.pipeline.fit_batches import BatchTask
    from farm.pipeline.tuning import TuningPlan
    from farm.store.storage import Storage

SECONDS_PER_CALL = 2.0
"""Of fine-tuning. A call for each step would leave a GPU idle for longer than a step takes."""


class ModelActor:
    """Runs a replica. Calls overlap: some shards are laid out, one runs, and others are written."""

    def __init__(self, gpus: int, version: str) -> None:
        require_version(version)
        # Before the imports, or transformers wraps its layers, which costs a second compilation.
        os.environ["USE_HUB_KERNELS"] = "NO"
        with freezing_new_objects():
            from farm.pipeline.replica import Replica

        self._replica = Replica(gpus)
        self._tickets = count()
        self._writes: dict[int, Future[Any]] = {}
        self._corpus: CorpusWorker | None = None

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def preload(self, model: "Model") -> None:
        self._replica.preload(model)

    def open(
        self, storage: "Storage", model: "Model", check_prompts: "CheckPrompts", cores: int
    ) -> tuple[int, str]:
        return self._replica.open(storage, model, check_prompts, cores)

    def launch(self, task: "ShardTask") -> tuple[int, list[str]]:
        """Returns a ticket for the shard's receipt, and the replica's notes."""
        ticket = next(self._tickets)
        self._writes[ticket] = self._replica.extract(task)
        return ticket, self._replica.notes()

    def receipt(self, ticket: int) -> Any:
        return self._writes.pop(ticket).result()

    def fit(self, storage: "Storage", task: "BatchTask", cores: int) -> tuple[int, list[str]]:
        return self._replica.fit(storage, task, cores)

    def start_part(self, storage: "Storage", model: "Model", task: "PartTask") -> int:
        """Returns a ticket for the part's counts. Calls must not overlap."""
        from farm.corpus.worker import CorpusWorker

        self._corpus, ticket = self._corpus or CorpusWorker(), next(self._tickets)
        run = partial(self._replica.run, compiled=task.compiled)
        self._writes[ticket] = self._corpus.start(storage, model, task, run)
        return ticket

    def notes(self) -> list[str]:
        return self._replica.notes()

    def start_tuning(self, plan: "TuningPlan") -> int:
        return self._replica.start_tuning(plan)

    def train(self) -> tuple[int, list[str]]:
        """Returns the steps that are done, and the replica's notes."""
        return self._replica.train(SECONDS_PER_CALL), self._replica.notes()
