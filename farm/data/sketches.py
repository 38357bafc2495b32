"""Min-hash sketches of texts, by one-permutation hashing (Li, Owen and Zhang, 2012).

A shingle is a run of a few characters, so a text needs no spaces between its words.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int, UInt32, UInt64

SHINGLE, BINS, EMPTY = 5, 128, 2**32 - 1
FEW = 4
MIXER = np.uint64(0x9E3779B97F4A7C15)
CHARACTERS_AT_ONCE = 2**17
MAX_COUNTERS = 2**24

Sketches = UInt32[np.ndarray, "text bin"]
"""The least hash in each bin. Its last byte is its shingle's weight, which rises with rarity."""
Counts = Int[np.ndarray, " text"]
Numbers = UInt64[np.ndarray, " shingle"]


def sketch(texts: Sequence[str], max_texts: int) -> Sketches:
    """Sketches each text, leaving out the shingles that occur in more than `max_texts` texts."""
    counts = np.zeros(min(8 * sum(map(len, texts)) + 1, MAX_COUNTERS), np.int32)
    # Shingles are hashed twice, as keeping them would take many times the memory of the texts.
    for _, hashes in _shingles(texts):
        np.add.at(counts, hashes % len(counts), np.int32(1))
    sketches = np.full(len(texts) * BINS, EMPTY, np.uint32)
    for rows, hashes in _shingles(texts):
        frequency = counts[hashes % len(counts)]
        rows, hashes, frequency = (
            part[frequency <= max_texts] for part in (rows, hashes, frequency)
        )
        # Shingles that no other text has weigh no more than those of a few copies.
        weights = 1 + 8 * np.log2(max(max_texts, FEW) / np.maximum(frequency, FEW))
        entries = (hashes >> 8 << 8).astype(np.uint32) | weights.astype(np.uint8)
        np.minimum.at(sketches, rows * BINS + hashes % BINS, entries)
    return sketches.reshape(-1, BINS)


def compare(left: Sketches, right: Sketches) -> tuple[Counts, Float[np.ndarray, " text"]]:
    """Gives the bins in which each pair agrees, and its Jaccard similarity, weighted by rarity."""
    least = np.minimum(left, right)
    weights = least.astype(np.uint8) * (least != EMPTY)
    shared = weights * (left == right)
    return np.count_nonzero(shared, axis=1), shared.sum(axis=1) / weights.sum(axis=1).clip(1)


def _shingles(texts: Sequence[str]) -> Iterator[tuple[Numbers, Numbers]]:
    """Yields the row and 32-bit hash of each text's distinct shingles, some texts at a time."""
    lengths = np.array([len(text) + 2 for text in texts])
    batch = lengths.cumsum() // CHARACTERS_AT_ONCE
    for rows in np.split(np.arange(len(texts)), np.flatnonzero(np.diff(batch)) + 1):
        joined = "".join(f" {texts[row]} " for row in rows)
        characters = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
        owners = np.repeat(rows.astype(np.uint64), lengths[rows])
        count = max(len(characters) - SHINGLE + 1, 0)
        hashes = np.zeros(count, np.uint64)
        for offset in range(SHINGLE):
            hashes = (hashes ^ (hashes >> 29) ^ characters[offset : offset + count]) * MIXER
        is_within_text = owners[:count] == owners[SHINGLE - 1 :]
        keys = np.sort((owners[:count] << 32 | hashes >> 32)[is_within_text])
        keys = np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])
        yield keys >> 32, keys & (2**32 - 1)
