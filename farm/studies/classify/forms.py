"""How a row becomes a prompt, and where that is read. A study and its exported probes share it."""

import json
from ast import literal_eval
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from string import Formatter
from typing import Any, Literal, Self

from farm.data.table import Needs, Record, Table, folded
from farm.errors import FarmError
from farm.limits import TEXT_CHARACTERS
from farm.prompts import Position, Prompt, Side, Span, Turn

TEXTS = ("text", "statement")
CHATS = ("messages", "conversations")
LAST_ASSISTANT = "last-assistant"
ANSWER = "answer"
PAIR_END = Position("last", span="end")
REMEDY = "Name the columns with --text, --template, --messages or --label."

# ShareGPT's words.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant"}


def position_called(name: str) -> Position:
    if name == "all":
        return Position(name, pool="each")
    if name in ("last", "mean"):
        return Position(name, pool="last" if name == "last" else "mean")
    return Position(name, name.removesuffix(":last"), "last" if name.endswith(":last") else "mean")


@dataclass(frozen=True)
class Form:
    kind: Literal["text", "template", "messages"]
    source: str
    """The column, or the template."""

    @classmethod
    def given(cls, text: str | None, template: str | None, messages: str | None) -> Self | None:
        if template:
            return cls("template", template)
        return cls("text", text) if text else cls("messages", messages) if messages else None

    @classmethod
    def usual(cls, table: Table) -> Self:
        column = table.column(TEXTS + CHATS, REMEDY)
        return cls("messages" if folded(column) in CHATS else "text", column)

    @property
    def fields(self) -> list[str]:
        if self.kind != "template":
            return [self.source]
        if not (names := [name for _, name in _parts(self.source) if name]):
            raise FarmError(f'The template "{self.source}" has no {{column}}. Add one.')
        return names


def needs_of(form: Form | None, spans: Sequence[str]) -> Needs:
    texts: Needs = [[name] for name in form.fields] if form else [TEXTS + CHATS]
    return [*texts, *([name] for name in spans if name != LAST_ASSISTANT)]


@dataclass
class _Draft:
    text: str = ""
    turns: list[Turn] = field(default_factory=list)
    fields: dict[str, list[Span]] = field(default_factory=dict)

    def add(self, words: str) -> Span:
        self.text += words
        return Span(len(self.text) - len(words), len(self.text))


def prompts_of(table: Table, form: Form, spans: Sequence[str], dataset: str) -> Iterator[Prompt]:
    """A prompt for each row, with the named spans. Its label, group and split are still to come."""
    names = [name for (name,) in needs_of(form, spans)]
    columns = {name: table.column([name], REMEDY) for name in names}
    for number, record in enumerate(table.records, start=1):
        draft = _Draft()
        if form.kind == "messages":
            for n, message in enumerate(_messages(record, columns[form.source])):
                draft.add("\n" * bool(n) + f"{message['role']}: ")
                draft.turns.append(Turn(message, draft.add(message.pop("content"))))
        else:
            parts = _parts(form.source) if form.kind == "template" else [("", form.source)]
            for words, name in parts:
                draft.add(words)
                if name:
                    filled = draft.add(_cell(record, columns[name], form.kind == "template"))
                    draft.fields.setdefault(folded(name), []).append(filled)
        _check_text(draft, record.origin)
        found = {name: [_find(draft, name, record, columns.get(name))] for name in spans}
        yield Prompt(
            *(dataset, str(number), "", "plain", "single", "test", 0, draft.text, record.origin),
            spans=found,
            turns=draft.turns,
        )


def answered(prompt: Prompt, template: str, answers: Sequence[str], side: Side) -> Prompt:
    """One side of a prompt's contrast pair. In a chat, the template wraps the last turn."""
    start = prompt.turns[-1].content.start if prompt.turns else 0
    before, _, after = template.partition("{text}")
    between, _, end = after.partition("{answer}")
    draft = _Draft(prompt.text[:start] + before + prompt.text[start:] + between)
    answer = draft.add(answers[side == "pos"])
    draft.add(end)
    stop = len(draft.text.rstrip())
    turns = [Turn(last.fields, Span(start, len(draft.text))) for last in prompt.turns[-1:]]
    spans = {ANSWER: [answer], "end": [Span(stop - 1, stop)]}
    return replace(
        prompt, side=side, text=draft.text, spans=spans, turns=[*prompt.turns[:-1], *turns]
    )


def _parts(template: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(Formatter().parse(template))
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ValueError("braces must hold just a column's name")
    except ValueError as error:
        raise FarmError(
            f'The template "{template}" is wrong ({error}). Write {{{{ for a plain brace.'
        ) from error
    return [(words, name) for words, name, *_ in parts]


def _cell(record: Record, column: str, may_be_empty: bool = False) -> str:
    cell = record.cells.get(column)
    if isinstance(cell, list | dict | bytes):
        raise FarmError(f'{record.origin}: "{column}" is not text. For a chat, use --messages.')
    text = "" if cell is None or cell != cell else str(cell)
    if not (may_be_empty or text.strip()):
        raise FarmError(f'{record.origin}: "{column}" is empty. Fill it in, or remove the row.')
    return text


def _check_text(draft: _Draft, origin: str) -> None:
    parts = [*(turn.content for turn in draft.turns), *chain(*draft.fields.values())]
    if len(draft.text) > TEXT_CHARACTERS:
        raise FarmError(f"{origin}: it has over {TEXT_CHARACTERS:,} characters. Shorten it.")
    if not any(draft.text[start:stop].strip() for start, stop in parts):
        raise FarmError(f"{origin}: its text is empty. Fill it in, or remove the row.")


def _messages(record: Record, column: str) -> Iterator[dict[str, Any]]:
    refusal = FarmError(
        f'{record.origin}: "{column}" is not a list of messages, each with a role and a text as '
        "its content. Fix the row."
    )
    chat = record.cells.get(column)
    try:
        if isinstance(chat, str):
            # pandas writes a list into a CSV cell as Python.
            chat = literal_eval(chat) if chat.startswith("[{'") else json.loads(chat)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise refusal from error
    if not isinstance(chat, list) or not chat or not all(isinstance(each, dict) for each in chat):
        raise refusal
    for given in chat:
        message = {_KEYS.get(folded(k), folded(k)): v for k, v in given.items() if v is not None}
        role, content = (
            message.get("role"),
            message.get("content", "" if "tool_calls" in message else None),
        )
        if isinstance(content, list):
            texts = [part.get("text") if isinstance(part, dict) else None for part in content]
            content = "".join(map(str, texts)) if None not in texts else None
        if not isinstance(role, str) or not isinstance(content, str):
            raise refusal
        yield message | {"role": _ROLES.get(folded(role), folded(role)), "content": content}


def _find(draft: _Draft, name: str, record: Record, column: str | None) -> Span:
    """A span is the last assistant turn, a field of the template, or what a column quotes."""
    text = draft.text
    if column is None:
        found = [t.content for t in draft.turns if t.fields["role"] == "assistant"][-1:]
    elif not (found := draft.fields.get(folded(name), [])):
        words = _cell(record, column).strip()
        for start, stop in [turn.content for turn in draft.turns] or [Span(0, len(text))]:
            ends = {text.find(words, start, stop), text.rfind(words, start, stop)} - {-1}
            found += (Span(at, at + len(words)) for at in ends)
    if len(found) > 1:
        raise FarmError(
            f'{record.origin}: "{name}" is in its text more than once. Quote more of it.'
        )
    if not found or not (words := text[slice(*found[0])]).strip():
        raise FarmError(f'{record.origin}: its text has no "{name}" to read. Fix the row.')
    start = found[0].start + len(words) - len(words.lstrip())
    return Span(start, start + len(words.strip()))
