"""A mistake gets one line before any compute, and leaves the store as it was."""

import pytest

from farm.api import startup
from tests import tiny
from tests.helpers import command, snli_rows, write_jsonl, write_sweep

QUIRKY = {"kind": "quirky", "dataset": "addition", "samples": 200}


@pytest.fixture
def refusal(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "HEAD_START_SECONDS", 600)
    monkeypatch.setattr(startup, "connected", lambda *_: pytest.fail("Ray was reached"))

    def run(sweep, store=tmp_path / "store"):
        result = cli("run", sweep, "--store", store)
        assert not (tmp_path / "store").exists()
        assert not result.out
        assert "\n" not in result.status
        return result.status

    return run


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"sample": 100}, 'studies[0]: unknown key "sample". Did you mean "samples"?'),
        ({"kind": "truth"}, 'unknown kind "truth"'),
        ({"methods": ["lr", "svm"]}, "studies[0].methods[1]: Input should be 'lr', "),
        ({"methods": ["lr", "lr"]}, '"lr" is listed twice'),
        ({"methods": []}, "a list of one or more"),
        ({"dataset": "mnli"}, "not 'mnli'"),
        ({"samples": 0}, "greater than or equal to 1"),
        ({"samples": True}, "valid integer"),
        ({"samples": 6}, "too few samples"),
        ({"layers": [4]}, "layer 4 is asked for"),
        ({"intervene": "no"}, "intervene: this should be true, false or a mapping"),
        ({"intervene": {"strength": 2}}, 'Did you mean "strengths"?'),
        ({"intervene": {"strengths": -1}}, "intervene.strengths[0]: "),
        ({"intervene": {"source_layer": 9}}, "Fix `intervene`"),
        ({"layers": [1], "stability": {"layers": [2]}}, "layer 2, which is not probed"),
        ({"only": "a/b"}, 'is only for "a/b"'),
        (QUIRKY | {"samples": 9}, "too few samples"),
        (QUIRKY | {"path": "snli.jsonl"}, "addition is generated"),
        (QUIRKY | {"dataset": "nli", "max_operand": 9}, "is for the arithmetic sets"),
        (QUIRKY | {"dataset": "sentiment", "path": "snli.jsonl"}, "`positive_words` and"),
        (QUIRKY | {"finetune": {"form": "a/b"}}, 'Did you mean "from"?'),
        (QUIRKY | {"finetune": {"from": "a/b", "steps": 5}}, "`steps` does nothing beside"),
        (
            QUIRKY | {"max_operand": 99, "finetune": {"from": "./{dataset}"}},
            "addition has no config.json",
        ),
        (QUIRKY | {"finetune": {"method": "full", "rank": 2}}, "`rank` is for lora"),
        (QUIRKY | {"intervene": {"layers": 4}}, "layer 4 is asked for"),
        ({"path": "snli.jsonl"}, "`path` is for snli or entailment-bank"),
        ({"dataset": "snli", "path": "absent.jsonl"}, "absent.jsonl: there is no such file"),
        ({"dataset": "snli", "path": "snli.jsonl", "samples": 81}, "its data gives 80"),
        ({"dataset": "entailment-bank", "path": "absent"}, "absent: there is no such folder"),
    ],
)
def test_a_bad_study_is_refused(refusal, tmp_path, model_folder, study, message):
    write_jsonl(tmp_path / "snli.jsonl", snli_rows())
    assert message in refusal(write_sweep(tmp_path / "sweep.yaml", [model_folder], study))


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (["lab/absent"], 'Model "lab/absent" is not a folder'),
        (["not a name!"], 'Model "not a name!" is not a folder'),
        (["./absent"], "there is no folder"),
        (["."], "has no config.json"),
        ([{"name": "a/b", "dtype": "int8"}], "models[0].dtype"),
        (["a/b", "a/b"], 'two are called "a/b"'),
        ([], "a list of one or more"),
    ],
)
def test_a_bad_model_is_refused(refusal, tmp_path, monkeypatch, models, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert message in refusal(write_sweep(tmp_path / "sweep.yaml", models))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a sweep"),
        ("models: [a\nstudies: b", "line 2: not valid YAML"),
        ("models: [a]\nmodels: [b]", "duplicate key"),
        ("models: [a]", "studies: this key is required"),
    ],
)
def test_a_bad_sweep_file_is_refused(refusal, tmp_path, text, message):
    (tmp_path / "sweep.yaml").write_text(text)
    assert message in refusal(tmp_path / "sweep.yaml")


def test_two_studies_of_one_name_are_refused(refusal, tmp_path, model_folder):
    sweep = write_sweep(tmp_path / "sweep.yaml", [model_folder], {}, {"samples": 80})
    assert 'two are called "truth-judgment-geography"' in refusal(sweep)


def test_a_prompt_too_long_for_the_last_model_is_refused(refusal, tmp_path, model_folder):
    short = tiny.save(tmp_path / "short", tiny.network(max_position_embeddings=16))
    message = refusal(write_sweep(tmp_path / "sweep.yaml", [model_folder, short]))
    assert message.startswith("geography, ")
    assert "takes 16" in message


def test_a_store_that_would_vanish_with_its_job_is_refused(refusal, tmp_path, model_folder):
    scratch = tmp_path / "runtime_resources/working_dir_files/package/store"
    assert "would be deleted" in refusal(write_sweep(tmp_path / "s.yaml", [model_folder]), scratch)


def test_an_error_prints_one_line_and_nothing_else(tmp_path):
    result = command("farm", "run", "absent.yaml", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "absent.yaml: No such file or directory. Name a sweep file.\n"
