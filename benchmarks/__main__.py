"""Runs the benchmarks, and prints their tables in Markdown. Nothing else should run meanwhile."""

import argparse
from pathlib import Path

from benchmarks import extraction, fitting, sizes, sweeps
from benchmarks.timing import Options

PARTS = {
    "extraction": extraction.entailment_bank,
    "cities": extraction.cities,
    "fitting": fitting.main,
    "ray": sweeps.against_no_ray,
    "scaling": sweeps.ten_times,
    "store": sizes.bytes_per_value,
    "pool": sizes.pool_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, help="holds entailment_bank, arc and true_false")
    parser.add_argument(
        "--model",
        dest="models",
        action="append",
        help="a Hub id, or 7b or 13b for random weights of that shape; default: by the device",
    )
    parser.add_argument("--questions", type=int, help="of EntailmentBank; default: by the device")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=3, help="to fit; a 7B model has 32")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    sweep = Path(__file__).with_name("two-models.yaml")
    parser.add_argument("--sweep", type=Path, default=sweep, help="to run with and without Ray")
    given = vars(parser.parse_args())
    parts = given.pop("parts") or PARTS
    for part in [PARTS[name] for name in parts]:
        part(Options(**given))


if __name__ == "__main__":
    main()
