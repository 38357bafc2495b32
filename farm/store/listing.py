"""The list of its tables' files that a run's record keeps, so that a missing one is noticed."""

import json
from concurrent.futures import ThreadPoolExecutor

from farm.store.expected import Expected
from farm.store.storage import Storage

READS = ("reads", "edited_reads")


def table_of(name: str) -> str:
    return name.split("/")[2]


def present_parts(folder: Storage, run: str) -> list[str]:
    names = (entry.name for entry in folder.walk(f"runs/{run}") if not entry.is_hidden)
    return [name for name in names if name.endswith(".parquet") and table_of(name) != "runs"]


def list_parts(folder: Storage, run: str, remedy: str) -> str:
    """JSON that gives each file's checksum, by its name."""

    def checksum(name: str) -> int:
        part = Expected(folder, name, remedy)
        if not (seal := part.seal()):
            raise part.error
        return seal.checksum

    names = present_parts(folder, run)
    with ThreadPoolExecutor(folder.readers) as threads:
        return json.dumps(dict(zip(names, threads.map(checksum, names), strict=True)))


def expected_parts(folder: Storage, run: str, listing: str | None, remedy: str) -> list[Expected]:
    """Those that are listed, and any others. A run with no list is taken as it is found."""
    present = present_parts(folder, run)
    listed = dict.fromkeys(present) if listing is None else json.loads(listing)
    # Asked after the files are found, as pruning marks a run before it deletes any.
    dropped = READS if folder.exists(pruned_mark(run)) else ()
    stray = "Delete it if it was added, or else run its sweep again."
    return [
        Expected(folder, name, remedy, listed[name])
        if name in listed
        else Expected(folder, name, stray, is_stray=True)
        for name in sorted({*listed, *present})
        if table_of(name) not in dropped
    ]


def pruned_mark(run: str) -> str:
    """A file that takes all of a run's reads off its list in one step."""
    return f"runs/{run}/pruned"
