"""Streams a text file, compressed or not, as blocks of whole lines."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Self

import pyarrow as pa
from charset_normalizer import from_bytes

from farm.data.input_file import InputFile
from farm.errors import FarmError, first_line
from farm.util.limits import PARSED_BYTES

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Finnish and Portuguese score under 1; misread Cyrillic, Greek and Chinese score near 2 or more.
MOST_GARBLE = 1.2
CHUNK = 2**22
_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True)
class TextFile:
    path: InputFile
    encoding: str
    is_named: bool = True
    """Whether the user has named the encoding."""
    is_lenient: bool = False
    """Whether a byte that does not decode becomes a lone surrogate, and not an error."""

    @classmethod
    def open(cls, path: InputFile, encoding: str | None = None, *, lenient: bool = False) -> Self:
        try:
            str(b"\0\0\0\0", encoding or "utf_8")
        except LookupError as error:
            raise FarmError(f'"{encoding}" is no encoding. Fix --encoding.') from error
        wide = encoding and codecs.lookup(encoding).name in ("utf-16", "utf-32")
        # Only a decoder of whole texts does without a byte-order mark.
        if wide and not next(_chunks(path), b"").lstrip(b"\0").startswith(_ORDER_MARKS):
            encoding = f"{codecs.lookup(str(encoding)).name}-le"
        return cls(path, encoding or _detect(path), bool(encoding), lenient)

    def blocks(self) -> Iterator[str]:
        """Yields the text, with every line ending as a line feed."""
        errors = "surrogateescape" if self.is_lenient else "strict"
        decoder, rest, lines = codecs.getincrementaldecoder(self.encoding)(errors), [""], 0
        for number, data in enumerate(chain(_chunks(self.path), [b""])):
            try:
                text = decoder.decode(data, final=not data).removeprefix("\ufeff" * (not number))
            except UnicodeError as error:
                before = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
                kind = self.encoding if self.is_named else "Unicode or Windows-1252"
                raise FarmError(
                    f"{self.path}, line {lines + before + 1}: it is not {kind} text. "
                    "Save it as UTF-8, or name its encoding with --encoding."
                ) from error
            if (end := text.rfind("\n") + 1 if data else len(text)) or not data:
                block, rest, lines = "".join([*rest, text[:end]]), [], lines + text.count("\n")
                yield re.sub(r"\r+\n|\r", "\n", block) if "\r" in block else block
            rest.append(text[end:])
            refuse_unparsable(sum(map(len, rest)), f"{self.path}, line {lines + 1}")

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(map(io.StringIO, self.blocks()))


def refuse_unparsable(size: int, where: str) -> None:
    if size > PARSED_BYTES:
        problem = f"it holds over {PARSED_BYTES >> 20:,} MiB that must be parsed at once"
        raise FarmError(f"{where}: {problem}. Save it as JSON Lines, CSV or Parquet.")


def _chunks(path: InputFile) -> Iterator[bytes]:
    try:
        with path.stream() as file:
            yield from iter(partial(file.read, CHUNK), b"")
    except (OSError, pa.ArrowException) as error:
        raise FarmError(f"{path} does not read ({first_line(error)}).") from error


def _detect(path: InputFile) -> str:
    """Judges by the first chunk that is more than ASCII, and the next."""
    chunks = _chunks(path)
    sample = next((data for data in chunks if not data.isascii() or b"\0" in data), b"")
    if b"\0" not in sample:
        sample += next(chunks, b"")
        # So that no character is cut in two.
        sample = sample.rstrip(bytes(range(128, 256))) if next(chunks, b"") else sample
    matches = from_bytes(
        sample, cp_isolation=ENCODINGS, threshold=MOST_GARBLE, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    # Windows-1252 takes nearly any bytes, so it would garble UTF-8 that has a stray one.
    if best is None or (best.encoding == "cp1252" and _is_mostly_utf_8(path)):
        return "utf_8"
    return best.encoding


def _is_mostly_utf_8(path: InputFile) -> bool:
    texts = codecs.iterdecode(_chunks(path), "utf_8", "replace")
    return (
        sum(len(t) - len(t.encode("ascii", "ignore")) - 2 * t.count("\ufffd") for t in texts) >= 0
    )
