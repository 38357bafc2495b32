import pytest

import farm


@pytest.mark.slowest
def test_a_real_model_knows_which_cities_statements_are_true(real_data, tmp_path):
    files = real_data / "true_false"
    outcome = farm.probe(files / "cities.csv", "HuggingFaceTB/SmolLM2-135M", store=tmp_path)
    (row,) = outcome.store.sql("FROM results WHERE method = 'lr'").to_dicts()
    assert row["auroc"] > 0.95
    assert row["auroc_high"] - row["auroc_low"] < 0.07
    assert row["unbeaten"] == []
