"""Wraps a model's chat template, and converts messages to the roles and forms that it accepts."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from farm.util.hashing import digest

Message = Mapping[str, Any]

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)
# Each role, and those that may stand in for it in a template that does not name it.
ALIASES = {"developer": ["system"], "system": ["developer"], "tool": ["ipython", "observation"]}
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
        """Picks the template, as a model may have another for chats that offer tools."""
        self._tokenizer = tokenizer
        source = tokenizer.get_chat_template(tools=[{}] if has_tools else None)
        prelude = _DATE_MACRO * ("strftime_now" in source) + _KEEP_NONE * ("is none" in source)
        self._source: str = prelude + source
        self._roles = {role: self._supported_role(role) for role in ALIASES}

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), *, to_answer: bool = False
    ) -> str:
        """Renders a chat as text. Raises one of `TEMPLATE_ERRORS` if the template does."""
        apply = partial(self._tokenizer.apply_chat_template, chat_template=self._source)
        options = {"tools": list(tools) or None, "add_generation_prompt": to_answer}
        return str(apply(list(messages), tokenize=False, **options))

    def adapt(self, original: Message) -> Message:
        message = {**original, "role": self._roles.get(original["role"], original["role"])}
        message.pop("calls_as_text", None)
        if reasoning := message.pop("reasoning", None):
            if self._takes_reasoning:
                message |= {"reasoning_content": reasoning, "thinking": reasoning}
            else:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if "tool_calls" in message and self._takes_arguments_as_text:
            message["tool_calls"] = [*map(_with_json_arguments, message["tool_calls"])]
        if "tool_calls" in message and not message["content"]:
            message["content"] = self._empty_content
        if self._needs_short_ids:
            if message["role"] == self._roles["tool"]:
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{**c, "id": _short_id(c.get("id", ""))} for c in calls]
        return message

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Tells whether a call's id must be nine letters or digits, as Mistral's must."""
        return bool(self._render_call({})) and not self._render_call({}, "call_0123456789")

    @cached_property
    def _empty_content(self) -> str | None:
        """Returns the content for a turn of calls only. DeepSeek writes no call beside `""`."""
        call = {"id": "abcdefghi", "type": "function"}
        calls = [call | {"function": {"name": "pq_name", "arguments": "{}"}}]
        with_text, with_none = (self._try_render(content=c, tool_calls=calls) for c in ("", None))
        return None if "pq_name" in with_none and with_text and "pq_name" not in with_text else ""

    @cached_property
    def takes_calls(self) -> bool:
        return self._takes_arguments_as_text or "pq_name" in self._render_call({"pq_key": 1})

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        as_object = self._render_call({"pq_key": 1})
        is_wrong = "pq_key" not in as_object or "{'pq_key': 1}" in as_object
        return is_wrong and '{"pq_key": 1}' in self._render_call('{"pq_key": 1}')

    @cached_property
    def _takes_reasoning(self) -> bool:
        rendered = self._try_render(content="Yes.", reasoning_content="pq_key", thinking="pq_key")
        return "pq_key" in rendered

    def _render_call(self, arguments: object, name: str = "abcdefghi") -> str:
        function = {"name": "pq_name", "arguments": arguments}
        call = {"id": name, "type": "function", "function": function}
        return self._try_render(content=self._empty_content, tool_calls=[call])

    def _try_render(self, **answer: object) -> str:
        question = {"role": "user", "content": "Go."}
        try:
            return self.render([question, {"role": "assistant", **answer}])
        except TEMPLATE_ERRORS:
            return ""

    def _supported_role(self, role: str) -> str:
        names = (n for n in (role, *ALIASES[role]) if re.search(f"['\"]{n}['\"]", self._source))
        # A template that names no role writes any, but its model was never taught `developer`.
        return next(names, "system" if role == "developer" else role)


def _short_id(name: str) -> str:
    return name if len(name) == 9 and name.isalnum() else digest(name)[:9]


def _with_json_arguments(call: Message) -> Message:
    if isinstance(arguments := call["function"]["arguments"], str):
        return call
    text = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}
