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
class RequiredFile:
    """A file that a result rests on, and the error to raise if it is not as it was written."""

    storage: Storage
    name: str
    remedy: str
    checksum: int | None = None
    """The checksum of its seal, if a run has listed it."""
    is_unlisted: bool = False
    """Whether it lies among the tables of a run that does not list it."""

    @property
    def error(self) -> LostError:
        path = f"{self.storage.root}/{self.name}"
        if self.is_unlisted:
            return LostError(f"{path} is not among the files that its run lists. {self.remedy}")
        return LostError(f"{path} is missing or damaged. {self.remedy}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a failure that is the file's fault, and not the network's, into `error`."""
        try:
            yield
        except FarmError as error:
            if isinstance(error, LostError) or not self.storage.is_lost(self.name):
                raise
            raise self.error from error

    def seal(self) -> Seal | None:
        """Returns the file's seal, if any. Raises `error` unless it is the file that was listed."""
        with self.reading(), self.storage.stream(self.name) as file:
            seal = Seal.of(file)
        if self.is_unlisted or self.checksum not in (None, seal and seal.checksum):
            raise self.error
        return seal


def table_of(name: str) -> str:
    return name.split("/")[2]


def present_parts(storage: Storage, run: str) -> list[str]:
    names = (entry.name for entry in storage.walk(f"runs/{run}") if not entry.is_hidden)
    return [name for name in names if name.endswith(".parquet") and table_of(name) != "runs"]


def manifest_of(storage: Storage, run: str, remedy: str) -> str:
    """Returns JSON that maps the name of each of a run's files to its checksum."""

    def checksum(name: str) -> int:
        part = RequiredFile(storage, name, remedy)
        if not (seal := part.seal()):
            raise part.error
        return seal.checksum

    names = present_parts(storage, run)
    with ThreadPoolExecutor(storage.read_threads) as threads:
        return json.dumps(dict(zip(names, threads.map(checksum, names), strict=True)))


def required_parts(
    storage: Storage, run: str, manifest: str | None, remedy: str
) -> list[RequiredFile]:
    """Returns the listed files and any others present. With no manifest, those present count."""
    present = present_parts(storage, run)
    listed = dict.fromkeys(present) if manifest is None else json.loads(manifest)
    # Asked after the files are found, as pruning marks a run before it deletes any.
    dropped = READS if storage.exists(pruned_mark(run)) else ()
    unlisted_remedy = "Delete it if it was added, or else run its sweep again."
    return [
        RequiredFile(storage, name, remedy, listed[name])
        if name in listed
        else RequiredFile(storage, name, unlisted_remedy, is_unlisted=True)
        for name in sorted({*listed, *present})
        if table_of(name) not in dropped
    ]


def pruned_mark(run: str) -> str:
    """Names the file that takes all of a run's reads off its manifest in one step."""
    return f"runs/{run}/pruned"
