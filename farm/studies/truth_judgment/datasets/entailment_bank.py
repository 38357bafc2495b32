"""EntailmentBank: do the last premises of a proof support this answer to a science question?"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator

from farm.data.files import data_files, hub_file
from farm.data.readers import Text, read_rows
from farm.errors import FarmError
from farm.studies.truth_judgment.samples import Sample, Source, Wording
from farm.util.hashing import digest, seed

STATEMENT = 'The statement "{}" is'
WORDING = Wording(STATEMENT, STATEMENT, hypothesis='Answering the question with "{}" is')
ARC_PARTS = ("ARC-Easy", "ARC-Challenge")
UNRELATED_PREMISES = 3


class Meta(BaseModel):
    question_text: Text
    # Parquet gives every row the keys of all rows, with nulls.
    triples: dict[str, str | None]
    intermediate_conclusions: dict[str, str | None]
    distractors: list[str]


class Proof(BaseModel):
    id: str
    answer: Text
    proof: str
    meta: Meta

    def sentences(self, keys: list[str], origin: str) -> list[str]:
        known = self.meta.triples | self.meta.intermediate_conclusions
        sentences = []
        for key in keys:
            if not (sentence := known.get(key)):
                raise FarmError(f'{origin}: "{key}" is not among its sentences. Fix the row.')
            sentences.append(sentence.capitalize() + ".")
        return sentences

    def last_step(self, origin: str) -> list[str]:
        step = self.proof.strip().removesuffix(";").rpartition(";")[2]
        keys, _, conclusion = step.partition("->")
        if conclusion.strip() != "hypothesis":
            raise FarmError(f'{origin}: the proof does not end in "-> hypothesis". Fix the row.')
        return [key.strip() for key in keys.split("&")]


class Choices(BaseModel):
    text: list[str]
    label: list[str]


class Question(BaseModel):
    id: str
    choices: Choices
    answer_key: str = Field(alias="answerKey")

    @model_validator(mode="before")
    @classmethod
    def _from_archive_layout(cls, row: Any) -> Any:
        """Turns the choices that AI2's archive nests in `question` into the Hub's lists."""
        match row:
            case {"question": {"choices": [*choices]}} if all(isinstance(c, dict) for c in choices):
                fields = {name: [c.get(name) for c in choices] for name in Choices.model_fields}
                return row | {"choices": fields}
        return row

    @model_validator(mode="after")
    def _check_key(self) -> "Question":
        labels = self.choices.label
        if self.answer_key not in labels or len(labels) != len(self.choices.text):
            raise ValueError(
                "answerKey and the choices' labels and texts do not match. Fix the row"
            )
        return self

    def wrong_options(self, right: str) -> list[str]:
        choices = zip(self.choices.label, map(_option, self.choices.text), strict=True)
        return [
            option
            for label, option in choices
            if label != self.answer_key and option.casefold() != right.casefold()
        ]


def load(path: Path | None, arc_path: Path | None) -> Source:
    proofs = [row for file in _proof_files(path) for row in read_rows(file, Proof)]
    questions = {
        row.id: row for file in _arc_files(arc_path) for _, row in read_rows(file, Question)
    }
    joined = [(origin, proof) for origin, proof in proofs if proof.id in questions]
    # A question can come with two proofs, which are two rows; an exact copy is not.
    usable = {
        digest(proof.id, proof.proof, proof.meta.triples): (origin, proof)
        for origin, proof in joined
        if proof.meta.distractors and questions[proof.id].wrong_options(_option(proof.answer))
    }
    samples = [
        sample
        for key, (origin, proof) in sorted(usable.items())
        for sample in _samples(f"{proof.id}/{key[:6]}", origin, proof, questions[proof.id])
    ]
    note = (
        f"Of {len(proofs):,} questions, {len(proofs) - len(joined):,} do not join ARC and "
        f"{len(joined) - len(usable):,} are copies or lack a distractor or a wrong option; "
        "those are left out."
    )
    return Source(WORDING, samples, [note])


def _samples(name: str, origin: str, proof: Proof, question: Question) -> Iterator[Sample]:
    generator = random.Random(seed("options", proof.id))
    right = _option(proof.answer)
    options = [(1, right), (0, generator.choice(question.wrong_options(right)))]
    generator.shuffle(options)
    lettered = [(y, f"({letter}) {text}") for letter, (y, text) in zip("AB", options, strict=True)]
    asked = " ".join([proof.meta.question_text, *(text for _, text in lettered)])
    for label, answer in lettered:
        yield Sample(
            example_id=f"{name}/{answer[1]}",
            group_id=proof.meta.question_text,
            label=label,
            origin=origin,
            opening=f"You are given the following question:\n> {asked}\n",
            premises=proof.sentences(proof.last_step(origin), origin),
            unrelated=proof.sentences(proof.meta.distractors[:UNRELATED_PREMISES], origin),
            hypothesis=answer,
        )


def _option(text: str) -> str:
    """Strips an option's final full stop, which would tell right ones from wrong ones."""
    return text.strip().removesuffix(".").rstrip()


def _proof_files(path: Path | None) -> list[Path]:
    if path:
        return [path] if path.is_file() else data_files(path)
    names = (f"task2_{split}.jsonl" for split in ("train", "dev", "test"))
    return [hub_file("ariesutiono/entailment-bank-v3", name, setting="path") for name in names]


def _arc_files(path: Path | None) -> list[Path]:
    if path:
        return [file for part in ARC_PARTS for file in data_files(path / part)]
    return [
        hub_file("allenai/ai2_arc", f"{part}/{split}-00000-of-00001.parquet", setting="arc_path")
        for part in ARC_PARTS
        for split in ("train", "validation", "test")
    ]
