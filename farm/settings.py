"""The base of everything that a sweep file can set."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from farm.errors import FarmError

if TYPE_CHECKING:
    from farm.report.parts import Chapter
    from farm.requests import Study

Value = TypeVar("Value", bound=Hashable)


class Settings(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in keys:
                close = get_close_matches(str(key), keys, n=1)
                known = ", ".join(keys)
                remedy = f'Did you mean "{close[0]}"?' if close else f"The keys here are {known}"
                raise ValueError(f'unknown key "{key}". {remedy}')
        return given


def beside_sweep(path: Path, info: ValidationInfo) -> Path:
    """Resolves `path` from the folder of the sweep file that is being read."""
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return (folder / path.expanduser()).resolve()


def first_repeat(values: Iterable[Value]) -> Value | None:
    return next((value for value, count in Counter(values).items() if count > 1), None)


def _distinct(values: tuple[Value, ...]) -> tuple[Value, ...]:
    if (repeat := first_repeat(values)) is not None:
        raise ValueError(f'"{repeat}" is listed twice. Remove one')
    return values


def as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _switched(given: Any) -> Any:
    if not isinstance(given, bool | dict | Settings | None):
        raise ValueError(f"this should be true, false or a mapping, not {given!r:.80}")
    return {} if given is True else None if given is False else given


class _BooleanToo:
    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [{"type": "boolean"}, handler(core)]}


class _BareValueToo:
    """Has the JSON Schema of a list accept a single item as well."""

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> Any:
        listed = handler(core)
        return {"anyOf": [listed["items"], listed]}


OneOrMore = Annotated[
    tuple[Value, ...],
    Field(min_length=1),
    BeforeValidator(as_list),
    AfterValidator(_distinct),
    _BareValueToo(),
]
Switch = Annotated[Value | None, BeforeValidator(_switched), _BooleanToo()]
"""Settings that `true` gives the defaults of, and that `false` turns off."""
InputPath = Annotated[Path, AfterValidator(beside_sweep)]
Name = Annotated[
    str,
    Field(min_length=1, coerce_numbers_to_str=True),
    BeforeValidator(lambda given: str(given) if isinstance(given, Path) else given),
]
Count = Annotated[int, Field(strict=True, ge=1)]
Layers = Literal["all"] | OneOrMore[Count]


def layers_among(given: Layers, depth: int) -> Sequence[int]:
    return range(1, depth + 1) if given == "all" else sorted(given)


def _folder_or_id(name: str, info: ValidationInfo) -> str:
    is_path = name.startswith(("/", ".", "~")) or beside_sweep(Path(name), info).is_dir()
    return str(beside_sweep(Path(name), info)) if is_path else name


ModelName = Annotated[Name, AfterValidator(_folder_or_id)]


class StudySettings(Settings):
    """A study's keys in a sweep file. Its class variables register the rest of the study."""

    kind: str
    name: str = ""
    """By default from its kind and dataset."""
    only: OneOrMore[Name] | None = None
    """The labels of the models that it runs on. By default all."""

    study_class: ClassVar[str] = ""
    """Its `Study`, as module:Class. It is imported late, so a sweep file reads without torch."""
    schema_sql: ClassVar[str] = ""
    """Its own tables and views: `CREATE TABLE stored.NAME (...)` and `CREATE VIEW NAME AS ...`."""
    report_chapter: ClassVar["Chapter | str | None"] = None
    """Its chapter of the report, or module:NAME for one. By default its metrics are shown."""
    headline: ClassVar[str] = """
        SELECT study, model, method, trained_on, tested_on, layer, metric, value, low, high
        FROM metrics WHERE chosen AND split = 'test' ORDER BY ALL"""
    """What a run ends by printing, for each of its `study` and `model`."""
    headline_title: ClassVar[str] = "Test rows, at the chosen layers"
    query_to_try: ClassVar[str] = "FROM metrics"

    def grid(self) -> list[Self]:
        """Lists the studies that these settings stand for, each with its name."""
        return [self.model_copy(update={"name": self.name or self.kind})]

    def build(self) -> "Study":
        """Loads and checks the data of one cell of the grid."""
        if not self.study_class:
            raise FarmError(f"{self.kind} makes no study. Give it a `build` or a `study_class`.")
        study: Study = resolve_name(self.study_class)(self)
        return study


def describe(error: ValidationError) -> str:
    """Words the first fault that pydantic found as `key: what is wrong.`"""
    fault = error.errors()[0]
    # pydantic puts the members of a union, such as "literal['all']", in the path.
    path = (step for step in fault["loc"] if "[" not in str(step))
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        message = "this key is required. Add it"
    elif fault["type"] in ("tuple_type", "too_short"):
        message = "this should be a list of one or more entries"
    elif fault["type"] != "value_error" and not isinstance(fault["input"], dict | list):
        message = f"{message}, not {fault['input']!r:.80}"
    return (f"{key}: " if key else "") + message + ("" if message.endswith("?") else ".")
