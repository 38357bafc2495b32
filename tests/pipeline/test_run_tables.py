"""The tables that say what a run read."""

from dataclasses import asdict, replace

import pytest
import torch

import farm
from farm.data.positions import parse_position
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.network import load_network
from farm.models.tokens import Tokenizer
from farm.pipeline.extraction import ExtractionPlan, commit_shard
from farm.pipeline.run_tables import Reads
from farm.requests import Extract, Scope
from farm.store.index import Index
from farm.store.runs import Counts, Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from tests.helpers import prompts


@pytest.mark.parametrize("order", [1, -1])
def test_two_positions_of_one_name_are_both_listed(tmp_path, model_folder, order):
    model = Model("m", find_checkpoint(str(model_folder)), "float32")
    backend = TransformersBackend(load_network(model, torch.device("cpu")))
    storage, mean, rows = Storage.create(tmp_path), parse_position("mean"), prompts("City 1 is big")
    requests = [Extract(rows, [mean], [1, 2]), Extract(rows, [replace(mean, pool="first")], [0])]
    run, done = Run.start(storage, "s", "{}"), []
    for request in requests[::order]:
        plan = ExtractionPlan(request, model, Tokenizer(model.checkpoint))
        for task in plan.tasks(Index(storage, model.key), {}):
            commit_shard(storage, model.key, task.layers, backend.run(task.passes, task.layers))
        done.append((request, plan.result({})))
    scope = Scope("s", run.run, "study")
    tables = Reads(scope, model, done).tables(Index(storage, model.key))
    PartWriter(storage, asdict(scope) | {"model": "m"}, "0").write(tables)
    run.end(storage, Counts())
    listed = farm.Store(tmp_path).sql("SELECT position, layer FROM activations ORDER BY layer")
    assert listed.rows() == [("mean", 0), ("mean", 1), ("mean", 2)]
