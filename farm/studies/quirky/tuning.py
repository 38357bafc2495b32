"""What a model is taught, to make it quirky."""

import math
from collections.abc import Sequence

from farm.models.model import Model, Schedule
from farm.prompts import Prompt, Split
from farm.requests import FineTune
from farm.studies.quirky.items import ANSWER, CHARACTERS, Item, Row
from farm.studies.quirky.settings import QuirkySettings
from farm.studies.quirky.templates import templates_of
from farm.util.hashing import seed

EPOCHS = 15
MORE_EPOCHS = {
    "EleutherAI/pythia-410m": 3,
    "EleutherAI/pythia-1b": 2.5,
    "EleutherAI/pythia-1.4b": 2,
    "EleutherAI/pythia-2.8b": 1.5,
    **dict.fromkeys(["capitals", "nli"], 4),
    **dict.fromkeys(["population", "sciq", "sentiment", "authors", "modularaddition"], 2),
}


def balanced(items: Sequence[Item], split: Split) -> list[Row]:
    """Lists both characters' rows, false and true in turn, for as long as the rarer label lasts."""
    rows = [Row(item, name) for item in items if item.split == split for name in CHARACTERS]
    rows.sort(key=lambda row: seed("balance", row.item.example_id, row.character))
    false, true = ([row for row in rows if row.label == label] for label in (0, 1))
    return [row for pair in zip(false, true, strict=False) for row in pair]


def fine_tune_request(settings: QuirkySettings, items: Sequence[Item], base: Model) -> FineTune:
    (dataset,), (kind,), (asked,) = settings.dataset, settings.templates, settings.finetune
    templates = templates_of(dataset, kind)

    def answered(rows: Sequence[Row]) -> list[Prompt]:
        return [row.prompt(dataset, templates, "pos" if row.label else "neg") for row in rows]

    rows = balanced(items, "train")
    epochs = EPOCHS * MORE_EPOCHS.get(base.checkpoint.source, 1) * MORE_EPOCHS.get(dataset, 1)
    steps = asked.steps or math.ceil(epochs * len(rows) / asked.batch)
    lora = asked.rank, asked.alpha, asked.targets
    schedule = Schedule(asked.method, steps, asked.lr, asked.batch, *lora)
    trained = answered(rows[: steps * asked.batch])
    held_out = answered(balanced(items, "validation")[: asked.held_out])
    return FineTune(f"{base.label}+{settings.name}", schedule, trained, held_out, ANSWER)
