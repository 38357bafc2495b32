"""Keeps Python's garbage collector from slowing a process down."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freezing_new_objects() -> Iterator[None]:
    """Hides what imports make from all later collections, each of which stops every thread."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Makes collections rare, as the driver's plans are millions of objects with no cycles."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
