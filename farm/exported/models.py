"""Finds the model that an exported probe runs on."""

from dataclasses import dataclass, replace
from pathlib import Path

from farm.errors import FarmError
from farm.exported.card import Card
from farm.models.checkpoints import find_checkpoint, find_tuning, find_variant
from farm.models.model import Model
from farm.models.tokens import Tokenizer


@dataclass(frozen=True)
class ModelChoice:
    """What a user may say about a probe's model."""

    moved_to: str | Path | None = None
    on_model: str | Path | None = None
    trust_remote_code: bool = False
    truncate: bool = False

    def find(self, card: Card) -> Model:
        known, is_format_1 = card.model, card.form.format == 1
        name = str(Path(self.moved_to).expanduser().resolve()) if self.moved_to else known.name
        is_folder = Path(name).is_absolute()
        if is_folder and not Path(name).is_dir():
            raise FarmError(f"The probe's model was in {name}. Say where it is now with --model.")
        revision, trust = None if is_folder else known.commit, self.trust_remote_code
        checkpoint, tuning = find_checkpoint(name, revision, trust_remote_code=trust), None
        if self.on_model:
            tuning = find_variant(_folder_or_id(self.on_model), checkpoint, is_format_1=is_format_1)
        elif adapter := known.adapter:
            tuning = find_tuning(adapter, checkpoint, known.adapter_commit, is_format_1=is_format_1)
        is_own_adapter = self.on_model or (tuning and tuning.commit) == known.adapter_commit
        if checkpoint.commit != known.commit or not is_own_adapter:
            raise FarmError(
                f"{name} is not the model that the probe was fitted on. Restore its files, or "
                "name another model with --on-model."
            )
        if card.layer > checkpoint.layers or known.width != checkpoint.width:
            raise FarmError(f"The probe's layer or width does not fit {name}. Export it again.")
        model = Model(str(self.on_model or name), checkpoint, known.dtype, tuning=tuning)
        return replace(model, truncate=self.truncate or known.truncate)


def tokenizer_of(model: Model, *, is_format_1: bool) -> Tokenizer:
    truncate = model.truncate
    return Tokenizer(model.checkpoint, model.tuning, truncate=truncate, is_format_1=is_format_1)


def _folder_or_id(name: str | Path) -> str:
    path = Path(name).expanduser()
    is_path = isinstance(name, Path) or name.startswith(("/", ".", "~")) or path.is_dir()
    return str(path.resolve()) if is_path else str(name)
