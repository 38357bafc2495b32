"""The time to a run's first batch, against a script that only imports transformers and loads."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Options, Times, heading, row
from farm.api.sweep import Sweep

PLAIN = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1])
AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32", device_map="auto")
print("It is loaded", file=sys.stderr)
"""
# In the background of a shell, a process would ignore Ctrl-C.
FARM = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
from farm.cli import main
main()
"""


def main(options: Options) -> None:
    name, plain, ours = Sweep.given(None).models[0].name, [], []
    for _ in range(options.repeats):
        plain.append(_seconds_until_loaded([PLAIN, name]))
        with TemporaryDirectory() as scratch:
            ours.append(_seconds_until_loaded([FARM, "run", "--store", Path(scratch, "store")]))
    heading("From a new process to the demo's first batch", "Way", "Seconds", "Ratio")
    row("a plain script, to the loaded model", Times(plain), 1)
    row("`farm run`", Times(ours), Times(ours).median / Times(plain).median)


def _seconds_until_loaded(arguments: Sequence[str | Path]) -> float:
    """Times a process until it says that it is loaded, as a replica does on its first shard."""
    start = time.perf_counter()
    command = [sys.executable, "-c", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        next(line for line in process.stderr if "is loaded" in line)
        seconds = time.perf_counter() - start
        process.send_signal(signal.SIGINT)
        process.communicate()
    return seconds
