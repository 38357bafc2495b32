"""Workers that die around their commits, and a run that resumes with more of them."""

from collections import Counter

import pyarrow.parquet as pq
import pytest

import farm
from farm.cluster.connection import embedded
from farm.stages import extraction
from tests.helpers import write_sweep


def saboteur(orders):
    """A set-up hook for Ray's workers. Each file in `orders` is one fault, and is used up by it."""

    def hook():
        import os
        from contextlib import contextmanager

        from farm.store.folder import Folder

        commit = Folder.commit

        def ordered(name, moment):
            table = name.split("/")[0 if name.startswith("activations") else -2]
            try:
                (orders / f"{moment}-{table}").unlink()
            except FileNotFoundError:
                return False
            return True

        @contextmanager
        def faulty(self, name):
            with commit(self, name) as file:
                yield file
                if ordered(name, "die-before"):
                    os._exit(1)
                if len(self.files(name.rpartition("/")[0])) >= 2 and ordered(name, "fill-disk"):
                    raise OSError("No space left on device")
            if ordered(name, "die-after"):
                os._exit(1)

        Folder.commit = faulty

    return hook


def test_deaths_and_a_resume_leave_each_key_once_and_the_same_numbers(
    tmp_path, model_folder, monkeypatch
):
    monkeypatch.setattr(extraction, "SHARD_NODES", 1500)
    orders, store = tmp_path / "orders", tmp_path / "store"
    orders.mkdir()

    def run(store, replicas, *faults):
        for fault in faults:
            (orders / fault).touch()
        model = {"name": model_folder, "cpus": 1, "replicas": replicas}
        sweep = write_sweep(tmp_path / "sweep.yaml", [model], {"methods": "lr"})
        return farm.run(sweep, store=store)

    with embedded(num_cpus=2, runtime_env={"worker_process_setup_hook": saboteur(orders)}):
        calm = run(tmp_path / "calm", 1)
        with pytest.raises(farm.FarmError, match="No space left"):
            run(store, 1, "fill-disk-activations")
        assert farm.Store(store).sql("FROM activations").is_empty()
        deaths = [f"die-{m}-{t}" for m in ("before", "after") for t in ("activations", "scores")]
        resumed = run(store, 2, *deaths)

    assert not list(orders.iterdir())
    assert 0 < resumed.record.counts.vectors_computed < calm.record.counts.vectors_computed
    shards = [pq.read_table(path) for path in store.glob("activations/*/[!.]*")]
    keys = Counter((row["key"], row["layer"]) for shard in shards for row in shard.to_pylist())
    assert set(keys.values()) == {1}
    assert len(keys) == calm.record.counts.vectors_computed
    for view in ("activations", "probes", "scores", "metrics"):
        query = f"SELECT COLUMNS(lambda c: c NOT IN ('run', 'probe_id', 'prompt_id')) FROM {view}"
        one, other = (each.store.sql(f"{query} ORDER BY ALL") for each in (calm, resumed))
        assert one.equals(other), view
