"""Fine-tunes a network on each answer's first token, in steps that can be saved and resumed."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save
from torch import Tensor, nn
from transformers import PreTrainedModel

from farm.errors import FarmError, first_line
from farm.models import devices
from farm.models.architectures import language_model
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.model import Schedule
from farm.models.passes import Pass
from farm.models.training_graphs import Capture, CudaCapture, GraphedGradients
from farm.util.hashing import seed

WARM_UP = 0.15
MICRO_BATCH_TOKENS = 2048
STEPS_BETWEEN_CHECKS = 100
# Every matrix of a block but attention's output, in Pythia's and in Llama's names.
PUBLISHED_TARGETS = (
    {"query_key_value", "dense_h_to_4h", "dense_4h_to_h"},
    {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"},
)


def learning_rate(schedule: Schedule, step: int) -> float:
    """Returns the rate for the update after `step` others: a linear rise, then a linear fall."""
    rising = math.ceil(WARM_UP * schedule.steps)
    falling = max(1, schedule.steps - rising)
    return schedule.lr * min((step + 1) / rising, (schedule.steps - step) / falling)


class Training:
    """Dropout stays off and each batch follows from its step, so a resumed run is the same run."""

    def __init__(
        self,
        network: PreTrainedModel,
        schedule: Schedule,
        rows: Sequence[Pass],
        held_out: Sequence[Pass],
        *,
        trees: bool = True,
        tf32: bool = False,
        capture: Capture | None = None,
        log: Callable[[str], None] = print,
    ) -> None:
        """`capture` makes the graphs of LoRA steps. By default they are CUDA's, on a single GPU."""
        if network.dtype == torch.float16:
            raise FarmError("Gradients underflow in float16. Fine-tune in bfloat16 or float32.")
        self._schedule, self._rows, self._held_out = schedule, rows, held_out
        torch.manual_seed(seed("adapter"))
        is_lora = schedule.method == "lora"
        self._tuned = _with_adapter(network, schedule) if is_lora else network.requires_grad_()
        self._backend = TransformersBackend(network, MICRO_BATCH_TOKENS, trees=trees, tf32=tf32)
        self._tf32 = tf32
        self._in_network = {n: p for n, p in self._tuned.named_parameters() if p.requires_grad}
        self._weights = {name: _master_weight(p) for name, p in self._in_network.items()}
        places = {weight.device for weight in network.parameters()}
        is_on_gpu = all(place.type == "cuda" for place in places)
        self._optimiser = torch.optim.AdamW(
            self._weights.values(),
            schedule.lr,
            (0.9, 0.95),
            weight_decay=0.1,
            fused=is_on_gpu or None,
        )
        capture = capture or (CudaCapture() if is_on_gpu and len(places) == 1 else None)
        self._graphs = None
        if capture and is_lora and self._backend.trees:
            self._graphs = GraphedGradients(network, capture, log, tf32=tf32)
        self._norms: list[Tensor] = []
        """Of the last steps' gradients. Reading each as it comes would make a GPU wait."""
        self._best: dict[str, Tensor] = {}
        self.step = 0
        self.history: list[tuple[int, float]] = []
        """The held-out loss after steps 1, 2, 4, 8, ... and the last."""

    def advance(self) -> None:
        schedule = self._schedule
        batch = self._batch()
        if self._graphs:
            self._graphs.backward(batch, lambda: self._backward(batch))
        else:
            self._optimiser.zero_grad()
            self._backward(batch)
        self._norms.append(nn.utils.clip_grad_norm_(self._weights.values(), 1.0))
        self._optimiser.param_groups[0]["lr"] = learning_rate(schedule, self.step)
        self._optimiser.step()
        self._copy_from_masters()
        self.step += 1
        is_measured = self.step.bit_count() == 1 or self.step == schedule.steps
        if is_measured or len(self._norms) == STEPS_BETWEEN_CHECKS:
            self._refuse_nan()
        if is_measured:
            with torch.no_grad():
                loss = sum(map(float, self._losses(self._held_out))) / len(self._held_out)
            if all(loss < earlier for _, earlier in self.history):
                self._best = {n: w.detach().to("cpu", copy=True) for n, w in self._weights.items()}
            self.history.append((self.step, loss))

    def save_best(self, folder: Path) -> None:
        """Ends the training, and writes a PEFT adapter or a whole model, in float32."""
        for name, weight in self._in_network.items():
            weight.data = self._weights[name].data
        self._tuned.load_state_dict(self._best, strict=False)
        for config in getattr(self._tuned, "peft_config", {}).values():
            # PEFT would write this set in an order that differs by process, and so would the hash.
            config.target_modules = sorted(config.target_modules)
        self._tuned.save_pretrained(str(folder))
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.

    def state(self) -> Iterator[tuple[str, bytes]]:
        """Yields the state in named parts, as the whole of a large model's would fill memory."""
        self._refuse_nan()
        yield "", json.dumps([self.step, self.history]).encode()
        for name, weight in self._weights.items():
            parts = {"weight": weight.detach(), "best": self._best[name]}
            parts |= self._optimiser.state[weight]
            yield name, save({part: value.contiguous() for part, value in parts.items()})

    def restore(self, state: Iterable[tuple[str, bytes]]) -> None:
        for name, data in state:
            if not name:
                self.step, history = json.loads(data)
                self.history = [(step, loss) for step, loss in history]
                continue
            parts, weight = load(data), self._weights[name]
            self._best[name] = parts.pop("best")
            weight.data.copy_(parts.pop("weight"))
            # AdamW counts its steps on the CPU, unless it is fused.
            stays = () if self._optimiser.defaults["fused"] else ("step",)
            self._optimiser.state[weight] = {
                part: value if part in stays else value.to(weight) for part, value in parts.items()
            }
        self._copy_from_masters()

    def _backward(self, batch: Sequence[Pass]) -> None:
        for total in self._losses(batch):
            with devices.tf32(self._tf32):
                (total / len(batch)).backward()

    def _refuse_nan(self) -> None:
        norms, self._norms = self._norms, []
        for step, norm in enumerate(norms, start=self.step - len(norms) + 1):
            if not norm.isfinite():
                raise FarmError(f"Fine-tuning gave NaN at step {step}. Lower its `lr`.")

    def _copy_from_masters(self) -> None:
        for name, weight in self._in_network.items():
            if weight is not self._weights[name]:
                weight.data.copy_(self._weights[name].data)

    def _batch(self) -> list[Pass]:
        """Returns the next rows of an endless series of shuffled epochs."""
        size, count = self._schedule.batch, len(self._rows)
        places = [divmod(n, count) for n in range(self.step * size, (self.step + 1) * size)]
        return [self._rows[_order(epoch, count)[row]] for epoch, row in places]

    def _losses(self, rows: Sequence[Pass]) -> Iterator[Tensor]:
        """Yields the summed cross-entropy of each micro-batch of the rows."""
        for batch in self._backend.prepare(rows):
            yield -self._backend.forward(batch, layers=())[1].sum()


@lru_cache(maxsize=2)
def _order(epoch: int, rows: int) -> Int[np.ndarray, " row"]:
    return np.random.default_rng(epoch).permutation(rows)


def _master_weight(weight: nn.Parameter) -> nn.Parameter:
    """Makes a float32 copy that takes the gradients, as most updates are below a bfloat16 step."""
    if weight.dtype == torch.float32:
        return weight
    master = nn.Parameter(weight.detach().float())

    def move_gradient(source: Tensor) -> None:
        assert source.grad is not None
        master.grad = source.grad.float() if master.grad is None else master.grad.add_(source.grad)
        source.grad = None

    weight.register_post_accumulate_grad_hook(move_gradient)
    return master


def _outside_language_model(network: PreTrainedModel) -> str | None:
    """Returns a pattern for the names of a wrapper's other modules, such as its vision tower's."""
    if network.config.get_text_config() is network.config:
        return None
    parts = language_model(network), network.get_output_embeddings()
    names = [name for name, module in network.named_modules() if module in parts]
    return None if "" in names else rf"(?!({'|'.join(map(re.escape, names))})(\.|$)).*"


def _with_adapter(network: PreTrainedModel, schedule: Schedule) -> PreTrainedModel:
    outside = _outside_language_model(network)
    paths = (path for path, _ in network.named_modules())
    names = {p.rpartition(".")[2] for p in paths if not (outside and re.fullmatch(outside, p))}
    published = next((sorted(group) for group in PUBLISHED_TARGETS if group <= names), "all-linear")
    targets = published if schedule.targets == "published" else schedule.targets
    if not isinstance(targets, str) and (unknown := set(targets) - names):
        raise FarmError(f'{network.name_or_path} has no layer "{min(unknown)}". Fix `targets`.')
    modules = targets if isinstance(targets, str) else list(targets)
    config = LoraConfig(
        r=schedule.rank, lora_alpha=schedule.alpha, target_modules=modules, exclude_modules=outside
    )
    try:
        tuned: PreTrainedModel = get_peft_model(network, config)  # type: ignore[assignment]
    except ValueError as error:
        raise FarmError(f"LoRA does not fit ({first_line(error)}). Fix `targets`.") from error
    return tuned
