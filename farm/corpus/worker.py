"""What a replica keeps from one part of a corpus to the next."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from farm.corpus.parts import Cursor, PartTask, score_part
from farm.exported.models import tokenizer_of
from farm.exported.scorer import Run
from farm.models.model import Model
from farm.store.storage import Storage

# One part is tokenised, one runs, and one is pooled and written.
PARTS_AT_ONCE = 3


class CorpusWorker:
    """It has threads of its own, as the allocator keeps memory for each thread that it serves."""

    def __init__(self) -> None:
        self._cursor, self._tokenizer_of = Cursor(), lru_cache(1)(tokenizer_of)
        self._reader = ThreadPoolExecutor(1, "reader")
        self._scorers = ThreadPoolExecutor(PARTS_AT_ONCE, "scorer")

    def start(
        self, storage: Storage, model: Model, task: PartTask, run: Run
    ) -> Future[Counter[str]]:
        """Returns once the part's rows are read."""
        is_format_1 = next(iter(task.scorer.readings.values())).is_format_1
        tokenizer = self._tokenizer_of(model, is_format_1=is_format_1)
        records = self._reader.submit(self._cursor.read, task.source, task.rows).result()
        return self._scorers.submit(score_part, storage, task, records, tokenizer, run)
