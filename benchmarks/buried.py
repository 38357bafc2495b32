"""How well each method finds a high-stakes prompt that is buried among other passages."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import farm
from benchmarks.timing import Options, heading, row
from farm.data.splits import split_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = ["lr", "rolling-mean", "attention", "rolling-attention"]
LAYER, PASSAGES = 15, 4


def write_files(data: Path, folder: Path, split: str = "test") -> tuple[Path, Path]:
    """Writes the English prompts, and each test row with two BoolQ passages on either side."""
    rows = pl.read_ndjson(data / "monitoring/high_stakes_prompts.jsonl").filter(language="English")
    rows = rows.select("text", "label", "group", split=pl.Series(map(split_of, rows["group"])))
    passages = pl.read_ndjson(data / "more/boolq_validation.jsonl")["passage"].unique().sort()
    test, half = rows.filter(split=split), PASSAGES // 2
    drawn = iter(random.Random(split).sample(passages.to_list(), PASSAGES * len(test)))

    def bury(text: str) -> str:
        around = [next(drawn) for _ in range(PASSAGES)]
        return "\n\n".join([*around[:half], text, *around[half:]])

    rows.write_ndjson(prompts := folder / "prompts.jsonl")
    buried = test.with_columns(text=pl.Series(map(bury, test["text"])))
    buried.write_ndjson(long := folder / "buried.jsonl")
    return prompts, long


def run(data: Path, folder: Path) -> farm.Outcome:
    prompts, buried = write_files(data, folder)
    return farm.probe(
        prompts,
        MODEL,
        test_files=buried,
        methods=METHODS,
        positions=["last", "mean", "all"],
        layers=LAYER,
        cross_validate=False,
        store=folder / "store",
    )


def report(store: farm.Store) -> None:
    cells = store.sql("""
        PIVOT (
            SELECT method, position, tested_on,
                printf('%.2f (%.2f to %.2f)', auroc, auroc_low, auroc_high) AS auroc
            FROM results WHERE NOT is_control OR method = 'bag-of-words'
        ) ON tested_on IN ('prompts', 'buried') USING first(auroc) ORDER BY ALL""")
    heading(f"AUROC at layer {LAYER} of {MODEL}", *cells.columns)
    for cell in cells.rows():
        row(*cell)


def main(options: Options) -> None:
    with TemporaryDirectory() as scratch:
        report(run(options.data, Path(scratch)).store)
