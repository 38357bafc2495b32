"""Checks a model's back end against plain transformers, on a few prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from farm.errors import FarmError, OutOfMemoryError
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.model import Model
from farm.models.network import Device, best_device, free_memory, load_network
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
        # Flex attention and compiled blocks are checked on the weights that they run with.
        errors = reference.errors(TransformersBackend(network, trees=trees, fast=False))
        verdicts.append(Verdict("prefix trees" if trees else "padded batches", blocks, errors))
        if verdicts[-1].holds:
            break
    return verdicts


def check_vllm(
    model: Model, device: Device, passes: Sequence[Pass], blocks: int, gpus: int, longest: int
) -> tuple[Backend, Verdict]:
    from farm.models.backends.vllm.engine import VllmBackend

    exact = replace(model, dtype="float32")
    reference = Reference.of(load_network(exact, device, blocks=blocks), passes)
    without_adapter = None
    if model.weights_dtype != "float32" and model.adapter:
        without_adapter = Reference.of(
            load_network(replace(exact, tuning=None), device, blocks=blocks), passes
        )
    free_memory()
    engine = VllmBackend(model, gpus=gpus, longest=longest)
    errors = reference.errors(engine, answers=blocks == model.checkpoint.layers)
    tolerance = TOLERANCE if model.weights_dtype == "float32" else NARROW_TOLERANCE
    if without_adapter:
        # An adapter can be slight, so the engine must also not be much nearer to the bare model.
        tolerance = min(tolerance, 2 * max(without_adapter.errors(engine, answers=False).values()))
    return engine, Verdict("vLLM's batches", blocks, errors, tolerance)


def trees_are_safe(model: Model, device: Device, passes: Sequence[Pass]) -> tuple[bool, str]:
    """The cheap form of the check, on the first blocks; and what a user should know of it."""
    blocks = model.checkpoint.check_blocks
    try:
        *failed, last = check_transformers(model, device, passes, blocks)
    except (OutOfMemoryError, torch.OutOfMemoryError):
        # The whole model can leave too little room on its GPU for these blocks in float32.
        *failed, last = check_transformers(model, torch.device("cpu"), passes, blocks)
    if device != torch.device("cpu"):
        free_memory()
    if not last.holds:
        raise FarmError(
            f"{model.label}: {last}, so none of its vectors is used. Use another model."
        )
    return not failed, "".join(f" It runs in padded batches, as {each}." for each in failed)


def open_vllm(model: Model, passes: Sequence[Pass], gpus: int, longest: int) -> Backend:
    """An engine for prompts of up to `longest` tokens, which has agreed on `passes`."""
    blocks = model.checkpoint.check_blocks
    engine, verdict = check_vllm(model, best_device(gpus), passes, blocks, gpus, longest)
    if not verdict.holds:
        raise FarmError(f"{model.label}: {verdict}. Use `backend: transformers`.")
    return engine
