"""Runs a sweep: checks all that can be checked, then computes what the store lacks."""

from dataclasses import dataclass
from pathlib import Path

from farm.cluster.connection import connected, refuse_scratch
from farm.cluster.pipeline import Subject, run_studies
from farm.cluster.placement import place
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Checkpoint, Model
from farm.models.tokens import Tokenizer
from farm.report import write_report
from farm.requests import Study
from farm.store import Store
from farm.store.folder import Folder, store_path
from farm.store.runs import Run
from farm.sweep import DEMO, ModelSettings, Sweep


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    record: Run
    store: Store
    """The store, with views that show this run alone."""
    report: Path


def run(
    sweep: Sweep | str | Path | None = None,
    *,
    store: str | Path | None = None,
    name: str | None = None,
    address: str | None = None,
) -> Outcome:
    """Runs or resumes a sweep, or the file that holds one; by default, the demo.

    `store` and `name` override the sweep's own. `address` names a Ray cluster to run on.
    """
    if not isinstance(sweep, Sweep):
        sweep = Sweep.load(DEMO if sweep is None else sweep)
    root = store_path(store or sweep.store)
    refuse_scratch(root)
    sweep = sweep.model_copy(update={"name": name or sweep.name, "store": str(root)})
    studies = [settings.build() for settings in sweep.studies]
    checked = [_check(settings, studies) for settings in sweep.models]
    with connected(address):
        subjects = [_subject(*model) for model in checked]
        record = run_studies(
            Folder.create(root), sweep.name, sweep.model_dump_json(), subjects, studies
        )
    shown = Store(root, runs=[record.run])
    return Outcome(sweep, record, shown, write_report(shown, root / record.report))


def _check(
    settings: ModelSettings, studies: list[Study]
) -> tuple[ModelSettings, Checkpoint, Tokenizer]:
    checkpoint = find_checkpoint(settings.name, settings.only_revision)
    tokenizer = Tokenizer(checkpoint, truncate=settings.truncate)
    for study in studies:
        study.check(settings.label, checkpoint.layers)
        tokenizer.encode(study.prompts)
    return settings, checkpoint, tokenizer


def _subject(settings: ModelSettings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Subject:
    placement = place(
        settings.label, gpus=settings.gpus, cpus=settings.cpus, replicas=settings.replicas
    )
    dtype = settings.dtype or ("bfloat16" if placement.gpus else "float32")
    return Subject(Model(settings.label, checkpoint, dtype, settings.backend), tokenizer, placement)
