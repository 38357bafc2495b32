"""A simulated GPU: tensors that compute on the CPU, but refuse what a GPU's tensors refuse."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
TAKE_HOST_TENSORS = (aten.index.Tensor, aten.index_put_.default, aten.copy_.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, data):
        tensor = cls._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device=DEVICE
        )
        tensor.values_on_host = data
        return tensor

    def tolist(self):
        return self.values_on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("The tensor has outlived its device.")


class OtherDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        is_there = any(isinstance(tensor, OnDevice) for tensor in tensors)
        is_mixed = is_there and any(type(t) is not OnDevice and t.dim() for t in tensors)
        if is_mixed and not (operation in TAKE_HOST_TENSORS and isinstance(args[0], OnDevice)):
            raise RuntimeError(f"{operation} has tensors on two devices.")
        if kwargs.get("device"):
            is_there, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        plain, keywords = tree_map_only(OnDevice, lambda t: t.values_on_host, (args, kwargs))
        result = operation(*plain, **keywords)
        if torch.Tag.inplace_view in operation.tags and is_there:
            with torch._C._DisableTorchDispatch():
                args[0].as_strided_(result.shape, result.stride())
        if plain and result is plain[0]:
            return args[0]
        with torch.inference_mode(False):
            return tree_map_only(torch.Tensor, OnDevice, result) if is_there else result
