"""Finds input files, on disk or on the Hub, and reads their text."""

import re
from pathlib import Path

from charset_normalizer import from_bytes
from huggingface_hub import hf_hub_download, snapshot_download

from farm.errors import FarmError, first_line
from farm.limits import DATA_BYTES

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Finnish and Portuguese score under 1; misread Cyrillic, Greek and Chinese score near 2 or more.
MOST_GARBLE = 1.2
HUB = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<files>.+))?/?")
# The Hub keeps a Parquet copy of every dataset here, as <config>/[partial-]<split>/<n>.parquet.
CONVERTED = "refs/convert/parquet"


def require(path: Path) -> Path:
    if not path.is_file():
        raise FarmError(f"{path}: there is no such file. In a sweep, paths start from its folder.")
    if path.stat().st_size > DATA_BYTES:
        raise FarmError(f"{path} is larger than {DATA_BYTES >> 30} GiB. Use a sample of it.")
    return path


def read_text(path: Path) -> tuple[str, str]:
    """The text, with every line ending as a line feed, and its encoding."""
    try:
        data = require(path).read_bytes()
    except OSError as error:
        raise FarmError(f"{path} does not read ({error.strerror}).") from error
    found = from_bytes(
        data, cp_isolation=ENCODINGS, threshold=MOST_GARBLE, preemptive_behaviour=False
    ).best()
    if found is None:
        raise FarmError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", str(found)), found.encoding


def data_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FarmError(f"{folder}: there is no such folder. Paths are relative to the sweep file.")
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in (".jsonl", ".parquet") and not path.name.startswith(".")
    ]
    if not files:
        raise FarmError(f"{folder} holds no .jsonl or .parquet file. Name the folder that does.")
    return files


def hub_file(dataset: str, name: str, *, setting: str) -> Path:
    """A file of a Hub dataset. `setting` is the sweep key that names a local copy in its place."""
    try:
        return Path(hf_hub_download(dataset, name, repo_type="dataset"))
    except Exception as error:  # The client lets its HTTP library's errors through.
        raise FarmError(
            f"The Hub did not supply {name} of the dataset {dataset}. "
            f"Check your connection, or set `{setting}` to a local copy."
        ) from error


def hub_files(address: str) -> dict[str, Path]:
    """The files that an hf:// address matches, by name; by default the train split's."""
    if not (parts := HUB.fullmatch(address)):
        raise FarmError(
            f"{address} is not of the form hf://datasets/OWNER/NAME[@REVISION][/FILES]."
        )
    pattern = parts["files"] or "*/*train/*.parquet"
    revision = parts["revision"] if parts["files"] else "~parquet"
    if parts["revision"] not in (None, revision):
        raise FarmError(f"{address} has a revision. Name its files too.")
    try:
        folder = snapshot_download(
            parts["name"],
            repo_type="dataset",
            revision=CONVERTED if revision == "~parquet" else revision,
            allow_patterns=pattern.replace("**/", "*"),
        )
    except Exception as error:
        raise FarmError(
            f"The Hub did not supply {address} ({first_line(error)}). Check the name and your "
            "connection; for a gated dataset, run `hf auth login`."
        ) from error
    found = {str(path.relative_to(folder)): path for path in sorted(Path(folder).glob(pattern))}
    if not found:
        raise FarmError(f"{address} has no file {pattern}. Name its files after the address.")
    configs = sorted({name.partition("/")[0] for name in found})
    if not parts["files"] and len(configs) > 1:
        raise FarmError(
            f"{address} has the configurations {', '.join(configs)}. "
            f"Name one, as in {address}@~parquet/{configs[0]}/train/*.parquet."
        )
    return found
