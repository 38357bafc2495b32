"""Ray heads that a test starts as a user would, on loopback, and ends by their process ids."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.helpers import BIN, command


@contextmanager
def running(arguments, env, log, **options):
    """Runs a command in the background, and afterwards ends it and all that it has started."""
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | env
    env = {name: value for name, value in env.items() if value}
    with log.open("w") as file:
        process = psutil.Popen(arguments, env=env, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            processes = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(processes, timeout=5)[1]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


def start_head(options):
    return [BIN / "ray", "start", "--head", "--block", *(f"--{k}={v}" for k, v in options.items())]


def wait_until(process, log, *arguments, env):
    """Waits until a command succeeds, unless the process ends first."""
    while command(*arguments, env=env).returncode:
        assert process.poll() is None, log.read_text()
        time.sleep(1)
