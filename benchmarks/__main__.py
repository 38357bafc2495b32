"""Runs the benchmarks, and prints their tables in Markdown. Nothing else should run meanwhile."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import (
    buried,
    commands,
    extraction,
    fitting,
    long_text,
    main_job,
    many_rows,
    monitoring,
    simulated,
    sizes,
    start_up,
    sweeps,
    texts,
)
from benchmarks.timing import Options

PARTS: dict[str, Callable[[Options], None]] = {
    **{kind: partial(extraction.main, kind) for kind in texts.KINDS},
    "32k": long_text.main,
    "start": start_up.main,
    "sweep": main_job.on_a_gpu,
    "simulated": simulated.main,
    "fitting": fitting.main,
    "ray": sweeps.against_no_ray,
    "scaling": sweeps.ten_times,
    "rows": many_rows.main,
    "commands": commands.main,
    "buried": buried.main,
    "corpus": monitoring.speed,
    "corpus-rows": monitoring.many_rows,
    "store": sizes.bytes_per_value,
    "pool": sizes.pool_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="docs/performance.md lists what it holds"
    )
    parser.add_argument(
        "--model",
        dest="models",
        action="append",
        help="a Hub id, or 7b or 13b for random weights of that shape; default: by the device",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=3, help="to fit; a 7B model has 32")
    parser.add_argument("--rows", type=int, nargs="*", default=[10**5, 10**6], help="to probe")
    peers = list(extraction.PEERS)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    sweep = Path(__file__).with_name("two-models.yaml")
    parser.add_argument("--sweep", type=Path, default=sweep, help="to run with and without Ray")
    arguments = vars(parser.parse_args())
    parts = arguments.pop("parts") or PARTS
    for part in [PARTS[name] for name in parts]:
        part(Options(**arguments))


if __name__ == "__main__":
    main()
