"""A run that is told to stop, and one whose report fails."""

import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

import farm
from farm.report import document
from tests.cluster.test_kills import survivors
from tests.helpers import BIN, write_sweep

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("whole_job", [False, True], ids=["the driver", "every process"])
def test_sigterm_stops_a_run_as_ctrl_c_does(tmp_path, model_folder, whole_job):
    sweep = write_sweep(tmp_path / "s.yaml", [model_folder], store="store")
    with (tmp_path / "errors").open("w") as errors:
        process = psutil.Popen(
            [BIN / "farm", "run", sweep], stdout=subprocess.DEVNULL, stderr=errors
        )
    while not list(tmp_path.glob("store/runs/*/claims/[!.]*")):
        assert process.poll() is None
        time.sleep(0.05)
    processes = process.children(recursive=True)
    for victim in [process, *processes] if whole_job else [process]:
        with suppress(psutil.NoSuchProcess):
            victim.terminate()
    assert process.wait(60) == 130
    assert survivors(processes) == []
    printed = (tmp_path / "errors").read_text()
    assert [sign for sign in ("SIGTERM received", "PC: @", "Traceback") if sign in printed] == []
    assert farm.Store(tmp_path / "store").sql("SELECT status, error FROM runs").rows() == [
        ("failed", "KeyboardInterrupt")
    ]


def test_a_run_stands_when_its_report_cannot_be_drawn(tmp_path, model_folder, monkeypatch, cli):
    monkeypatch.setattr(document, "lay_out", lambda *_: 1 / 0)
    handler, study = signal.getsignal(signal.SIGTERM), {"methods": "mean-diff", "layers": [1]}
    ran = cli("run", write_sweep(tmp_path / "s.yaml", [model_folder], study, store="store"))
    assert ran.status == 0
    assert "has finished and its results are stored" in ran.err
    assert "The report cannot be drawn (division by zero)" in ran.err
    assert "Report: none" in ran.out
    assert len(farm.Store(tmp_path / "store").sql("FROM metrics")) > 0
    assert signal.getsignal(signal.SIGTERM) == handler
    again = cli("report", "--store", tmp_path / "store", "--out", tmp_path / "report.html")
    assert again.status.startswith("The report cannot be drawn")
