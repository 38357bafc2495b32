"""A cluster with no workers, which Ray's own autoscaler fills with fake nodes on this machine."""

import json

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

import farm
from farm.cluster.connection import quiet_environment
from farm.models.model import Schedule
from farm.requests import FineTune, Study, ask
from farm.settings import StudySettings
from tests.cluster.heads import running, start_head, wait_until
from tests.helpers import ROOT, command, free_port, prompt

GPUS, FINE_TUNES, SMALL = 8, 24, 2**27

# A tiny model trains in no time, so each worker's first fine-tune waits until eight have begun.
SITECUSTOMIZE = f"""
import os, sys, time

def wait_for_all(event, arguments):
    if event == "import" and arguments[0] == "farm.models.training":
        os.mkdir(f"{{os.environ['TRAINERS']}}/{{os.getpid()}}")
        deadline = time.time() + 400
        while len(os.listdir(os.environ["TRAINERS"])) < {GPUS} and time.time() < deadline:
            time.sleep(0.2)

sys.addaudithook(wait_for_all)
"""


class Settings(StudySettings):
    def build(self):
        return Tune(self.name)


class Tune(Study):
    fine_tunes = True

    def __init__(self, name):
        self.name, self.prompts = name, [prompt(f"{name} is z", answer="z")]

    def rounds(self, scope, model):
        schedule = Schedule("lora", 2, 1e-2, 1, 2, 4, "all-linear")
        yield from ask(FineTune(self.name, schedule, self.prompts, self.prompts, "answer"))
        return {}


def cluster_config(address):
    resources = {"GPU": GPUS // 2, "CPU": 1, "object_store_memory": SMALL}
    provider = {"type": "fake_multinode", "gcs_address": address, "head_node_id": FAKE_HEAD_NODE_ID}
    provider |= {"launch_multiple": True, "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    commands = ["initialization", "setup", "head_setup", "worker_setup"]
    commands += ["head_start_ray", "worker_start_ray"]
    return {
        "cluster_name": "fake",
        "max_workers": 2,
        "provider": provider,
        "auth": {},
        "idle_timeout_minutes": 10,
        "upscaling_speed": 1.0,
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in commands},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
    }


@pytest.mark.slowest
def test_fine_tunes_fill_every_gpu_of_a_cluster_that_starts_with_none(tmp_path, model_folder):
    port, trainers, log = free_port(), tmp_path / "trainers", tmp_path / "head.log"
    address, env = f"127.0.0.1:{port}", quiet_environment(tmp_path)
    config = tmp_path / "ray_bootstrap_config.yaml"  # Where `ray up` leaves it.
    config.write_text(json.dumps(cluster_config(address)))
    trainers.mkdir()
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    env |= {"PYTHONPATH": f"{tmp_path}:{ROOT}", "TRAINERS": str(trainers)}
    fake = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    fake |= dict.fromkeys(
        ["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID
    )
    options = {"port": port, "autoscaling-config": config, "include-dashboard": False}
    options |= {"num-cpus": 0, "num-gpus": 0, "object-store-memory": SMALL}
    options |= {"dashboard-agent-listen-port": free_port(), "ray-client-server-port": free_port()}
    studies = [{"kind": f"{__name__}:Settings", "name": f"s{n}"} for n in range(FINE_TUNES)]
    sweep = tmp_path / "sweep.yaml"
    sweep.write_text(json.dumps({"models": [str(model_folder)], "studies": studies}))

    with running(start_head(options), env | fake, log) as head:
        wait_until(head, log, "ray", "health-check", "--address", address, env=env)
        store = ["--store", tmp_path / "store"]
        result = command("farm", "run", sweep, *store, "--address", address, env=env)
    assert result.returncode == 0, result.stderr
    starts = [folder.stat().st_mtime for folder in trainers.iterdir()]
    first_result = min(path.stat().st_mtime for path in tmp_path.glob("store/finetunes/*/*"))
    assert sum(start < first_result for start in starts) == GPUS
    steps = farm.Store(tmp_path / "store").sql("SELECT steps_trained FROM runs").item()
    assert steps == 2 * FINE_TUNES
