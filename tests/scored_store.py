"""A store with one classify probe whose scores are given, written with no model and no cluster."""

import json
from dataclasses import asdict

import polars as pl

import farm
from farm.data.prompt_format import PromptFormat
from farm.requests import frame_of
from farm.store.runs import Counts, Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter


def scored_store(path, rows):
    """`rows` has dataset, split, label and score, and may have group_id. It is trained on "own"."""
    rows = rows.with_row_index("example_id").cast({"example_id": pl.String})
    rows = rows if "group_id" in rows else rows.with_columns(group_id="example_id")
    named = {"probe_id": "p", "method": "lr", "trained_on": "own", "position": "last", "layer": 1}
    weights = {"direction": [1.0], "bias": 0.0, "neg_bias": 0.0, "scale": 1.0, "combine": "single"}
    measured = named | {"tested_on": "own", "metric": "auroc", "value": 0.75, "n": len(rows)}
    form = json.dumps(asdict(PromptFormat("text", "text")))
    model = {"base_model": "m", "commit": "c", "dtype": "float32", "truncate": False, "width": 1}
    small = {
        "studies": [{"notes": []}],
        "models": [model],
        "probes": [named | weights],
        "metrics": [measured | {"split": split} for split in ("validation", "test")],
        "choices": [{"probe_id": "p", "is_main": True}],
        "prompt_formats": [
            {"probe_id": "p", "dataset": "own", "form": form, "answers": ["a", "b"]}
        ],
        "files": [{"dataset": d, "is_test_file": d != "own"} for d in rows["dataset"].unique()],
    }
    storage = Storage.create(path)
    run = Run.start(storage, "sweep", "{}", ())
    columns = {"sweep": "sweep", "run": run.run, "study": "study", "model": "m"}
    PartWriter(storage, columns, "0").write(
        {name: frame_of(given) for name, given in small.items()}
        | {"scores": rows.drop("group_id").with_columns(probe_id=pl.lit("p"))}
        | {"prompts": rows.drop("score")}
    )
    run.end(storage, Counts())
    return farm.Store(path)
