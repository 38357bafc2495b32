"""The positions that a user can name, and how much of a prompt each of them sees."""

from farm.data.prompt_format import END, before_answer
from farm.prompts import Position, Prompt

PROMPT_END = Position("prompt-end")
PAIR_END = Position("last", span=END)


def parse_position(name: str) -> Position:
    if name == "all":
        return Position(name, pool="each")
    if name in ("last", "mean", PROMPT_END.name):
        return Position(name, pool="mean" if name == "mean" else "last")
    span, _, end = name.rpartition(":")
    if span and end in ("last", "all"):
        return Position(name, span, "last" if end == "last" else "each")
    return Position(name, name, "mean")


def visible_text(prompt: Prompt, position: Position) -> str:
    """Returns the text that can reach a position's vectors, which is all up to its end."""
    if position.name == PROMPT_END.name:
        return before_answer(prompt).text
    return prompt.text[: prompt.spans[position.span][-1].stop if position.span else None]


def span_text(prompt: Prompt, span: str) -> str:
    return "\n".join(prompt.text[start:stop] for start, stop in prompt.spans[span])
