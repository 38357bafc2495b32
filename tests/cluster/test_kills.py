"""`farm run` as a process, killed at seeded random moments."""

import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import farm
from tests.helpers import brief_edits, key_counts, tables, write_sweep

pytestmark = pytest.mark.slowest

SMALL_SHARDS = (
    "from farm.pipeline import extraction; extraction.SHARD_NODES = 400; "
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "from farm.cli import main; main()"
)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, model_folder):
    study = {"samples": 120, "methods": ["lr", "ccs"], "intervene": brief_edits(1)}
    path = tmp_path_factory.mktemp("kills") / "sweep.yaml"
    return write_sweep(path, [{"name": model_folder, "cpus": 1}], study | {"stability": False})


def start(sweep, store):
    arguments = [sys.executable, "-c", SMALL_SHARDS, "run", sweep, "--store", store]
    return psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def files(store):
    return set(store.rglob("*.parquet"))


def wait_for_files(process, store, count):
    before = files(store)
    while len(files(store) - before) < count:
        assert process.poll() is None
        time.sleep(0.005)


def survivors(processes):
    deadline = time.monotonic() + 30
    while True:
        left = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                left += [process.cmdline()] * (process.status() != psutil.STATUS_ZOMBIE)
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.2)


@pytest.fixture(scope="module")
def uninterrupted(sweep):
    store = sweep.parent / "calm"
    assert start(sweep, store).wait() == 0
    return tables(farm.Store(store)), key_counts(store)


@pytest.mark.parametrize("seed", range(4))
def test_five_kills_each_followed_by_a_rerun(uninterrupted, sweep, tmp_path, seed):
    """Each kill takes the driver alone, or every process at once."""
    generator, store = random.Random(seed), tmp_path / "store"
    for _ in range(5):
        process = start(sweep, store)
        # Past the shards, a run still has over 20 files of probes and tables to write.
        missing = len(list(sweep.parent.glob("calm/a*/*/*"))) - len(list(store.glob("a*/*/*")))
        wait_for_files(process, store, generator.randint(1, max(missing // 2, 20)))
        time.sleep(generator.random() / 50)
        processes = [process, *process.children(recursive=True)]
        for victim in processes if generator.random() < 0.5 else [process]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        assert process.wait() == -signal.SIGKILL
        # Ray's two agents take their time to notice that their node has gone.
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                if "Agent" in "".join(process.cmdline()[:1]):
                    process.kill()
        assert survivors(processes) == []
        assert farm.Store(store).sql("FROM metrics").is_empty()
    assert start(sweep, store).wait() == 0
    assert (tables(farm.Store(store)), key_counts(store)) == uninterrupted
    assert set(uninterrupted[1].values()) == {1}
    assert farm.Store(store).verify().is_empty()


def test_ctrl_c_leaves_no_process(sweep, tmp_path):
    process = start(sweep, tmp_path)
    wait_for_files(process, tmp_path, 5)
    processes = process.children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert survivors(processes) == []
