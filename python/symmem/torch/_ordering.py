"""Keeps the compiler from dropping, merging, repeating or reordering collectives.

When it makes a graph functional, each operation becomes a twin that takes a token from the one
before it and gives one to the next. Torch's own effect tokens do not serve: they refuse operations
that write, end the reuse of operands' buffers, and in torch 2.11 neither hold in Inductor's
schedule nor let a graph be cached.
"""

import operator
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.node import has_side_effect
from torch.utils.checkpoint import CheckpointPolicy

import symmem


class _Pinned(dict[str, Any]):
    """A node's metadata. Checkpointing and autograd retag runs of nodes once they are traced."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in ("recompute", "partitioner_tag") or key not in self:
            super().__setitem__(key, value)


def call(mode: FunctionalTensorMode, twin: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Traces the twin after the graph's last one, and gives its results without the token."""
    proxies = get_proxy_mode()
    if proxies is None:  # Only shapes are being found.
        with mode:
            results = twin(None, *args, **kwargs)
        return results[1:] if isinstance(results, tuple) else ()

    nodes = proxies.tracer.graph.nodes
    first, last = next(iter(nodes), None), next(iter(reversed(nodes)), None)
    # Autograd marks all that it has traced when it starts on the backward pass.
    is_backward = first is not None and first.meta.get("partitioner_tag") == "is_forward"
    # With no memory, the backward pass starts by running all of the forward pass again.
    is_saved = torch._functorch.config.activation_memory_budget != 0
    chain = mode, is_backward and is_saved
    tokens: dict[object, Tensor] = vars(proxies.tracer).setdefault("_symmem_tokens", {})
    with mode:
        results = twin(tokens.get(chain), *args, **kwargs)
    tokens[chain], *rest = results if isinstance(results, tuple) else (results,)

    for node in takewhile(lambda node: node is not last, reversed(nodes)):
        tags: dict[str, Any] = {}
        if node.is_impure() and (is_backward or is_saved):
            tags["partitioner_tag"] = "must_be_in_backward" if is_backward else "must_be_in_forward"
        if node.is_impure() or node.target is operator.getitem:
            node.meta = _Pinned(node.meta | tags | {"recompute": CheckpointPolicy.MUST_SAVE})
    return tuple(rest)


def trace_as(op: Any, library: torch.library.Library, replacement: Callable[..., Any]) -> None:
    """In a functional graph `op` becomes `replacement(mode, ...)`; any other graph keeps it."""
    has_side_effect(op)
    has_side_effect(op.overloadpacket)
    torch.library.register_torch_dispatch(
        op,
        FunctionalTensorMode,
        lambda mode, op, types, args, kwargs: replacement(mode, *args, **kwargs),
        lib=library,
    )


def keep_caches_apart() -> None:
    """The compiler's caches outlive a release, but know its operations only by their names."""
    from torch._inductor import config

    config.unsafe_marked_cacheable_functions["torch.ops.symmem"] = symmem.__version__
