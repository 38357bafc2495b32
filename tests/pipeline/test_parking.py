"""Studies that wait on disk for their turn."""

import pytest

import farm
from farm.api.resolve import resolve_models
from farm.pipeline.parking import unparked
from tests.helpers import labelled_rows, write_csv, write_sweep


@pytest.fixture
def sweep(tmp_path, model_folder):
    quirky = {"kind": "quirky", "dataset": "addition", "max_operand": 30, "samples": 400}
    own = {"kind": "classify", "files": write_csv(tmp_path / "a.csv", labelled_rows("a"))}
    return farm.Sweep.load(write_sweep(tmp_path / "s.yaml", [model_folder], {}, quirky, own))


def test_a_study_has_its_data_only_while_someone_uses_it(sweep):
    for parked, whole in zip(resolve_models(sweep, parks=True), resolve_models(sweep), strict=True):
        study = parked.study
        assert not hasattr(study, "prompts")
        assert (study.name, study.notes) == (whole.study.name, whole.study.notes)
        with unparked(study):
            with unparked(study):
                pass
            assert list(study.prompts) == list(whole.study.prompts)
        assert not hasattr(study, "prompts")
        with unparked(study, changes=True):
            study.prompts = study.prompts[:2]
        with unparked(study):
            assert list(study.prompts) == list(whole.study.prompts[:2])


def test_a_mistake_in_the_last_studys_data_is_found_first(sweep, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine,1\nodd,maybe\nfine too,0\n")
    with pytest.raises(farm.FarmError, match="row 3"):
        resolve_models(sweep, parks=True)
