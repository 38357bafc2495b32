"""Renders a chat with a model's template, checks that none of it is dropped, and finds its spans.

Both are done by rendering it again with marks in it. A search for its words would find a repeat of
them where a template drops or rewrites a turn.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from farm.errors import FarmError, first_line
from farm.models.chat_templates import TEMPLATE_ERRORS, ChatTemplate, Message
from farm.models.trie import shared_length
from farm.prompts import Prompt, Span, Turn

MARK = re.compile("\ue000(\\d+)\ue001")
THINK_TAG = re.compile("</?think>")


def render_chat(prompt: Prompt, template: ChatTemplate, *, verbatim: bool = False) -> Prompt:
    """Returns the prompt as the model reads it, with any special tokens spelled out.

    `verbatim` hands the template the messages as they are and checks nothing, as format 1 did.
    """
    chat = _Chat(prompt, template, verbatim)
    if not verbatim:
        chat.check_nothing_dropped()
    spans = {name: chat.locate(name) for name in prompt.spans}
    return replace(prompt, text=chat.text, spans=spans, turns=(), tools=())


@dataclass
class _Marks:
    """Numbered marks, by the place in a chat where each is inserted."""

    count: int = 0
    in_text: dict[int, str] = field(default_factory=dict)
    """By the place in the transcript."""
    names: dict[tuple[int, int], str] = field(default_factory=dict)
    arguments: dict[tuple[int, int], str] = field(default_factory=dict)
    """By turn and call. One comes before a name, and one takes the place of the arguments."""
    tools: dict[int, str] = field(default_factory=dict)

    def add(self, where: dict[Any, str], key: object) -> int:
        self.count += 1
        where[key] = where.get(key, "") + f"\ue000{self.count}\ue001"
        return self.count


class _Chat:
    def __init__(self, prompt: Prompt, template: ChatTemplate, verbatim: bool) -> None:
        self._prompt, self._template, self._verbatim = prompt, template, verbatim
        self._turns = [self._for_template(turn) for turn in prompt.turns]
        self.text = self._render(_Marks())

    def check_nothing_dropped(self) -> None:
        marks, wanted = _Marks(), {}
        for number, tool in enumerate(self._prompt.tools):
            wanted[marks.add(marks.tools, number)] = f'the tool "{tool["function"]["name"]}"'
        for number, turn in enumerate(self._turns):
            which = f"message {number + 1} ({turn.fields['role']})"
            for piece, is_reasoning in self._pieces(number, turn.whole):
                if not self._may_be_dropped(number, is_reasoning):
                    part = "the reasoning of " * is_reasoning + which
                    wanted[marks.add(marks.in_text, piece.stop)] = part
            for place, call in enumerate(_calls(turn)):
                name = f'the call of "{call["function"]["name"]}" in {which}'
                wanted[marks.add(marks.names, (number, place))] = name
                if call["function"]["arguments"]:
                    wanted[marks.add(marks.arguments, (number, place))] = f"the arguments of {name}"
        rendered = set(map(int, MARK.findall(self._render(marks))))
        if dropped := [part for mark, part in wanted.items() if mark not in rendered]:
            raise FarmError(
                f"{self._prompt.origin}: the chat template drops {dropped[0]}, so the model would "
                "never read it. Put it in a message that the template keeps, or use another model."
            )

    def locate(self, name: str) -> list[Span]:
        """Finds each range of that name, from the first to the last of its rendered pieces."""
        refusal = FarmError(
            f'{self._prompt.origin}: the chat template drops or rewrites "{name}". '
            "Read a part that it keeps."
        )
        marks = _Marks()
        wanted = [dict(self._mark(marks, span)) for span in self._prompt.spans[name]]
        marked = self._render(marks)
        if MARK.sub("", marked) != self.text:
            raise refusal
        places: dict[int, int] = {}
        skipped = 0
        for match in MARK.finditer(marked):
            places.setdefault(int(match[1]), match.start() - skipped)
            skipped += len(match[0])
        spans = []
        for span, is_optional in zip(self._prompt.spans[name], wanted, strict=True):
            if any(mark not in places and not is_optional[mark] for mark in is_optional):
                raise refusal
            if edges := [places[mark] for mark in is_optional if mark in places]:
                edges += map(self._end_of_calls, self._turns_with_calls(span))
                spans.append(Span(min(edges), max(edges)))
        if not spans:
            raise refusal
        return spans

    def _mark(self, marks: _Marks, span: Span) -> Iterator[tuple[int, bool]]:
        """Adds marks around a range's pieces. Yields each, and if a template may drop it."""
        for number in range(len(self._turns)):
            for piece, is_reasoning in self._pieces(number, span):
                for edge in piece:
                    yield marks.add(marks.in_text, edge), self._may_be_dropped(number, is_reasoning)
        for number in self._turns_with_calls(span):
            yield marks.add(marks.names, (number, 0)), False

    def _pieces(self, number: int, within: Span) -> Iterator[tuple[Span, bool]]:
        """Yields the parts of a turn that a template moves whole, and if each is reasoning."""
        turn, text = self._turns[number], self._prompt.text
        if not _overlap(turn.whole, within):
            return
        start, stop = turn.content
        splits = turn.fields["role"] == "assistant" and not self._verbatim
        parts = [(turn.reasoning, True)] if turn.reasoning else []
        for tag in THINK_TAG.finditer(text, start, stop) if splits else ():
            parts.append((Span(start, tag.start()), tag[0] == "</think>"))
            start = tag.end()
        for part, is_reasoning in [*parts, (Span(start, stop), False)]:
            start, stop = max(part.start, within.start), min(part.stop, within.stop)
            if words := text[start:stop].strip():
                start = text.index(words, start)
                yield Span(start, start + len(words)), is_reasoning

    def _may_be_dropped(self, number: int, is_reasoning: bool) -> bool:
        """Tells whether it is earlier reasoning, which reasoning models are trained without."""
        return is_reasoning and number < len(self._turns) - 1

    def _turns_with_calls(self, span: Span) -> list[int]:
        return [n for n, t in enumerate(self._turns) if t.calls and _overlap(t.calls, span)]

    def _end_of_calls(self, number: int) -> int:
        """Finds where the text stops depending on the last arguments, which hold no mark."""
        marks = _Marks()
        marks.add(marks.arguments, (number, len(_calls(self._turns[number])) - 1))
        after = MARK.split(self._render(marks))
        if len(after) == 1:
            return shared_length(self.text, after[0])
        return len(self.text) - shared_length(self.text[::-1], after[-1][::-1])

    def _for_template(self, turn: Turn) -> Turn:
        if "calls_as_text" in turn.fields and turn.calls and not self._template.takes_calls:
            return Turn({"role": turn.fields["role"]}, turn.calls, turn.reasoning)
        return turn

    def _render(self, marks: _Marks) -> str:
        prompt, places = self._prompt, sorted(marks.in_text)

        def marked_text(span: Span) -> str:
            cuts = [span.start, *(at for at in places if span.start <= at <= span.stop)]
            marked = "".join(prompt.text[a:b] + marks.in_text[b] for a, b in pairwise(cuts))
            return marked + prompt.text[cuts[-1] : span.stop]

        messages: list[Message] = []
        for number, turn in enumerate(self._turns):
            message = {**turn.fields, "content": marked_text(turn.content)}
            if turn.reasoning:
                message["reasoning"] = marked_text(turn.reasoning)
            if calls := _calls(turn):
                message["tool_calls"] = [
                    _marked(call, marks.names.get((number, n)), marks.arguments.get((number, n)))
                    for n, call in enumerate(calls)
                ]
            messages.append(message if self._verbatim else self._template.adapt(message))
        tools = [_marked(tool, marks.tools.get(n)) for n, tool in enumerate(prompt.tools)]
        try:
            return self._template.render(messages, tools, to_answer=prompt.to_answer)
        except TEMPLATE_ERRORS as error:
            raise FarmError(
                f"{prompt.origin}: the chat template refuses it ({first_line(error)}). Fix the row."
            ) from error


def _calls(turn: Turn) -> Sequence[Message]:
    return turn.fields["tool_calls"] if turn.calls else ()


def _marked(call: Mapping[str, Any], name: str | None, arguments: str | None = None) -> Message:
    """Returns a call or a tool with a mark before its name or in place of its arguments."""
    function = dict(call["function"])
    function["name"] = (name or "") + function["name"]
    if arguments:
        is_text = isinstance(function["arguments"], str)
        function["arguments"] = arguments if is_text else {arguments: arguments}
    return {**call, "function": function}


def _overlap(first: Span, second: Span) -> bool:
    return first.start < second.stop and second.start < first.stop
