"""Every command and its Python call, on a small file and a large one, with Pythia-70m."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import farm
from benchmarks.timing import Options, Times, heading, row

MODEL = "EleutherAI/pythia-70m"
SIZES = (400, 20_000)
QUERY = "SELECT layer, avg(sqrt(dot(vector, vector))) FROM activations GROUP BY ALL"

Case = tuple[str, list[str], Callable[[], object]]


def _cases() -> Iterator[Case]:
    """The command uses the store `cli`, and the call the store `py`."""
    own, store = ["--store", "cli"], partial(farm.Store, "py")
    probe = ["probe", "rows.csv", "--model", MODEL, *own]
    yield "plan", ["plan", "sweep.yaml", *own], partial(farm.plan, "sweep.yaml", store="py")
    yield "probe", probe, partial(farm.probe, "rows.csv", MODEL, store="py")
    yield (
        "run, all stored",
        ["run", "sweep.yaml", *own],
        partial(farm.run, "sweep.yaml", store="py"),
    )
    yield "sql, results", ["sql", "FROM results", *own], lambda: store().sql("FROM results")
    yield "sql, all vectors", ["sql", QUERY, *own], lambda: store().sql(QUERY)
    yield "activations", [], lambda: store().activations(layer=3, sweep="sweep")
    yield "report", ["report", *own], lambda: farm.write_report(store(), "report.html")
    export = ["export", "--out", "probe", "--sweep", "sweep", *own]
    yield "export", export, lambda: farm.export(store(), "py-probe", sweep="sweep")
    load = partial(farm.Probe.load, "probe")
    score = ["score", "probe", "rows.csv", "--format", "csv"]
    yield "score", score, lambda: load().score_file("rows.csv")
    steer = ["steer", "probe", "I want to", "--strength", "2"]
    yield "steer", steer, lambda: load().steer("I want to", 2)
    yield "check", ["check", MODEL], lambda: (farm.check(MODEL), farm.drifts(MODEL))
    yield "store status", ["store", "status", *own], lambda: store().status()
    yield "store verify", ["store", "verify", *own], lambda: store().verify()
    yield "store prune", ["store", "prune", "--yes", *own], lambda: store().prune(lambda _: True)


def main(options: Options) -> None:
    rows = pl.read_csv(options.data / "tasks/clinc150_intents.csv")
    rows = rows.select("text", label=pl.col("domain").rank("dense") % 2)
    program, seconds = Path(sys.executable).with_name("farm"), dict[str, list[object]]()
    for size in SIZES:
        with TemporaryDirectory() as scratch, chdir(scratch), redirect_stderr(StringIO()):
            rows.sample(size, seed=0).write_csv("rows.csv")
            study = "{kind: classify, files: rows.csv}"
            Path("sweep.yaml").write_text(f"{{models: [{MODEL}], studies: [{study}]}}")
            for name, words, call in _cases():
                run = partial(subprocess.run, [program, *words], check=True, capture_output=True)
                times: list[object] = [Times.of(run) if words else "", Times.of(call)]
                seconds.setdefault(name, []).extend(times)
    heading("Seconds", "Work", *(f"{n:,} rows, {way}" for n in SIZES for way in ("farm", "Python")))
    for name, times in seconds.items():
        row(name, *times)
