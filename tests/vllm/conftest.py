import os
from pathlib import Path

import pytest


@pytest.fixture
def spawned_ranks(monkeypatch):
    here = Path(__file__).parent
    for folder in (here.parents[1], here / "ranks"):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
