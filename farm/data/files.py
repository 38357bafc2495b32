"""Finds input files, on a disk, on S3 or on the Hub."""

import glob
import re
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from farm.data.input_file import InputFile, s3_files
from farm.data.suffixes import TABLES, format_suffix
from farm.errors import FarmError, first_line
from farm.util.filesystems import S3

HUB = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<files>.+))?/?")
# The Hub keeps a Parquet copy of every dataset here, as <config>/[partial-]<split>/<n>.parquet.
CONVERTED = "refs/convert/parquet"
# The commits of the studies' datasets, so that a change on the Hub changes no result.
PINNED = {
    "stanfordnlp/snli": "cdb5c3d5eed6ead6e5a341c8e56e669bb666725b",
    "allenai/ai2_arc": "210d026faf9955653af8916fad021475a3f00453",
    "ariesutiono/entailment-bank-v3": "2d1b8010d08c2e6ce17c4879447b9a3ce7531d5e",
}


def find_files(source: str) -> dict[str, InputFile]:
    """Finds the files that a path, a glob, or an s3:// or hf:// address stands for, by name."""
    if source.startswith(S3):
        return s3_files(source)
    if source.startswith("hf://"):
        return {f"{source} ({name})": InputFile(path) for name, path in hub_files(source).items()}
    return {name: InputFile(path) for name, path in local_files(source).items()}


def local_files(source: str) -> dict[str, Path]:
    """Finds a file, the tables of a folder, or the matches of a glob. Returns them by name."""
    path = Path(source)
    if path.is_dir():
        if (path / "dataset_dict.json").is_file():
            splits = ", ".join(sorted(child.name for child in path.iterdir() if child.is_dir()))
            raise FarmError(f"{source} holds the splits {splits}. Name the folder of one.")
        # Beside a saved dataset's rows lies JSON that only describes them.
        if (path / "state.json").is_file():
            files = sorted(path.glob("data-*.arrow"))
        else:
            files = [file for file in sorted(path.glob("[!.]*")) if format_suffix(file) in TABLES]
        if not files:
            suffixes = ", ".join(TABLES)
            raise FarmError(f"{source} holds no {suffixes} file. Name the folder that does.")
    elif path.exists() or not (files := sorted(map(Path, glob.glob(source, recursive=True)))):  # noqa: PTH207
        files = [path]
    return {str(file): file for file in files}


def data_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FarmError(f"{folder}: there is no such folder. Paths are relative to the sweep file.")
    visible = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    files = [path for path in visible if path.suffix.lower() in (".jsonl", ".parquet")]
    if not files:
        raise FarmError(f"{folder} holds no .jsonl or .parquet file. Name the folder that does.")
    return files


def hub_file(dataset: str, name: str, *, setting: str) -> Path:
    """Downloads a file of a Hub dataset. `setting` is the sweep key that names a local copy."""
    try:
        return Path(hf_hub_download(dataset, name, repo_type="dataset", revision=PINNED[dataset]))
    except Exception as error:  # The client lets its HTTP library's errors through.
        raise FarmError(
            f"The Hub did not supply {name} of the dataset {dataset}. "
            f"Check your connection, or set `{setting}` to a local copy."
        ) from error


def hub_files(address: str) -> dict[str, Path]:
    """Downloads the files that an hf:// address matches, by default the train split's."""
    if not (parts := HUB.fullmatch(address)):
        form = "hf://datasets/OWNER/NAME[@REVISION][/FILES]"
        raise FarmError(f"{address} is not of the form {form}.")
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
    files = {str(path.relative_to(folder)): path for path in sorted(Path(folder).glob(pattern))}
    if not files:
        raise FarmError(f"{address} has no file {pattern}. Name its files after the address.")
    configs = sorted({name.partition("/")[0] for name in files})
    if not parts["files"] and len(configs) > 1:
        raise FarmError(
            f"{address} has the configurations {', '.join(configs)}. "
            f"Name one, as in {address}@~parquet/{configs[0]}/train/*.parquet."
        )
    return files
