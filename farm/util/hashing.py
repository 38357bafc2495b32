"""Content keys, and the random seeds derived from them."""

import hashlib
import json
from functools import cache


def digest(*parts: object) -> str:
    """Returns a 128-bit key of JSON values that is the same in every process and release."""
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()[:32]


def seed(*parts: object) -> int:
    """Returns a uniformly distributed integer in [0, 2⁶⁰) that depends on `parts` alone."""
    return int(digest(*parts)[:15], 16)


@cache
def run_tag(run: str) -> str:
    """Gives the ending of all of a run's ids."""
    return digest(run)[:8]
