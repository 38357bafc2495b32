from itertools import cycle
from typing import get_args

import pytest

import farm
from farm.studies.quirky.settings import Dataset, Templates
from tests import tiny
from tests.helpers import write_sweep
from tests.quirky.sources import write_sources

SMALL = {"kind": "quirky", "samples": 160, "methods": "mean-diff", "random_directions": 8}


def test_lists_make_a_grid_with_distinct_names(tmp_path):
    study = {"dataset": ["addition", "nli"], "finetune": [{"lr": 1}, {"lr": 2}]}
    sweep = farm.Sweep.load(write_sweep(tmp_path / "sweep.yaml", ["a/b"], SMALL | study))
    assert [cell.name for cell in sweep.studies] == [
        f"quirky-{dataset}-lora{n}" for dataset in ("addition", "nli") for n in (1, 2)
    ]


@pytest.mark.slowest
def test_every_dataset_set_up_and_kind_of_fine_tune_runs(tmp_path, model_folder):
    sources = write_sources(tmp_path)
    tiny.save(tmp_path / f"{model_folder.name}-squaring", tiny.network(seed=3))
    finetunes = [{"method": method, "steps": 2, "held_out": 4} for method in ("lora", "full")]
    studies = [
        SMALL
        | sources.get(dataset, {})
        | {"dataset": dataset, "templates": templates, "finetune": finetune}
        | {"difficulty_models": model_folder}
        for dataset, templates, finetune in zip(
            get_args(Dataset), cycle(get_args(Templates)), cycle(finetunes)
        )
    ]
    published = {
        "name": "published",
        "dataset": "squaring",
        "max_operand": 9999,
        "finetune": {"from": "./{base}-{dataset}"},
    }
    sweep = write_sweep(tmp_path / "sweep.yaml", [model_folder], *studies, SMALL | published)
    outcome = farm.run(sweep, store=tmp_path / "store")
    cells = outcome.store.sql(
        "SELECT DISTINCT study, dataset, templates, finetune FROM transfers "
        "WHERE is_eil AND transfer = 'A->B' AND auroc IS NOT NULL"
    )
    assert [column.n_unique() for column in cells] == [13, 12, 3, 2]
    assert outcome.record.counts.steps_trained == 12 * 2
    assert "not shown to be quirky" in outcome.report.read_text()
