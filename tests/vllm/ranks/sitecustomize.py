"""Runs first in each rank that a test's engine spawns, and plants any fault that it asks for."""

import os
import sys

if "--multiprocessing-fork" in sys.orig_argv:
    from farm.models.backends.vllm.install import interpret_triton_on_cpu

    interpret_triton_on_cpu()
    if os.environ.get("UNREDUCED_BLOCK"):
        from tests.vllm.faults import leave_unreduced

        leave_unreduced(int(os.environ["UNREDUCED_BLOCK"]))
