"""The pipeline on a real Ray with two CPUs."""

import asyncio
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import ray

import farm
from farm.api import startup
from farm.cluster.workers import RayWorker
from farm.models.edits import Edit
from farm.models.tokens import Tokenizer
from farm.prompts import LAST
from farm.requests import Extract, ProbeLayer, Study, ask
from tests import tiny
from tests.cluster.studies import run_together
from tests.helpers import brief_edits, prompts, snli_rows, write_jsonl, write_sweep

pytestmark = pytest.mark.usefixtures("embedded_ray")


@pytest.mark.slow
def test_a_changed_label_refits_and_a_changed_word_recomputes(tmp_path, model_folder, capsys):
    """The actor holds every CPU while it extracts, and the probe tasks still get their turn."""
    study = {"dataset": "snli", "path": "snli.jsonl", "samples": None, "methods": "lr", "layers": 2}
    sweep = write_sweep(
        tmp_path / "s.yaml", [{"name": model_folder, "cpus": 2}], study, store="out"
    )
    rows = snli_rows()

    def run():
        write_jsonl(tmp_path / "snli.jsonl", rows)
        return farm.run(sweep)

    first = run()
    assert first.store.path == tmp_path / "out"
    assert "on 2 CPU thread(s)" in capsys.readouterr().err
    splits = dict(first.store.sql("SELECT extra->>'hypothesis', split FROM prompts").rows())
    row_in = {splits.get(row["hypothesis"]): row for row in rows}

    row_in["test"]["label"] = 2 - row_in["test"]["label"]
    counts = run().record.counts
    assert (counts.vectors_computed, counts.probes_fitted) == (0, 0)

    async def in_a_notebook():
        return run()

    row_in["train"]["label"] = 2 - row_in["train"]["label"]
    counts = asyncio.run(in_a_notebook()).record.counts
    assert (counts.vectors_computed, counts.probes_fitted) == (0, 2)

    row_in["test"]["hypothesis"] += " Truly."
    counts = run().record.counts
    assert (counts.vectors_computed, counts.probes_fitted) == (14, 0)


@pytest.mark.parametrize(
    ("wants", "message"), [({"gpus": 1}, "the cluster has none"), ({"cpus": 3}, "Lower `cpus`")]
)
def test_what_the_cluster_can_never_supply_is_refused(tmp_path, model_folder, wants, message):
    sweep = write_sweep(tmp_path / "sweep.yaml", [{"name": model_folder, **wants}])
    with pytest.raises(farm.FarmError, match=message):
        farm.run(sweep, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.slow
def test_a_nan_fails_the_run_and_a_constant_layer_is_flagged(tmp_path):
    network = tiny.network()
    for projection in (
        network.model.layers[0].self_attn.o_proj,
        network.model.layers[0].mlp.up_proj,
    ):
        projection.weight.data.zero_()
    flat = tiny.save(tmp_path / "flat", network)
    sweep = write_sweep(tmp_path / "sweep.yaml", [flat], {"methods": "lr", "layers": [1, 2]})
    store = farm.run(sweep, store=tmp_path / "store").store
    flags = store.sql(
        "SELECT p.layer, flag, count(value) > 0, bool_or(chosen) FROM probes p "
        "JOIN metrics USING (probe_id) WHERE p.method = 'lr' GROUP BY ALL ORDER BY ALL"
    )
    assert flags.rows() == [(1, "constant-input", False, False), (2, None, True, True)]

    network.model.layers[1].mlp.up_proj.weight.data[0, 0] = float("nan")
    tiny.save(flat, network)
    with pytest.raises(farm.FarmError, match=r"^geography, .*NaN"):
        farm.run(sweep, store=store.path)
    assert store.sql("SELECT status FROM runs ORDER BY started").rows() == [
        ("finished",),
        ("failed",),
    ]


class DependentRounds(Study):
    """A study that the pipeline has never heard of, whose later rounds depend on earlier ones."""

    name = "longest"

    def __init__(self):
        self.prompts = prompts("The city", "The statement is", "South Korea")

    def rounds(self, scope, model):
        (first,) = yield from ask(Extract(self.prompts, [LAST], [1]))

        def score(layer):
            return {}, int(layer.slices["all"].norm(dim=1).argmax())

        (self.row,) = yield from ask(ProbeLayer(1, {"all": first.vectors["last"]}, score))
        yield from ask(Extract([self.prompts[self.row]], [LAST], [1, 3]))
        return {}


def run_alone(study, model_folder, store):
    return run_together([study], model_folder, store)


def test_any_study_can_run_rounds(tmp_path, model_folder):
    study = DependentRounds()
    record = run_alone(study, model_folder, tmp_path)
    assert (record.counts.vectors_computed, record.counts.vectors_reused) == (4, 1)
    rows = farm.Store(tmp_path).sql("SELECT *, dot(vector, vector) AS size FROM activations")
    longest = rows.filter(layer=1).sort("size")["example_id"][-1]
    assert rows.filter(pl.col("layer") == 3)["example_id"].to_list() == [longest]
    assert longest == study.prompts[study.row].example_id


class OverlappingRound(Study):
    """Its probe task can end only once an edited pass of the same round has been stored."""

    name = "overlapping"

    def __init__(self, store):
        self.prompts = prompts("The city")
        self.store = store

    def rounds(self, scope, model):
        (clean,) = yield from ask(Extract(self.prompts, [LAST], [1]))
        store = self.store

        def score(_layer):
            for _ in range(600):
                if len(list(store.glob("activations/*/*.parquet"))) == 2:
                    return {}, True
                time.sleep(0.2)
            return {}, False

        edit = Edit("up", "add", (1,), np.ones(tiny.WIDTH, np.float32), strength=3)
        self.saw_the_edit, _ = yield [
            ProbeLayer(1, {"all": clean.vectors["last"]}, score),
            Extract(self.prompts, [LAST], [1], edits=[edit]),
        ]
        return {}


def test_the_intervention_actor_runs_while_the_pool_is_at_work(tmp_path, model_folder, capsys):
    study = OverlappingRound(tmp_path)
    assert run_alone(study, model_folder, tmp_path).counts.model_loads == 1
    assert study.saw_the_edit
    assert "Intervener: m takes over a loaded replica on 1 CPU" in capsys.readouterr().err
    vectors = farm.Store(tmp_path).sql(
        "SELECT e.vector AS edited, a.vector AS clean "
        "FROM edited_activations e JOIN activations a USING (prompt_id)"
    )
    assert np.subtract(*vectors.row(0)) == pytest.approx(np.full(tiny.WIDTH, 3), abs=1e-4)


class Endless(Study):
    name = "endless"

    def __init__(self):
        self.prompts = prompts("The city")

    def rounds(self, scope, model):
        main = threading.main_thread().ident
        threading.Timer(1, signal.pthread_kill, [main, signal.SIGINT]).start()
        while True:
            yield []


def test_ctrl_c_stops_a_run(tmp_path, model_folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt):
        run_alone(Endless(), model_folder, tmp_path)
    assert farm.Store(tmp_path).sql("SELECT status, error FROM runs").rows() == [
        ("failed", "KeyboardInterrupt")
    ]


class UnevenProbes(Study):
    """Its probe tasks note when they start. The one that reads the most rows is asked for last."""

    name = "uneven"

    def __init__(self):
        self.prompts = prompts(*(f"City {n}" for n in range(8)))

    def rounds(self, scope, model):
        (clean,) = yield from ask(Extract(self.prompts, [LAST], [1], is_last=True))

        def score(_layer):
            start = time.time()
            time.sleep(0.3)
            return {}, start

        rows = [clean.vectors["last"].take(range(n + 1)) for n in range(8)]
        self.starts = yield from ask(*(ProbeLayer(1, {"some": subset}, score) for subset in rows))
        return {}


def test_the_longest_probe_tasks_start_first(tmp_path, model_folder):
    study = UnevenProbes()
    run_alone(study, model_folder, tmp_path)
    assert max(study.starts[6:]) < min(study.starts[:2])


def test_a_run_tokenises_once_and_loads_while_it_does(tmp_path, model_folder, monkeypatch):
    """The tokenising ends only once the worker has been told to load."""
    encode, preload = Tokenizer._encode, RayWorker.preload
    texts, loading = [], threading.Event()

    def late(self, batch):
        assert loading.wait(120)
        texts.extend(prompt.text for prompt in batch)
        return encode(self, batch)

    monkeypatch.setattr(Tokenizer, "_encode", late)
    monkeypatch.setattr(RayWorker, "preload", lambda *given: loading.set() or preload(*given))
    study = {"methods": "mean-diff", "intervene": brief_edits(1)}
    sweep = write_sweep(tmp_path / "s.yaml", [model_folder], study, store="store")
    assert farm.run(sweep).record.counts.model_loads == 1
    assert len(texts) == 60 * 14
    monkeypatch.setattr(RayWorker, "preload", lambda *_: pytest.fail("All is stored."))
    assert farm.run(sweep).record.counts.model_loads == 0


def test_a_mistake_that_is_found_late_still_comes_before_any_compute(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "HEAD_START_SECONDS", 0)
    monkeypatch.setattr(RayWorker, "open", lambda *_: pytest.fail("A model was opened."))
    short = tiny.save(tmp_path / "short", tiny.network(max_position_embeddings=16))
    with pytest.raises(farm.FarmError, match="takes 16"):
        farm.run(write_sweep(tmp_path / "s.yaml", [short], store="store"))
    assert not (tmp_path / "store").exists()
    deadline = time.monotonic() + 30
    while any(actor["State"] != "DEAD" for actor in ray._private.state.actors().values()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_rays_own_processes_have_a_private_home_and_this_one_keeps_its_own():
    homes = {p.environ()["HOME"] for p in psutil.Process().children() if "ray" in p.exe()}
    assert [Path(home, "ray_bootstrap_config.yaml").read_text() for home in homes] == ["{}"]
    assert os.environ["HOME"] not in homes


def test_the_embedded_ray_listens_and_connects_on_loopback_only():
    assert ray.get(ray.remote(lambda: 1).remote()) == 1
    sockets = [
        connection
        for process in psutil.Process().children(recursive=True)
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        for connection in process.net_connections("inet")
    ]
    sockets += [
        socket for socket in psutil.Process().net_connections() if socket.status == "LISTEN"
    ]
    addresses = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert sum(socket.status == "LISTEN" for socket in sockets) >= 3
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
