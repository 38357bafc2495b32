"""The studies. A new one is a folder here and a line in `KINDS`, or a class of the user's own."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Annotated, Any, TypeAlias

from pydantic import PlainValidator, SerializeAsAny, ValidationInfo

from farm.settings import StudySettings
from farm.studies.classify.settings import ClassifySettings
from farm.studies.quirky.settings import QuirkySettings
from farm.studies.truth_judgment.settings import TruthJudgmentSettings
from farm.util.plugins import load_class

KINDS: Mapping[str, type[StudySettings]] = {
    "truth-judgment": TruthJudgmentSettings,
    "quirky": QuirkySettings,
    "classify": ClassifySettings,
}


def _of_its_kind(given: Any, info: ValidationInfo) -> StudySettings:
    if isinstance(given, StudySettings):
        return given
    if not isinstance(given, dict) or "kind" not in given:
        raise ValueError(f"this should be a mapping with a `kind`, one of {', '.join(KINDS)}")
    kind = str(given["kind"])
    if kind not in KINDS and ":" not in kind:
        raise ValueError(f'unknown kind "{kind}". The kinds are {", ".join(KINDS)}')
    settings = KINDS.get(kind) or load_class(kind, StudySettings)
    return settings.model_validate(given, context=info.context)


_BUILT_IN: Any = reduce(or_, KINDS.values())
AnyStudySettings: TypeAlias = Annotated[
    StudySettings, PlainValidator(_of_its_kind, json_schema_input_type=_BUILT_IN), SerializeAsAny()
]
