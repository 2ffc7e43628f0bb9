"""How an operation of torch.ops.symmem is defined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.node import has_side_effect
from torch.utils._pytree import tree_leaves, tree_map

from symmem import _torch_ops
from symmem.torch import _devices, _ordering
from symmem.torch._collectives import Lane
from symmem.torch._session import session_of

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)

DISPATCH_KEYS = ("CPU", "CUDA")
# The second keeps the compiler from running an operation on constants while it traces.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded)

_library = torch.library.Library("symmem", "DEF")


class _RefusalError(ValueError, TypeError, RuntimeError):
    """For a bad argument, stock's native kernels raise the last."""


class Raising(Tensor):
    """Raises the exception in any operation. That is how a native kernel gets one past torch."""

    error: BaseException
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, error: BaseException) -> "Raising":
        self = Tensor._make_wrapper_subclass(cls, (0,), device=_devices.CPU)
        self.error = _RefusalError(*error.args) if type(error) in (ValueError, TypeError) else error
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        raise vars(args[0]).pop("error")  # No cycle, which would keep the operands alive.


@dataclass
class Operation:
    name: str
    schema: torch._C.FunctionSchema
    #: Gives only the new results, and passes tensors to the plain API as they are.
    kernel: Kernel
    fake: Kernel | None
    #: The indices of the arguments that it writes, and of the one that it returns.
    written: list[int]
    returned: int | None
    #: A native kernel takes the usual case, and leaves the others to `kernel`.
    is_native: bool
    #: No schema can state its effect on memory, so torch.compile must not see it.
    is_eager: bool

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd():
            results = self.kernel(*args, **kwargs)
        return self._finish(results, args)

    def run_fake(self, *args: Any, **kwargs: Any) -> Any:
        if torch._guards.CompileContext.try_get() is not None:
            if self.is_eager and not torch.compiler.is_exporting():
                raise UnsupportedOperatorException(getattr(torch.ops.symmem, self.name).default)
            _ordering.keep_caches_apart()
        if self.returned is not None:
            return args[self.returned]
        return self.fake(*args, **kwargs) if self.fake else None

    def trace(self, mode: FunctionalTensorMode, *args: Any, **kwargs: Any) -> Any:
        if self.is_eager and torch.compiler.is_exporting():
            raise RuntimeError(
                f"{self.name} acts on memory that a functional graph would copy; "
                "run the exported program without decomposing it"
            )
        twin = getattr(torch.ops.symmem, f"_ordered_{self.name}").default
        # The compiler rebuilds what is written from its base and strides, which would lose these.
        lazy = [t for t in self._written_in(args) if t.is_conj() or t.is_neg()]
        with mode:
            resolved = {id(view): view.resolve_conj().resolve_neg() for view in lazy}
        operands = tree_map(lambda value: resolved.get(id(value), value), args)
        results = _ordering.call(mode, twin, *operands, **kwargs)
        with mode:
            for view in lazy:
                view.copy_(resolved[id(view)])
        return self._finish(results[0] if len(results) == 1 else results or None, args)

    def _written_in(self, args: tuple[Any, ...]) -> list[Tensor]:
        given = [args[index] for index in self.written if index < len(args)]
        lists = [value if isinstance(value, list) else [value] for value in given]
        return [tensor for tensors in lists for tensor in tensors if tensor is not None]

    def _finish(self, results: Any, args: tuple[Any, ...]) -> Any:
        if self.written:
            torch.autograd.graph.increment_version(self._written_in(args))
        return results if self.returned is None else args[self.returned]

    def with_tokens(self, function: Kernel) -> Kernel:
        """The twin of `run` or `run_fake`."""

        def twin(after: Tensor | None, *args: Any, **kwargs: Any) -> Any:
            results = function(*args, **kwargs)
            token = tree_leaves(args)[0].new_empty(0, dtype=torch.uint8)
            if results is None or self.returned is not None:
                return token
            return token, *(results if isinstance(results, tuple) else (results,))

        return twin

    def implement_natively(
        self, namespace: str, keys: tuple[str, ...], kernel: Kernel, *, is_twin: bool = False
    ) -> None:
        tokens = ["Optional[Tensor]"] if is_twin else []
        _torch_ops.register_kernel(
            namespace,
            f"_ordered_{self.name}" if is_twin else self.name,
            keys,
            fast_path=self.name,
            python_kernel=kernel,
            types=tokens + [str(argument.type) for argument in self.schema.arguments],
            written=[len(tokens) + index for index in self.written],
            returned=None if is_twin else self.returned,
            is_ordered=is_twin,
        )

    def pass_lazy_views(self, library: torch.library.Library, name: str) -> None:
        """Torch's own way of resolving them fails for most operations that write."""
        for key in () if self.is_eager else ("Conjugate", "Negative"):
            library.impl(name, torch.library.fallthrough_kernel, key, allow_override=True)


kernels: dict[str, Operation] = {}


def _register(op: Operation, signature: str, *, is_twin: bool) -> Any:
    name = f"_ordered_{op.name}" if is_twin else op.name
    kernel, fake = (op.with_tokens(f) if is_twin else f for f in (op.run, op.run_fake))
    _library.define(name + signature, tags=_TAGS)
    if op.is_native:
        op.implement_natively("symmem", DISPATCH_KEYS, kernel, is_twin=is_twin)
    else:
        for key in DISPATCH_KEYS:
            _library.impl(name, kernel, key)
    op.pass_lazy_views(_library, name)
    torch.library.register_fake(f"symmem::{name}", fake, lib=_library)
    return getattr(torch.ops.symmem, name).default


def operation(
    *schemas: str,
    fake: Kernel | None = None,
    unwritten: str | None = None,
    is_native: bool = False,
    is_eager: bool = False,
) -> Callable[[K], K]:
    """Makes the function the kernel of each schema. Only new results need a `fake`.

    `unwritten` names an argument that the schema marks as written only because stock's does.
    """

    def define(text: str, kernel: Kernel) -> None:
        schema = torch._C.parse_schema(text)
        marks = {i: a.alias_info for i, a in enumerate(schema.arguments) if a.alias_info}
        written = [index for index in marks if schema.arguments[index].name != unwritten]
        alias = schema.returns[0].alias_info if schema.returns else None
        returned = next(
            (i for i, mark in marks.items() if alias and mark.before_set == alias.before_set), None
        )
        op = Operation(schema.name, schema, kernel, fake, written, returned, is_native, is_eager)
        kernels[op.name] = op

        signature = text.removeprefix(op.name)
        _ordering.trace_as(_register(op, signature, is_twin=False), _library, op.trace)
        # The twin does not return an argument, which the compiler could not trace.
        arguments, _, results = signature.removeprefix("(").rpartition(" -> ")
        results = "Tensor" if alias or not schema.returns else f"(Tensor, {results.strip('()')})"
        has_side_effect(_register(op, f"(Tensor? after, {arguments} -> {results}", is_twin=True))

    def decorate(kernel: K) -> K:
        for schema in schemas:
            define(schema, kernel)
        return kernel

    return decorate


def eager_operation(*schemas: str, fake: Kernel | None = None) -> Callable[[K], K]:
    """An operation at which torch.compile ends its graph.

    It would move accesses across a wait or a signal, and take a peer's memory for scratch.
    """
    return operation(*schemas, fake=fake, is_eager=True)


class Collective(Lane):
    """The start of a collective kernel: its group, and the checks of its arguments."""

    def __init__(self, group_name: str, *tensors: torch.Tensor) -> None:
        self.session = session_of(group_name)
        self.device = tensors[0].device
        self.group = self.session.group(self.device)
        self.stream = _devices.current_stream(self.device)
        self.options = {"lane": 0}


def size_of(group_name: str) -> int:
    return session_of(group_name).size
