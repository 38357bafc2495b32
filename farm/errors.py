"""The error that users are meant to read."""


class FarmError(Exception):
    """Something the user can put right. The message names the cause and the remedy, in one line."""


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
