"""Opens a model's back end, once it has agreed with plain transformers on a few prompts."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from farm.errors import FarmError
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.model import Model
from farm.models.network import Device, best_device, load_network
from farm.models.passes import Backend, Pass
from farm.models.reference import TOLERANCE, Reference

# An engine cannot be compared in another dtype than it runs in. What can go wrong in one (a wrong
# row, or half of the residual stream) shows far above this.
NARROW_TOLERANCE = 0.1


@dataclass(frozen=True)
class Verdict:
    way: str
    blocks: int
    errors: Mapping[Pass, float]
    tolerance: float = TOLERANCE

    @property
    def holds(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        worst = max(self.errors, key=self.errors.__getitem__)
        return (
            f"{self.way} differ from plain transformers by {self.errors[worst]:.1e} on {worst.name}"
        )


def check_transformers(
    model: Model, device: Device, passes: Sequence[Pass], blocks: int
) -> list[Verdict]:
    """Prefix trees, then padded batches if those fail; in float32, which hides no fault."""
    network = load_network(replace(model, dtype="float32"), device, blocks=blocks)
    reference, verdicts = Reference.of(network, passes), []
    for trees in dict.fromkeys([TransformersBackend(network).trees, False]):
        errors = reference.errors(TransformersBackend(network, trees=trees))
        verdicts.append(Verdict("prefix trees" if trees else "padded batches", blocks, errors))
        if verdicts[-1].holds:
            break
    return verdicts


def check_vllm(
    model: Model, device: Device, passes: Sequence[Pass], blocks: int, gpus: int
) -> tuple[Backend, Verdict]:
    from farm.models.backends.vllm.engine import VllmBackend

    exact = replace(model, dtype="float32")
    reference = Reference.of(load_network(exact, device, blocks=blocks), passes)
    without_adapter = None
    if model != exact and model.tuning and model.tuning.method == "lora":
        without_adapter = Reference.of(
            load_network(replace(exact, tuning=None), device, blocks=blocks), passes
        )
    _free_memory()
    engine = VllmBackend(model, gpus=gpus, longest=max(len(one.tokens) for one in passes))
    errors = reference.errors(engine, answers=blocks == model.checkpoint.layers)
    tolerance = TOLERANCE if model == exact else NARROW_TOLERANCE
    if without_adapter:
        # An adapter can be slight, so the engine must also not be much nearer to the bare model.
        tolerance = min(tolerance, 2 * max(without_adapter.errors(engine, answers=False).values()))
    return engine, Verdict("vLLM's batches", blocks, errors, tolerance)


def trees_are_safe(model: Model, device: Device, passes: Sequence[Pass]) -> tuple[bool, str]:
    """The cheap form of the check, on the first blocks; and what a user should know of it."""
    *failed, last = check_transformers(model, device, passes, model.checkpoint.check_blocks)
    _free_memory()
    if not last.holds:
        raise FarmError(
            f"{model.label}: {last}, so none of its vectors is used. Use another model."
        )
    return not failed, "".join(f" It runs in padded batches, as {each}." for each in failed)


def open_backend(model: Model, passes: Sequence[Pass], gpus: int) -> tuple[Backend, str]:
    device = best_device(gpus)
    if model.backend == "transformers":
        trees, remark = trees_are_safe(model, device, passes)
        return TransformersBackend(load_network(model, device), trees=trees), remark
    engine, verdict = check_vllm(model, device, passes, model.checkpoint.check_blocks, gpus)
    if not verdict.holds:
        raise FarmError(f"{model.label}: {verdict}. Use `backend: transformers`.")
    return engine, ""


def _free_memory() -> None:
    gc.collect()  # The hooks of a model that is spread over GPUs keep it in a cycle.
    torch.cuda.empty_cache()
