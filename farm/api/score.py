"""Scores a corpus with exported probes on Ray, into a folder of Parquet parts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import polars as pl

from farm.api.sweep import ModelSettings, Source
from farm.cluster.connection import connected
from farm.cluster.corpus import score_parts, survey_files
from farm.cluster.placement import place
from farm.cluster.pools import open_pools
from farm.cluster.preflight import refuse_scratch
from farm.cluster.signals import sigterm_as_ctrl_c
from farm.cluster.worker_protocol import ReplicaSpec
from farm.corpus import parts
from farm.corpus.folder import OutputFolder
from farm.corpus.survey import Layout, Survey
from farm.data.files import find_files
from farm.data.input_file import InputFile
from farm.errors import FarmError
from farm.exported.card import Card
from farm.exported.models import ModelChoice, tokenizer_of
from farm.exported.reading import Reading
from farm.exported.scorer import Scorer
from farm.models.backends.vllm.install import check_install
from farm.models.model import Model
from farm.models.reference import CheckPrompts
from farm.pipeline.extraction import pays_to_compile
from farm.store.storage import Root, Storage, store_path
from farm.util.hashing import digest

CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Scored:
    """What a folder of scores holds."""

    out: Root
    rows: int
    errors: int
    flagged: Mapping[str, int]
    """By the name of the column."""
    rows_reused: int
    """Those that an earlier run had scored."""

    def read(self) -> pl.DataFrame:
        """Reads all rows into memory, in the order of the input, and checks their files."""
        storage = Storage(self.out)
        return pl.concat(pl.DataFrame(storage.read(name)) for name in storage.parquet_files(""))


def score(
    probes: Source | Sequence[Source],
    files: Source | Sequence[Source],
    out: str | Path,
    *,
    column: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    tokens: bool = False,
    model: str | Path | None = None,
    on_model: str | Path | None = None,
    truncate: bool = False,
    trust_remote_code: bool = False,
    backend: Literal["transformers", "vllm"] = "transformers",
    gpus: int | None = None,
    cpus: int | None = None,
    replicas: int | None = None,
    address: str | None = None,
) -> Scored:
    """Scores every row of `files` with exported `probes`, in one pass. A second call resumes.

    `files` are paths, folders, globs or s3:// addresses, and `out` is a new folder or an s3://
    address. `column` to `tokens` are as for `Probe.score_file`, `model` to `trust_remote_code` as
    for `Probe.load`, and the rest as for `farm.probe`. Returns the counts of rows and flags.
    """
    scorer, layout = Scorer(_readings(_listed(probes)), tokens), Layout(column, sheet, encoding)
    readings, root = [*scorer.readings.values()], store_path(out)
    choice = ModelChoice(model, on_model, trust_remote_code, truncate)
    found = replace(choice.find(readings[0].card), backend=backend)
    sizes = {"gpus": gpus, "cpus": cpus, "replicas": replicas}
    ModelSettings.of({"name": "model", "backend": backend, **sizes})
    if backend == "vllm":
        check_install(found.label, gpus)
    refuse_scratch(root)
    inputs, cards = _inputs(_listed(files), root), [r.card.model_dump() for r in readings]
    settings = digest(cards, found.key, found.truncate, scorer.schema.names, asdict(layout))
    folder = OutputFolder.open(root, settings, inputs)
    reused = sum(counts["rows"] for counts in folder.counts.values())
    if unfinished := {name: file for name, file in inputs.items() if not folder.is_done(name)}:
        with sigterm_as_ctrl_c(), connected(address), open_pools() as pools:
            placement = place(pools.nodes, found.label, **sizes)
            if placement.replicas and backend != "vllm":
                pools.preload(found, placement)
            surveys = survey_files(pools, unfinished, readings, layout)
            for note in (note for survey in surveys.values() for note in survey.table.notes):
                pools.progress.say(note)
            if not (reused or any(survey.ends for survey in surveys.values())):
                raise FarmError(f"{next(iter(inputs))} has no rows. Name a file that has.")
            sources = {
                name: parts.Source(inputs[name], inputs[name].stamp(), s.table, s.forms)
                for name, s in surveys.items()
            }
            check_prompts = _check_prompts(found, scorer, sources, surveys)
            folder.admit(surveys)
            count = sum(survey.characters for survey in surveys.values()) // CHARACTERS_PER_TOKEN
            compiled = pays_to_compile(count, found.checkpoint.width, max(scorer.layers))
            shared = scorer, folder.types, str(on_model) if on_model else None, compiled
            tasks = [
                parts.PartTask(part, source, rows, *shared)
                for name, source in sources.items()
                for part, rows in folder.lacking(name).items()
            ]
            spec = ReplicaSpec("Scorer", folder.storage, found, check_prompts, placement)
            folder.counts |= score_parts(pools, spec, tasks)
    folder.tidy()
    total = sum(folder.counts.values(), Counter[str]())
    flagged = {name: total[name] for name in scorer.schema.names if name.startswith("flagged")}
    return Scored(root, total["rows"], total["errors"], flagged, reused)


def _listed(given: Source | Sequence[Source]) -> list[str]:
    if not (names := [given] if isinstance(given, str | Path) else given):
        raise FarmError("Scoring needs a probe and a file. Name one of each.")
    return [*map(str, names)]


def _readings(folders: Sequence[str]) -> dict[str, Reading]:
    readings: dict[str, Reading] = {}
    for folder in (Path(folder).expanduser().resolve() for folder in folders):
        if (ending := f"_{folder.name}" * (len(folders) > 1)) in readings:
            raise FarmError(f'Two probes are called "{folder.name}". Rename a folder.')
        readings[ending] = reading = Reading(*Card.read(folder))
        if _model_of(reading) != _model_of(next(iter(readings.values()))):
            raise FarmError(f"{folder} runs another model than {folders[0]}. Score them apart.")
    return readings


def _model_of(reading: Reading) -> tuple[object, ...]:
    model = reading.card.model
    return model.commit, model.adapter_commit, model.dtype, model.truncate, reading.is_format_1


def _inputs(sources: Sequence[str], out: Root) -> dict[str, InputFile]:
    """Names each file once, by its full path. Earlier parts that a glob matches are left out."""
    inputs = {}
    for source in sources:
        for name, file in find_files(source).items():
            path = None if "://" in source else Path(file.location).resolve()
            if not str(path or name).startswith(f"{out}/"):
                inputs[str(path or name)] = InputFile(path) if path else file
    if not inputs:
        raise FarmError(f"The files to score lie in {out}. Name another --out folder.")
    return inputs


def _check_prompts(
    model: Model, scorer: Scorer, sources: Mapping[str, parts.Source], surveys: Mapping[str, Survey]
) -> CheckPrompts:
    """Takes the first rows of the first file that has any."""
    reading = next(iter(scorer.readings.values()))
    tokenizer = tokenizer_of(model, is_format_1=reading.is_format_1)
    # A model with no chat template fails here, and not on every row.
    encodings = [
        tokenizer.encode_prompt("Yes", is_chat=reading.card.form.kind == "messages", room=0)
    ]
    for name in [name for name in surveys if surveys[name].ends][:1]:
        rows = parts.encode_rows(sources[name], scorer, surveys[name].samples, tokenizer)
        encodings += (row[0][0].encoding for row in rows if not isinstance(row, str))
    longest = max(survey.longest for survey in surveys.values())
    return replace(CheckPrompts.of(encodings, model.checkpoint), longest=longest)
