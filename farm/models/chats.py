"""Writes a chat through a model's template, and finds its spans in the result."""

from dataclasses import replace
from datetime import date
from typing import Any

from jinja2 import TemplateError

from farm.errors import FarmError, first_line
from farm.prompts import Prompt, Span

OPEN, CLOSE = "\ue000", "\ue001"
# Some templates print today's date, which would change every vector and score overnight.
TODAY = date(2025, 1, 1)


def templated(prompt: Prompt, tokenizer: Any, *, to_answer: bool = False) -> Prompt:
    """The prompt as the model reads it, with any special tokens spelled out."""
    if not tokenizer.chat_template:
        raise FarmError(
            f"{prompt.origin}: {tokenizer.name_or_path} has no chat template. "
            "Use a chat model, or plain texts."
        )
    text = _render(prompt, tokenizer, to_answer=to_answer)
    spans: dict[str, list[Span]] = {}
    for name, ranges in prompt.spans.items():
        spans[name] = []
        for span in ranges:
            # A search would find a repeat of the words where a template drops or rewrites a turn.
            marked = _render(prompt, tokenizer, span)
            start, stop = marked.find(OPEN), marked.find(CLOSE) - 1
            wanted = prompt.text[span.start : span.stop]
            if marked != f"{text[:start]}{OPEN}{wanted}{CLOSE}{text[stop:]}":
                raise FarmError(
                    f'{prompt.origin}: the chat template drops or rewrites "{name}". '
                    "Read a part that it keeps."
                )
            spans[name].append(Span(start, stop))
    return replace(prompt, text=text, spans=spans, turns=())


def _render(
    prompt: Prompt, tokenizer: Any, marked: Span | None = None, *, to_answer: bool = False
) -> str:
    text, messages = prompt.text, []
    for fields, (start, stop) in prompt.turns:
        content = text[start:stop]
        if marked and start <= marked.start and marked.stop <= stop:
            parts = text[start : marked.start], text[slice(*marked)], text[marked.stop : stop]
            content = f"{parts[0]}{OPEN}{parts[1]}{CLOSE}{parts[2]}"
        messages.append({**fields, "content": content})
    try:
        return str(
            tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=to_answer,
                strftime_now=TODAY.strftime,
            )
        )
    except (TemplateError, TypeError) as error:
        raise FarmError(
            f"{prompt.origin}: the chat template refuses it ({first_line(error)}). Fix the row."
        ) from error
