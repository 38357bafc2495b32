"""A model's chat template, given messages in the words and forms that it takes."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from farm.util.hashing import digest

Message = Mapping[str, Any]

REFUSALS = (TemplateError, TypeError, ValueError)
# Each role, and those that may stand in for it in a template that does not name it.
STAND_INS = {"developer": ["system"], "system": ["developer"], "tool": ["ipython", "observation"]}
# Some templates print today's date, which would change every vector and score overnight.
TODAY = datetime(2025, 1, 1)
# transformers lets no function into a template, so the date is filled in by a macro.
_DATES = {f"%{code}": TODAY.strftime(f"%{code}") for code in "aAbBdFHIjmMpSTyY"}
_DATES |= {"%-d": "1", "%-m": "1", "%e": " 1"}
_FILLED = "".join(f" | replace({code!r}, {text!r})" for code, text in _DATES.items())
_DATE_MACRO = "{% macro strftime_now(format) %}{{ format" + _FILLED + " }}{% endmacro %}\n"
# transformers drops a content of None, which some templates test for. This puts it back.
_KEEP_NONE = (
    "{% set kept = namespace(all=[]) %}{% for m in messages %}"
    "{% set kept.all = kept.all + [dict(m, content=m.content | default(none))] %}"
    "{% endfor %}{% set messages = kept.all %}\n"
)


class ChatTemplate:
    def __init__(self, tokenizer: Any, *, has_tools: bool) -> None:
        """A model may have another template for chats that offer tools."""
        self._tokenizer = tokenizer
        source = tokenizer.get_chat_template(tools=[{}] if has_tools else None)
        prelude = _DATE_MACRO * ("strftime_now" in source) + _KEEP_NONE * ("is none" in source)
        self._source: str = prelude + source
        self._roles = {role: self._known(role) for role in STAND_INS}

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), *, to_answer: bool = False
    ) -> str:
        """Raises one of `REFUSALS` if the template does."""
        apply = partial(self._tokenizer.apply_chat_template, chat_template=self._source)
        options = {"tools": list(tools) or None, "add_generation_prompt": to_answer}
        return str(apply(list(messages), tokenize=False, **options))

    def adapted(self, given: Message) -> Message:
        message = {**given, "role": self._roles.get(given["role"], given["role"])}
        message.pop("calls_as_text", None)
        if reasoning := message.pop("reasoning", None):
            if self._takes_reasoning:
                message |= {"reasoning_content": reasoning, "thinking": reasoning}
            else:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if "tool_calls" in message and self._takes_arguments_as_text:
            message["tool_calls"] = [*map(_with_json_arguments, message["tool_calls"])]
        if "tool_calls" in message and not message["content"]:
            message["content"] = self._no_content
        if self._needs_short_ids:
            if message["role"] == self._roles["tool"]:
                message["tool_call_id"] = _short(message.get("tool_call_id", ""))
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{**c, "id": _short(c.get("id", ""))} for c in calls]
        return message

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's templates insist on nine letters or digits."""
        return bool(self._with_a_call({})) and not self._with_a_call({}, "call_0123456789")

    @cached_property
    def _no_content(self) -> str | None:
        """The content of a turn that only calls. DeepSeek's templates write no call beside ""."""
        call = {"id": "abcdefghi", "type": "function"}
        calls = [call | {"function": {"name": "pq_name", "arguments": "{}"}}]
        with_text, with_none = (self._trial(content=c, tool_calls=calls) for c in ("", None))
        return None if "pq_name" in with_none and with_text and "pq_name" not in with_text else ""

    @cached_property
    def takes_calls(self) -> bool:
        return self._takes_arguments_as_text or "pq_name" in self._with_a_call({"pq_key": 1})

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        as_object = self._with_a_call({"pq_key": 1})
        is_wrong = "pq_key" not in as_object or "{'pq_key': 1}" in as_object
        return is_wrong and '{"pq_key": 1}' in self._with_a_call('{"pq_key": 1}')

    @cached_property
    def _takes_reasoning(self) -> bool:
        rendered = self._trial(content="Yes.", reasoning_content="pq_key", thinking="pq_key")
        return "pq_key" in rendered

    def _with_a_call(self, arguments: object, name: str = "abcdefghi") -> str:
        function = {"name": "pq_name", "arguments": arguments}
        call = {"id": name, "type": "function", "function": function}
        return self._trial(content=self._no_content, tool_calls=[call])

    def _trial(self, **answer: object) -> str:
        question = {"role": "user", "content": "Go."}
        try:
            return self.render([question, {"role": "assistant", **answer}])
        except REFUSALS:
            return ""

    def _known(self, role: str) -> str:
        names = (n for n in (role, *STAND_INS[role]) if re.search(f"['\"]{n}['\"]", self._source))
        # A template that names no role writes any, but its model was never taught `developer`.
        return next(names, "system" if role == "developer" else role)


def _short(name: str) -> str:
    return name if len(name) == 9 and name.isalnum() else digest(name)[:9]


def _with_json_arguments(call: Message) -> Message:
    if isinstance(arguments := call["function"]["arguments"], str):
        return call
    text = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}
