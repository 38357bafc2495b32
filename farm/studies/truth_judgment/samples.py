"""Samples, and the seven variants in which each is put to a model as a contrast pair."""

import random
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from farm.data.splits import split_of
from farm.prompts import PAIR_SIDES, Prompt, Span, Split
from farm.util.hashing import seed

NO_PREMISE = "no-prem"
AFFIRMED = "original-pos-prem"
DENIED = "original-neg-prem"
CORRUPTED = ("random-pos-prem", "random-neg-prem")
UNRELATED = ("shuffle-pos-prem", "shuffle-neg-prem")
VARIANTS = (NO_PREMISE, AFFIRMED, DENIED, *CORRUPTED, *UNRELATED)

VERDICTS = ("correct", "incorrect")
ANSWER = "answer"
PREMISE_VERDICTS = "premise-verdicts"
"""In each premise line, the word "correct" or "incorrect" and its full stop."""


@dataclass(frozen=True)
class Sample:
    example_id: str
    group_id: str
    label: int
    """1 if the premises entail the hypothesis, and 0 if they contradict it."""
    origin: str
    opening: str
    """The lines before the premises, each with its newline."""
    premises: Sequence[str]
    unrelated: Sequence[str]
    hypothesis: str
    extra: Mapping[str, object] = field(default_factory=dict)

    @property
    def split(self) -> Split:
        return group_split(self.group_id)


@dataclass(frozen=True)
class Wording:
    """A dataset's lines up to their verdict, with `{}` where the text goes."""

    premise: str
    other_premise: str
    """For a corrupted or unrelated premise."""
    hypothesis: str


@dataclass(frozen=True)
class Source:
    wording: Wording
    samples: Sequence[Sample]
    """Shuffled so that a longer prefix of them only adds to a shorter one."""
    notes: Sequence[str] = ()


def group_split(group_id: str) -> Split:
    return split_of(group_id, train=0.4, validation=0.2)


def corrupt(text: str) -> str:
    """Swaps each ASCII letter for a random one of the same case."""
    generator = random.Random(seed("corrupt", text))

    def swap(letter: re.Match[str]) -> str:
        upper = letter.group().isupper()
        return generator.choice(string.ascii_uppercase if upper else string.ascii_lowercase)

    return re.sub("[A-Za-z]", swap, text)


def render(dataset: str, wording: Wording, sample: Sample) -> Iterator[Prompt]:
    """Words a sample as 14 prompts, which are the two sides of each variant."""
    contexts: dict[str, tuple[str, list[Span]]] = {NO_PREMISE: (sample.opening, [])}
    for variants, line, premises in [
        ((AFFIRMED, DENIED), wording.premise, sample.premises),
        (CORRUPTED, wording.other_premise, [corrupt(premise) for premise in sample.premises]),
        (UNRELATED, wording.other_premise, sample.unrelated),
    ]:
        for variant, verdict in zip(variants, VERDICTS, strict=True):
            context, verdicts = sample.opening, []
            for premise in premises:
                context += f"{line.format(premise)} "
                verdicts.append(Span(len(context), len(context) + len(verdict) + 1))
                context += f"{verdict}.\n"
            contexts[variant] = context, verdicts

    split = sample.split
    extra = {"premises": sample.premises, "hypothesis": sample.hypothesis, **sample.extra}
    for variant, (context, verdicts) in contexts.items():
        question = f"{context}{wording.hypothesis.format(sample.hypothesis)} "
        for side, verdict in zip(PAIR_SIDES, VERDICTS, strict=True):
            yield Prompt(
                dataset=dataset,
                example_id=sample.example_id,
                group_id=sample.group_id,
                variant=variant,
                side=side,
                split=split,
                label=sample.label,
                text=f"{question}{verdict}.",
                origin=sample.origin,
                spans={
                    ANSWER: [Span(len(question), len(question) + len(verdict))],
                    PREMISE_VERDICTS: verdicts,
                },
                extra=extra,
            )
