"""Limits, secrets, and users' text on its way out."""

import csv
import io
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import GatedRepoError

import farm
from farm.errors import first_line
from farm.models import checkpoints
from tests.helpers import write_sweep

BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "too many values"),
        ("models: &a [*a]", "nested more than 32"),
        ("models: " + "[" * 5000, "not valid YAML"),
        ("#" * 2**21, "is over 1 MiB"),
        ("models: !!python/name:os.getcwd", "not valid YAML"),
        ("models: [a]\nstudies: [{kind: 'os:getcwd'}]", "is not a subclass"),
        ("models: [a]\nstudies: [{kind: 'absent:Study'}]", "does not import"),
    ],
    ids=lambda value: value[:20],
)
def test_a_sweep_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(farm.FarmError, match=message):
        farm.Sweep.load(tmp_path / "s.yaml")


def test_a_grid_past_the_limit_is_refused(tmp_path):
    models = [{"name": "a/b", "revision": list(range(5001))}]
    with pytest.raises(farm.FarmError, match="over 10,000"):
        farm.Sweep.load(
            write_sweep(tmp_path / "s.yaml", models, {"dataset": ["snli", "geography"]})
        )


def test_a_gated_model_says_what_to_do(monkeypatch, cli):
    refusal = GatedRepoError("401", response=Mock(headers={}))
    monkeypatch.setattr(checkpoints, "hf_hub_download", Mock(side_effect=refusal))
    assert (
        "Accept its terms at https://huggingface.co/lab/gated" in cli("check", "lab/gated").status
    )


@pytest.mark.parametrize(
    "message",
    [
        "Illegal header value b'Bearer hunter2hunter2'",
        "no access for hf_hunter2hunter2hunter2x",
        "404 for https://host/file?X-Amz-Signature=hunter2",
        "cannot reach https://me:hunter2@proxy/",
        "bad key hunter2-from-the-environment",
    ],
)
def test_a_librarys_error_loses_its_secrets(message, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-from-the-environment")
    assert "hunter2" not in first_line(OSError(message))
    assert first_line(OSError(message)).startswith(message[:7])


def test_text_stays_text_in_a_spreadsheet_and_a_terminal(farmed, cli):
    query = "SELECT '=1+1' AS \"@a\", -1 AS b, ' -2' AS c, 'x=y' || chr(27) AS d"

    def printed(output):
        return cli("sql", query, "--store", farmed.path, "--format", output).out

    assert list(csv.reader(io.StringIO(printed("spreadsheet")))) == [
        ["\ufeff'@a", "b", "c", "d"],
        ["'=1+1", "-1", "' -2", "x=y\x1b"],
    ]
    assert printed("csv").splitlines()[1] == "=1+1,-1, -2,x=y\x1b"
    assert "\x1b" not in printed("table") + printed("json")
