"""Finds a class of the user's own, named in a sweep as `module:Class`."""

from pkgutil import resolve_name
from typing import Annotated, TypeVar

from pydantic import StringConstraints

from farm.errors import FarmError, first_line

Base = TypeVar("Base")
ImportPath = Annotated[str, StringConstraints(pattern=r"^[\w.]+:\w+$")]


def load_class(path: str, base: type[Base]) -> type[Base]:
    try:
        loaded = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise FarmError(
            f"{path} does not import ({first_line(error)}). Install it, or put it on PYTHONPATH."
        ) from error
    if not isinstance(loaded, type) or not issubclass(loaded, base):
        raise FarmError(f"{path} is not a subclass of {base.__module__}.{base.__name__}.")
    return loaded
