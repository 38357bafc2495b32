"""What several test modules build their cases from."""

import csv
import json
import os
import random
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.network import load_network
from farm.models.parity import trees_are_safe
from farm.models.reference import CheckPrompts
from farm.models.tokens import Tokenizer
from farm.pipeline.extraction import ExtractionPlan, commit_shard
from farm.pipeline.stored_sequences import SequencePlaces, StoredSequences
from farm.prompts import LAST, Prompt, Span
from farm.requests import Extract
from farm.store.caches import read_answers
from farm.store.index import Index
from farm.store.shards import read_vectors
from farm.store.storage import Storage

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
UNRULY_NAME = """</script><img src=x onerror="window.ran=1"> & 'snli' {{7*7}}"""


def prompt(text, row=1, **spans):
    """Builds a prompt. `spans` name substrings, each by its last occurrence."""
    ranges = {name: [Span(at := text.rindex(part), at + len(part))] for name, part in spans.items()}
    origin = f"texts.csv, row {row}"
    return Prompt("texts", str(row), str(row), "plain", "single", "train", 0, text, origin, ranges)


def prompts(*texts):
    return [prompt(text, row) for row, text in enumerate(texts, start=1)]


class Extraction:
    """Runs the extraction stage in this process. `vectors` are read back from the store."""

    def __init__(
        self,
        store,
        name,
        prompts,
        layers,
        positions=(LAST,),
        contrasts=(),
        edits=(),
        dtype="float32",
    ):
        self.storage = Storage.create(store)
        model = Model("model", find_checkpoint(str(name)), dtype)
        request = Extract(prompts, positions, layers, contrasts, edits)
        self.plan = ExtractionPlan(request, model, Tokenizer(model.checkpoint))
        stored = Index(self.storage, model.key), read_answers(self.storage, model.key)
        self.tasks = list(self.plan.tasks(*stored))
        backend = TransformersBackend(load_network(model, torch.device("cpu")))
        for task in self.tasks:
            commit_shard(
                self.storage, model.key, task.layers, backend.run(task.passes, task.layers)
            )
        self.computed = sum(task.vectors for task in self.tasks)
        self.index = Index(self.storage, model.key)
        self.result = self.plan.result(read_answers(self.storage, model.key))

    def vectors(self, position="last"):
        """Returns an array by prompt or token, layer and channel."""
        rows = self.result.vectors[position]

        def read(locations):
            if rows.lengths is None:
                return read_vectors(self.storage, locations)
            stored = StoredSequences(self.storage, SequencePlaces(locations, rows.lengths))
            return stored.read(np.arange(len(stored))).numpy()

        return np.stack([read(self.index.locate(rows.keys, n)) for n in self.plan.layers], axis=1)


def open_backend(model, encodings):
    """Returns the transformers back end as a replica opens it, and its remark."""
    cpu = torch.device("cpu")
    trees, remark = trees_are_safe(model, cpu, CheckPrompts.of(encodings, model.checkpoint).passes)
    return TransformersBackend(load_network(model, cpu), trees=trees), remark


def write_sweep(path, models, *studies, **keys):
    """Writes a sweep, as JSON is YAML too. A study without files alters a small geography study."""
    small = {"kind": "truth-judgment", "dataset": "geography", "samples": 60, "intervene": False}
    whole = [study if "files" in study else small | study for study in studies or [{}]]
    sweep = {"models": models, "studies": whole, **keys}
    path.write_text(json.dumps(sweep, default=str))
    return path


def brief_edits(strengths):
    """Sets a small intervention that runs although no layer of a random model is accurate."""
    return {"strengths": strengths, "samples": 10, "controls": 1, "window": "paper"}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def labelled_rows(topic, count=80):
    """Returns rows whose last word gives the label away, but for every tenth row."""
    return [
        {
            "text": f"{topic} {n} is in {'Africa' if n % 2 else 'Europe'}",
            "label": n % 2 ^ (n % 10 == 0),
            "place": f"{topic} {n}",
        }
        for n in range(count)
    ]


def snli_rows(premises=40):
    return [
        {"premise": f"A cat naps on mat {n}.", "hypothesis": f"Cat {n} {does}.", "label": label}
        for n in range(premises)
        for does, label in [("rests", 0), ("dreams", 1), ("runs", 2)]
    ]


def hub_snapshot(cache, repository, revision, commit, kind="models"):
    """Makes the folder of a revision in a Hugging Face cache, for use offline."""
    root = cache / f"{kind}--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / revision).write_text(commit)
    (root / "snapshots" / commit).mkdir(parents=True)
    return root / "snapshots" / commit


def command(*arguments, env=None, **options):
    """Runs a program of this environment."""
    program, *rest = map(str, arguments)
    return subprocess.run(
        [BIN / program, *rest],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def tables(store, views=("activations", "probes", "scores", "metrics", "coherence")):
    """Returns the rows of some views, without the ids that name a run."""
    columns = "COLUMNS(lambda c: c NOT IN ('run', 'probe_id', 'prompt_id', 'edit_id'))"
    return {view: store.sql(f"SELECT {columns} FROM {view} ORDER BY ALL").rows() for view in views}


def key_counts(root):
    """Counts how often the store's shards hold each key at each layer."""
    storage = Storage(root)
    shards = [storage.read(e.name) for e in storage.walk("activations") if not e.is_hidden]
    return Counter(
        pair
        for s in shards
        for pair in zip(s["key"].to_pylist(), s["layer"].to_pylist(), strict=True)
    )


def buried_rows(count=200, seed=0):
    """Rows of many lengths, in which "Korea" gives label 1 away, but for every tenth row."""
    generator, rows = random.Random(seed), []
    for n in range(count):
        words = generator.choices(
            ["a", "city", "in", "or", "The", *"bcdefghijk"], k=8 + n // 2 % 2 * 22
        )
        words.insert(generator.randrange(1, 9), "Korea Korea" if n % 2 else "Europe Europe")
        rows.append({"text": " ".join(words), "label": n % 2 ^ (n % 20 in (0, 5)), "group": n})
    return rows
