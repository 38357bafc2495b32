"""Finds a model on the Hub or in a folder, without loading its weights."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from transformers import AutoConfig, PreTrainedConfig

from farm.errors import FarmError, first_line
from farm.models import architectures
from farm.models.fingerprints import ADAPTER, cached_hash
from farm.models.model import Checkpoint, Tuning, targets_embeddings
from farm.models.quantisation import check_quantisation, is_dequantised, kept_quantisation

CHECK_TOKENS = 2048
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def find_checkpoint(
    name: str,
    revision: str | None = None,
    *,
    trust_remote_code: bool = False,
    planning: bool = False,
) -> Checkpoint:
    """Resolves `name`, a Hub id or an absolute path, to the checkpoint that it stands for today.

    For `planning`, a folder need hold no weights.
    """
    is_folder = Path(name).is_absolute()
    folder = Path(name) if is_folder else _hub_snapshot(name, revision)
    if not (folder / "config.json").is_file():
        raise FarmError(f"{name} has no config.json. Name a folder written by save_pretrained.")
    pin = "main" if is_folder else folder.name
    try:
        config = AutoConfig.from_pretrained(name, revision=pin, trust_remote_code=trust_remote_code)
        reason = architectures.unsupported_reason(config, trust_remote_code)
    except Exception as error:  # Each architecture checks its configuration in its own way.
        if "trust_remote_code" in str(error):
            raise FarmError(
                f"{name} needs its own code. If you trust it, set `trust_remote_code: true` on the "
                "model, or pass --trust-remote-code."
            ) from error
        raise FarmError(f"{name}: transformers cannot read it ({first_line(error)}).") from error
    if reason:
        raise FarmError(f"{name} is a {config.model_type} {reason}")
    if not planning:
        check_quantisation(name, config)
    text = config.get_text_config()
    return Checkpoint(
        source=name,
        revision=revision,
        commit=cached_hash(folder, allow_empty=planning) if is_folder else folder.name,
        is_folder=is_folder,
        model_type=config.model_type,
        vocab_size=text.vocab_size,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        context=architectures.context_length(text),
        check_blocks=architectures.blocks_to_check(text),
        check_tokens=architectures.length_to_check(text, CHECK_TOKENS),
        is_float16=str(config.dtype or text.dtype).removeprefix("torch.") == "float16",
        has_trees=architectures.has_trees(config),
        trust_remote_code=trust_remote_code,
        quantisation=kept_quantisation(config),
        is_dequantised=is_dequantised(config),
    )


def read_config(
    checkpoint: Checkpoint, weights: Checkpoint | Tuning | None = None
) -> PreTrainedConfig:
    """Reads the checkpoint's configuration, or that of the `weights` that take its place."""
    saved, trust = weights or checkpoint, checkpoint.trust_remote_code
    config: PreTrainedConfig = AutoConfig.from_pretrained(
        saved.source, revision=saved.pinned_revision, trust_remote_code=trust
    )
    return config


def find_tuning(
    name: str, base: Checkpoint, revision: str | None = None, *, is_format_1: bool = False
) -> Tuning:
    """Resolves a fine-tune of `base` that was made elsewhere: a PEFT adapter, or a whole model.

    `is_format_1` is for a probe of that format, which was fitted with the tokenizer of `base`.
    """
    is_folder = Path(name).is_absolute()
    refusal = FarmError(f"{name} was not made from {base.source}. Name a fine-tune of that model.")
    folder = Path(name) if is_folder else None
    with suppress(FarmError):
        folder = folder or _hub_snapshot(name, revision, ADAPTER)
    if folder and (folder / ADAPTER).is_file():
        made_from, is_on_embeddings = _read_adapter(folder)
        # A folder's name says nothing of its weights, and a mirror keeps only the last part.
        comparable = made_from and not base.is_folder and not made_from.startswith(("/", "."))
        if comparable and Path(made_from).name.lower() != Path(base.source).name.lower():
            raise refusal
        commit = cached_hash(folder) if is_folder else folder.name
        tuning = Tuning("lora", name, commit, is_on_embeddings, is_always_merged=is_format_1)
        return tuning if is_format_1 else _with_tokenizer(tuning, base)
    whole = find_checkpoint(name, revision, trust_remote_code=base.trust_remote_code)
    if any(getattr(whole, key) != getattr(base, key) for key in ("model_type", "layers", "width")):
        raise refusal
    tuning = Tuning("full", name, whole.commit, is_dequantised=whole.is_dequantised)
    tuning = tuning if is_format_1 else _with_tokenizer(tuning, base)
    if whole.vocab_size != base.vocab_size and not tuning.has_tokenizer:
        raise refusal
    return tuning


def find_variant(name: str, base: Checkpoint, *, is_format_1: bool = False) -> Tuning:
    """Resolves a folder, or a Hub id with or without @REVISION, as `find_tuning` does."""
    source, _, revision = (name, "", "") if Path(name).is_absolute() else name.partition("@")
    return find_tuning(source, base, revision or None, is_format_1=is_format_1)


def _with_tokenizer(tuning: Tuning, base: Checkpoint) -> Tuning:
    """Notes the tokenizer, or else the chat template, that the fine-tune was saved with."""
    if any(_saved_file(tuning, name) for name in VOCABULARIES):
        return replace(tuning, has_tokenizer=True)
    try:
        settings = _saved_file(tuning, "tokenizer_config.json")
        config = json.loads(settings.read_bytes()) if settings else {}
        file = _saved_file(tuning, "chat_template.jinja")
        template = file.read_text("utf-8") if file else config.get("chat_template")
        last_added = max(map(int, config.get("added_tokens_decoder", ())), default=0)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise FarmError(
            f"{tuning.source}: its tokenizer does not read ({first_line(error)}). Save it again."
        ) from error
    adds_tokens = last_added >= base.vocab_size or _saved_file(tuning, "added_tokens.json")
    if adds_tokens or not isinstance(template, str | None):
        raise FarmError(f"{tuning.source} has only part of a tokenizer. Save all of it there.")
    return replace(tuning, chat_template=template)


def _saved_file(tuning: Tuning, name: str) -> Path | None:
    """Fetches a fine-tune's file, or None if it has none. Offline, the cache stands for the Hub."""
    if (path := Path(tuning.source, name)).is_absolute():
        return path if path.is_file() else None
    # The cache also remembers which files a commit lacks.
    if cached := try_to_load_from_cache(tuning.source, name, revision=tuning.commit):
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(tuning.source, name, revision=tuning.commit))
    except Exception as error:  # The client lets its HTTP library's errors through.
        # A mirror's bare 404 comes as the cause of another error.
        answers = [e.response for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)]
        if is_offline_mode() or any(answer.status_code == 404 for answer in answers):
            return None
        raise FarmError(
            f"The Hub did not say whether {tuning.source} has a {name}. Check your connection, "
            "or set HF_HUB_OFFLINE=1 to use only the files that are cached."
        ) from error


def _read_adapter(folder: Path) -> tuple[str, bool]:
    """Returns the name of an adapter's base model, and whether it changes embeddings."""
    try:
        config = json.loads((folder / ADAPTER).read_bytes())
        # Hooks on the base's blocks would miss what these change.
        for key in filter(config.get, ["alora_invocation_tokens", "layer_replication"]):
            raise FarmError(
                f"{folder / ADAPTER} sets {key}, which is not supported. Use a plain LoRA."
            )
        made_from = str(config.get("base_model_name_or_path") or "")
        return made_from, targets_embeddings(config.get("target_modules"))
    except (OSError, ValueError, AttributeError, TypeError, re.error) as error:
        raise FarmError(f"{folder / ADAPTER} does not read ({first_line(error)}).") from error


def _hub_snapshot(name: str, revision: str | None, file: str = "config.json") -> Path:
    """Downloads `file`, and returns the cache folder that holds it, named after the commit."""
    if Path(name).exists():
        # transformers would load that folder, while the store recorded the Hub's commit.
        raise FarmError(
            f'"{name}" is in the current folder, but paths are relative to the sweep file. '
            "Give its full path."
        )
    try:
        return Path(hf_hub_download(name, file, revision=revision)).parent
    except GatedRepoError as error:
        raise FarmError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run "
            "`hf auth login` or set HF_TOKEN, on every node."
        ) from error
    except Exception as error:  # The client lets its HTTP library's errors through.
        at = f" at revision {revision}" if revision else ""
        raise FarmError(
            f'Model "{name}" is not a folder, and the Hub did not supply it{at}. '
            "Check the name and your connection; for a private model, run `hf auth login`."
        ) from error
