"""torch.ops.symmem: exchanges for mixtures of experts, whose counts stay on the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from symmem import _core, _torch_ops
from symmem.torch._library import Collective, kernels, operation, size_of

_ROWS = "Tensor input, Tensor(a!) out"
_TABLE = "Tensor(b!) out_splits_offsets, str group_name"


def _located(rows: Tensor) -> object:
    """Torch gives an empty view no address, but the peers compare where each input starts."""
    storage = rows.untyped_storage()
    start = storage.data_ptr()
    buffer = _core._find_in_allocator(start, storage.nbytes(), None) if rows.numel() == 0 else None
    if buffer is None:
        return rows
    offset = start - buffer.pointer + int(rows.storage_offset()) * rows.itemsize
    return buffer.view(rows.shape, rows.dtype, offset)


@operation(f"all_to_all_vdev({_ROWS}, Tensor in_splits, {_TABLE}) -> ()")
def _vdev(input: Tensor, out: Tensor, splits: Tensor, table: Tensor, group_name: str) -> None:
    _core.all_to_all_vdev(Collective(group_name, input).group, _located(input), out, splits, table)


@operation(f"all_to_all_vdev_2d({_ROWS}, Tensor in_splits, {_TABLE}, int? major_align=None) -> ()")
def _vdev_2d(
    input: Tensor,
    out: Tensor,
    splits: Tensor,
    table: Tensor,
    group_name: str,
    major_align: int | None = None,
) -> None:
    align = 1 if major_align is None else major_align
    _core.all_to_all_vdev_2d(
        Collective(group_name, input).group, _located(input), out, splits, table, align
    )


@operation(f"all_to_all_vdev_2d_offset({_ROWS}, Tensor in_splits_offsets, {_TABLE}) -> ()")
def _vdev_2d_offset(
    input: Tensor, out: Tensor, splits: Tensor, table: Tensor, group_name: str
) -> None:
    _core.all_to_all_vdev_2d_offset(
        Collective(group_name, input).group, _located(input), out, splits, table
    )


def exchange_for(call: Collective, **shape: Any) -> _core.ExpertExchange:
    """Collective the first time for a shape. All of a group's shapes share their memory."""
    cache = call.session.cache
    key, latest = (call.group, *shape.items()), (call.group, "latest expert exchange")
    if key not in cache:
        first = functools.partial(_core.ExpertExchange, call.group)
        make = cache[latest].with_shape if latest in cache else first
        cache[key] = cache[latest] = make(stream=call.stream, **shape)
    exchange: _core.ExpertExchange = cache[key]
    return exchange


def _exchange(
    call: Collective, rows: Tensor, experts: int, top_k: int, max_tokens: int, major_align: int
) -> _core.ExpertExchange:
    """For packed rows, which the native kernels take from now on."""
    shape = {
        "experts": experts,
        "top_k": top_k,
        "hidden": rows.shape[1],
        "max_tokens": max_tokens,
        "major_align": major_align,
    }
    exchange = exchange_for(call, dtype=rows.dtype, **shape)
    _torch_ops.remember_exchange(call.session.name, exchange, like=rows.new_empty(0), **shape)
    return exchange


def _dispatch_outputs(
    tokens: Tensor,
    expert_ids: Tensor,
    experts: int,
    max_tokens: int,
    group_name: str,
    major_align: int = 1,
    capacity: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if capacity is None:
        ranks = size_of(group_name)
        capacity = ranks * max_tokens * expert_ids.shape[1] + experts // ranks * major_align
    # Zeros, since padding takes part in the experts' matmuls and in their gradients.
    return (
        tokens.new_zeros((capacity, tokens.shape[1])),
        tokens.new_empty((2, experts), dtype=torch.int64),
        tokens.new_empty(expert_ids.shape, dtype=torch.int64),
    )


@operation(
    "moe_dispatch(Tensor tokens, Tensor expert_ids, int experts, int max_tokens, str group_name,"
    " int major_align=1, int? capacity=None) -> (Tensor, Tensor, Tensor)",
    fake=_dispatch_outputs,
    is_native=True,
)
def _dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    experts: int,
    max_tokens: int,
    group_name: str,
    major_align: int = 1,
    capacity: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the rows by expert, their table, and the positions that moe_combine needs."""
    call = Collective(group_name, tokens)
    call.require(
        tokens.dim() == expert_ids.dim() == 2 and min(experts, max_tokens, major_align) > 0,
        "use tokens of [count, hidden], expert_ids of [count, top_k], and positive sizes",
    )
    exchange = _exchange(call, tokens, experts, expert_ids.shape[1], max_tokens, major_align)
    with call.checks():
        outputs = _dispatch_outputs(
            tokens, expert_ids, experts, max_tokens, group_name, major_align, capacity
        )
    exchange.dispatch(tokens, expert_ids, *outputs)
    return outputs


def _combine_output(results: Tensor, weights: Tensor, *args: Any) -> Tensor:
    return results.new_empty((weights.shape[0], results.shape[1]))


@operation(
    "moe_combine(Tensor results, Tensor weights, Tensor splits_offsets, Tensor positions,"
    " int max_tokens, str group_name, int major_align=1) -> Tensor",
    fake=_combine_output,
    is_native=True,
)
def _combine(
    results: Tensor,
    weights: Tensor,
    table: Tensor,
    positions: Tensor,
    max_tokens: int,
    group_name: str,
    major_align: int = 1,
) -> Tensor:
    """Each token gets the sum of its experts' results times its weights."""
    call = Collective(group_name, results)
    call.require(
        results.dim() == weights.dim() == table.dim() == 2 and min(max_tokens, major_align) > 0,
        "use results of [rows, hidden], weights of [count, top_k], and what moe_dispatch gave",
    )
    exchange = _exchange(call, results, table.shape[1], weights.shape[1], max_tokens, major_align)
    with call.checks():
        output = _combine_output(results, weights)
        weights = weights.float()
    exchange.combine(results, weights, output, table, positions)
    return output


def _below_autograd(name: str, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.symmem, name).default(*args)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        outputs = _below_autograd("moe_dispatch", *args)
        ctx.save_for_backward(*outputs[1:])
        ctx.settings = args[3:6]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        table, positions = ctx.saved_tensors
        ones = torch.ones_like(positions, dtype=torch.float32)
        tokens_grad = torch.ops.symmem.moe_combine(grads[0], ones, table, positions, *ctx.settings)
        return (tokens_grad, *[None] * 6)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.save_for_backward(*args[:4])
        ctx.settings = args[5:]
        return _below_autograd("moe_combine", *args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # Checkpointing may recompute them, in the caller's modes.
        with torch._C._DisableAutocast():
            return (*_combine_gradients(grads[0], *saved, *ctx.settings), *[None] * 5)


def _combine_gradients(
    grad: Tensor,
    results: Tensor,
    weights: Tensor,
    table: Tensor,
    positions: Tensor,
    group_name: str,
    major_align: int,
) -> tuple[Tensor, Tensor]:
    # The weights' gradient needs each expert's result, which the forward pass only summed.
    # One more row, of zeros, stands for the choices that name no expert.
    returned = results.new_zeros((positions.numel() + 1, results.shape[1]))
    positions = positions % returned.shape[0]
    sent = table.new_empty(table.shape)
    torch.ops.symmem.all_to_all_vdev_2d_offset(results, returned, table, sent, group_name)
    per_expert = grad.float().unsqueeze(1)
    weights_grad = (returned[positions].float() * per_expert).sum(-1).to(weights.dtype)

    weighted = (weights.float().unsqueeze(-1) * per_expert).to(results.dtype).flatten(0, 1)
    in_order = torch.empty_like(returned).index_copy(0, positions.flatten(), weighted)
    results_grad = results.new_zeros(results.shape)
    torch.ops.symmem.all_to_all_vdev_2d(
        in_order, results_grad, sent[0], torch.empty_like(sent), group_name, major_align
    )
    return results_grad, weights_grad


def _differentiate(name: str, function: type[torch.autograd.Function]) -> None:
    """With torch.library.register_autograd, calls that need no gradient would run Python too."""

    def kernel(*args: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return function.apply(*args)
        return _below_autograd(name, *args)

    kernels[name].implement_natively("symmem", ("Autograd",), kernel)


_differentiate("moe_dispatch", _Dispatch)
_differentiate("moe_combine", _Combine)
