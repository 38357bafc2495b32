"""How a row becomes a prompt. The format is stored beside each probe, so that export repeats it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from string import Formatter
from typing import Literal, Self

from farm.data.messages import Message, read_format_1_messages, read_messages, read_tools
from farm.data.table import Needs, Record, Table, folded
from farm.errors import FarmError
from farm.prompts import Prompt, Side, Span, Turn
from farm.util.limits import TEXT_CHARACTERS

TEXTS = ("text", "statement")
CHATS = ("messages", "conversations")
# The columns that a chat's template reads beside its messages.
SYSTEM, TOOLS = "system", ("tools", "functions")
ASSISTANT, LAST_ASSISTANT = "assistant", "last-assistant"
ANSWER, END = "answer", "end"
REMEDY = "Name the columns with --text, --template, --messages or --label."


@dataclass(frozen=True)
class PromptFormat:
    kind: Literal["text", "template", "messages"]
    source: str
    """The column, or the template."""
    format: Literal[1, 2] = 2
    """Probes of format 1 keep the rendering and the pooling that they were fitted with."""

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


def needs_of(form: PromptFormat | None, spans: Sequence[str]) -> Needs:
    texts: Needs = [[name] for name in form.fields] if form else [TEXTS + CHATS]
    return [*texts, *([name] for name in spans if name not in (ASSISTANT, LAST_ASSISTANT))]


@dataclass
class _Draft:
    text: str = ""
    turns: list[Turn] = field(default_factory=list)
    fields: dict[str, list[Span]] = field(default_factory=dict)
    tools: Sequence[Message] = ()

    def add(self, words: str) -> Span:
        self.text += words
        return Span(len(self.text) - len(words), len(self.text))

    def add_turn(self, message: Message) -> None:
        self.add("\n" * bool(self.text) + f"{message['role']}: ")
        parts = {}
        calls = (call["function"] for call in message.get("tool_calls", ()))
        written = " ".join(f"{call['name']} {_json(call['arguments'])}" for call in calls)
        for part, words in [
            ("reasoning", message.pop("reasoning", "")),
            ("calls", message.get("calls_as_text", written)),
        ]:
            if words:
                parts[part] = self.add(words)
                self.add("\n")
        self.turns.append(Turn(message, self.add(message.pop("content")), **parts))

    def add_chat(self, table: Table, record: Record, column: str) -> None:
        messages = list(read_messages(record, column))
        if (name := table.find(*TOOLS)) and (tools := read_tools(record, name)):
            self.tools = tools
            self.add(f"tools: {_json(tools)}")
        if (name := table.find(SYSTEM)) and (words := _cell(record, name, True)).strip():
            system = {"role": SYSTEM, "content": words}
            messages = [system] * (messages[0] != system) + messages
        for message in messages:
            self.add_turn(message)

    def add_format_1_chat(self, record: Record, column: str) -> None:
        for message in read_format_1_messages(record, column):
            self.add("\n" * bool(self.text) + f"{message['role']}: ")
            self.turns.append(Turn(message, self.add(message.pop("content"))))


def prompts_of(
    table: Table, form: PromptFormat, spans: Sequence[str], dataset: str
) -> Iterator[Prompt]:
    """A prompt for each row, with the named spans. Its label, group and split are still to come."""
    names = [name for (name,) in needs_of(form, spans)]
    if ASSISTANT in spans and (form.kind != "messages" or form.format == 1):
        names.append(ASSISTANT)  # There it is a column like any other.
    columns = {name: table.column([name], REMEDY) for name in names}
    for number, record in enumerate(table.records, start=1):
        draft = _Draft()
        if form.kind == "messages" and form.format == 1:
            draft.add_format_1_chat(record, columns[form.source])
        elif form.kind == "messages":
            draft.add_chat(table, record, columns[form.source])
        else:
            parts = _parts(form.source) if form.kind == "template" else [("", form.source)]
            for words, name in parts:
                draft.add(words)
                if name:
                    filled = draft.add(_cell(record, columns[name], form.kind == "template"))
                    draft.fields.setdefault(folded(name), []).append(filled)
        _check_text(draft, record.origin)
        found = {name: _find(draft, name, record, columns.get(name)) for name in spans}
        yield Prompt(
            *(dataset, str(number), "", "plain", "single", "test", 0, draft.text, record.origin),
            spans=found,
            turns=draft.turns,
            tools=draft.tools,
        )


def before_answer(prompt: Prompt) -> Prompt:
    """A chat up to where the model would begin its last answer, or a new one. A text is itself."""
    if not (turns := prompt.turns):
        return prompt
    if turns[-1].fields["role"] == ASSISTANT and not (turns := turns[:-1]):
        raise FarmError(f"{prompt.origin}: nothing comes before its answer. Fix the row.")
    text = prompt.text[: turns[-1].content.stop]
    return replace(prompt, text=text, spans={}, turns=turns, to_answer=True)


def answered(prompt: Prompt, template: str, answers: Sequence[str], side: Side) -> Prompt:
    """One side of a prompt's contrast pair. In a chat, the template wraps the last turn."""
    if prompt.turns and prompt.turns[-1].calls:
        raise FarmError(
            f"{prompt.origin}: it ends in a tool call, which the model would read only after the "
            "answer. Drop `answer_template`."
        )
    start = prompt.turns[-1].content.start if prompt.turns else 0
    before, _, after = template.partition("{text}")
    between, _, end = after.partition("{answer}")
    draft = _Draft(prompt.text[:start] + before + prompt.text[start:] + between)
    answer = draft.add(answers[side == "pos"])
    draft.add(end)
    stop = len(draft.text.rstrip())
    turns = [last._replace(content=Span(start, len(draft.text))) for last in prompt.turns[-1:]]
    spans = {ANSWER: [answer], END: [Span(stop - 1, stop)]}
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
    parts = [*(turn.whole for turn in draft.turns), *chain(*draft.fields.values())]
    if len(draft.text) > TEXT_CHARACTERS:
        raise FarmError(f"{origin}: it has over {TEXT_CHARACTERS:,} characters. Shorten it.")
    if not any(draft.text[start:stop].strip() for start, stop in parts):
        raise FarmError(f"{origin}: its text is empty. Fill it in, or remove the row.")


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _find(draft: _Draft, name: str, record: Record, column: str | None) -> list[Span]:
    """A span is of assistant turns, a field of the template, or what a column quotes."""
    text = draft.text
    if column is None:
        found = [turn.whole for turn in draft.turns if turn.fields["role"] == ASSISTANT]
        found = found if name == ASSISTANT else found[-1:]
    elif not (found := draft.fields.get(folded(name), [])):
        words = _cell(record, column).strip()
        said = [part for turn in draft.turns for part in (turn.reasoning, turn.content) if part]
        for start, stop in said or [Span(0, len(text))]:
            ends = {text.find(words, start, stop), text.rfind(words, start, stop)} - {-1}
            found += (Span(at, at + len(words)) for at in ends)
    if column and len(found) > 1:
        raise FarmError(
            f'{record.origin}: "{name}" is in its text more than once. Quote more of it.'
        )
    trimmed = [
        Span(at := text.index(words, start), at + len(words))
        for start, stop in found
        if (words := text[start:stop].strip())
    ]
    if not trimmed:
        raise FarmError(f'{record.origin}: its text has no "{name}" to read. Fix the row.')
    return trimmed
