"""The sweep file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from farm.errors import FarmError, first_line
from farm.models.model import Dtype
from farm.settings import (
    Count,
    ModelName,
    Name,
    OneOrMore,
    Settings,
    beside_sweep,
    describe,
    first_repeat,
)
from farm.studies import KINDS, AnyStudySettings
from farm.util.limits import SETTINGS_BYTES, SWEEP_CELLS, SWEEP_VALUES, refuse_deep

DEMO = Path(__file__).parents[1] / "demo.yaml"

Source = str | Path


class ModelKeys(TypedDict, total=False):
    """The keys of `ModelSettings` that the Python functions take as keywords."""

    revision: str | Sequence[str] | None
    dtype: Dtype | None
    adapter: Source | None
    backend: Literal["transformers", "vllm"]
    gpus: int | None
    cpus: int | None
    replicas: int | None
    truncate: bool
    trust_remote_code: bool


class ModelSettings(Settings):
    name: Name
    """A Hub id or a folder."""
    label: str = ""
    """Its name in the views. By default `name`, followed by @revision where there is one."""
    revision: OneOrMore[Name] | None = None
    """A Hub branch, tag or commit. A list makes a grid."""
    dtype: Dtype | None = None
    """By default float32 on a CPU. On a GPU, tf32 up to 2B parameters, and 16 bits above."""
    adapter: ModelName | None = None
    """A LoRA adapter to lay over it: a Hub id or a folder."""
    backend: Literal["transformers", "vllm"] = "transformers"
    gpus: Annotated[int, Field(strict=True, ge=0)] | None = None
    """For each replica. By default 1 if the cluster has any."""
    cpus: Count | None = None
    """For each replica. By default its share of the node beside a GPU, and otherwise all."""
    replicas: Count | None = None
    """At most this many at once. By default as many as the cluster holds."""
    truncate: bool = False
    """Drop the start of a prompt that is longer than the model takes, rather than refuse it."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str | Path) else given

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Checks one model on its own, with paths that start at the current folder."""
        try:
            (only,) = cls.model_validate(given).grid(Path.cwd())
        except ValidationError as error:
            raise FarmError(describe(error)) from error
        except ValueError as error:
            raise FarmError(f"{first_line(error)}.") from error
        return only

    @property
    def only_revision(self) -> str | None:
        """Gives the revision of one cell of the grid."""
        return self.revision[0] if self.revision else None

    def grid(self, start: Path) -> list[Self]:
        name, folder = self.name, (start / Path(self.name).expanduser()).resolve()
        if folder.is_dir():
            name = str(folder)
            if self.revision:
                raise ValueError(
                    f"{self.name} is a folder, which has no revisions. Remove `revision`"
                )
        elif name.startswith(("/", ".", "~")):
            raise ValueError(f"there is no folder {folder}. Paths are relative to the sweep file")
        tuned = f"+{Path(self.adapter).name}" if self.adapter and not self.label else ""
        if not self.revision:
            label = (self.label or self.name) + tuned
            return [self.model_copy(update={"name": name, "label": label})]
        as_given = self.label if len(self.revision) == 1 else ""
        labels = {rev: as_given or f"{self.label or name}@{rev}{tuned}" for rev in self.revision}
        return [self.model_copy(update={"revision": (r,), "label": labels[r]}) for r in labels]


class Sweep(Settings):
    """Every study is run on every model."""

    name: Name = "sweep"
    """The views show the latest finished run of each name. By default the file's stem."""
    store: Name | None = None
    """By default $FARM_STORE, or else ~/farm-store."""
    models: Annotated[tuple[ModelSettings, ...], Field(min_length=1)]
    studies: Annotated[tuple[AnyStudySettings, ...], Field(min_length=1)]
    _name_from_files: str | None = None

    @property
    def is_named_after_files(self) -> bool:
        return self.name == self._name_from_files

    @property
    def is_built_in(self) -> bool:
        return all(type(study) in KINDS.values() for study in self.studies)

    def study_sql(self) -> tuple[str, ...]:
        """Checks and returns the tables and views that its outside studies add."""
        if self.is_built_in:
            return ()
        from farm.store.schema import outside_sql

        return outside_sql({study.kind: study.schema_sql for study in self.studies})

    @classmethod
    def given(cls, sweep: Self | Mapping[str, Any] | str | Path | None) -> Self:
        """Takes a sweep as itself, its keys or its file; by default, the demo."""
        if isinstance(sweep, str | Path | None):
            return cls.load(DEMO if sweep is None else sweep)
        return cls.of(sweep) if isinstance(sweep, Mapping) else sweep

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Reads a sweep file. Its paths start at its own folder."""
        path = Path(path).expanduser()
        try:
            with path.open("rb") as file:
                text = file.read(SETTINGS_BYTES + 1)
            if len(text) > SETTINGS_BYTES:
                raise FarmError(f"{path} is over {SETTINGS_BYTES >> 20} MiB. Name a sweep file.")
            given = YAML(typ="safe").load(text)
        except OSError as error:
            raise FarmError(f"{path}: {error.strerror}. Name a sweep file.") from error
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1
            raise FarmError(f"{path}, line {line}: not valid YAML ({error.problem}).") from error
        except (YAMLError, RecursionError, ValueError) as error:
            raise FarmError(f"{path}: not valid YAML ({first_line(error)}).") from error
        if not isinstance(given, dict):
            raise FarmError(f"{path} is not a sweep. It needs the keys `models` and `studies`.")
        return cls.of({"name": path.stem} | given, str(path), path.absolute().parent)

    @classmethod
    def of(
        cls, given: Mapping[str, Any], where: str = "The sweep", folder: Path | None = None
    ) -> Self:
        """Checks the keys of a sweep file. Paths start at `folder`, or else at the current one."""
        refuse_deep(given, where, most=SWEEP_VALUES)
        try:
            return cls.model_validate(dict(given), context={"folder": folder or Path.cwd()})
        except ValidationError as error:
            raise FarmError(f"{where}: {describe(error)}") from error

    @classmethod
    def of_files(
        cls, files: Source | Sequence[Source], model: Source | Sequence[Source], **keys: Any
    ) -> Self:
        """Makes a `classify` sweep, named after its files, label and models.

        `keys` are those of the study or of a model.
        """
        of_model = keys.keys() & ModelSettings.model_fields.keys() - {"name", "label"}
        shared = {key: keys.pop(key) for key in of_model}
        names = [model] if isinstance(model, str | Path) else model
        given = {
            "models": [{"name": name, **shared} for name in names],
            "studies": [{"kind": "classify", "files": files, **keys}],
        }
        sweep = cls.of(given, where="The options")
        models = "+".join(Path(cell.label).name for cell in sweep.models)
        words = [sweep.studies[0].name.removeprefix("classify-"), keys.get("label"), models]
        sweep._name_from_files = "-".join(map(str, filter(None, words)))
        return sweep.model_copy(update={"name": sweep._name_from_files})

    @field_validator("store")
    @classmethod
    def _place_store(cls, store: str | None, info: ValidationInfo) -> str | None:
        return store if store is None or "://" in store else str(beside_sweep(Path(store), info))

    @field_validator("models")
    @classmethod
    def _expand_models(
        cls, models: tuple[ModelSettings, ...], info: ValidationInfo
    ) -> tuple[ModelSettings, ...]:
        cells = tuple(cell for model in models for cell in model.grid(beside_sweep(Path(), info)))
        if label := first_repeat(cell.label for cell in cells):
            raise ValueError(f'two are called "{label}". Remove one, or give it a `label`')
        return cells

    @field_validator("studies")
    @classmethod
    def _expand_studies(cls, studies: tuple[AnyStudySettings, ...]) -> tuple[AnyStudySettings, ...]:
        cells = tuple(cell for study in studies for cell in study.grid())
        if name := first_repeat(cell.name for cell in cells):
            raise ValueError(f'two are called "{name}". Remove one, or give it a `name`')
        return cells

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        labels = [model.label for model in self.models]
        if len(labels) * len(self.studies) > SWEEP_CELLS:
            raise ValueError(f"it has over {SWEEP_CELLS:,} studies times models. Split it")
        for study in self.studies:
            if unknown := set(study.only or ()).difference(labels):
                raise ValueError(
                    f'{study.name} is only for "{min(unknown)}", but the models are '
                    f"{', '.join(labels)}. Fix `only`"
                )
        return self


def json_schema() -> str:
    schema = Sweep.model_json_schema()
    models = schema["properties"]["models"]
    models["items"] = {"anyOf": [{"type": "string"}, models["items"]]}
    return json.dumps(schema, indent=2, ensure_ascii=False)
