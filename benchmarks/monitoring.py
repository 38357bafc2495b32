"""A corpus job against plain transformers, its memory under kills, and the cost of `attach`."""

import random
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import farm
from benchmarks.many_rows import measure, write_rows
from benchmarks.shapes import SMOL, save_llama
from benchmarks.timing import Options, Times, heading, row

FARM = Path(sys.executable).with_name("farm")
PASSAGES, BATCH_TOKENS, NEW_TOKENS, KILLS = 600, 2048, 64, 3


def _exported(folder: Path, model: str | Path, layer: int, method: str) -> Path:
    write_rows(path := folder / "training.csv", 200)
    keys: dict[str, Any] = {"controls": False, "cross_validate": False, "store": folder / "store"}
    store = farm.probe(path, model, layers=layer, methods=method, **keys).store
    return farm.export(store, folder / method, fpr=0.1)


def _plain_scores(probe: farm.Probe, texts: list[str]) -> np.ndarray[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    network = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).model
    rows, scores = tokenizer(texts).input_ids, np.empty(len(texts))
    waiting = sorted(range(len(rows)), key=lambda n: -len(rows[n]))
    while waiting:
        count = max(1, BATCH_TOKENS // len(rows[waiting[0]]))
        batch, waiting = waiting[:count], waiting[count:]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[n]) for n in batch], True)
        with torch.inference_mode():
            states = network(ids, output_hidden_states=True, use_cache=False).hidden_states
        read = [states[probe.card.layer][at, 1 : len(rows[n])] for at, n in enumerate(batch)]
        scores[batch] = probe(torch.cat(read).numpy(), lengths=[*map(len, read)])
    return scores


def speed(options: Options) -> None:
    with TemporaryDirectory() as scratch:
        folder, out = _exported(Path(scratch), SMOL, 15, "attention"), Path(scratch, "out")
        probe, path = farm.Probe.load(folder), Path(scratch, "corpus.jsonl")
        rows = pl.read_ndjson(options.data / "more/boolq_validation.jsonl")
        rows = rows.select(text="passage").unique(maintain_order=True).head(PASSAGES)
        rows.write_ndjson(path)
        ours, _ = measure([FARM, "score", folder, path, "--out", out])
        start = time.perf_counter()
        expected = _plain_scores(probe, rows["text"].to_list())
        plain = time.perf_counter() - start
        gap = np.abs(pl.read_parquet(out / "*.parquet")["score"].to_numpy() - expected).max()
    heading("A corpus", "Rows", "farm score, s", "transformers, s", "Ratio", "Largest difference")
    row(len(rows), ours, plain, plain / ours, gap)
    _attach(probe, rows["text"][0])


def _attach(probe: farm.Probe, text: str) -> None:
    network: Any = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(SMOL)([text], return_tensors="pt")

    def generate(is_watched: bool) -> None:
        with probe.attach(network) if is_watched else nullcontext() as watch:
            # The criterion's work is done at every step, but no row ends early.
            criteria = [lambda *given: watch.stop_flagged(*given) & False] if watch else []
            lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            network.generate(**inputs, **lengths, do_sample=False, stopping_criteria=criteria)

    generate(True)
    watched, plain = Times.interleaved(
        [lambda _: generate(True), lambda _: generate(False)], range(9)
    )
    heading(f"Generating {NEW_TOKENS} tokens", "With a probe, s", "Without, s", "Median ratio")
    row(watched, plain, np.median(np.divide(watched.seconds, plain.seconds)))


def many_rows(options: Options) -> None:
    """The largest corpus is killed three times, and its last run is the one that is measured."""
    heading("A corpus of many rows", "Rows", "Kills", "Seconds", "Driver, GB", "Replica, GB")
    with TemporaryDirectory() as scratch:
        model = save_llama(Path(scratch, "model"), 2, 32, 64)
        probe = _exported(Path(scratch), model, 1, "lr")
        for count in options.rows:
            write_rows(path := Path(scratch, f"{count}.csv"), count)
            out = Path(scratch, str(count))
            command: list[Path | str] = [FARM, "score", probe, path, "--out", out]
            for _ in range(kills := KILLS * (count == max(options.rows))):
                _kill_midway(command, out)
            seconds, peaks = measure(command)
            scored = pl.read_parquet(out / "*.parquet")
            is_whole = scored["text"].equals(pl.read_csv(path)["text"])
            if not is_whole or scored["score"].has_nulls():
                raise SystemExit("A row is missing, repeated or unscored.")
            row(f"{count:,}", kills, seconds, peaks["driver"] / 1e9, peaks["replica"] / 1e9)


def _kill_midway(command: list[Path | str], out: Path) -> None:
    wanted = len([*out.glob("*.parquet")]) + 4
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as driver:
        while len([*out.glob("*.parquet")]) < wanted and driver.poll() is None:
            time.sleep(0.05)
        time.sleep(random.random())
        for process in [driver, *driver.children(recursive=True)]:
            if process.is_running():
                process.kill()
