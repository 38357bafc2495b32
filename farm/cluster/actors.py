"""The actors that hold a model."""

import ray
import torch
from transformers.utils.logging import disable_progress_bar

from farm.errors import FarmError
from farm.models.backend import TransformersBackend
from farm.models.model import Model
from farm.models.network import load_network
from farm.stages.extraction import ShardReceipt, ShardTask, extract_shard
from farm.stages.tuning import TuningJob, TuningPlan
from farm.store.folder import Folder


class Extractor:
    """Holds one replica of a model, and turns shard tasks into committed shards."""

    def load(self, folder: Folder, model: Model) -> str:
        """Loads the weights, and says what they run on."""
        self._folder = Folder.open(folder.root)
        self._model_key = model.key
        device, description = _take_device()
        self._backend = TransformersBackend(load_network(model, device))
        return description

    def extract(self, task: ShardTask) -> ShardReceipt:
        return extract_shard(self._folder, self._model_key, self._backend, task)


class Intervener(Extractor):
    """The intervention actor: a replica apart from the extractors, for edited passes alone.

    Edits come with their passes and hooks last for one batch, so it keeps nothing between tasks.
    """


class Trainer:
    """Holds one fine-tune."""

    def load(self, folder: Folder, plan: TuningPlan) -> str:
        device, description = _take_device()
        self._job = TuningJob(Folder.open(folder.root), plan, device)
        return description

    def advance(self) -> int:
        try:
            return self._job.advance()
        except torch.OutOfMemoryError as error:
            raise FarmError(
                "The GPU has too little memory to fine-tune. Use a larger one."
            ) from error


def _take_device() -> tuple[torch.device, str]:
    """Sets torch up for what Ray gave this actor, and puts that in words."""
    disable_progress_bar()
    cpus = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
    torch.set_num_threads(max(1, cpus))
    has_gpu = bool(ray.get_gpu_ids())
    if has_gpu and torch.cuda.is_available():
        return torch.device("cuda"), torch.cuda.get_device_name()
    because = ", as this torch cannot use the GPU that Ray gave" if has_gpu else ""
    return torch.device("cpu"), f"{torch.get_num_threads()} CPU thread(s){because}"
