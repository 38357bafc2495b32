"""Seals: checksums of every byte of a Parquet file, which it carries just before its footer.

Parquet's own leave out page headers and the footer, and DuckDB does not check them. No offset
points at a seal, so other readers never see it.
"""

import math
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa

# Small beside a row group, so that reading one layer checks little of its neighbours.
BLOCK = 2**16
MAGIC = b"FARMSEAL"

_SUM = struct.Struct("<I")
# The length of the data, a checksum of the blocks' checksums and the footer, and MAGIC.
_TRAILER = struct.Struct("<QI8s")
# How any Parquet file ends: with the length of its footer, and PAR1.
_END = struct.Struct("<I4x")


class MismatchError(OSError):
    """A file's bytes are not those that were written."""

    def __init__(self, message: str = "it does not match its checksums") -> None:
        super().__init__(message)


def add_seal(path: Path) -> None:
    with path.open("r+b") as file:
        file.seek(-_END.size, os.SEEK_END)
        (footer_length,) = _END.unpack(file.read())
        length = file.seek(-_END.size - footer_length, os.SEEK_END)
        footer = file.read()
        file.seek(0)
        blocks = (file.read(min(BLOCK, length - start)) for start in range(0, length, BLOCK))
        sums = b"".join(map(_block_checksums, blocks))
        file.seek(length)
        file.write(sums + _TRAILER.pack(length, zlib.crc32(sums + footer), MAGIC) + footer)


@dataclass(frozen=True)
class Seal:
    checksum: int
    """The checksum of the whole file."""
    length: int
    """The length of the data, which is all that comes before `tail`."""
    tail: bytes
    """The blocks' checksums, the trailer and the footer, which have been checked."""

    @classmethod
    def of(cls, file: pa.NativeFile) -> Self | None:
        """Reads a file's seal. Returns None if it has none, like the files of the first release."""
        size = file.size()
        fetched = file.read_at(min(size, BLOCK), max(0, size - BLOCK))

        def last(count: int) -> bytes:
            # On S3 each read is a request, and most tails lie within the one already made.
            is_fetched = count <= len(fetched)
            return bytes(fetched[-count:] if is_fetched else file.read_at(count, size - count))

        if size < _END.size:
            return None
        footer_size = _END.unpack(last(_END.size))[0] + _END.size
        if (end_size := footer_size + _TRAILER.size) > size:
            return None
        length, checksum, magic = _TRAILER.unpack_from(last(end_size))
        if magic != MAGIC:
            return None
        if length + _SUM.size * math.ceil(length / BLOCK) + end_size != size:
            raise MismatchError
        tail = last(size - length)
        if zlib.crc32(tail[:-end_size] + tail[-footer_size:]) != checksum:
            raise MismatchError
        return cls(checksum, length, tail)

    @property
    def size(self) -> int:
        return self.length + len(self.tail)

    def read(self, file: pa.NativeFile, start: int, stop: int) -> bytes:
        """Returns some bytes, checked on every call so that no earlier check has to be trusted."""
        tail = self.tail[max(0, start - self.length) : max(0, stop - self.length)]
        if start >= min(stop, self.length):
            return tail
        first, last = start // BLOCK, math.ceil(min(stop, self.length) / BLOCK)
        offset = first * BLOCK
        blocks = memoryview(file.read_at(min(last * BLOCK, self.length) - offset, offset))
        if _block_checksums(blocks) != self.tail[first * _SUM.size : last * _SUM.size]:
            raise MismatchError
        return b"".join([blocks[start - offset : stop - offset], tail])

    def check_all(self, file: pa.NativeFile) -> None:
        for start in range(0, self.length, BLOCK):
            self.read(file, start, start + BLOCK)


def _block_checksums(data: bytes | memoryview) -> bytes:
    starts = range(0, len(data), BLOCK)
    return b"".join(_SUM.pack(zlib.crc32(data[start : start + BLOCK])) for start in starts)
