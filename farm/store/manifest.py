"""The list of files that a run's record keeps, so that a missing or damaged one is noticed."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from farm.errors import FarmError
from farm.store.checksums import Seal
from farm.store.storage import Storage

READS = ("reads", "edited_reads")


class LostError(FarmError):
    """A file that a result rests on is missing or damaged."""


@dataclass(frozen=True)
class Expected:
    folder: Storage
    name: str
    remedy: str
    checksum: int | None = None
    """Of its seal, where a run has listed it."""
    is_stray: bool = False
    """Whether it lies among the tables of a run that does not list it."""

    @property
    def error(self) -> LostError:
        path = f"{self.folder.root}/{self.name}"
        if self.is_stray:
            return LostError(f"{path} is not among the files that its run lists. {self.remedy}")
        return LostError(f"{path} is missing or damaged. {self.remedy}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a failure that is the file's fault, and not the network's, into `error`."""
        try:
            yield
        except FarmError as error:
            if isinstance(error, LostError) or not self.folder.is_lost(self.name):
                raise
            raise self.error from error

    def seal(self) -> Seal | None:
        """Raises `error` unless this is the file that was listed."""
        with self.reading(), self.folder.stream(self.name) as file:
            seal = Seal.of(file)
        if self.is_stray or self.checksum not in (None, seal and seal.checksum):
            raise self.error
        return seal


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
