"""Workers that die around their commits, and a run that resumes with more of them."""

import pytest

import farm
from farm.cluster.connection import embedded
from farm.pipeline import extraction
from tests.helpers import key_counts, tables, write_sweep


def fault_injector(pending_faults):
    """Returns a set-up hook for Ray's workers. Each file in the folder causes one fault, once."""

    def hook():
        import os
        from contextlib import contextmanager

        from farm.store.storage import Storage

        commit = Storage.commit

        def take_fault(name, moment):
            table = name.split("/")[0 if name.startswith("activations") else -2]
            try:
                (pending_faults / f"{moment}-{table}").unlink()
            except FileNotFoundError:
                return False
            return True

        @contextmanager
        def faulty(self, name):
            with commit(self, name) as file:
                yield file
                if take_fault(name, "die-before"):
                    os._exit(1)
                if len(self.parquet_files(name.rpartition("/")[0])) >= 2 and take_fault(
                    name, "fill-disk"
                ):
                    raise OSError("No space left on device")
            if take_fault(name, "die-after"):
                os._exit(1)

        Storage.commit = faulty

    return hook


@pytest.mark.slow
def test_deaths_and_a_resume_leave_each_key_once_and_the_same_numbers(
    tmp_path, model_folder, monkeypatch
):
    monkeypatch.setattr(extraction, "SHARD_NODES", 1500)
    pending_faults, store = tmp_path / "pending_faults", tmp_path / "store"
    pending_faults.mkdir()

    def run(store, replicas, *faults):
        for fault in faults:
            (pending_faults / fault).touch()
        model = {"name": model_folder, "cpus": 1, "replicas": replicas}
        sweep = write_sweep(tmp_path / "sweep.yaml", [model], {"methods": "lr"})
        return farm.run(sweep, store=store)

    with embedded(
        num_cpus=2, runtime_env={"worker_process_setup_hook": fault_injector(pending_faults)}
    ):
        uninterrupted = run(tmp_path / "uninterrupted", 1)
        with pytest.raises(farm.FarmError, match="No space left"):
            run(store, 1, "fill-disk-activations")
        assert farm.Store(store).sql("FROM activations").is_empty()
        deaths = [f"die-{m}-{t}" for m in ("before", "after") for t in ("activations", "scores")]
        resumed = run(store, 2, *deaths)

    assert not list(pending_faults.iterdir())
    assert 0 < resumed.record.counts.vectors_computed < uninterrupted.record.counts.vectors_computed
    keys = key_counts(store)
    assert set(keys.values()) == {1}
    assert len(keys) == uninterrupted.record.counts.vectors_computed
    assert tables(resumed.store) == tables(uninterrupted.store)
