"""A Ray-distributed activation store and probe farm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError

if TYPE_CHECKING:
    from farm.api.check import check, drifts
    from farm.api.plan import plan
    from farm.api.report import write_report
    from farm.api.run import Outcome, probe, run
    from farm.api.sweep import Sweep
    from farm.exported.export import export
    from farm.exported.probe import Probe
    from farm.store import Store

__all__ = [
    "FarmError",
    "Outcome",
    "Probe",
    "Store",
    "Sweep",
    "check",
    "drifts",
    "export",
    "plan",
    "probe",
    "run",
    "write_report",
]

# Imported on first use, so that querying a store loads neither torch nor Ray.
_HOMES = {
    "check": "farm.api.check",
    "drifts": "farm.api.check",
    "plan": "farm.api.plan",
    "export": "farm.exported.export",
    "Outcome": "farm.api.run",
    "Probe": "farm.exported.probe",
    "probe": "farm.api.run",
    "run": "farm.api.run",
    "Store": "farm.store",
    "Sweep": "farm.api.sweep",
    "write_report": "farm.api.report",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'farm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
