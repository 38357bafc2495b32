"""Local disks and S3 buckets, and how a file is committed to each: whole or not at all."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Protocol

import pyarrow as pa
from pyarrow import fs

S3 = "s3://"

Finish = Callable[[Path], None]
"""Changes a whole draft, on this node's disk, before it is committed."""


class FileSystem(Protocol):
    files: fs.FileSystem
    base: str
    """The store's path in `files`."""

    def commit(self, path: str, finish: Finish | None) -> AbstractContextManager[pa.NativeFile]: ...


@cache
def filesystem_of(root: Path | str) -> FileSystem:
    return Disk(root) if isinstance(root, Path) else Bucket(root)


class Disk:
    def __init__(self, root: Path) -> None:
        self.files, self.base = fs.LocalFileSystem(), str(root)

    @contextmanager
    def commit(self, path: str, finish: Finish | None) -> Iterator[pa.NativeFile]:
        draft = Path(path).with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with pa.OSFile(str(draft), "wb") as file:
                yield file
                file.flush()
                if finish:
                    finish(draft)
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


class Bucket:
    def __init__(self, root: str) -> None:
        self.base = root.removeprefix(S3)
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        self.files = fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region if endpoint else fs.resolve_s3_region(self.base.partition("/")[0]),
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=5),
            request_timeout=60,
            connect_timeout=10,
            allow_delayed_open=True,
        )

    @contextmanager
    def commit(self, path: str, finish: Finish | None) -> Iterator[pa.NativeFile]:
        # An upload cannot be called off: closing it publishes it. So it starts from a whole file.
        with NamedTemporaryFile(prefix="farm-") as draft:
            with pa.OSFile(draft.name, "wb") as file:
                yield file
            if finish:
                finish(Path(draft.name))
            open_upload = self.files.open_output_stream
            with pa.memory_map(draft.name) as whole, open_upload(path, compression=None) as upload:
                upload.write(whole.read_buffer())
