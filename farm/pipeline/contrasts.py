"""Finds the tokens of each contrast's answers, while its prompts stream by."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from farm.models.tokens import Encoding, answer_spans
from farm.prompts import Span
from farm.requests import Contrast


class AnswerFinder:
    """Keeps an encoding only until the last contrast that needs it is complete."""

    def __init__(self, contrasts: Sequence[Contrast], prompts: int) -> None:
        self._contrasts, self._kept = contrasts, dict[int, Encoding]()
        self._prompts, self._ending_at = range(prompts), defaultdict[int, list[int]](list)
        self._uses = [0] * prompts
        for number, pair in enumerate(contrasts):
            self._ending_at[max(self._sides(pair))].append(number)
            for side in self._sides(pair):
                self._uses[side] += 1

    def add(self, prompt: int, encoding: Encoding) -> Iterator[tuple[int, int, Encoding, Span]]:
        """Yields both answers of each contrast that this prompt completes.

        An answer has its place among all contrasts' answers, its prompt, its encoding and its span.
        """
        if self._uses[prompt]:
            self._kept[prompt] = encoding
        for number in self._ending_at.pop(prompt, ()):
            sides = self._sides(pair := self._contrasts[number])
            first, second = (self._kept[side] for side in sides)
            spans = answer_spans(first, second, pair.span, pair.whole)
            yield from zip((2 * number, 2 * number + 1), sides, (first, second), spans, strict=True)
            for side in sides:
                self._uses[side] -= 1
                if not self._uses[side]:
                    del self._kept[side]

    def _sides(self, pair: Contrast) -> tuple[int, int]:
        return self._prompts[pair.first], self._prompts[pair.second]
