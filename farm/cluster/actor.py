"""The Ray actor that holds a replica.

It imports torch only once it runs, so that the driver can start it before its own imports are done.
"""

import os
from collections import Counter
from concurrent.futures import Future
from functools import partial
from itertools import count
from threading import Lock
from typing import TYPE_CHECKING

import ray

from farm.cluster.nodes import require_version
from farm.util.garbage_collector import freezing_new_objects

if TYPE_CHECKING:
    from farm.corpus.parts import Cursor, PartTask
    from farm.data.table import Record
    from farm.models.model import Model
    from farm.models.reference import CheckPrompts
    from farm.models.tokens import Tokenizer
    from farm.pipeline.extraction import ShardReceipt, ShardTask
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
        self._writes: dict[int, Future[ShardReceipt]] = {}
        self._parts: dict[int, tuple[PartTask, list[Record]]] = {}
        self._cursor: Cursor | None = None
        self._tokenizers: dict[tuple[Model, bool], Tokenizer] = {}
        self._lock = Lock()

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

    def receipt(self, ticket: int) -> "ShardReceipt":
        return self._writes.pop(ticket).result()

    def fit(self, storage: "Storage", task: "BatchTask", cores: int) -> tuple[int, list[str]]:
        return self._replica.fit(storage, task, cores)

    def read_part(self, task: "PartTask") -> int:
        """Returns a ticket for `score_part`. Calls must not overlap."""
        from farm.corpus.parts import Cursor

        self._cursor = self._cursor or Cursor()
        self._parts[ticket := next(self._tickets)] = task, self._cursor.read(task.source, task.rows)
        return ticket

    def score_part(
        self, storage: "Storage", model: "Model", ticket: int
    ) -> tuple[Counter[str], list[str]]:
        """Returns the part's counts, and the replica's notes."""
        from farm.corpus.parts import score_part
        from farm.exported.models import tokenizer_of

        task, records = self._parts.pop(ticket)
        is_format_1 = next(iter(task.scorer.readings.values())).is_format_1
        with self._lock:
            if (model, is_format_1) not in self._tokenizers:
                self._tokenizers = {
                    (model, is_format_1): tokenizer_of(model, is_format_1=is_format_1)
                }
        run = partial(self._replica.run, compiled=task.compiled)
        counts = score_part(storage, task, records, self._tokenizers[model, is_format_1], run)
        return counts, self._replica.notes()

    def start_tuning(self, plan: "TuningPlan") -> int:
        return self._replica.start_tuning(plan)

    def train(self) -> tuple[int, list[str]]:
        """Returns the steps that are done, and the replica's notes."""
        return self._replica.train(SECONDS_PER_CALL), self._replica.notes()
