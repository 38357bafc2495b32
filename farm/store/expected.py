"""A file that a result rests on, and the error to raise if it is not as it was written."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from farm.errors import FarmError
from farm.store.seals import Seal
from farm.store.storage import Storage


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
