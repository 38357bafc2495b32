"""What identifies a model, and so the numbers that come out of it."""

from dataclasses import dataclass
from typing import Literal

from farm.keys import digest

Dtype = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class Checkpoint:
    """A fixed set of weights."""

    source: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None
    commit: str
    """The Hub commit, or a hash of the folder's weights and configuration."""
    is_folder: bool
    layers: int
    width: int
    context: int | None
    """The most tokens that the model takes, if it has a limit."""

    @property
    def pinned_revision(self) -> str:
        """What to ask the Hub for, so that a push during a run changes nothing."""
        return "main" if self.is_folder else self.commit


@dataclass(frozen=True)
class Model:
    """A checkpoint and the way it is run."""

    label: str
    checkpoint: Checkpoint
    dtype: Dtype
    backend: str = "transformers"

    @property
    def key(self) -> str:
        return digest(self.checkpoint.commit, self.dtype, self.backend)
