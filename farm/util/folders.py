"""Folders that a user names for output."""

from pathlib import Path

from farm.errors import FarmError


def new_folder(given: str | Path) -> Path:
    """Resolves a folder that is absent or empty, so that writing to it can replace nothing."""
    folder = Path(given).expanduser().resolve()
    if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
        raise FarmError(f"{folder} exists, and is not an empty folder. Name a new one.")
    return folder
