"""Keeps a checked study's data on disk, except while it is in use."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from threading import Lock
from typing import IO, Any
from weakref import finalize

from farm.requests import Study

_KEPT = ("name", "notes", "helpers", "other_models", "fine_tunes", "_place")


class Parking:
    """A file with no name, which only this process writes and reads."""

    def __init__(self) -> None:
        self.file, self.lock = TemporaryFile(buffering=0), Lock()  # noqa: SIM115
        finalize(self, self.file.close)

    def buffered(self, mode: str) -> IO[Any]:
        return os.fdopen(self.file.fileno(), mode, closefd=False)

    def park(self, study: Study) -> None:
        """Leaves a study only its name, notes and helpers, until it is `unparked`.

        An outside study stays as it is, as its rounds may count on what others have changed.
        """
        if type(study).__module__.startswith("farm.studies."):
            # An outside fitter may not pickle, and the disk may be full.
            with suppress(pickle.PicklingError, AttributeError, TypeError, OSError):
                (place := _Place(self)).save(study)
                vars(study)["_place"] = place
                _empty(study)


class _Place:
    def __init__(self, parking: Parking) -> None:
        self.parking, self.offset, self.users = parking, 0, 0

    def save(self, study: Study) -> None:
        offset = self.parking.file.seek(0, os.SEEK_END)
        # Its own buffer, so that what a full disk refuses is not written again by the next reader.
        with self.parking.buffered("wb") as file:
            pickle.dump({k: v for k, v in vars(study).items() if k not in _KEPT}, file)
        self.offset = offset


@contextmanager
def unparked(study: Study, *, changes: bool = False) -> Iterator[None]:
    """Gives a study its data back. What is done to it meanwhile is lost, unless it `changes`."""
    if not (place := vars(study).get("_place")):
        yield
        return
    with place.parking.lock:
        if not place.users:
            place.parking.file.seek(place.offset)
            with place.parking.buffered("rb") as file:
                vars(study).update(pickle.load(file))
        place.users += 1
    try:
        yield
    finally:
        with place.parking.lock:
            place.users -= 1
            if changes:
                place.save(study)
            if not place.users:
                _empty(study)


def _empty(study: Study) -> None:
    for name in vars(study).keys() - _KEPT:
        del vars(study)[name]
