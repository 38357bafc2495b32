"""The actors that hold a model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from farm.cluster.placement import Placement
from farm.errors import FarmError
from farm.models.model import Model
from farm.models.network import best_device
from farm.models.parity import open_backend, trees_are_safe
from farm.models.passes import Pass
from farm.pipeline.extraction import ShardReceipt, ShardTask, commit_shard
from farm.pipeline.tuning import TuningJob, TuningPlan, on_this_node
from farm.store.folder import Folder


class Extractor:
    """Holds one replica of a model, and turns shard tasks into committed shards.

    It takes two calls at once. The model has one thread, so one shard is written as the next runs.
    """

    def load(
        self, folder: Folder, placement: Placement, model: Model, samples: Sequence[Pass]
    ) -> str:
        """Checks and loads the weights, and says what they run on."""
        self._folder, self._model_key = folder.seen(), model.key
        self._thread = ThreadPoolExecutor(1)
        description = self._thread.submit(_take_device, placement).result()
        opening = self._thread.submit(
            open_backend, on_this_node(folder, model), samples, placement.gpus
        )
        self._backend, remark = opening.result()
        return f"{description}.{remark}"

    def extract(self, task: ShardTask) -> ShardReceipt:
        outputs = self._thread.submit(self._backend.run, task.passes, task.layers).result()
        return commit_shard(self._folder, self._model_key, task.layers, outputs)


class Intervener(Extractor):
    """The intervention actor: a replica apart from the extractors, for edited passes alone.

    Edits come with their passes and hooks last for one batch, so it keeps nothing between tasks.
    """


class Trainer:
    """Holds one fine-tune."""

    def load(
        self, folder: Folder, placement: Placement, plan: TuningPlan, samples: Sequence[Pass]
    ) -> str:
        description, device = _take_device(placement), best_device(placement.gpus)
        trees, remark = trees_are_safe(plan.base, device, samples)
        self._job = TuningJob(folder.seen(), plan, device, trees=trees)
        return f"{description}.{remark}"

    def advance(self) -> int:
        try:
            return self._job.advance()
        except torch.OutOfMemoryError as error:
            raise FarmError("The GPU has too little memory to fine-tune. Raise `gpus`.") from error


def _take_device(placement: Placement) -> str:
    """Sets torch up for what Ray gave this actor, and puts that in words."""
    torch.set_num_threads(max(1, placement.cpus))
    if placement.gpus and torch.cuda.is_available():
        return f"{placement.gpus} {torch.cuda.get_device_name()}"
    because = ", as this torch cannot use the GPU that Ray gave" if placement.gpus else ""
    return f"{torch.get_num_threads()} CPU thread(s){because}"
