"""Folders and pages that a user names for output."""

from pathlib import Path

from farm.errors import FarmError


def new_folder(given: str | Path) -> Path:
    """Resolves a folder that is absent or empty, so that writing to it can replace nothing."""
    folder = Path(given).expanduser().resolve()
    if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
        raise FarmError(f"{folder} exists, and is not an empty folder. Name a new one.")
    return folder


def page_path(given: str | Path) -> Path:
    """Resolves a page to write. Its name must be a web page's, so that it replaces no data."""
    path = Path(given).expanduser().resolve()
    if path.suffix.lower() not in (".html", ".htm"):
        raise FarmError(f"{path} is not named as a web page. Give a name that ends in .html.")
    return path
