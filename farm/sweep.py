"""The sweep file."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from farm.errors import FarmError, first_line
from farm.models.model import Dtype
from farm.settings import Count, Name, OneOrMore, Settings, beside_sweep, describe, first_repeat
from farm.studies import KINDS, AnyStudySettings

DEMO = Path(__file__).with_name("demo.yaml")


class ModelSettings(Settings):
    name: Name
    """A Hub id or a folder."""
    label: str = ""
    """Its name in the views. By default `name`, followed by @revision where there is one."""
    revision: OneOrMore[Name] | None = None
    """A Hub branch, tag or commit. A list makes a grid."""
    dtype: Dtype | None = None
    """By default float32 on a CPU and bfloat16 on a GPU."""
    backend: Literal["transformers"] = "transformers"
    gpus: Literal[0, 1] | None = None
    """For each replica. By default 1 if the cluster has any."""
    cpus: Count | None = None
    """For each replica. By default 1 beside a GPU, and otherwise all of a node's."""
    replicas: Count | None = None
    """At most this many at once. By default as many as the cluster holds."""
    truncate: bool = False
    """Drop the start of a prompt that is longer than the model takes, rather than refuse it."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def only_revision(self) -> str | None:
        """The revision of one cell of the grid."""
        return self.revision[0] if self.revision else None

    def grid(self, info: ValidationInfo) -> list[Self]:
        name, folder = self.name, beside_sweep(Path(self.name), info)
        if folder.is_dir():
            name = str(folder)
            if self.revision:
                raise ValueError(
                    f"{self.name} is a folder, which has no revisions. Remove `revision`"
                )
        elif name.startswith(("/", ".", "~")):
            raise ValueError(f"there is no folder {folder}. Paths are relative to the sweep file")
        if not self.revision:
            return [self.model_copy(update={"name": name, "label": self.label or self.name})]
        as_given = self.label if len(self.revision) == 1 else ""
        return [
            self.model_copy(
                update={"revision": (one,), "label": as_given or f"{self.label or name}@{one}"}
            )
            for one in self.revision
        ]


class Sweep(Settings):
    """Every study is run on every model."""

    name: Name = "sweep"
    """The views show the latest finished run of each name. By default the file's stem."""
    store: Name | None = None
    """By default $FARM_STORE, or else ~/farm-store."""
    models: Annotated[tuple[ModelSettings, ...], Field(min_length=1)]
    studies: Annotated[tuple[AnyStudySettings, ...], Field(min_length=1)]

    @classmethod
    def load(cls, path: str | Path) -> Self:
        path = Path(path).expanduser()
        try:
            given = YAML(typ="safe").load(path)
        except OSError as error:
            raise FarmError(f"{path}: {error.strerror}. Name a sweep file.") from error
        except MarkedYAMLError as error:
            line = error.problem_mark.line + 1
            raise FarmError(f"{path}, line {line}: not valid YAML ({error.problem}).") from error
        except YAMLError as error:
            raise FarmError(f"{path}: not valid YAML ({first_line(error)}).") from error
        if not isinstance(given, dict):
            raise FarmError(f"{path} is not a sweep. It needs the keys `models` and `studies`.")
        try:
            context = {"folder": path.absolute().parent}
            return cls.model_validate({"name": path.stem} | given, context=context)
        except ValidationError as error:
            raise FarmError(f"{path}: {describe(error, omit=KINDS)}") from error

    @field_validator("store")
    @classmethod
    def _place_store(cls, store: str | None, info: ValidationInfo) -> str | None:
        return store if store is None or "://" in store else str(beside_sweep(Path(store), info))

    @field_validator("models")
    @classmethod
    def _expand_models(
        cls, models: tuple[ModelSettings, ...], info: ValidationInfo
    ) -> tuple[ModelSettings, ...]:
        cells = tuple(cell for model in models for cell in model.grid(info))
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
