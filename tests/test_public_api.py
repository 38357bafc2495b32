"""What `import farm` offers."""

import inspect
from typing import Any

import pytest

import farm
from farm.api.sweep import ModelKeys, ModelSettings
from farm.studies.classify.settings import ClassifySettings

FUNCTIONS = [name for name in farm.__all__ if name.islower()]


def test_every_public_name_shows_in_dir_and_has_a_docstring():
    assert {"run", "probe", "export", "Store", "Probe"} <= set(dir(farm))
    assert [name for name in dir(farm) if not getattr(farm, name).__doc__] == []
    assert all(inspect.isfunction(getattr(farm, name)) for name in FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_has_no_untyped_argument(name):
    signature = inspect.signature(getattr(farm, name))
    annotations = [p.annotation for p in signature.parameters.values()]
    assert not {Any, signature.empty} & {*annotations, signature.return_annotation}


def test_the_keywords_of_probe_are_the_keys_of_a_sweep_file():
    study_keys = ClassifySettings.model_fields.keys() - {"kind", "only"}
    assert study_keys <= inspect.signature(farm.probe).parameters.keys()
    assert ModelKeys.__annotations__.keys() == ModelSettings.model_fields.keys() - {"name", "label"}
