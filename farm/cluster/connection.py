"""Joins a Ray cluster, or starts a private one that stays on loopback."""

import logging
import os
import runpy
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray

# `ray.init` would import these as it goes, which is not safe while another thread imports.
import ray.dashboard.optional_deps
from ray._private import ray_constants, services

from farm.errors import FarmError, first_line

# Only plans and receipts pass through it, and the default is 30% of the machine's memory.
OBJECT_STORE_BYTES = 512 * 2**20
# Ray keeps the first token that a process loads, so later heads must share it.
_AUTH_TOKEN = secrets.token_hex(32)


@contextmanager
def connected(address: str | None = None) -> Iterator[None]:
    """Uses the Ray that this process is on, that `address` or a job names, or an embedded one."""
    address = address or os.environ.get("RAY_ADDRESS")
    if ray.is_initialized():
        yield
    elif address and address != "local":
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise FarmError(f"Cannot join Ray at {address} ({first_line(error)}).") from error
        try:
            yield
        finally:
            ray.shutdown()
    else:
        with embedded(num_gpus=None if _torch_can_use_gpus() else 0):
            yield


def quiet_environment(home: Path) -> dict[str, str]:
    """Returns variables under which a Ray head binds to loopback, and neither reports nor probes.

    `home` is a private folder that must outlive the head.
    """
    # Even with statistics off, a head asks the clouds' metadata services where it is, unless it
    # finds this file in its home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _AUTH_TOKEN),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }


@contextmanager
def preparing_quiet_head() -> Iterator[dict[str, str]]:
    """Sets this process up to start a quiet head, and yields the variables for the head alone."""
    with TemporaryDirectory(prefix="farm-") as home:
        quiet = quiet_environment(Path(home))
        head_env = {"HOME": quiet.pop("HOME")}
        # Ray read these two from the environment when it was imported.
        constants = patch.multiple(
            ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
        )
        with patch.dict(os.environ, quiet), constants:
            try:
                yield head_env
            finally:
                ray.shutdown()


@contextmanager
def embedded(*, runtime_env: Mapping[str, Any] | None = None, **options: Any) -> Iterator[None]:
    """Starts a private Ray for this process. `options` go to `ray.init`."""
    # Workers need the real home folder back, for the model cache and the Hub token.
    worker_home = {"env_vars": {"HOME": str(Path.home())}}
    with preparing_quiet_head() as head_env:
        with _passing_to_ray(head_env):
            ray.init(
                "local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env=worker_home | dict(runtime_env or {}),
                **options,
            )
        yield


@contextmanager
def _passing_to_ray(variables: Mapping[str, str]) -> Iterator[None]:
    """Gives Ray's processes those variables. Other threads here must go on seeing their own."""
    start = services.start_ray_process

    def start_with(*arguments: Any, **options: Any) -> Any:
        options["env_updates"] = {**(options.get("env_updates") or {}), **variables}
        return start(*arguments, **options)

    with patch.object(services, "start_ray_process", start_with):
        yield


def _torch_can_use_gpus() -> bool:
    """Tells whether torch has GPU support, with no import of it, which Ray would wait for."""
    spec = find_spec("torch")
    assert spec and spec.origin
    built = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return bool(built["cuda"] or built["hip"])
