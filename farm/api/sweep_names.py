"""Keeps two sweeps apart that are named after files of the same name."""

import json
from pathlib import PurePath

from farm.api.sweep import Sweep
from farm.store.runs import read_runs
from farm.store.storage import MARKER, Root, Storage
from farm.util.hashing import digest


def name_in_store(sweep: Sweep, root: Root) -> str:
    """Returns the sweep's name, or another if the store has that name for other files."""
    if not sweep.is_named_after_files or not Storage(root).exists(MARKER):
        return sweep.name
    own = _paths(sweep.model_dump_json())
    taken = {run.sweep: _paths(run.settings) for run in read_runs(Storage.open(root))}
    by_folder = f"{PurePath(own[0]).parent.name}-{sweep.name}"
    names = [sweep.name, by_folder, f"{by_folder}-{digest(own)[:6]}"]
    known = [name for name in names if taken.get(name) == own]
    return next(iter(known + [name for name in names if name not in taken]), names[-1])


def _paths(settings: str) -> list[str]:
    studies = json.loads(settings).get("studies", ())
    return [
        file["path"] for study in studies if study["kind"] == "classify" for file in study["files"]
    ]
