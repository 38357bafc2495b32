"""The actors that hold a model."""

import ray
import torch
from transformers.utils.logging import disable_progress_bar

from farm.models.backend import TransformersBackend
from farm.models.model import Model
from farm.models.network import load_network
from farm.stages.extraction import ShardReceipt, ShardTask, extract_shard
from farm.store.folder import Folder


class Extractor:
    """Holds one replica of a model, and turns shard tasks into committed shards."""

    def load(self, folder: Folder, model: Model) -> str:
        """Loads the weights, and says what they run on."""
        self._folder = Folder.open(folder.root)
        self._model_key = model.key
        torch.set_num_threads(
            max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0)))
        )
        has_gpu = bool(ray.get_gpu_ids())
        device = torch.device("cuda" if has_gpu and torch.cuda.is_available() else "cpu")
        disable_progress_bar()
        self._backend = TransformersBackend(load_network(model, device))
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        threads = f"{torch.get_num_threads()} CPU thread(s)"
        return f"{threads}, as this torch cannot use the GPU that Ray gave" if has_gpu else threads

    def extract(self, task: ShardTask) -> ShardReceipt:
        return extract_shard(self._folder, self._model_key, self._backend, task)


class Intervener(Extractor):
    """The intervention actor: a replica apart from the extractors, for edited passes alone.

    Edits come with their passes and hooks last for one batch, so it keeps nothing between tasks.
    """
