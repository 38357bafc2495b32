import os
import secrets
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.constants import HF_HOME

import farm
from farm.cli import main
from farm.cluster.connection import embedded
from tests import s3, tiny
from tests.helpers import (
    UNRULY_NAME,
    buried_rows,
    command,
    hub_snapshot,
    labelled_rows,
    snli_rows,
    write_csv,
    write_jsonl,
    write_sweep,
)
from tests.quirky.sources import nli_rows


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a costly fixture share a worker."""
    for item in items if config.pluginmanager.has_plugin("xdist") else ():
        group = "farmed" if "farmed" in item.fixturenames else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_user(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARM_STORE", str(tmp_path_factory.mktemp("default") / "store"))
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("RAY_ADDRESS", raising=False)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3.environment().items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def embedded_ray():
    with embedded(num_cpus=2, num_gpus=0):
        yield


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("s3")) as address:
        yield address


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    """Where a new store can be, on each medium."""
    if request.param == "folder":
        return tmp_path / "store"
    return f"{request.getfixturevalue('bucket')}/{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FARM_TEST_DATA", "/nonexistent"))
    if not folder.is_dir():
        pytest.skip("FARM_TEST_DATA does not name a folder with snli, entailment_bank and arc")
    return folder.resolve()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def cli(capsys):
    """Runs `farm` in this process. `status` is 0, or the line that it exits with."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit.value.code, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def farmed(tmp_path_factory):
    """A store made by `farm run`, with every collision that a view's key has to survive.

    One dataset is in two studies and in two sweeps, at two positions; a model has two revisions
    and two fine-tunes; a sweep has run twice; and the folder's name
    means something to SQL and to globs.
    """
    folder = tmp_path_factory.mktemp("farmed")
    store = folder / "it's a [store]*"
    models = {
        revision: tiny.save(
            hub_snapshot(folder / "hub", "lab/tiny", revision, str(seed) * 40),
            tiny.network(seed=seed),
        )
        for seed, revision in enumerate(["early", "late"])
    }
    write_jsonl(folder / "snli.jsonl", snli_rows(64))
    write_jsonl(folder / "nli.jsonl", nli_rows())
    quirky = {"kind": "quirky", "only": "lab/tiny@late", "samples": 400}
    files = [write_csv(folder / f"{n}.csv", labelled_rows(f"{UNRULY_NAME} {n}")) for n in "ab"]
    rows = enumerate(labelled_rows(f"{UNRULY_NAME} c", 400))
    files.append(write_csv(folder / "c.csv", [row | {"half": n // 200} for n, row in rows]))
    unruly = [row | {"label": 1 - row["label"]} for row in labelled_rows(UNRULY_NAME, 30)]
    classify = {
        "kind": "classify",
        "name": "own",
        "files": files,
        "test_files": write_csv(folder / "unruly.csv", unruly),
        "by": "half",
        "layers": [2, 3],
        "methods": ["lr", "mean-diff-pair"],
        "answer_template": "{text} is {answer}.",
    }
    brief = {"steps": 6, "lr": 1e-2, "batch": 8, "held_out": 8}
    first = write_sweep(
        folder / "first.yaml",
        [{"name": "lab/tiny", "revision": list(models), "cpus": 1, "replicas": 1}],
        {
            "name": "whole",
            "store_both_positions": True,
            "methods": ["lr", "mean-diff", "ccs", "ccr", "lm-head-rescaled"],
            "intervene": {"strengths": [0, 1], "samples": 12, "layers": [2], "source_layer": 3}
            | {"controls": 3},
            "stability": {"seeds": 4, "steps": [20, 1000], "layers": [2, 3]},
        },
        {"name": "at-answer", "position": "answer", "methods": "lr", "layers": [2]},
        quirky
        | {"dataset": "addition", "max_operand": 30, "random_directions": 20}
        | {"finetune": brief, "intervene": {"rows": 115, "layers": 2}},
        quirky
        | {"dataset": "nli", "path": "nli.jsonl", "templates": "mixture", "methods": "lda"}
        | {"finetune": brief | {"method": "full"}, "difficulty_models": models["early"]},
        classify,
        {"kind": "classify", "name": "monitor", "only": "lab/tiny@late", "layers": 2}
        | {"files": write_csv(folder / "buried.csv", buried_rows(600)), "cross_validate": False}
        | {"methods": ["rolling-mean", "attention"], "on_model": "lab/tiny@early"},
    )
    second = write_sweep(
        folder / "second.yaml",
        [{"name": "lab/tiny", "revision": "late"}],
        {"name": "whole", "samples": 80, "methods": "mean-diff", "layers": [1, 3]},
        {"dataset": "snli", "path": "snli.jsonl", "samples": None, "methods": "mean-diff"}
        | {"name": UNRULY_NAME, "intervene": {"strengths": 1, "controls": 2}, "layers": [2, 3]},
    )
    offline = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    outputs = []
    for sweep in (first, second, first):
        outputs.append(command("farm", "run", sweep, "--store", store, env=offline))
        assert outputs[-1].returncode == 0, outputs[-1].stderr
    opened = farm.Store(store)
    runs = opened.sql("FROM runs ORDER BY started").to_dicts()
    return SimpleNamespace(store=opened, path=store, runs=runs, outputs=outputs, models=models)
