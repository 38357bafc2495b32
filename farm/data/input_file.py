"""A user's file, on a disk or on S3."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from farm.data.suffixes import COMPRESSED, TABLES, format_suffix
from farm.errors import FarmError, first_line
from farm.util.filesystems import S3, filesystem_of

_CODECS = dict(zip(COMPRESSED, ("gzip", "zstd", "bz2", "lz4"), strict=True))
_WILDCARDS = {"**/": "(.*/)?", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class InputFile:
    location: Path | str
    """A path, or an s3:// address."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def suffix(self) -> str:
        return format_suffix(PurePosixPath(self.location))

    def open(self) -> pa.NativeFile:
        files, path = self._place()
        return files.open_input_file(path)

    def stream(self) -> pa.NativeFile:
        """Opens it to be read from start to end, and decompressed."""
        files, path = self._place()
        return files.open_input_stream(path, _CODECS.get(PurePosixPath(path).suffix))

    def stamp(self) -> tuple[int, int]:
        """Gives its size and when it was last changed. Raises if there is no such file."""
        try:
            files, path = self._place()
            info = files.get_file_info(path)
        except OSError as error:
            raise FarmError(f"{self} does not read ({first_line(error)}).") from error
        if not info.is_file:
            raise FarmError(
                f"{self}: there is no such file. In a sweep, paths start from its folder."
            )
        return info.size, info.mtime_ns

    def _place(self) -> tuple[fs.FileSystem, str]:
        if isinstance(self.location, Path):
            return fs.LocalFileSystem(), str(self.location.absolute())
        path = self.location.removeprefix(S3)
        return filesystem_of(S3 + path.partition("/")[0]).files, path


def s3_files(address: str) -> dict[str, InputFile]:
    """Finds an object, the tables directly under a prefix, or the matches of a glob."""
    if not re.fullmatch(rf"{S3}[\w.-]+(/.*)?", address):
        # It is not repeated, as it may hold a key.
        raise FarmError("Name a file as s3://BUCKET/PATH, with credentials in the AWS_* variables.")
    pattern = address.removeprefix(S3).rstrip("/")
    fixed, *rest = parts = re.split(r"(\*\*/|\*|\?)", pattern)
    try:
        files = filesystem_of(S3 + pattern.partition("/")[0]).files
        if not rest and files.get_file_info(pattern).is_file:
            return {address: InputFile(S3 + pattern)}
        folder = fixed.rpartition("/")[0] if rest else pattern
        found = files.get_file_info(fs.FileSelector(folder, True, recursive=bool(rest)))
    except OSError as error:
        remedy = "Check its bucket, credentials and endpoint."
        raise FarmError(f"Cannot list {address} ({first_line(error)}). {remedy}") from error
    wanted = re.compile("".join(_WILDCARDS.get(part) or re.escape(part) for part in parts))
    paths = [i.path for i in found if i.is_file and "/." not in i.path.removeprefix(folder)]
    # Beside a saved dataset's rows lies JSON that only describes them.
    is_saved = not rest and f"{folder}/state.json" in paths
    visible = (InputFile(S3 + p) for p in paths if not is_saved or p.endswith(".arrow"))
    matches = [
        file
        for file in visible
        if (wanted.fullmatch(str(file).removeprefix(S3)) if rest else file.suffix in TABLES)
    ]
    if not matches:
        raise FarmError(f"{address}: there is no such file, and no table lies under it.")
    return {str(file): file for file in sorted(matches, key=str)}
