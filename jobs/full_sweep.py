#!/usr/bin/env python3
"""Runs a sweep as a Ray job. It takes the arguments of `farm run`.

ray job submit jobs/full_sweep.py
ray job submit --working-dir . -- python jobs/full_sweep.py SWEEP.yaml
"""

import sys

from farm.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
