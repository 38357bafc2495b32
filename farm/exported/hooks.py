"""Feeds a `Watch` from a user's own transformers model, and leaves that model as it was."""

import inspect
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import Cache

from farm.errors import FarmError
from farm.exported.reading import Reading
from farm.exported.watch import Mask, Seen, Watch
from farm.models.architectures import find_blocks, is_image_block, language_model

# These run rows of their own, which are not the rows that `generate` returns.
_REORDERING = {"num_beams": 1, "guidance_scale": 1, "assistant_early_exit": None}


@contextmanager
def attached(reading: Reading, model: Any) -> Iterator[Watch]:
    network = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(network, "get_decoder"):
        raise FarmError(f"{type(model).__name__} is no transformers model. Attach one that is.")
    card, blocks = reading.card, find_blocks(network)
    shape = len(blocks), network.config.get_text_config().hidden_size
    if shape != (card.model.layers or max(card.layer, shape[0]), card.model.width):
        raise FarmError(
            f"This model has {shape[0]} layers of width {shape[1]}, unlike {card.model.name}. "
            "Attach the probe to that model, or to a fine-tune of it."
        )
    block = next(b for b in reversed(blocks[: card.layer]) if not is_image_block(b))
    feeder = _Feeder(watch := Watch(reading), network, reading)
    with ExitStack() as hooks:
        # A caller may enter at either, and the outer one sees the mask before it is expanded.
        for module in dict.fromkeys([network, language_model(network)]):
            begin = partial(feeder.begin, [*inspect.signature(module.forward).parameters])
            hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(feeder.end, always_call=True))
        hooks.enter_context(block.register_forward_hook(feeder.take))
        if generate := getattr(network, "generate", None):
            watched = wraps(generate)(partial(feeder.generate, generate))
            hooks.enter_context(patch.object(network, "generate", watched))
        yield watch


@dataclass(frozen=True)
class _Generation:
    prompt_columns: int
    prompt_mask: Mask | None
    ends: Tensor
    """The ids that end a row or fill a finished one. They are no part of its text."""


class _Feeder:
    def __init__(self, watch: Watch, network: Any, reading: Reading) -> None:
        self._watch, self._network = watch, network
        is_chat = reading.card.form.kind == "messages"
        # A probe of format 1 reads a text's first token, unless the tokenizer has put it there.
        skips_bos = reading.is_format_1 and not is_chat
        self._bos = network.config.get_text_config().bos_token_id if skips_bos else None
        self._reads_closing_token = is_chat and reading.card.position == "last"
        # Each cache carries what was seen of its tokens, so several may be used in turn, or copied.
        self._note = f"_probe_{secrets.token_hex(8)}"
        self._calls: list[dict[str, Any]] = []
        self._generation: _Generation | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin(self, names: list[str], _module: nn.Module, args: Any, kwargs: Any) -> None:
        self._calls.append(call := dict(zip(names, args, strict=False)) | kwargs)
        if len(self._calls) == 1:
            cache = _cache_among(call.values())
            seen: Seen = getattr(cache, self._note, Seen())
            if (cached := _length(cache, seen)) > seen.columns:
                raise FarmError(
                    "The model's cache holds tokens that the probe has not seen. "
                    "Attach the probe before the cache is filled."
                )
            self._watch.seen = seen if cached else Seen()
            self._watch.crop(cached)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def end(self, _module: nn.Module, _args: Any, output: Any) -> None:
        given = self._calls.pop().values() if self._calls else ()
        returned = output.values() if isinstance(output, dict) else output or ()
        if output is not None and (cache := _cache_among([*given, *returned])) is not None:
            setattr(cache, self._note, self._watch.seen)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def take(self, _block: nn.Module, _args: Any, output: Any) -> None:
        if not self._calls:
            return  # Gradient checkpointing runs a block again.
        stream, watch = output[0] if isinstance(output, tuple | list) else output, self._watch
        ids, is_token = self._calls[0].get("input_ids"), self._mask(stream)
        if self._generation or not watch.seen.columns:
            prompt = self._generation.prompt_columns if self._generation else stream.shape[1]
            watch.seen = watch.seen._replace(prompt_columns=prompt)
        if ids is not None and self._generation:
            columns = torch.arange(ids.shape[1], device=ids.device) + watch.seen.columns
            is_end = torch.isin(ids, self._generation.ends.to(ids))
            is_token = is_token & ~(is_end & (columns >= prompt)).to(stream.device)
        if ids is not None and self._bos is not None:
            is_token = is_token & (ids != self._bos).to(stream.device)
        watch.add(stream, is_token)

    def generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
        configs = [given.get("generation_config"), self._network.generation_config]

        def setting(name: str) -> Any:
            values = [given.get(name), *(getattr(config, name, None) for config in configs)]
            return next((value for value in values if value is not None), None)

        for name in (n for n, usual in _REORDERING.items() if setting(n) not in (None, usual)):
            raise FarmError(f"A probe cannot follow a generation with `{name}`. Leave that out.")
        if self._reads_closing_token:
            raise FarmError(
                "This probe reads the token that closes a chat, which a generation never shows it. "
                "Train one at the position all, mean, last-assistant or prompt-end."
            )
        inputs = [given.get(name) for name in ("inputs_embeds", "input_ids", "inputs")]
        prompt = next((x.shape[1] for x in inputs if x is not None), 1)
        ends: list[Any] = [setting("eos_token_id"), setting("pad_token_id"), []]
        ids = torch.cat([torch.as_tensor(e).flatten().long().cpu() for e in ends if e is not None])
        self._generation = _Generation(prompt, given.get("attention_mask"), ids)
        self._watch.start_generating()
        try:
            # Code that was compiled before a hook was added would pass over it.
            with patch.object(self._network, "_valid_auto_compile_criteria", lambda *_: False):
                output = generate(*args, **kwargs)
        finally:
            self._generation, self._watch.is_generating = None, False
        if given.get("inputs_embeds") is None:
            self._watch.crop(getattr(output, "sequences", output).shape[1] - 1)
        return output

    def _mask(self, stream: Tensor) -> Mask:
        (rows, new), seen = stream.shape[:2], self._watch.seen.columns
        mask = self._calls[0].get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2:
            if mask.shape[1] not in (new, seen + new):
                raise FarmError(
                    "The mask covers tokens that the probe has not seen. Attach it first."
                )
            return mask[:, -new:].to(stream.device).bool()
        is_token = torch.ones(rows, seen + new, dtype=torch.bool, device=stream.device)
        if self._generation and (prompt := self._generation.prompt_mask) is not None:
            prompt = prompt.repeat_interleave(rows // len(prompt), dim=0)[:, : seen + new]
            is_token[:, : prompt.shape[1]] = prompt.bool()
        elif mask is not None and not self._generation:
            raise FarmError("A probe needs an `attention_mask` of rows by tokens. Pass one.")
        return is_token[:, seen:]


def _cache_among(values: Iterable[object]) -> Cache | None:
    return next((value for value in values if isinstance(value, Cache)), None)


def _length(cache: Any, seen: Seen) -> int:
    try:
        return 0 if cache is None else int(cache.get_seq_length())
    except ValueError:  # A recurrent model's cache has no length.
        return (seen.columns or 1) if cache.has_previous_state() else 0
