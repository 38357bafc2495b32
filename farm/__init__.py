"""A Ray-distributed activation store and probe farm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError

if TYPE_CHECKING:
    from farm.api.check import check, drifts
    from farm.api.plan import plan
    from farm.api.report import write_report
    from farm.api.run import Outcome, probe, run
    from farm.api.score import Scored, score
    from farm.api.sweep import Sweep
    from farm.exported.export import export
    from farm.exported.probe import Probe
    from farm.store import Store

__all__ = ["FarmError", "Outcome", "Probe", "Scored", "Store", "Sweep"]
__all__ += ["check", "drifts", "export", "plan", "probe", "run", "score", "write_report"]

# Each is imported on first use, so that querying a store loads neither torch nor Ray.
_MODULES = {
    **dict.fromkeys(["check", "drifts"], "api.check"),
    **dict.fromkeys(["Outcome", "probe", "run"], "api.run"),
    **dict.fromkeys(["Scored", "score"], "api.score"),
    "plan": "api.plan",
    "write_report": "api.report",
    "Sweep": "api.sweep",
    "export": "exported.export",
    "Probe": "exported.probe",
    "Store": "store",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'farm' has no attribute {name!r}")
    return getattr(import_module(f"farm.{_MODULES[name]}"), name)
