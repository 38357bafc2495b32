"""Sizes far above real use. Input past one is refused at once, before it can exhaust memory."""

from collections.abc import Mapping

from farm.errors import FarmError

PARSED_BYTES = 2**30
"""Of what cannot be streamed: a line, a JSON value or a workbook."""
SETTINGS_BYTES = 2**20
TEXT_CHARACTERS = 1_000_000
NESTING = 32
SWEEP_VALUES = 100_000
SWEEP_CELLS = 10_000


def refuse_deep(value: object, where: str, most: int = 10_000_000) -> None:
    """Refuses a value that is nested too deep, or that holds more than `most` values."""
    # A value counts each time that it occurs, as a few YAML aliases can stand for billions.
    waiting = [(value, 0)]
    while waiting:
        item, depth = waiting.pop()
        if depth > NESTING:
            raise FarmError(f"{where}: values are nested more than {NESTING} deep. Flatten them.")
        if isinstance(item, Mapping | list | tuple):
            if (most := most - len(item)) < 0:
                raise FarmError(f"{where}: it holds too many values. Split it.")
            children = item.values() if isinstance(item, Mapping) else item
            waiting += ((child, depth + 1) for child in children)
