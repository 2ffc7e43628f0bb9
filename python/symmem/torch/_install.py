"""Puts symmem behind PyTorch's own names."""

import functools
import warnings
from typing import Any

import torch

import symmem.torch
from symmem.torch import _library, _ordering

# These need no group, and on a GPU stock's are what ours call.
_CPU_ONLY = ("stream_write_value32_",)
# Stock's schemas have a C++ handle, which only stock can make.
_WITH_HANDLE = (
    "_barrier",
    "_rendezvous",
    "nccl_get_out",
    "nccl_put_signal",
    "nccl_wait_signal",
    "nvshmem_get_out",
)

_TENSOR_WISE, _ROW_WISE = 0, 1


def _forwarder(stock: Any, ours: Any) -> _library.Kernel:
    """Passes the arguments on by name, since releases have changed the fp8 operations' schemas."""
    names = [argument.name for argument in stock._schema.arguments]
    known = {argument.name for argument in ours._schema.arguments}

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        for name in given.keys() - known:
            most = _ROW_WISE if name.startswith("scaling_type") else _TENSOR_WISE
            if given.pop(name) > most:
                _library.Collective(given["group_name"], given["A"]).require(
                    False, f"symmem has no block scaling ({name}); use tensor or row scales"
                )
        if "result_scales" in known:
            given.setdefault("result_scales", [None] * len(given["Bs"]))
        return ours(**given)

    return forward


def _call_in_mode(function: _library.Kernel, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return function(*args, **kwargs)


def _replace_operations() -> torch.library.Library:
    library = torch.library.Library("symm_mem", "FRAGMENT")
    for name, operation in _library.kernels.items():
        ours = getattr(torch.ops.symmem, name).default
        if name in _WITH_HANDLE:
            setattr(torch.ops.symm_mem, name, getattr(torch.ops.symmem, name))
            continue
        if not hasattr(torch.ops.symm_mem, name):
            library.define(str(ours._schema).removeprefix("symmem::"))
            library.impl(name, ours, "CompositeImplicitAutograd")
            continue
        stock = getattr(torch.ops.symm_mem, name).default
        forward = _forwarder(stock, ours)
        keys = ("CPU",) if name in _CPU_ONLY else _library.DISPATCH_KEYS
        for key in (*keys, "Meta"):
            library.impl(name, forward, key, allow_override=True)
        if operation.is_native:
            operation.implement_natively("symm_mem", keys, operation.run)
        operation.pass_lazy_views(library, name)
        _ordering.trace_as(stock, library, functools.partial(_call_in_mode, forward))
    return library


@functools.cache
def _install() -> torch.library.Library:
    """The registrations last as long as their library does."""
    import torch.distributed._symmetric_memory as stock

    from symmem.torch import _inductor

    ours = symmem.torch
    additions = {"deregister_mem_pool", "get_group", "install", "register_mem_pool"}
    for name in set(ours.__all__) - additions:
        setattr(stock, name, getattr(ours, name))
    setattr(torch._C._distributed_c10d, "_SymmetricMemory", ours._SymmetricMemory)  # noqa: B010
    _inductor.adapt()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        return _replace_operations()


def install() -> None:
    """Makes `torch.distributed._symmetric_memory` and `torch.ops.symm_mem` run on symmem.

    For code that cannot be edited. Call it before that code is imported; it cannot be undone.
    """
    _install()
