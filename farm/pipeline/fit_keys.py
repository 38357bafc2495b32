"""The keys of a fit: its vectors; and all that its fitter holds, its code, and the labels."""

import hashlib
import io
import pickle
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch

from farm import probes
from farm.requests import Fit, Slice
from farm.util.hashing import digest


def input_key(layer: int, sides: Sequence[Slice]) -> str:
    return digest(layer, [side.keys.to_list() for side in sides])


def fit_key(fit: Fit) -> str | None:
    """Returns a fit's cache key, or None if its fitter has no sure identity and is always refit."""
    try:
        return digest(_hash(fit.fitter), _probes_source(), fit.labels)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError):
        return None


def _hash(value: object) -> str:
    pickled = io.BytesIO()
    pickler = _ByValue(pickled, protocol=4)
    pickler.fast = True  # No memo, or equal values would differ by which of them are one object.
    pickler.dump(value)
    return hashlib.sha256(pickled.getbuffer()).hexdigest()


class _ByValue(pickle.Pickler):
    """Replaces what pickle writes by address, in no fixed order, or by name and without code.

    Nothing is ever unpickled.
    """

    def persistent_id(self, value: object) -> object:
        match value:
            case torch.Tensor():
                dense = value.detach().cpu().to_dense().resolve_conj()
                data = dense.flatten().clone(memory_format=torch.contiguous_format)
                raw = data.view(torch.uint8).numpy().tobytes()  # numpy has no bfloat16.
                return "tensor", str(dense.dtype), tuple(dense.shape), raw
            case np.ndarray() if type(value) is np.ndarray and not value.dtype.hasobject:
                return "array", value.dtype.descr, value.shape, value.tobytes()
            case set() | frozenset():
                return type(value), sorted(map(_hash, value)), getattr(value, "__dict__", None)
            case ModuleType():
                return "module", value.__name__, _source(value.__name__)
            case type():
                return "class", [_class(base) for base in value.__mro__]
            case FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                held = value.__defaults__, value.__kwdefaults__, cells
                return "function", _source(value.__module__), value.__code__, held
            case CodeType():
                return "code", value.co_qualname, value.co_code, value.co_consts, value.co_names
        return None


def _class(kind: type) -> tuple[object, ...]:
    # One that a function makes can differ from call to call, with the same source.
    is_local = "<locals>" in kind.__qualname__
    members = {n: m for n, m in vars(kind).items() if is_local and not _is_bookkeeping(n)}
    return kind.__module__, kind.__qualname__, _source(kind.__module__), members


def _is_bookkeeping(name: str) -> bool:
    return name == "_abc_impl" or (name.startswith("__") and name != "__call__")


@cache
def _source(module: str) -> str:
    """Hashes a module's file, so that a fitter whose code has changed is fitted again."""
    if module == "__main__" or module not in sys.modules:
        raise pickle.PicklingError(f"A worker does not have the source of {module}.")
    file = getattr(sys.modules[module], "__file__", None)
    return _hash_files([Path(file)]) if file and file.endswith(".py") else module


@cache
def _probes_source() -> str:
    return _hash_files(sorted(Path(probes.__file__).parent.glob("*.py")))


def _hash_files(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
