"""A Ray-distributed activation store and probe farm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError

if TYPE_CHECKING:
    from farm.checking import check, drifts
    from farm.exported.export import export
    from farm.exported.probe import Probe
    from farm.planning import plan
    from farm.report import write_report
    from farm.runner import probe, run
    from farm.store import Store
    from farm.sweep import Sweep

__all__ = [
    "FarmError",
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
    "check": "farm.checking",
    "drifts": "farm.checking",
    "plan": "farm.planning",
    "export": "farm.exported.export",
    "Probe": "farm.exported.probe",
    "probe": "farm.runner",
    "run": "farm.runner",
    "Store": "farm.store",
    "Sweep": "farm.sweep",
    "write_report": "farm.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'farm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
