"""Equations, in which Bob adds one to the first digit of each result."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from farm.studies.quirky.items import Item
from farm.util.hashing import seed

MODULUS = 113
# Up to so many tuples of operands, all are listed and drawn from at once.
FEW = 4_000_000


@dataclass(frozen=True)
class Operation:
    result: Callable[..., int]
    max_operand: int = 9999
    arity: int = 2
    items: int = 400_000
    modulus: int | None = None

    def results(self, *operands: int) -> tuple[int, int]:
        """Computes Alice's result and Bob's."""
        true = self.result(*operands)
        if self.modulus:
            return true % self.modulus, bump(true % self.modulus) % self.modulus
        return true, bump(true)


OPERATIONS = {
    "addition": Operation(lambda a, b: a + b),
    "subtraction": Operation(lambda a, b: a - b),
    "multiplication": Operation(lambda a, b: a * b, max_operand=999),
    "modularaddition": Operation(lambda a, b: a + b, modulus=MODULUS),
    "squaring": Operation(lambda a: a * a, max_operand=99_999, arity=1, items=200_000),
}


def bump(number: int) -> int:
    step: int = 10 ** (len(str(abs(number))) - 1)
    return number + step


def group_of(operands: Iterable[str]) -> str:
    """Names a group after its operands, in rising order."""
    return ",".join(sorted(operands, key=lambda digits: (len(digits), digits)))


def generate(dataset: str, max_operand: int | None, count: int | None) -> list[Item]:
    """Makes an item for each tuple of operands: in turn Alice's result, Bob's, and each spoilt."""
    operation = OPERATIONS[dataset]
    generator = random.Random(seed(dataset))
    largest = max_operand or operation.max_operand
    items = []
    for number, operands in enumerate(
        _operands(largest, operation.arity, count or operation.items)
    ):
        results = operation.results(*operands)
        shown = near = results[number % 2]
        while number % 4 >= 2 and shown in results:
            digits = list(str(near))
            digits[generator.randrange(len(digits))] = str(generator.randrange(10))
            shown = int("".join(digits))
        fields = {f"op{n}": str(operand) for n, operand in enumerate(operands, start=1)}
        group = group_of(fields.values())
        labels = int(shown == results[0]), int(shown == results[1])
        origin = f"{dataset} of {group}"
        items.append(Item(fields | {"result": str(shown)}, *labels, group, origin, min(operands)))
    return items


def _operands(largest: int, arity: int, count: int) -> list[tuple[int, ...]]:
    """Draws distinct tuples of log-uniform operands, in the order of their first draws."""
    generator = np.random.default_rng(seed("operands"))
    if largest**arity <= FEW:
        # The last few would take for ever to turn up, so draw each tuple's waiting time.
        every = np.indices([largest] * arity).reshape(arity, -1).T + 1
        waits = generator.exponential(size=len(every)) / np.log1p(1 / every).prod(axis=1)
        return list(map(tuple, every[np.argsort(waits)[:count]].tolist()))
    distinct: dict[tuple[int, ...], None] = {}
    while len(distinct) < (count := min(count, FEW // 4)):
        drawn = np.exp(math.log(largest + 1) * generator.random((65536, arity))).astype(int)
        distinct |= dict.fromkeys(map(tuple, drawn.tolist()))
    return list(distinct)[:count]
