"""The studies. A new one is a package here and a member of `AnyStudySettings`."""

from typing import Annotated, TypeAlias

from pydantic import Field

from farm.studies.quirky.settings import QuirkySettings
from farm.studies.truth_judgment.settings import TruthJudgmentSettings

AnyStudySettings: TypeAlias = Annotated[
    TruthJudgmentSettings | QuirkySettings, Field(discriminator="kind")
]
KINDS = ("truth-judgment", "quirky")
