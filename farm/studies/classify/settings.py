"""The study's keys in a sweep file."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from farm.data.suffixes import COMPRESSED
from farm.settings import (
    Layers,
    ModelName,
    Name,
    OneOrMore,
    Settings,
    StudySettings,
    as_list,
    beside_sweep,
    first_repeat,
    layers_among,
)
from farm.util.plugins import ImportPath

PAIRED = ("lr-pair", "mean-diff-pair", "ccs", "ccr", "crc")
OVER_TOKENS = ("rolling-mean", "attention", "rolling-attention")
MIDDLE_DEPTHS = (0.4, 0.5, 0.6)
POOLED = "all"
FORMS = ("text", "template", "messages")

Method = Literal[
    "lr",
    "mean-diff",
    "lda",
    "lr-pair",
    "mean-diff-pair",
    "ccs",
    "ccr",
    "crc",
    "rolling-mean",
    "attention",
    "rolling-attention",
]
Penalty = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _as_word(given: Any) -> Any:
    return str(given).lower() if isinstance(given, bool) else given


def _placed(path: str, info: ValidationInfo) -> str:
    return path if path.startswith(("hf://", "s3://")) else str(beside_sweep(Path(path), info))


class Columns(Settings):
    text: Name | None = None
    """The column of texts. By default `text` or `statement`."""
    template: Name | None = None
    """In place of `text`: words with columns in braces, such as "{question} {answer}"."""
    messages: Name | None = None
    """In place of `text`: the column of chats. By default `messages` or `conversations`."""
    label: Name | None = None
    """By default `label`."""
    positive: Name | None = None
    """The label that counts as 1, unless labels are 0 and 1, true and false, or yes and no."""
    group: Name | None = None
    """The column whose equal values share a split, or `none`. By default `group` or `group_id`."""
    split: Name | None = None
    """The column of train, validation and test, or `none`. By default `split`."""
    sheet: Name | None = None
    """Of a workbook. By default the only one that has the columns."""
    encoding: Name | None = None
    """Of a text file that is not Unicode, such as cp1251 or shift_jis."""

    @model_validator(mode="before")
    @classmethod
    def _spell_booleans(cls, given: Any) -> Any:
        if isinstance(given, dict) and "positive" in given:
            return given | {"positive": _as_word(given["positive"])}
        return given

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if len(forms := [form for form in FORMS if getattr(self, form)]) > 1:
            raise ValueError(f"`{forms[0]}` and `{forms[1]}` both give the text. Remove one")
        return self


class FileSettings(Columns):
    path: Annotated[Name, AfterValidator(_placed)]
    """A file, a folder, a glob, an s3:// address, or hf://datasets/OWNER/NAME[@REVISION][/FILES]."""
    name: str = ""
    """Its `dataset` in the views. By default the file's stem, or the Hub dataset's name."""

    @model_validator(mode="wrap")
    @classmethod
    def _from_path(cls, given: Any, handler: Any) -> Any:
        return handler({"path": str(given)} if isinstance(given, str | Path) else given)

    @property
    def dataset(self) -> str:
        if self.path.startswith("hf://"):
            name, *files = self.path.split("/")[4:] or [""]
            words = re.findall(r"\w+", "/".join(files).partition(".")[0])
            return self.name or "-".join([name.partition("@")[0], *words])
        path = PurePosixPath(self.path)
        fixed = next(part for part in (path, *path.parents) if not re.search(r"[*?]", str(part)))
        return self.name or (fixed.with_suffix("") if fixed.suffix in COMPRESSED else fixed).stem

    def within(self, study: Columns) -> Self:
        """Fills the keys that the file does not set with the study's."""
        own_form = FORMS if any(getattr(self, form) for form in FORMS) else ()
        keys = [key for key in Columns.model_fields if key not in own_form]
        return self.model_copy(update={k: getattr(self, k) or getattr(study, k) for k in keys})


class ClassifySettings(StudySettings, Columns):
    kind: Literal["classify"]
    files: OneOrMore[FileSettings]
    test_files: OneOrMore[FileSettings] | None = None
    """Every row is scored, and none is fitted or chosen on."""
    on_model: OneOrMore[ModelName] | None = None
    """Fine-tunes or other revisions, as NAME[@REVISION], on which the test rows are scored too."""
    positions: OneOrMore[Name] | None = None
    """last, mean, all, prompt-end, or a span: assistant, last-assistant or a column.

    A span is averaged, unless it ends in :last or :all. By default last, and all for the methods
    that pool over tokens.
    """
    layers: Layers | None = None
    """By default all, and three middle ones for the methods that pool over tokens."""
    methods: OneOrMore[Method | ImportPath] = ("lr",)
    """Or module:Class, for a Fitter of your own."""
    penalties: OneOrMore[Penalty] = (1.0, 0.1, 0.01, 0.001)
    """Of lr and lr-pair. One is chosen on validation rows."""
    answer_template: Name | None = None
    """For the pair methods: words that hold {text}, and after it {answer}."""
    answers: tuple[Name, Name] = ("false", "true")
    """What fills {answer} for label 0 and for label 1."""
    controls: bool = True
    cross_validate: bool = True
    """Whether small data without its own splits is tested in five folds, which take longer."""
    by: OneOrMore[Name] | None = None
    """Columns whose values each get their own results."""

    study_class = "farm.studies.classify.study:Classify"
    schema_sql = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
    report_chapter = "farm.studies.classify.report:CHAPTER"
    headline = Path(__file__).with_name("headline.sql").read_text(encoding="utf-8")
    headline_title = "Held-out rows, at the layers chosen on validation rows"
    query_to_try = "SELECT trained_on, tested_on, method, layer, auroc FROM results ORDER BY ALL"

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [file.dataset for file in (*self.files, *(self.test_files or ()))]
        if name := first_repeat(names):
            raise ValueError(
                f'two files are called "{name}". Rename one, or give it a `name` in a sweep file'
            )
        if len(self.files) > 1 and (taken := [n for n in names if is_pooled(n)]):
            raise ValueError(f'"{taken[0]}" names a pooled set. Give that file another `name`')
        if self.answer_template and re.findall(r"{.*?}", self.answer_template) != [
            "{text}",
            "{answer}",
        ]:
            raise ValueError("`answer_template` needs {text}, then {answer}, and no other braces")
        if name := first_repeat(PurePosixPath(name).name for name in self.on_model or ()):
            raise ValueError(f'two models in `on_model` are called "{name}". Rename a folder')
        if self.positions and not any(map(_has_every_token, self.positions)):
            for method in (method for method in self.methods if method in OVER_TOKENS):
                raise ValueError(f"{method} pools over tokens. Add the position all, or SPAN:all")
        if self.answers[0] == self.answers[1]:
            raise ValueError("the two `answers` are the same. Change one")
        if not self.answer_template and (pairs := [m for m in self.methods if m in PAIRED]):
            raise ValueError(
                f'{pairs[0]} needs an `answer_template`, such as "{{text}} That is {{answer}}"'
            )
        return self

    @field_validator("methods", mode="before")
    @classmethod
    def _known_methods(cls, given: Any) -> Any:
        for method in as_list(given):
            if method not in get_args(Method) and ":" not in str(method):
                known = ", ".join(get_args(Method))
                raise ValueError(f'unknown method "{method}". The methods are {known}')
        return given

    def methods_by_position(self) -> dict[str, list[str]]:
        """Gives the methods of single prompts at each position that is read."""
        pooling = [method for method in self.methods if method in OVER_TOKENS]
        linear = [method for method in self.methods if method not in (*PAIRED, *OVER_TOKENS)]
        if self.positions:
            return {name: linear + pooling * _has_every_token(name) for name in self.positions}
        last = {"last": linear} if len(pooling) < len(self.methods) else {}
        return last | ({"all": pooling} if pooling else {})

    def layers_of(self, methods: Sequence[str], depth: int) -> Sequence[int]:
        """Gives the layers at which any of these methods is fitted."""
        if not self.layers and methods and all(method in OVER_TOKENS for method in methods):
            return sorted({max(1, round(share * depth)) for share in MIDDLE_DEPTHS})
        return layers_among(self.layers or "all", depth)

    def grid(self) -> list[Self]:
        stems = "+".join(file.dataset for file in self.files[:3]) + "+more" * (len(self.files) > 3)
        return [self.model_copy(update={"name": self.name or f"classify-{stems}"})]


def _has_every_token(position: str) -> bool:
    return position.rpartition(":")[2] == "all"


def is_pooled(name: str) -> bool:
    return name == POOLED or name.startswith(f"{POOLED}-but-")
