"""Checks a model's back end against plain transformers, on a few prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from farm.errors import FarmError, OutOfMemoryError, first_line
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.backends.vllm.checks import check_ranks, edited_passes
from farm.models.backends.vllm.install import check_install
from farm.models.devices import CPU, Device
from farm.models.model import Model
from farm.models.network import best_device, free_memory, load_network
from farm.models.passes import Backend, Pass
from farm.models.reference import TOLERANCE, Reference
from farm.models.sizes import has_room_for_float32

# An engine cannot be compared in another dtype than it runs in. What can go wrong in one (a wrong
# row, or half of the residual stream) shows far above this.
HALF_PRECISION_TOLERANCE = 0.1


@dataclass(frozen=True)
class ParityResult:
    way: str
    errors: Mapping[Pass, float]
    tolerance: float = TOLERANCE

    @property
    def agrees(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        worst, error = max(self.errors.items(), key=lambda item: item[1])
        return f"{self.way} differ from plain transformers by {error:.1e} on {worst.name}"


def check_transformers(
    model: Model, device: Device, passes: Sequence[Pass], blocks: int
) -> list[ParityResult]:
    """Checks prefix trees, then padded batches if those fail; in float32, which hides no fault."""
    reference, results = Reference.of(model, device, passes, blocks), []
    for trees in dict.fromkeys([model.checkpoint.has_trees, False]):
        _free_gpu_memory(device)
        errors = _fast_path_errors(reference, trees)
        result = ParityResult("prefix trees" if trees else "padded batches", errors)
        if not result.agrees:
            _free_gpu_memory(device)
            result = replace(result, tolerance=reference.tolerance)
        results.append(result)
        if result.agrees:
            break
    return results


def _fast_path_errors(reference: Reference, trees: bool) -> dict[Pass, float]:
    model = replace(reference.model, dtype="float32")
    network = load_network(model, reference.device, blocks=reference.blocks)
    try:
        # Flex attention and compiled blocks are checked on the weights that they run with.
        return reference.errors(TransformersBackend(network, trees=trees, fast=False))
    except (FarmError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # An architecture can be built in any way.
        raise FarmError(
            f"{model.label}: its layers cannot be read ({first_line(error)}). Use another model."
        ) from error


def _free_gpu_memory(device: Device) -> None:
    if device != CPU:
        free_memory()


def check_vllm(
    model: Model, device: Device, passes: Sequence[Pass], blocks: int, gpus: int, longest: int
) -> tuple[Backend, ParityResult]:
    from farm.models.backends.vllm.engine import VllmBackend

    check_install(model.label, gpus)
    passes = [*passes, *edited_passes(passes, model.checkpoint.width, blocks)]
    reference = Reference.of(model, device, passes, blocks)
    is_float32, bare = model.weights_dtype == "float32", None
    if model.adapter and not is_float32:
        bare = Reference.of(model.without_adapter(), device, passes, blocks)
    free_memory()
    engine = VllmBackend(model, gpus=gpus, longest=longest)
    if gpus > 1:
        check_ranks(model, engine.vectors_by_rank(passes))
    with engine.first_blocks(blocks):
        errors = reference.errors(engine)
        from_bare = bare.errors(engine) if bare else {}
    tolerance = TOLERANCE if is_float32 else HALF_PRECISION_TOLERANCE
    if is_float32 and max(errors.values()) > tolerance:
        tolerance = replace(reference, device=CPU).tolerance  # The engine has filled its GPUs.
    if from_bare:
        # An adapter can be slight, so the engine must also not be much nearer to the bare model.
        tolerance = min(tolerance, 2 * max(from_bare.values()))
    return engine, ParityResult("vLLM's batches", errors, tolerance)


def trees_are_safe(model: Model, device: Device, passes: Sequence[Pass]) -> tuple[bool, str]:
    """Checks the first blocks only. Returns whether trees may be used, and a note for the user."""
    label, checkpoint, blocks = model.label, model.checkpoint, model.checkpoint.check_blocks
    try:
        *failed, last = _check_with_cpu_fallback(model, device, passes, blocks)
    except FarmError:
        # Some architectures do not load, or do not run, without their later blocks.
        if blocks == checkpoint.layers or not has_room_for_float32(checkpoint, gpus=0):
            raise
        *failed, last = _check_with_cpu_fallback(model, device, passes, checkpoint.layers)
    _free_gpu_memory(device)
    if not last.agrees:
        raise FarmError(f"{label}: {last}, so none of its vectors is used. Use another model.")
    if not checkpoint.has_trees:
        return False, f" {checkpoint.padding_remark}"
    return not failed, "".join(f" It runs in padded batches, as {result}." for result in failed)


def _check_with_cpu_fallback(
    model: Model, device: Device, passes: Sequence[Pass], blocks: int
) -> list[ParityResult]:
    try:
        return check_transformers(model, device, passes, blocks)
    except (OutOfMemoryError, torch.OutOfMemoryError):
        # The whole model can leave too little room on its GPU for these blocks in float32.
        return check_transformers(model, CPU, passes, blocks)


def open_vllm(model: Model, passes: Sequence[Pass], gpus: int, longest: int) -> Backend:
    """Starts an engine for prompts of up to `longest` tokens, and checks it on `passes`."""
    blocks = model.checkpoint.check_blocks
    engine, result = check_vllm(model, best_device(gpus), passes, blocks, gpus, longest)
    if not result.agrees:
        raise FarmError(f"{model.label}: {result}. Use `backend: transformers`.")
    return engine
