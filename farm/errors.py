"""The error that users are meant to read."""


class FarmError(Exception):
    """Something the user can put right. The message names the cause and the remedy, in one line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """Spells out control characters, which would break a line or be commands to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
