"""The transformers back end: passes in, vectors and answer log-probabilities out."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from threading import Lock

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from farm.errors import FarmError, OutOfMemoryError, first_line
from farm.models.architectures import find_blocks, has_dynamic_rope, has_trees, require_embeddings
from farm.models.backends.hf.attention import custom_attention
from farm.models.backends.hf.batches import Batch, pack
from farm.models.backends.hf.fast_paths import PLAIN, FastPaths, ForwardPath, Log
from farm.models.backends.hf.hooks import AnswerHook, EditHook, ReadHook, Stream, hook_layers
from farm.models.backends.hf.inputs import model_inputs
from farm.models.devices import HostCopy, allow_tf32, tf32, to_device
from farm.models.kernels import no_hub_kernels
from farm.models.passes import Backend, Outputs, Pass, not_finite_error
from farm.models.sizes import BATCH_TOKENS

BatchOutputs = tuple[Float[Tensor, "layer read width"], Float[Tensor, " answer"]]
Launched = tuple[Batch, HostCopy]


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


class TransformersBackend(Backend):
    def __init__(
        self,
        network: PreTrainedModel,
        batch_tokens: int | None = None,
        *,
        trees: bool = True,
        tf32: bool = False,
        fast: bool | None = None,
        log: Log = _to_stderr,
    ) -> None:
        """Wraps a network. `trees` shares prefixes, where the architecture is known to allow it.

        `tf32` is for the blocks' products. `fast` allows flex attention and compiled blocks, by
        default on a GPU, and `log` gets a line for each that falls back.
        """
        head = network.get_output_embeddings()
        if network.dtype != torch.float32 and not isinstance(head, torch.nn.Linear):
            # Its logits are worked out again in float32, from its own weights alone.
            raise FarmError("An adapter on the LM head needs `dtype: float32`. Set that.")
        self.trees = trees and has_trees(network.config)
        self._network, self._tf32 = network.eval(), tf32
        self._text_config = network.config.get_text_config()
        # Other threads lay batches out while a pass has another attention in the model's own.
        self._config = deepcopy(self._text_config)
        self._blocks = find_blocks(network)
        self._device = network.device
        self._devices = list(dict.fromkeys(w.device for w in self._blocks.parameters()))
        on_gpu = self._device.type == "cuda"
        self._batch_tokens = batch_tokens or BATCH_TOKENS["cuda" if on_gpu else "cpu"]
        self._is_fast = self.trees and (on_gpu if fast is None else fast)
        # TF32 has as many digits as float16.
        rounding = torch.finfo(torch.float16 if tf32 else network.dtype).eps
        self._paths = FastPaths(self._config, self._blocks, rounding, log)
        self._lock = Lock()

    def prepare(self, passes: Sequence[Pass]) -> list[Batch]:
        for forward_pass in passes:
            require_embeddings(self._network, forward_pass.name, forward_pass.tokens)
        return list(pack(passes, self._config, self._batch_tokens, as_trees=self.trees))

    @torch.inference_mode()
    def launch(
        self, prepared: Sequence[Batch], layers: Sequence[int], *, compiled: bool = False
    ) -> Callable[[], Outputs]:
        used = set(layers).union(*(edit.layers for batch in prepared for edit, _ in batch.edits))
        if not all(0 <= layer <= len(self._blocks) for layer in used):
            raise ValueError(f"Layers run from 0 to {len(self._blocks)}, not {sorted(used)}.")
        # The blocks of a model that is spread over GPUs are wrapped in code that moves tensors.
        compiled = compiled and len(self._devices) == 1
        with self._lock:
            launched = [part for b in prepared for part in self._launch(b, layers, compiled)]
        return partial(self._collect, launched, layers)

    @no_hub_kernels()
    def forward(
        self, batch: Batch, layers: Sequence[int], path: ForwardPath = PLAIN, *, exact: bool = False
    ) -> BatchOutputs:
        """Runs one batch, and leaves its reads and answers on the device. `exact` forbids TF32."""
        network, device = self._network, self._device
        if has_dynamic_rope(self._text_config):
            network(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
        reads = ReadHook(batch, layers, self._text_config.hidden_size, device)
        answers, edits = AnswerHook(batch, device), EditHook(batch, device)
        if self.trees:
            inputs = model_inputs(batch, network, self._devices, flex=path.flex)
        else:
            inputs = {"input_ids": to_device(batch.tokens, device)}

        def switch_tf32(layer: int, _stream: Stream) -> None:
            # Not before the blocks, where it would round positions, nor in the LM head.
            if layer in (0, len(self._blocks)):
                allow_tf32(self._tf32 and not exact and layer == 0)

        log_probs = torch.empty(0, dtype=torch.float64, device=device)
        head, last = network.get_output_embeddings(), None if answers else max(layers)
        with (
            tf32(False),
            self._paths.use(path),
            custom_attention(self._text_config) if self.trees else nullcontext(),
            hook_layers(self._blocks, edits.change, reads.take, switch_tf32, stop_after=last),
            head.register_forward_pre_hook(answers.select_rows),
            head.register_forward_hook(answers.upcast_logits),
        ):
            logits = network(**inputs, use_cache=False).logits
            if answers:
                log_probs = answers.log_probs(logits)
        return reads.vectors(), log_probs

    def _launch(self, batch: Batch, layers: Sequence[int], compiled: bool) -> Iterator[Launched]:
        """Launches a batch, in halves if memory is short. Later batches are then smaller too."""
        try:
            vectors, log_probs = self._run_fastest(batch, layers, compiled)
            copy = HostCopy(vectors, log_probs, _is_finite(vectors, log_probs))
        except torch.OutOfMemoryError:
            copy = None  # The retry waits until the error has let go of the pass's tensors.
        if copy is not None:
            yield batch, copy
            return
        if len(batch.passes) == 1:
            raise OutOfMemoryError(
                f"{batch.passes[0].name}: the GPU has too little memory even for this prompt. "
                "Raise `gpus`, or use a narrower `dtype`."
            )
        torch.cuda.empty_cache()
        self._batch_tokens = min(self._batch_tokens, batch.tokens.size // 2 + 1)
        for half in batch.halves():
            yield from self._launch(half, layers, compiled)

    def _run_fastest(self, batch: Batch, layers: Sequence[int], compiled: bool) -> BatchOutputs:
        def read(batch: Batch, layers: Sequence[int], path: ForwardPath) -> Tensor:
            return self.forward(batch, layers, path, exact=path == PLAIN)[0]

        # A pass that stops at the embeddings has nothing to gain.
        is_fast = self._is_fast and (len(batch.answers.nodes) or max(layers))
        while is_fast and (path := self._paths.best(batch, read, compiled=compiled)) != PLAIN:
            try:
                return self.forward(batch, layers, path)
            except (torch.OutOfMemoryError, FarmError):
                raise
            except Exception as error:  # A new size can be compiled anew, and fail there.
                self._paths.disable(path, first_line(error))
        return self.forward(batch, layers)

    def _collect(self, launched: Sequence[Launched], layers: Sequence[int]) -> Outputs:
        parts, answers = [], []
        for batch, copy in launched:
            vectors, log_probs, is_finite = copy.wait()
            if not is_finite:
                raise self._find_nan_source(batch, layers)
            parts.append(vectors)
            answers.append(log_probs)
        passes = [p for batch, _ in launched for p in batch.passes]
        return Outputs(passes, parts, torch.cat(answers).numpy())

    @torch.inference_mode()
    def _find_nan_source(self, batch: Batch, layers: Sequence[int]) -> FarmError:
        # A NaN crosses attention masks (0 × NaN is NaN), so only a pass run alone shows its own.
        with self._lock:
            for forward_pass in batch.passes:
                if not _is_finite(*self.forward(self.prepare([forward_pass])[0], layers)):
                    return not_finite_error(forward_pass)
        return not_finite_error(batch.passes[0])


def _is_finite(vectors: Tensor, log_probs: Tensor) -> Tensor:
    return vectors.isfinite().all() & log_probs.isfinite().all()
