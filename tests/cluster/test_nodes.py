"""Several nodes on one machine, which come and go."""

import json
import os
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import ray
from ray.cluster_utils import Cluster

import farm
from farm.cluster.connection import embedded, preparing_quiet_head
from farm.pipeline import extraction
from farm.store.storage import Storage
from tests.helpers import ROOT, brief_edits, key_counts, tables, write_sweep

pytestmark = pytest.mark.slowest

NODE = {"num_cpus": 1, "object_store_memory": 2**27}
IMPORT_FROM_HERE = """
import os, sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(name, *_):
        return PathFinder.find_spec(name, [os.path.dirname(__file__)]) if name == "farm" else None

sys.meta_path.insert(0, Finder)
"""
VIEWS = ("activations", "probes", "scores", "metrics", "coherence", "interventions")


@contextmanager
def cluster():
    fast_health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    head = NODE | {"include_dashboard": False, "_system_config": fast_health_checks}
    with preparing_quiet_head() as head_env, patch.dict(os.environ, head_env):
        nodes = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, model_folder):
    study = {"samples": 200, "methods": ["lr", "ccr"], "stability": False}
    study["intervene"] = brief_edits(1)
    path = tmp_path_factory.mktemp("nodes") / "sweep.yaml"
    with patch.object(extraction, "SHARD_NODES", 100):
        yield write_sweep(path, [{"name": model_folder, "cpus": 1}], study)


@pytest.fixture(scope="module")
def expected_tables(sweep):
    with embedded(num_cpus=1):
        return tables(farm.run(sweep, store=sweep.parent / "calm").store, VIEWS)


def test_losing_one_of_three_nodes_changes_no_table(expected_tables, sweep, root, capsys):
    storage, shards_at_loss = Storage(root), []

    def preempt(nodes, victim):
        stderr = ""
        while stderr.count("Extractor: ") < 3 or len(storage.walk("activations")) < 10:
            time.sleep(0.05)
            stderr += capsys.readouterr().err
        nodes.remove_node(victim, allow_graceful=False)
        shards_at_loss.append(len(storage.walk("activations")))

    with cluster() as nodes:
        *_, victim = (nodes.add_node(**NODE) for _ in range(2))
        threading.Thread(target=preempt, args=(nodes, victim), daemon=True).start()
        store = farm.run(sweep, store=root).store
    assert shards_at_loss[0] < store.sql("SELECT count(DISTINCT shard) FROM stored.reads").item()
    assert tables(store, VIEWS) == expected_tables
    assert set(key_counts(root).values()) == {1}


def test_the_model_pool_grows_onto_a_node_that_joins(sweep, tmp_path, capsys, monkeypatch):
    """The node joins once the model is placed, with room for one replica."""
    monkeypatch.setattr(extraction, "SHARD_NODES", 20)
    more = write_sweep(
        tmp_path / "s.yaml",
        json.loads(sweep.read_text())["models"],
        {"samples": 300, "methods": "lr"},
    )
    with cluster() as nodes:
        monkeypatch.setattr("farm.api.run.refuse_unreachable", lambda *_: nodes.add_node(**NODE))
        farm.run(more, store=tmp_path / "store")
    assert capsys.readouterr().err.count("Extractor: ") == 2


def test_a_node_that_cannot_reach_the_store_is_refused_before_any_compute(sweep, bucket):
    with cluster() as nodes:
        with patch.dict(os.environ, AWS_SECRET_ACCESS_KEY="another-dummy-key"):
            nodes.add_node(**NODE)
        with pytest.raises(farm.FarmError, match=r"^On .*credentials"):
            farm.run(sweep, store=f"{bucket}/unreachable")
    assert Storage(f"{bucket}/unreachable").walk() == []


@pytest.mark.parametrize("is_missing", [False, True], ids=["another version", "missing"])
@pytest.mark.parametrize("joins_late", [False, True], ids=["at the start", "later"])
def test_a_node_without_the_drivers_version_is_left_out_by_name(
    tmp_path, model_folder, capsys, monkeypatch, is_missing, joins_late
):
    package = shutil.copytree(ROOT / "farm", tmp_path / "other/farm")
    with (package / "__init__.py").open("a") as file:
        file.write("raise ModuleNotFoundError('farm')" if is_missing else "# A later release.")
    sweep = write_sweep(tmp_path / "s.yaml", [{"name": model_folder, "cpus": 1}], {"methods": "lr"})
    # Workers otherwise look for modules where the driver does, which on one machine is the same.
    (tmp_path / "other/sitecustomize.py").write_text(IMPORT_FROM_HERE)

    def add_node(*_):
        with patch.dict(os.environ, PYTHONPATH=str(package.parent)):
            nodes.add_node(**NODE | {"num_cpus": 2})
        nodes.wait_for_nodes()

    with cluster() as nodes:
        if joins_late:
            monkeypatch.setattr("farm.api.run.refuse_unreachable", add_node)
        else:
            add_node()
        record = farm.run(sweep, store=tmp_path / "store").record
    assert record.status == "finished"
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "left out" in line)
    assert line.startswith(f"Node {socket.gethostname()} (")
    assert ("it lacks that version" if is_missing else "it has 0.") in line
