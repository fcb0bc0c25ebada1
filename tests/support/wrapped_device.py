"""A torch device named "sim" whose tensors show no storage, as those of lazy backends do not."""

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

backend_registration._setup_privateuseone_for_python_backend("sim")


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        made = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), dtype=host.dtype, device="sim:0"
        )
        made.host = host
        return made

    def __repr__(self):
        return f"Wrapped({self.host})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaves = kwargs.pop("device", None) == torch.device("cpu")
        args_, kwargs = tree_map(lambda x: x.host if isinstance(x, cls) else x, (args, kwargs))
        result = op(*args_, **kwargs)
        if op._schema.is_mutable:
            return args[0]
        return (
            result
            if leaves
            else tree_map(lambda x: cls(x) if isinstance(x, torch.Tensor) else x, result)
        )


_aten = torch.library.Library("aten", "IMPL")
for _name, _make in (("empty.memory_format", torch.empty), ("empty_strided", torch.empty_strided)):
    _aten.impl(
        _name,
        lambda *args, dtype=None, _make=_make, **_: Wrapped(_make(*args, dtype=dtype)),
        "PrivateUse1",
    )
