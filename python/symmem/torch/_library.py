"""How an operation of torch.ops.symmem is defined."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensorMode

from symmem import _torch_ops
from symmem.torch import _devices
from symmem.torch._session import counting_rejections, session_of

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)

DISPATCH_KEYS = ("CPU", "CUDA")

_library = torch.library.Library("symmem", "DEF")

#: Each operation's kernel, or None for a native one.
kernels: dict[str, Kernel | None] = {}


#: Operations whose effect on memory no schema can state, so that the compiler must not see them.
eager_only: set[str] = set()


def _register(name: str, signature: str, kernel: Kernel | str, fake: Kernel | None) -> None:
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    if isinstance(kernel, str):
        _torch_ops.register_kernel("symmem", name, kernel)
    else:
        for key in DISPATCH_KEYS:
            _library.impl(name, kernel, key)

    def checked_fake(*args: Any, **kwargs: Any) -> Any:
        if name in eager_only and torch._guards.CompileContext.try_get() is not None:
            raise UnsupportedOperatorException(getattr(torch.ops.symmem, name).default)
        assert fake is not None
        return fake(*args, **kwargs)

    torch.library.register_fake(f"symmem::{name}", checked_fake, lib=_library)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def define(schema: str, kernel: Kernel | None = None, fake: Kernel | None = None) -> None:
    """Without a kernel, the native one of that name. Only new results need a `fake`."""
    parsed = torch._C.parse_schema(schema)
    name = parsed.name
    signature = schema.removeprefix(name)
    kernels[name] = kernel
    if not parsed.returns or parsed.returns[0].alias_info is None:
        _register(name, signature, kernel or name, fake if parsed.returns else _nothing)
        return

    # It returns the argument that it writes, which the compiler cannot trace. So there it becomes
    # a twin that returns nothing.
    index = next(
        index
        for index, argument in enumerate(parsed.arguments)
        if argument.alias_info is not None
        and argument.alias_info.before_set == parsed.returns[0].alias_info.before_set
    )

    def written(*args: Any) -> Any:
        return args[index]

    def returning(*args: Any) -> Any:
        assert kernel is not None
        kernel(*args)
        return args[index]

    twin = f"_void_{name}"
    _register(name, signature, returning if kernel else name, written)
    _register(twin, signature.rpartition("->")[0] + "-> ()", kernel or name, _nothing)
    twin_op = getattr(torch.ops.symmem, twin).default

    def trace(mode: FunctionalTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with mode:
            twin_op(*args, **kwargs)
        return args[index]

    torch.library.register_torch_dispatch(
        f"symmem::{name}", FunctionalTensorMode, trace, lib=_library
    )


def operation(*schemas: str, fake: Kernel | None = None) -> Callable[[K], K]:
    """Makes the function the kernel of each schema."""

    def decorate(kernel: K) -> K:
        for schema in schemas:
            define(schema, kernel, fake)
        return kernel

    return decorate


def eager_operation(*schemas: str, fake: Kernel | None = None) -> Callable[[K], K]:
    """An operation at which torch.compile ends its graph.

    It would move accesses across a wait or a signal, and take a peer's memory for scratch.
    """
    eager_only.update(schema.partition("(")[0] for schema in schemas)
    return operation(*schemas, fake=fake)


class Collective:
    """The start of a collective kernel: its group, and the checks of its arguments."""

    def __init__(self, group_name: str, *tensors: torch.Tensor) -> None:
        self.session = session_of(group_name)
        self.device = tensors[0].device
        self.group = self.session.group(self.device)
        self.stream = _devices.current_stream(self.device)
        self.checks = functools.partial(counting_rejections, self.group, self.device)

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            with self.checks():
                raise ValueError(problem)


def size_of(group_name: str) -> int:
    return session_of(group_name).size
