"""Fine-tuning: from a request to a plan in tokens, and from the plan to weights in the store."""

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from farm.errors import FarmError
from farm.models.fingerprints import hash_weights
from farm.models.model import Model, Schedule, Tuning, targets_embeddings
from farm.models.passes import Pass
from farm.models.tokens import Encoding, Tokenizer
from farm.prompts import Span
from farm.requests import FineTune, Tuned
from farm.store.storage import Storage
from farm.store.weights import fetch_weights, put_weights
from farm.util.hashing import digest

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SECONDS_BETWEEN_SAVES = 60.0
LARGEST_SHARE_SPENT_SAVING = 0.05
# Parquet takes no value of over 2 GiB.
CELL_BYTES = 2**28
STATE = pa.schema([("name", pa.string()), ("data", pa.large_binary())])


@dataclass(frozen=True)
class TuningPlan:
    key: str
    base: Model
    schedule: Schedule
    rows: Sequence[Pass]
    held_out: Sequence[Pass]

    @classmethod
    def of(cls, request: FineTune, base: Model, tokenizer: Tokenizer) -> Self:
        def to_pass(encoding: Encoding) -> Pass:
            at = encoding.span(request.answer).start
            return Pass(encoding.name, encoding.tokens[: at + 1], answers=(Span(at, at + 1),))

        refusal = f"{base.label} cannot be fine-tuned"
        if base.tuning:
            raise FarmError(f"{refusal} over its `adapter`. Merge that first.")
        if method := base.checkpoint.quantisation:
            raise FarmError(f"{refusal} in {method}. Use the unquantised model.")
        base, parts = base.for_tuning(), (request.rows, request.held_out)
        rows, held_out = ([to_pass(e) for e in tokenizer.encode(part)] for part in parts)
        tokens = [[p.tokens for p in part] for part in (rows, held_out)]
        trained = base.in_training()
        # A store may hold a fine-tune that had no master weights, and so lost most of its updates.
        masters = ["float32 masters"] * has_master_weights(request.schedule, trained)
        key = digest(trained.key, astuple(request.schedule), tokens, *masters)
        return cls(key, base, request.schedule, rows, held_out)

    @property
    def name(self) -> str:
        return f"finetunes/{self.key}"

    def is_stored(self, storage: Storage) -> bool:
        return bool(self._histories(storage))

    def result(self, storage: Storage, label: str) -> Tuned:
        # Vectors are keyed by the weights that came out, as each device rounds its own way.
        name, history = next(iter(self._histories(storage).items()))
        weights = name.removesuffix(".parquet")
        method, on_embeddings = self.schedule.method, targets_embeddings(self.schedule.targets)
        tuning = Tuning(method, f"{storage.root}/{weights}", Path(weights).name, on_embeddings)
        losses = dict(zip(history["step"], history["loss"], strict=True))
        return Tuned(replace(self.base, label=label, tuning=tuning), losses)

    def _histories(self, storage: Storage) -> dict[str, dict[str, list[Any]]]:
        """Reads the loss histories. One is committed after each folder of weights, by its name."""
        return storage.read_intact(self.name, lambda file: file.read().to_pydict())


def has_master_weights(schedule: Schedule, trained: Model) -> bool:
    """Tells whether the fine-tune keeps float32 copies of 16-bit weights."""
    return schedule.method == "full" and trained.weights_dtype != "float32"


def fetch_fine_tune(storage: Storage, model: Model) -> Model:
    """Returns the model, with any stored fine-tune verified and in a folder of this node."""
    if not model.tuning or not model.tuning.source.startswith(f"{storage.root}/finetunes/"):
        return model
    name, commit = model.tuning.source.removeprefix(f"{storage.root}/"), model.tuning.commit
    if path := fetch_weights(storage, name, lambda p: hash_weights(p, allow_empty=True) == commit):
        return replace(model, tuning=replace(model.tuning, source=str(path)))
    # It may be the user's own change, and took long to train, so it is theirs to delete.
    raise FarmError(
        f"The fine-tune {model.tuning.source} has changed since it was stored. Undo that, or "
        f"delete {storage.root}/{name.rpartition('/')[0]} to train it again."
    )


class TuningJob:
    """A plan under way. It takes up whatever state the store has of it."""

    def __init__(
        self,
        storage: Storage,
        plan: TuningPlan,
        network: "PreTrainedModel",
        *,
        trees: bool = True,
        log: Callable[[str], None] = print,
    ) -> None:
        """Sets up training on `network`, which is the plan's base and is changed in place."""
        # Imported here, as PEFT takes seconds to load and most processes never need it.
        from farm.models.training import Training

        self._storage, self._plan = storage, plan
        self._state = f"{plan.name}.state.parquet"
        rows, held_out, tf32 = plan.rows, plan.held_out, plan.base.in_training().dtype == "tf32"
        self._training = Training(
            network, plan.schedule, rows, held_out, trees=trees, tf32=tf32, log=log
        )
        if storage.exists(self._state):
            storage.read_or_discard(self._state, self._restore)
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES

    @property
    def step(self) -> int:
        return self._training.step

    @property
    def is_done(self) -> bool:
        return self.step == self._plan.schedule.steps

    def advance(self) -> int:
        """Takes a step, and says how many are done. After the last, the weights are committed."""
        training = self._training
        training.advance()
        if self.is_done:
            self._finish()
        elif (start := time.monotonic()) >= self._next_save:
            self._save()
            pause = (time.monotonic() - start) / LARGEST_SHARE_SPENT_SAVING
            self._next_save = start + max(SECONDS_BETWEEN_SAVES, pause)
        return training.step

    def _save(self) -> None:
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        with (
            self._storage.commit(self._state) as file,
            pq.ParquetWriter(file, STATE, write_page_checksum=True, **plain) as writer,
        ):
            for name, data in self._training.state():
                for start in range(0, len(data), CELL_BYTES):
                    cell = data[start : start + CELL_BYTES]
                    writer.write_table(pa.table([[name], [cell]], schema=STATE))

    def _finish(self) -> None:
        steps, losses = zip(*self._training.history, strict=True)
        with TemporaryDirectory(prefix="farm-") as draft:
            self._training.save_best(Path(draft))
            name = f"{self._plan.name}/{hash_weights(Path(draft))}"
            put_weights(self._storage, name, Path(draft))
        self._storage.write(f"{name}.parquet", pa.table({"step": steps, "loss": losses}))
        self._storage.delete(self._state)

    def _restore(self, file: pq.ParquetFile) -> None:
        parts = (file.read_row_group(n).to_pylist()[0] for n in range(file.num_row_groups))
        by_name = groupby(parts, lambda part: part["name"])
        self._training.restore((n, b"".join(p["data"] for p in cells)) for n, cells in by_name)
