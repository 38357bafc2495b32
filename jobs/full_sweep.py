#!/usr/bin/env python3
"""Runs a sweep as a Ray job; by default both studies at laptop size. It takes `farm run`'s flags.

ray job submit jobs/full_sweep.py
ray job submit --working-dir . -- python jobs/full_sweep.py SWEEP.yaml
"""

import sys
from pathlib import Path

from farm.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]], default_sweep=Path(__file__).with_name("laptop.yaml"))
