"""The kinds of text that extraction is timed on, from many shared tokens to none."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from farm.data.readers import read_table
from farm.prompts import Prompt
from farm.studies.truth_judgment.datasets import entailment_bank
from farm.studies.truth_judgment.samples import render

ON_GPU = torch.cuda.is_available()
PASSAGES_IN_A_LONG_TEXT = 60


def shared_prompts(data: Path) -> list[Prompt]:
    source = entailment_bank.load(data / "entailment_bank/task_2", data / "arc")
    samples = source.samples[: 300 if ON_GPU else 6]
    return [prompt for sample in samples for prompt in render("eb", source.wording, sample)]


def statements(data: Path) -> list[Prompt]:
    texts = _column(data / "more/common_claim_true_false.csv", "statement")
    return as_prompts(texts if ON_GPU else texts[:256])


def passages(data: Path) -> list[Prompt]:
    return as_prompts(_passages(data)[: 800 if ON_GPU else 32])


def long_texts(data: Path) -> list[Prompt]:
    # Half as long on a CPU, where the usual models take 8,192 tokens.
    count, size = (12, PASSAGES_IN_A_LONG_TEXT) if ON_GPU else (2, PASSAGES_IN_A_LONG_TEXT // 2)
    texts = _passages(data)
    return as_prompts(["\n\n".join(texts[n * size : (n + 1) * size]) for n in range(count)])


KINDS: dict[str, Callable[[Path], list[Prompt]]] = {
    "shared": shared_prompts,
    "statements": statements,
    "passages": passages,
    "long": long_texts,
}


def as_prompts(texts: Sequence[str]) -> list[Prompt]:
    return [
        Prompt("texts", str(n), str(n), "plain", "single", "test", 0, text, f"text {n}")
        for n, text in enumerate(texts)
    ]


def _passages(data: Path) -> list[str]:
    return _column(data / "more/boolq_validation.jsonl", "passage")


def _column(path: Path, name: str) -> list[str]:
    records = read_table(path, [[name]], "").records
    return list(dict.fromkeys(str(record.cells[name]) for record in records))
