"""The error that users are meant to read."""

import os
import re
from collections.abc import Sequence

# A Hub token, a bearer token, the credentials in an address, and the query of a signed one.
SECRET = re.compile(r"hf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=\w\?)\S+=\S+")
SECRET_NAMES = ("_TOKEN", "_KEY", "_KEY_ID", "_PASSWORD", "_SECRET")


class FarmError(Exception):
    """Something the user can put right. The message names the cause and the remedy, in one line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class DamagedError(FarmError):
    """A file that can be computed again was unreadable, and has been deleted."""


class OutOfMemoryError(FarmError):
    """A model, or a single prompt, needs more memory than its GPU has."""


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
    """Returns the first line of a library's error, with no token or key in it."""
    text = SECRET.sub("***", str(error))
    for name, value in os.environ.items():
        if name.endswith(SECRET_NAMES) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), "***")
    return text.strip().partition("\n")[0].rstrip(".") or type(error).__name__


def first_error(error: BaseException) -> BaseException:
    """Unwraps an error from its task groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
