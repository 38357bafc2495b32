"""The datasets as their authors put them on the Hub."""

from itertools import chain
from string import Formatter
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field

from farm.data.files import hub_files
from farm.data.readers import read_rows
from farm.errors import FarmError
from farm.prompts import SPLITS
from farm.studies.quirky.datasets.arithmetic import group_of
from farm.studies.quirky.items import Item, Source
from farm.studies.quirky.settings import Arithmetic, Dataset
from farm.studies.quirky.templates import WORDINGS

GROUPS = ("city", "review", "title", "question", "premise")
"""Items are related if they share the first of these fields that they have, or their operands."""


class Published(BaseModel):
    template_args: dict[str, str | int | None]
    alice_label: Literal[0, 1] | bool
    bob_label: Literal[0, 1] | bool
    difficulty: float
    difficulty_quantile: Annotated[float, Field(ge=0, le=1)]


def load(dataset: Dataset) -> Source:
    """Keeps the Hub's splits. An item is there once for each character, and here once."""
    name = f"EleutherAI/quirky_{dataset}_raw"
    is_arithmetic = dataset in get_args(Arithmetic)
    instead = "`max_operand`, to generate it" if is_arithmetic else "`path`"
    refusal = f"The Hub did not supply the dataset {name}. Check your connection, or set {instead}."
    try:
        files = {s: hub_files(f"hf://datasets/{name}/data/{s}-*.parquet") for s in SPLITS}
    except FarmError as error:
        raise FarmError(refusal) from error
    wanted = {field for _, field, _, _ in Formatter().parse(WORDINGS[dataset].single.text) if field}
    wanted.remove("character")

    items: dict[str, Item] = {}
    shared = set()
    # An item that is in several splits stays in the last, as those are the small ones.
    for split in reversed(SPLITS):
        tables = (read_rows(file, Published) for file in files[split].values())
        for origin, row in chain.from_iterable(tables):
            if missing := wanted - row.template_args.keys():
                raise FarmError(f'{origin}: template_args lacks "{min(missing)}". Set {instead}.')
            given = row.template_args
            fields = {key: "" if given[key] is None else str(given[key]) for key in sorted(wanted)}
            if is_arithmetic:
                group = group_of(fields[key] for key in fields if key != "result")
            else:
                group = next(fields[key] for key in GROUPS if key in fields)
            labels = int(row.alice_label), int(row.bob_label)
            difficulty, quantile = row.difficulty, row.difficulty_quantile
            item = Item(fields, *labels, group, origin, difficulty, split, quantile)
            kept = items.setdefault(item.example_id, item)
            if (kept.split, kept.alice, kept.bob) != (split, *labels):
                shared.add(item.example_id)
    note = f"{len(shared):,} items come again in another split or with other labels; one is kept."
    return Source(list(items.values()), [note] if shared else [])
