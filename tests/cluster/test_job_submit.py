"""Both forms of `ray job submit`, against a real head."""

import os
import re
import time

import pytest

import farm
from farm.cluster.connection import quiet_environment
from tests import tiny
from tests.cluster.heads import running, start_head, wait_until
from tests.helpers import BIN, ROOT, command, free_port, hub_snapshot, write_sweep


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """Starts a head in the project folder, with tiny models under the default sweep's names."""
    home = tmp_path_factory.mktemp("home")
    for name in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        tiny.save(hub_snapshot(home / "hub", name, "main", "a" * 40))
    dashboard = free_port()
    env = quiet_environment(home) | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "1",
        "FARM_STORE": str(home / "store"),
    }
    options = {
        "port": free_port(),
        "dashboard-port": dashboard,
        "dashboard-agent-listen-port": free_port(),
        "ray-client-server-port": free_port(),
        "num-cpus": 2,
        "num-gpus": 0,
        "object-store-memory": 2**28,
    }
    client, log = env | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}, home / "log"
    with running(start_head(options), env, log, cwd=ROOT) as process:
        wait_until(process, log, "ray", "job", "list", env=client)
        yield client


def submit(head, *arguments):
    result = command("ray", "job", "submit", *arguments, env=head, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slowest
def test_the_bare_job_runs_both_studies(head):
    assert "farm sql" in submit(head, "jobs/full_sweep.py")
    studies = farm.Store(head["FARM_STORE"]).sql("SELECT DISTINCT sweep, study FROM metrics")
    assert sorted(studies.rows()) == [
        ("laptop", "quirky-addition"),
        ("laptop", "truth-judgment-geography"),
    ]


@pytest.mark.slow
def test_the_job_runs_a_sweep_from_an_uploaded_working_directory(head, tmp_path, model_folder):
    sweep = write_sweep(tmp_path / "mine.yaml", [model_folder], {"methods": "lr"}, store="store")
    submit(head, "--working-dir", ".", "--", "python", "jobs/full_sweep.py", sweep)
    runs = farm.Store(tmp_path / "store").sql("SELECT sweep, status, probes_fitted FROM runs")
    assert runs.rows() == [("mine", "finished", 2 * tiny.DEPTH)]


@pytest.mark.slowest
def test_the_manuals_slurm_script_runs_as_written(tmp_path, model_folder):
    (script,) = re.findall(r"```bash\n(#!.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)
    script = script.replace("6379", str(free_port())).replace("/shared/farm", f"{tmp_path}/store")
    # Slurm would end Ray with the job. Here the script waits, so that its processes can be found.
    programs = {"job": f"{script}touch done; wait", "hostname": "#!/bin/sh\necho 127.0.0.1"}
    programs["srun"] = '#!/bin/sh\nshift 3; exec "$@"'
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / ".venv").symlink_to(BIN.parent)
    write_sweep(tmp_path / "SWEEP.yaml", [{"name": model_folder, "cpus": 1}], {"methods": "lr"})
    env = quiet_environment(tmp_path) | {"SLURM_CPUS_ON_NODE": "1", "RAY_AUTH_TOKEN": ""}
    env["PATH"], log = f"{tmp_path}{os.pathsep}{os.environ['PATH']}", tmp_path / "log"
    with running([tmp_path / "job"], env, log, cwd=tmp_path):
        for _ in range(300):
            if not (tmp_path / "done").exists():
                time.sleep(1)
    assert (tmp_path / "done").exists(), log.read_text()
    assert (tmp_path / ".ray/auth_token").exists()
    assert farm.Store(tmp_path / "store").sql("SELECT status FROM runs").item() == "finished"
