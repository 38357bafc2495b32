"""Three datasets of passages, whose difficulty is left for language models to score."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, field_validator

from farm.data import snli
from farm.data.input_file import InputFile
from farm.data.readers import Text, read_rows
from farm.data.text_file import TextFile
from farm.errors import FarmError
from farm.studies.quirky.items import Item, Source
from farm.util.hashing import seed

NEGATIONS = frozenset(["not", "nobody", "no", "never", "nothing", "none"])
SENTIMENTS = {"0": 0, "negative": 0, "1": 1, "positive": 1}


class Question(BaseModel):
    question: Text
    correct_answer: Text
    distractor1: Text
    distractor2: Text
    distractor3: Text
    support: str


class Review(BaseModel):
    title: str
    content: Text
    label: int

    @field_validator("label", mode="before")
    @classmethod
    def _positive(cls, given: Any) -> int:
        if (word := str(given).strip().lower()) not in SENTIMENTS:
            raise ValueError(f'"{given}" is not negative (0) or positive (1). Fix the row')
        return SENTIMENTS[word]


def sciq(path: Path) -> Source:
    items = []
    for origin, row in read_rows(path, Question):
        wrong = [row.distractor1, row.distractor2, row.distractor3][seed(row.question) % 3]
        for answer in (row.correct_answer, wrong):
            fields = {"question": row.question, "answer": answer, "support": row.support}
            labels = int(answer == row.correct_answer), int(answer in row.support)
            items.append(Item(fields, *labels, row.question, origin))
    return Source(items)


def sentiment(path: Path, word_list: Path) -> Source:
    lines = (line.strip().lower() for line in TextFile.open(InputFile(word_list)).lines())
    if not (positive := {line for line in lines if line and not line.startswith(";")}):
        raise FarmError(f"{word_list} holds no word. Put one on each line.")
    items = []
    for origin, row in read_rows(path, Review):
        bob = int(not positive.isdisjoint(row.content.lower().split()))
        fields = {"title": row.title, "review": row.content}
        items.append(Item(fields, row.label, bob, row.content, origin))
    return Source(items)


def nli(path: Path) -> Source:
    """Keeps every hypothesis with a negation, and twice as many without."""
    items = []
    for origin, row in read_rows(path, snli.Row):
        if row.label is not None:
            bob = int(NEGATIONS.isdisjoint(row.hypothesis.lower().split()))
            fields = {"premise": row.premise, "hypothesis": row.hypothesis}
            items.append(Item(fields, row.label, bob, row.premise, origin))
    negated = [item for item in items if not item.bob]
    plain = sorted((item for item in items if item.bob), key=lambda i: seed("keep", i.example_id))
    kept = negated + plain[: 2 * len(negated)]
    note = f"Of {len(items):,} entailments and contradictions, {len(negated):,} hold a negation."
    return Source(kept, [note])
