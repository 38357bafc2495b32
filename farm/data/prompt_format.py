"""How a row becomes a prompt. The format is stored beside each probe, so that export repeats it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from string import Formatter
from typing import Literal, Self

from farm.data.messages import Message, read_format_1_messages, read_messages, read_tools
from farm.data.table import Columns, Record, Table, fold_case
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
    def of(cls, text: str | None, template: str | None, messages: str | None) -> Self | None:
        if template:
            return cls("template", template)
        return cls("text", text) if text else cls("messages", messages) if messages else None

    @classmethod
    def detect(cls, table: Table) -> Self:
        column = table.column(TEXTS + CHATS, REMEDY)
        return cls("messages" if fold_case(column) in CHATS else "text", column)

    @property
    def fields(self) -> list[str]:
        if self.kind != "template":
            return [self.source]
        if not (names := [name for _, name in _template_parts(self.source) if name]):
            raise FarmError(f'The template "{self.source}" has no {{column}}. Add one.')
        return names


def columns_for(form: PromptFormat | None, spans: Sequence[str]) -> Columns:
    texts: Columns = [[name] for name in form.fields] if form else [TEXTS + CHATS]
    return [*texts, *([name] for name in spans if name not in (ASSISTANT, LAST_ASSISTANT))]


@dataclass
class _Builder:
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
        calls_text = message.get("calls_as_text", written)
        for part, words in [("reasoning", message.pop("reasoning", "")), ("calls", calls_text)]:
            if words:
                parts[part] = self.add(words)
                self.add("\n")
        self.turns.append(Turn(message, self.add(message.pop("content")), **parts))

    def add_chat(self, table: Table, record: Record, column: str) -> None:
        messages = list(read_messages(record, column))
        if (name := table.find(*TOOLS)) and (tools := read_tools(record, name)):
            self.tools = tools
            self.add(f"tools: {_json(tools)}")
        if (name := table.find(SYSTEM)) and (words := _cell_text(record, name, True)).strip():
            system = {"role": SYSTEM, "content": words}
            messages = [system] * (messages[0] != system) + messages
        for message in messages:
            self.add_turn(message)

    def add_format_1_chat(self, record: Record, column: str) -> None:
        for message in read_format_1_messages(record, column):
            self.add("\n" * bool(self.text) + f"{message['role']}: ")
            self.turns.append(Turn(message, self.add(message.pop("content"))))


def build_prompts(
    table: Table, form: PromptFormat, spans: Sequence[str], dataset: str
) -> Iterator[Prompt]:
    """Yields a prompt for each row, with the named spans but no label, group or split yet."""
    names = [name for (name,) in columns_for(form, spans)]
    if ASSISTANT in spans and (form.kind != "messages" or form.format == 1):
        names.append(ASSISTANT)  # There it is a column like any other.
    columns = {name: table.column([name], REMEDY) for name in names}
    is_template = form.kind == "template"
    for number, record in enumerate(table.records, start=1):
        builder = _Builder()
        if form.kind == "messages" and form.format == 1:
            builder.add_format_1_chat(record, columns[form.source])
        elif form.kind == "messages":
            builder.add_chat(table, record, columns[form.source])
        else:
            for words, name in _template_parts(form.source) if is_template else [("", form.source)]:
                builder.add(words)
                if name:
                    filled = builder.add(_cell_text(record, columns[name], is_template))
                    builder.fields.setdefault(fold_case(name), []).append(filled)
        _check_text(builder, record.origin)
        ranges = {name: _find_spans(builder, name, record, columns.get(name)) for name in spans}
        yield Prompt(
            *(dataset, str(number), "", "plain", "single", "test", 0, builder.text, record.origin),
            spans=ranges,
            extra=record.cells,
            turns=builder.turns,
            tools=builder.tools,
        )


def before_answer(prompt: Prompt) -> Prompt:
    """Cuts a chat where the model would begin its last answer, or a new one. A text stays whole."""
    if not (turns := prompt.turns):
        return prompt
    if turns[-1].fields["role"] == ASSISTANT and not (turns := turns[:-1]):
        raise FarmError(f"{prompt.origin}: nothing comes before its answer. Fix the row.")
    text = prompt.text[: turns[-1].content.stop]
    return replace(prompt, text=text, spans={}, turns=turns, to_answer=True)


def with_answer(prompt: Prompt, template: str, answers: Sequence[str], side: Side) -> Prompt:
    """Returns one side of a prompt's contrast pair. In a chat, the template wraps the last turn."""
    if prompt.turns and prompt.turns[-1].calls:
        raise FarmError(
            f"{prompt.origin}: it ends in a tool call, which the model would read only after the "
            "answer. Drop `answer_template`."
        )
    start = prompt.turns[-1].content.start if prompt.turns else 0
    before, _, after = template.partition("{text}")
    between, _, end = after.partition("{answer}")
    builder = _Builder(prompt.text[:start] + before + prompt.text[start:] + between)
    answer = builder.add(answers[side == "pos"])
    builder.add(end)
    stop = len(builder.text.rstrip())
    last = [turn._replace(content=Span(start, len(builder.text))) for turn in prompt.turns[-1:]]
    turns, spans = [*prompt.turns[:-1], *last], {ANSWER: [answer], END: [Span(stop - 1, stop)]}
    return replace(prompt, side=side, text=builder.text, spans=spans, turns=turns)


def _template_parts(template: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(Formatter().parse(template))
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ValueError("braces must hold just a column's name")
    except ValueError as error:
        raise FarmError(
            f'The template "{template}" is wrong ({error}). Write {{{{ for a plain brace.'
        ) from error
    return [(words, name) for words, name, *_ in parts]


def _cell_text(record: Record, column: str, may_be_empty: bool = False) -> str:
    cell = record.cells.get(column)
    if isinstance(cell, list | dict | bytes):
        raise FarmError(f'{record.origin}: "{column}" is not text. For a chat, use --messages.')
    text = "" if cell is None or cell != cell else str(cell)
    if not (may_be_empty or text.strip()):
        raise FarmError(f'{record.origin}: "{column}" is empty. Fill it in, or remove the row.')
    return text


def _check_text(builder: _Builder, origin: str) -> None:
    parts = [*(turn.whole for turn in builder.turns), *chain(*builder.fields.values())]
    if len(builder.text) > TEXT_CHARACTERS:
        raise FarmError(f"{origin}: it has over {TEXT_CHARACTERS:,} characters. Shorten it.")
    if not any(builder.text[start:stop].strip() for start, stop in parts):
        raise FarmError(f"{origin}: its text is empty. Fill it in, or remove the row.")


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _find_spans(builder: _Builder, name: str, record: Record, column: str | None) -> list[Span]:
    """Finds a named span: assistant turns, a field of the template, or what a column quotes."""
    text = builder.text
    if column is None:
        spans = [turn.whole for turn in builder.turns if turn.fields["role"] == ASSISTANT]
        spans = spans if name == ASSISTANT else spans[-1:]
    elif not (spans := builder.fields.get(fold_case(name), [])):
        words = _cell_text(record, column).strip()
        parts = [part for turn in builder.turns for part in (turn.reasoning, turn.content) if part]
        for start, stop in parts or [Span(0, len(text))]:
            ends = {text.find(words, start, stop), text.rfind(words, start, stop)} - {-1}
            spans += (Span(at, at + len(words)) for at in ends)
    if column and len(spans) > 1:
        problem = f'"{name}" is in its text more than once'
        raise FarmError(f"{record.origin}: {problem}. Quote more of it.")
    trimmed = [
        Span(at := text.index(words, start), at + len(words))
        for start, stop in spans
        if (words := text[start:stop].strip())
    ]
    if not trimmed:
        raise FarmError(f'{record.origin}: its text has no "{name}" to read. Fix the row.')
    return trimmed
