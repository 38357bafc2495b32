"""Makes SIGTERM, which Slurm and Kubernetes send, stop a run as Ctrl-C does."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from ray._private import ray_constants, utils


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread can set a handler, or be interrupted by one.
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # As it starts, Ray would set two handlers of its own, one of which dumps the stack.
        with (
            patch.object(utils, "set_sigterm_handler"),
            patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        ):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
