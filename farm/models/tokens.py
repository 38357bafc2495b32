"""Turns prompts into tokens, and ranges of characters into ranges of tokens."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any, Self
from zlib import crc32

import numpy as np
from jaxtyping import Int
from transformers import AutoTokenizer

from farm.errors import FarmError, first_line
from farm.models.chat_templates import ChatTemplate
from farm.models.chats import render_chat
from farm.models.checkpoints import read_config
from farm.models.edits import Edit
from farm.models.model import Checkpoint, Tuning
from farm.models.trie import shared_length
from farm.prompts import EachToken, Position, Prompt, Read, Span, Turn, tokens_of
from farm.util.chunks import in_chunks

TEXTS_PER_CALL = 1024
_WORDING = attrgetter("origin", "spans", "turns", "tools", "to_answer")


@dataclass(frozen=True, eq=False)
class Encoding:
    """A prompt's tokens. Positions come from the whole text, as a token may span any join."""

    name: str
    prompt: Prompt
    tokens: tuple[int, ...]
    offsets: Int[np.ndarray, "token 2"]
    body: Span
    """The tokens of the text itself, without those that the tokenizer puts around it."""

    def span(self, name: str) -> Span:
        (only,) = self.spans(name)
        return only

    def spans(self, name: str) -> Iterator[Span]:
        """Yields the tokens that overlap each range of characters of that name."""
        for start, stop in self.prompt.spans[name]:
            (hits,) = np.nonzero((self.offsets[:, 0] < stop) & (self.offsets[:, 1] > start))
            if not len(hits):
                raise FarmError(f'{self.name}: no token is left in "{name}". Shorten the text.')
            yield Span(int(hits[0]), int(hits[-1]) + 1)

    def pieces(self) -> list[str]:
        """Returns each token's characters. Of tokens that share a character, the first has it."""
        stops = np.maximum.accumulate(self.offsets[slice(*self.body), 1]).tolist()
        starts = [int(self.offsets[self.body.start, 0]), *stops]
        return [self.prompt.text[start:stop] for start, stop in zip(starts, stops, strict=False)]

    def aligned(self, read: Read, values: Iterable[float]) -> list[float | None]:
        """Gives a value for each of `pieces`, from one for each token of `read`."""
        by_token = dict(zip(tokens_of(read), values, strict=True))
        return [*map(by_token.get, range(*self.body))]

    def edited(self, edit: Edit) -> tuple[int, ...]:
        """Returns the indices of the tokens that an edit changes."""
        spans = self.spans(edit.span) if edit.span else [self.body]
        indices = sorted({index for span in spans for index in range(*span)})
        if not indices:
            raise FarmError(f'{self.name}: it has no "{edit.span}" to edit. Check the text.')
        return tuple(indices[-1:] if edit.tokens == "last" else indices)

    def drop_first(self, count: int) -> "Encoding":
        """Returns a copy without the first `count` tokens of the text."""
        if not count:
            return self
        start, stop = self.body
        if count >= stop - start:
            raise FarmError(f"{self.name}: truncation would leave none of it. Ask for less.")
        for part, ranges in self.prompt.spans.items():
            if any(span.start < self.offsets[start + count, 0] for span in ranges):
                raise FarmError(f'{self.name}: truncation would cut "{part}". Shorten the text.')
        tokens = self.tokens[:start] + self.tokens[start + count :]
        offsets = np.delete(self.offsets, slice(start, start + count), axis=0)
        return replace(self, tokens=tokens, offsets=offsets, body=Span(start, stop - count))

    def locate(self, position: Position) -> Read:
        spans = sorted(self.spans(position.span)) if position.span else [self.body]
        if position.from_start:
            spans = [Span(self.body.start, spans[-1].stop)]
        start, stop = spans[0].start, spans[-1].stop
        if position.pool in ("first", "last"):
            return Span(start, start + 1) if position.pool == "first" else Span(stop - 1, stop)
        if start == 0 and stop > 1 and not position.with_first:
            spans = [Span(max(1, span.start), span.stop) for span in spans if span.stop > 1]
        read = tuple(edge for span in spans for edge in span)
        return read if position.pool == "mean" else EachToken(read)


def answer_spans(
    first: Encoding, second: Encoding, answer: str, whole: bool = True
) -> tuple[Span, Span]:
    """Returns the tokens whose log-probabilities compare two answers to the same question.

    Both ranges start where the sequences part, which is before the answer if a token spans the
    join, and end with the answer, or with its first token if it is not wanted `whole`.
    """
    spans = first.span(answer), second.span(answer)
    fork = min(shared_length(first.tokens, second.tokens), spans[0].start, spans[1].start)
    if fork == 0:
        raise FarmError(f"{first.name}: its two answers follow no common token. Check the text.")
    stops = [span.stop if whole else span.start + 1 for span in spans]
    if first.tokens[: stops[0]] == second.tokens[: stops[1]]:
        raise FarmError(f"{first.name}: its two answers begin alike. Use another model.")
    return Span(fork, stops[0]), Span(fork, stops[1])


def _load(saved: Checkpoint | Tuning, checkpoint: Checkpoint) -> Any:
    """Loads the tokenizer that was saved with the checkpoint, or with a fine-tune of it."""
    source = saved.source
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source,
            # It chooses the tokenizer's class, and an adapter has none of its own.
            config=read_config(checkpoint),
            revision=saved.pinned_revision,
            trust_remote_code=checkpoint.trust_remote_code,
            # mistral-common's tokenizer, the default where it is installed, gives no offsets.
            mistral_format=False,
        )
    except Exception as error:  # Each kind of tokenizer file has its own error type.
        raise FarmError(f"{source}: its tokenizer does not load ({first_line(error)}).") from error
    if (
        str(getattr(tokenizer, "vocab_file", "")).endswith("tekken.json")
        and not tokenizer.bos_token
    ):
        # Converted from that file alone, it does not know the BOS that Mistral's models expect.
        tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
        tokenizer.add_bos_token = True
    if not tokenizer.is_fast:
        raise FarmError(f"{source}: its tokenizer gives no offsets. Use another.")
    # Where a tokenizer's files are absent, transformers makes an empty one.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise FarmError(f"{source} has no tokenizer. Save one beside its weights.")
    return tokenizer


class Tokenizer:
    """A model's tokenizer, with its default special tokens and its length limit."""

    _cache: dict[tuple[str, ...], tuple[Prompt, Encoding]] | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        tuning: Tuning | None = None,
        *,
        truncate: bool = False,
        is_format_1: bool = False,
    ) -> None:
        """Loads the tokenizer and chat template that `tuning` has, or else the checkpoint's.

        `is_format_1` is for a probe of that format, to which any BOS in a text is text.
        """
        self._checkpoint, self._is_format_1 = checkpoint, is_format_1
        self._templates: dict[bool, ChatTemplate] = {}
        self._truncate = truncate
        self.stops: list[int] = []
        """Tokens that end a fine-tune's answer, which the checkpoint may not know of."""
        if tuning and tuning.has_tokenizer:
            tuned = self._tokenizer = _load(tuning, checkpoint)
            self.stops = [tuned.eos_token_id] if tuned.eos_token else []
            if not tuned.chat_template:
                with suppress(FarmError):
                    tuned.chat_template = _load(checkpoint, checkpoint).chat_template
        else:
            self._tokenizer = _load(checkpoint, checkpoint)
            if tuning and tuning.chat_template:
                self._tokenizer.chat_template = tuning.chat_template

    def with_cache(self) -> Self:
        """Returns a copy that tokenises each prompt once, and keeps the tokens while it lives."""
        caching = copy(self)
        caching._cache = {}
        return caching

    def drop_cache(self) -> None:
        self._cache = None

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        return list((self.with_cache() if self._cache is None else self).stream(prompts))

    def stream(self, prompts: Sequence[Prompt]) -> Iterator[Encoding]:
        """Encodes a few prompts at a time. To truncate, it goes through them twice."""
        # The sides of a pair lose the same tokens, so they still differ in their answers alone.
        excess: dict[object, int] = {}
        for pair, encoding in self._whole(prompts if self._truncate else ()):
            if count := self._excess_tokens(encoding):
                excess[pair] = max(excess.get(pair, 0), count)
        for pair, encoding in self._whole(prompts):
            yield encoding.drop_first(excess.get(pair) or self._excess_tokens(encoding))

    def _whole(self, prompts: Iterable[Prompt]) -> Iterator[tuple[object, Encoding]]:
        """Yields what names each prompt's pair, and all of its tokens."""
        for chunk in in_chunks(prompts, TEXTS_PER_CALL):
            cache = {} if self._cache is None else self._cache
            keys = [(p.dataset, p.example_id, p.variant, p.side, p.text) for p in chunk]
            found = [_cached(cache.get(k), p) for k, p in zip(keys, chunk, strict=True)]
            new = self._encode([p for p, known in zip(chunk, found, strict=True) if not known])
            for key, prompt, known in zip(keys, chunk, found, strict=True):
                cache[key] = prompt, (encoding := known or next(new))
                yield key[:3], encoding

    def encode_prompt(self, text: str, *, is_chat: bool, room: int) -> Encoding:
        """Encodes a text to continue, or a user's turn to answer, leaving `room` tokens free."""
        turns = [Turn({"role": "user"}, Span(0, len(text)))] if is_chat else []
        prompt = Prompt("", "", "", "plain", "single", "test", 0, text, "The prompt", turns=turns)
        (encoding,) = self._encode([replace(prompt, to_answer=True)])
        return encoding.drop_first(self._excess_tokens(encoding, room))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def _encode(self, prompts: Sequence[Prompt]) -> Iterator[Encoding]:
        # A chat template has put in its own special tokens.
        written = [self._render_chat(p) if p.turns else p for p in prompts]
        batch, first = [], self._tokenizer.bos_token_id
        for is_plain, run in groupby(zip(prompts, written, strict=True), lambda p: p[0] is p[1]):
            texts = [prompt.text for _, prompt in run]
            batch += self._tokenizer(texts, add_special_tokens=is_plain, verbose=False).encodings
        for prompt, encoded in zip(written, batch, strict=True):
            name = prompt.origin + f" ({prompt.variant})" * (prompt.variant != "plain")
            tokens, offsets = tuple(encoded.ids), np.array(encoded.offsets, np.int32)
            body = [at for at, is_added in enumerate(encoded.special_tokens_mask) if not is_added]
            if len(body) > 1 and tokens[body[0]] == first and not self._is_format_1:
                # The text has a BOS of its own, which takes the place of the tokenizer's.
                added = body[0] if tokens[0] == first else 0
                tokens, offsets = tokens[added:], offsets[added:]
                body = [at - added for at in body[1:]]
            if not body:
                raise FarmError(f"{name}: {self._checkpoint.source} finds no token. Fix the text.")
            yield Encoding(name, prompt, tokens, offsets, Span(body[0], body[-1] + 1))

    def _render_chat(self, prompt: Prompt) -> Prompt:
        if not self._tokenizer.chat_template:
            raise FarmError(
                f"{prompt.origin}: {self._tokenizer.name_or_path} has no chat template. "
                "Use a chat model, or plain texts."
            )
        if (has_tools := bool(prompt.tools)) not in self._templates:
            self._templates[has_tools] = ChatTemplate(self._tokenizer, has_tools=has_tools)
        return render_chat(prompt, self._templates[has_tools], verbatim=self._is_format_1)

    def _excess_tokens(self, encoding: Encoding, room: int = 0) -> int:
        context, length = self._checkpoint.context, len(encoding.tokens) + room
        if context is None or length <= context:
            return 0
        if not self._truncate:
            raise FarmError(
                f"{encoding.name}: {length:,} tokens, but {self._checkpoint.source} takes "
                f"{context:,}. Shorten the text, or drop its start with --truncate or "
                "`truncate: true` on the model."
            )
        return length - context


def _cached(entry: tuple[Prompt, Encoding] | None, prompt: Prompt) -> Encoding | None:
    is_same = entry and (entry[0] is prompt or _WORDING(entry[0]) == _WORDING(prompt))
    return entry[1] if entry and is_same else None


class RoughTokenizer(Tokenizer):
    """Stands in for an absent one, to guess a cost: a token for each sign, digit or short word."""

    def __init__(self, checkpoint: Checkpoint, *, truncate: bool = False) -> None:
        self._checkpoint, self._truncate = checkpoint, truncate

    def _encode(self, prompts: Sequence[Prompt]) -> Iterator[Encoding]:
        for prompt in prompts:
            matches = list(re.finditer(r"(?s) ?[a-zA-Z]{1,7}|.", prompt.text))
            tokens = tuple(crc32(match[0].encode()) for match in matches)
            offsets = np.array([match.span() for match in matches], np.int32)
            yield Encoding(prompt.origin, prompt, tokens, offsets, Span(0, len(tokens)))
