import pytest

import farm
from tests.helpers import write_sweep


@pytest.mark.slowest
def test_lr_finds_entailment_in_a_small_instruct_model(real_data, tmp_path):
    study = {"dataset": "snli", "path": real_data / "snli/dev.jsonl", "samples": 625}
    sweep = write_sweep(
        tmp_path / "snli.yaml", ["HuggingFaceTB/SmolLM2-135M-Instruct"], study | {"methods": "lr"}
    )
    best = farm.run(sweep, store=tmp_path / "store").store.sql(
        "SELECT max(accuracy) FROM coherence "
        "WHERE method = 'lr' AND trained_on = 'pos-prem' AND split = 'test'"
    )
    assert best.item() >= 0.85
