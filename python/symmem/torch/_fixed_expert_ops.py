"""torch.ops.symmem: the dispatch and the combine with a fixed capacity.

Rows by rank are [ranks * capacity, hidden], and rows by expert [experts, expert_capacity, hidden].
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from symmem import _core
from symmem.torch._expert_ops import exchange_for
from symmem.torch._library import Collective, operation, size_of
from symmem.torch._session import session_of

_DISPATCH = (
    "Tensor tokens, Tensor expert_ids, int experts, int capacity, str group_name,"
    " Tensor? weights=None, Tensor? scales=None, int? expert_capacity=None,"
    " int[]? experts_by_rank=None"
)
_COMBINE = (
    "Tensor results, Tensor routes, Tensor expert_ids, int experts, str group_name,"
    " Tensor? weights=None, int[]? experts_by_rank=None"
)

Arrivals = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _exchange(
    call: Collective,
    payloads: Sequence[Tensor],
    top_k: int,
    capacity: int,
    experts: int,
    experts_by_rank: Sequence[int] | None,
) -> _core.ExpertExchange:
    """One serves many capacities, so that few calls are the first of their shape."""
    row_bytes = [payload.shape[-1] * payload.itemsize for payload in payloads]
    return exchange_for(
        call,
        experts=experts,
        top_k=top_k,
        hidden=row_bytes[0],
        max_tokens=1 << (capacity - 1).bit_length(),
        dtype="uint8",
        side_bytes=tuple(row_bytes[1:]),
        experts_by_rank=tuple(experts_by_rank or ()),
    )


def _arrivals(
    tokens: Tensor,
    expert_ids: Tensor,
    experts: int,
    capacity: int,
    group_name: str,
    weights: Tensor | None = None,
    scales: Tensor | None = None,
    expert_capacity: int | None = None,
    experts_by_rank: Sequence[int] | None = None,
    sent: bool = False,
    *,
    # Zeros, since padding takes part in the experts' matmuls and in their gradients.
    new_rows: Callable[..., Tensor] = Tensor.new_zeros,
) -> Arrivals:
    """The rows, routes, weights, scales and counts. Those that a call lacks are empty."""
    ranks = size_of(group_name)
    own = experts_by_rank[session_of(group_name).rank] if experts_by_rank else experts // ranks
    entries = (ranks * capacity, expert_ids.shape[1])
    rows = entries[:1] if expert_capacity is None else (own, expert_capacity)
    return (
        new_rows(tokens, (*rows, tokens.shape[1])),
        tokens.new_empty(entries, dtype=torch.int32),
        tokens.new_empty((0,) if weights is None else entries, dtype=torch.float32),
        tokens.new_empty(0) if scales is None else new_rows(scales, (*rows, scales.shape[1])),
        tokens.new_empty(0 if expert_capacity is None else own, dtype=torch.int32),
    )


def _dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    experts: int,
    capacity: int,
    group_name: str,
    weights: Tensor | None = None,
    scales: Tensor | None = None,
    expert_capacity: int | None = None,
    experts_by_rank: Sequence[int] | None = None,
    sent: bool = False,
    *,
    only_sends: bool = False,
) -> Arrivals:
    call = Collective(group_name, tokens)
    inputs = [tokens] if scales is None else [tokens, scales]
    call.require(
        all(matrix.dim() == 2 for matrix in (*inputs, expert_ids))
        and min(experts, capacity) > 0
        and min((expert_capacity or 0, *(experts_by_rank or ()))) >= 0,
        "use tokens, scales and expert_ids with a row for each token, and positive sizes",
    )
    exchange = _exchange(call, inputs, expert_ids.shape[1], capacity, experts, experts_by_rank)
    with call.checks():
        arrivals = _arrivals(
            *(tokens, expert_ids, experts, capacity, group_name),
            *(weights, scales, expert_capacity, experts_by_rank),
            new_rows=Tensor.new_empty if only_sends else Tensor.new_zeros,
        )
        weights = None if weights is None else weights.float()
    rows, routes, routed_weights, routed_scales, counts = arrivals
    exchange.dispatch_fixed(
        inputs,
        expert_ids,
        [output.flatten(0, -2) for output in (rows, routed_scales)[: len(inputs)]],
        routes,
        weights,
        routed_weights,
        counts,
        layout="by_rank" if expert_capacity is None else "by_expert",
        phase="send" if only_sends else "receive" if sent else "both",
    )
    return arrivals


def _sums(results: Tensor, routes: Tensor, expert_ids: Tensor, *args: Any) -> Tensor:
    return results.new_empty((expert_ids.shape[0], results.shape[-1]))


def _combine(
    results: Tensor,
    routes: Tensor,
    expert_ids: Tensor,
    experts: int,
    group_name: str,
    weights: Tensor | None = None,
    experts_by_rank: Sequence[int] | None = None,
    sent: bool = False,
    *,
    only_sends: bool = False,
) -> Tensor:
    call = Collective(group_name, results)
    is_by_rank = results.dim() == 2
    call.require(
        results.dim() in (2, 3)
        and routes.dim() == expert_ids.dim() == 2
        and min(experts, routes.shape[0] // call.session.size) > 0,
        "use results laid out as moe_dispatch_fixed's rows, its routes, and its expert_ids",
    )
    call.require(
        weights is None or not is_by_rank,
        "a combine by rank takes no weights; weigh the experts' rows when you add them up",
    )
    capacity = routes.shape[0] // call.session.size
    exchange = _exchange(call, [results], routes.shape[1], capacity, experts, experts_by_rank)
    with call.checks():
        output = _sums(results, routes, expert_ids)
        rows = results.flatten(0, -2)
        weights = None if weights is None else weights.float()
    exchange.combine_fixed(
        rows,
        routes,
        output,
        weights,
        layout="by_rank" if is_by_rank else "by_expert",
        phase="send" if only_sends else "receive" if sent else "both",
    )
    return output


def _send(function: Callable[..., object], *args: Any) -> None:
    function(*args, only_sends=True)


operation(
    f"moe_dispatch_fixed({_DISPATCH}, bool sent=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_arrivals,
)(_dispatch)
operation(f"moe_combine_fixed({_COMBINE}, bool sent=False) -> Tensor", fake=_sums)(_combine)
operation(f"moe_dispatch_send({_DISPATCH}) -> ()")(functools.partial(_send, _dispatch))
operation(f"moe_combine_send({_COMBINE}) -> ()")(functools.partial(_send, _combine))


def _keep_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Arrivals) -> None:
    _, expert_ids, ctx.experts, _, ctx.group_name, weights, scales, _, ctx.by_rank, _ = inputs
    ctx.wanted = [
        given is not None and given.requires_grad for given in (inputs[0], weights, scales)
    ]
    ctx.save_for_backward(output[1], expert_ids)


def _dispatch_gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    routes, expert_ids = ctx.saved_tensors

    def gather(grad: Tensor) -> Tensor:
        summed: Tensor = torch.ops.symmem.moe_combine_fixed(
            grad, routes, expert_ids, ctx.experts, ctx.group_name, None, ctx.by_rank
        )
        return summed

    tokens = gather(grads[0]) if ctx.wanted[0] else None
    weights = gather(grads[2].where(routes >= 0, 0)) if ctx.wanted[1] else None
    scales = gather(grads[3]) if ctx.wanted[2] else None
    return tokens, None, None, None, None, weights, scales, None, None, None


def _keep_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    results, routes, expert_ids, ctx.experts, ctx.group_name, weights, ctx.by_rank, _ = inputs
    ctx.shape = results.shape
    ctx.save_for_backward(routes, expert_ids, weights, None if weights is None else results)


def _combine_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    routes, expert_ids, weights, results = ctx.saved_tensors
    capacity = routes.shape[0] // size_of(ctx.group_name)
    results_grad = torch.ops.symmem.moe_dispatch_fixed(
        grad, expert_ids, ctx.experts, capacity, ctx.group_name, experts_by_rank=ctx.by_rank
    )[0]
    weights_grad = None
    if len(ctx.shape) == 3:
        # One more row, of zeros, stands for the choices whose expert is elsewhere.
        count, hidden = ctx.shape[0] * ctx.shape[1], ctx.shape[2]
        rows = routes.long() % (count + 1)
        per_choice = results_grad.unsqueeze(1).expand(*routes.shape, hidden)
        if weights is not None:
            padded = torch.cat([results.flatten(0, 1), results.new_zeros(1, hidden)])
            weights_grad = (padded[rows].float() * per_choice.float()).sum(-1)
            per_choice = (weights.float().unsqueeze(-1) * per_choice.float()).to(grad.dtype)
        spread = grad.new_zeros(count + 1, hidden).index_put((rows,), per_choice)
        results_grad = spread[:count].view(ctx.shape)
    return results_grad, None, None, None, None, weights_grad, None, None


torch.library.register_autograd(
    "symmem::moe_dispatch_fixed", _dispatch_gradients, setup_context=_keep_dispatch
)
torch.library.register_autograd(
    "symmem::moe_combine_fixed", _combine_gradients, setup_context=_keep_combine
)
