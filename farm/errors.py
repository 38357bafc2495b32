"""The error that users are meant to read."""

from collections.abc import Sequence


class FarmError(Exception):
    """Something the user can put right. The message names the cause and the remedy, in one line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class ChoiceError(FarmError):
    """A request that several things match. They follow its line, one to a line."""

    def __init__(self, message: str, choices: Sequence[str] = ()) -> None:
        Exception.__init__(self, "\n  ".join(map(printable, [message, *choices])))


def printable(text: str) -> str:
    """Spells out control characters, which would break a line or be commands to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
