"""Reads a chat in OpenAI's, ShareGPT's or Inspect's shape into the one that templates take."""

import json
from ast import literal_eval
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from farm.data.table import Record, fold_case
from farm.errors import FarmError

Message = dict[str, Any]
"""Has a `role` and a `content`. It may have `reasoning`, and `tool_calls` in OpenAI's shape."""

KEYS = {"from": "role", "value": "content"}
ROLES = {"human": "user", "gpt": "assistant"}
MORE_ROLES = {
    **dict.fromkeys(["model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "ipython", "function_response"], "tool"),
}
ARGUMENTS = ("arguments", "parameters", "args", "input")
REASONING = ("reasoning_content", "thinking", "reasoning")


def read_messages(record: Record, column: str) -> Iterator[Message]:
    for number, given in enumerate(_raw_messages(record, column), start=1):
        message = _without_padding(given) if record.pads_keys else given
        try:
            yield _standardise(message, f"{record.origin}, message {number}")
        except (KeyError, TypeError, AttributeError) as error:
            raise _not_a_chat_error(record, column) from error


def read_format_1_messages(record: Record, column: str) -> Iterator[Message]:
    """Reads a chat as format 1 probes were fitted: roles and calls reach the template unchanged."""
    for message in _raw_messages(record, column):
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list):
            texts = [part.get("text") if isinstance(part, dict) else None for part in content]
            content = "".join(map(str, texts)) if None not in texts else None
        if not isinstance(content, str):
            raise _not_a_chat_error(record, column)
        yield message | {"content": content}


def read_tools(record: Record, column: str) -> list[Message]:
    """Returns the functions that a row offers, each as OpenAI lists one."""
    tools = _parse_nested(record.cells.get(column)) or []
    tools = _without_padding(tools) if record.pads_keys else tools
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        wrapped = [t if "function" in t else {"type": "function", "function": t} for t in tools]
        functions = [tool["function"] for tool in wrapped]
        if all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
            return wrapped
    raise FarmError(
        f'{record.origin}: "{column}" is not a list of tools, each with a name. Fix the row, or '
        "rename the column if the model should not read it."
    )


def _raw_messages(record: Record, column: str) -> Iterator[Message]:
    chat = _parse_nested(record.cells.get(column))
    if not isinstance(chat, list) or not chat or not all(isinstance(m, dict) for m in chat):
        raise _not_a_chat_error(record, column)
    for given in chat:
        fields = ((fold_case(key), value) for key, value in given.items() if value is not None)
        message = {KEYS.get(key, key): value for key, value in fields}
        if not isinstance(role := message.get("role"), str):
            raise _not_a_chat_error(record, column)
        yield message | {"role": ROLES.get(fold_case(role), fold_case(role))}


def _standardise(given: Message, origin: str) -> Message:
    message = dict(given)
    thoughts = [message.pop(key) for key in REASONING if key in message]
    details = message.pop("reasoning_details", ())
    thoughts = [*filter(None, thoughts)] or [d.get("text") or d.get("summary") for d in details]
    thoughts = list(dict.fromkeys(filter(None, thoughts)))
    calls = list(_parse_nested(message.pop("tool_calls", None)) or ())
    calls += filter(None, [_parse_nested(message.pop("function_call", None))])
    refusal = message.pop("refusal", "")
    if "content" not in message and not (calls or thoughts or refusal):
        raise TypeError
    content = message.get("content", "")
    if isinstance(content, list):
        texts = []
        for part in content:
            kind = "text" if part.get("text") is not None else part.get("type")
            if kind in ("text", "refusal"):
                texts.append(part[kind])
            elif kind in REASONING:
                # Inspect keeps a provider's encrypted reasoning, beside any summary of it.
                thoughts.append(part.get("summary") or "" if part.get("redacted") else part[kind])
            else:
                raise FarmError(f'{origin}: its part of type "{kind}" is not text. Remove it.')
        content = "".join(texts)
    if message["role"] == "function_call":
        # ShareGPT writes calls as the turn's text, which stands in where a template takes none.
        written = _parse_nested(content)
        listed = written if isinstance(written, list) else [written]
        if listed and all(isinstance(call, dict) and "name" in call for call in listed):
            calls, message["calls_as_text"], content = listed, content, ""
    message["role"] = MORE_ROLES.get(message["role"], message["role"])
    if message["role"] == "tool":
        if isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False)
        if isinstance(message.get("function"), str):
            message["name"] = message.pop("function")
        if isinstance(error := message.get("error"), dict):
            content = "\n".join(filter(None, [content, f"Error: {error['message']}"]))
    if not isinstance(content, str):
        raise TypeError
    message["content"] = "\n".join(filter(None, [content, refusal]))
    if (reasoning := "\n".join(thoughts)).strip():
        message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = [_standardise_call(call, origin) for call in calls]
    return message


def _standardise_call(given: Mapping[str, Any], origin: str) -> Message:
    """Returns a tool call in OpenAI's shape. Its `arguments` are an object, or else plain text."""
    function = given.get("function", given)
    if isinstance(function, str):
        function = {key: given[key] for key in ARGUMENTS if key in given} | {"name": function}
    if not isinstance(function["name"], str):
        raise TypeError
    arguments = next(filter(None, map(function.get, ARGUMENTS)), None) or {}
    unread = [key for key, value in function.items() if value and key not in ("id", "type", "name")]
    if not arguments and unread:
        raise FarmError(f'{origin}: a call has "{unread[0]}" and no "arguments". Rename the key.')
    if isinstance(parsed := _parse_nested(arguments), dict):
        arguments = parsed
    elif not isinstance(arguments, str):
        raise TypeError
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": given["id"], **call} if "id" in given else call


def _parse_nested(cell: Any) -> Any:
    """Returns what a cell of text spells in JSON, or else the cell itself."""
    if isinstance(cell, str):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # pandas writes a list into a CSV cell as Python.
            return literal_eval(cell) if cell.startswith("[{'") else json.loads(cell)
    return cell


def _without_padding(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [*map(_without_padding, value)] if isinstance(value, list) else value


def _not_a_chat_error(record: Record, column: str) -> FarmError:
    return FarmError(
        f'{record.origin}: "{column}" is not a list of messages, each with a role and a text as '
        "its content. Fix the row."
    )
