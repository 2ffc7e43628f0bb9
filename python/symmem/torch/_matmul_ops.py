"""torch.ops.symmem: tensor-parallel matmuls, on torch's own GEMMs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from symmem.torch._library import Collective, operation, size_of
from symmem.torch._pipelines import gather_and_consume, produce_and_reduce


def _dtype_of(code: Any) -> Any:
    """Lists of dtypes reach a Python kernel as torch's codes for them."""
    if not isinstance(code, int):
        return code
    return torch.ops.aten.empty([0], dtype=code, device="meta").dtype


@dataclass
class _Weight:
    """A matrix B, and how to multiply by it. With a scale, in fp8."""

    matrix: Tensor
    dtype: torch.dtype
    scale: Tensor | None = None
    bias: Tensor | None = None
    result_scale: Tensor | None = None
    use_fast_accum: bool = False

    def check(self, a: Tensor) -> None:
        b = self.matrix
        if a.dim() < 2 or b.dim() != 2 or b.device != a.device:
            raise ValueError("use an A of 2 or more dimensions and a B of 2, on one device")
        if self.scale is None and b.dtype != a.dtype:
            raise ValueError(f"A is {a.dtype}, but B is {b.dtype}; use one dtype")

    def columns(self, part: slice) -> "_Weight":
        scale = self.scale
        if scale is not None and scale.numel() > 1:
            scale = scale[..., part]
        bias = None if self.bias is None else self.bias[part]
        return replace(self, matrix=self.matrix[:, part], scale=scale, bias=bias)

    def multiply(self, a: Tensor, a_scale: Tensor | None, out: Tensor) -> None:
        if self.scale is None or a_scale is None:
            torch.mm(a, self.matrix, out=out)
        elif a.is_cuda:
            torch._scaled_mm(
                a,
                self.matrix,
                a_scale,
                self.scale,
                self.bias,
                self.result_scale,
                self.dtype,
                self.use_fast_accum,
                out=out,
            )
        else:
            product = a.float() @ self.matrix.float() * a_scale * self.scale
            out.copy_(product if self.bias is None else product + self.bias)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    """A matrix in which the parts along `dim` are runs of rows."""
    return torch.flatten(tensor.movedim(dim, 0), 0, -2)


def _check_dim(a: Tensor, dim: int) -> None:
    if not 0 <= dim < a.dim():
        raise ValueError(f"the dimension is {dim}; use 0 to {a.dim() - 1}")


def _check_inner(length: int, weight: _Weight) -> None:
    if length != weight.matrix.shape[0]:
        raise ValueError(f"A has {length} columns, but B {weight.matrix.shape[0]} rows")


def _gather_outputs(
    shard: Tensor, weights: list[_Weight], dim: int, ranks: int
) -> tuple[Tensor, list[Tensor]]:
    """The gathered A and the products. The gathered dimension is the outermost in memory."""
    _check_dim(shard, dim)
    shape = list(shard.shape)
    shape[dim] *= ranks
    for weight in weights:
        weight.check(shard)
        _check_inner(shape[-1], weight)
    outermost = dim if dim < shard.dim() - 1 else 0
    shape.insert(0, shape.pop(outermost))
    return shard.new_empty(shape).movedim(0, outermost), [
        shard.new_empty((*shape[:-1], weight.matrix.shape[1]), dtype=weight.dtype).movedim(
            0, outermost
        )
        for weight in weights
    ]


def _gather_and_multiply(
    shard: Tensor, scale: Tensor | None, weights: list[_Weight], dim: int, group_name: str
) -> tuple[Tensor, list[Tensor]]:
    call = Collective(group_name, shard)
    ranks = call.group.size
    with call.checks():
        whole, products = _gather_outputs(shard, weights, dim, ranks)
        is_per_row = scale is not None and scale.shape == (*whole.shape[:-1], 1)
        is_sharded = not is_per_row and scale is not None and scale.shape == (*shard.shape[:-1], 1)
        if not (scale is None or is_per_row or is_sharded or scale.numel() == 1):
            raise ValueError(f"A_scale is {list(scale.shape)}; give one scale, or one for each row")

    terms = shard.shape, dim
    if dim == shard.dim() - 1:
        # No part's product is final, so the matmuls wait for all: they then round only once.
        parts = shard.new_empty((ranks, *shard.shape))
        pieces = whole.chunk(ranks, -1)
        gather_and_consume(call, [shard], [parts], lambda r: pieces[r].copy_(parts[r]), terms)
        row_scale = scale.flatten(0, -2) if scale is not None and is_per_row else scale
        for weight, product in zip(weights, products, strict=True):
            weight.multiply(_rows(whole, 0), row_scale, _rows(product, 0))
        return whole, products

    def by_rank(tensor: Tensor) -> Tensor:
        rows = _rows(tensor, dim)
        return torch.unflatten(rows, 0, (ranks, rows.shape[0] // ranks))

    shards, gathered = [_rows(shard, dim)], [by_rank(whole)]
    scales: list[Tensor | None] = [scale] * ranks
    if scale is not None and is_sharded:
        shards.append(_rows(scale, dim))
        gathered.append(scale.new_empty((ranks, *shards[1].shape)))
        scales = list(gathered[1])
    elif scale is not None and is_per_row:
        scales = list(by_rank(scale).contiguous())

    def consume(rank: int) -> None:
        for weight, product in zip(weights, products, strict=True):
            weight.multiply(gathered[0][rank], scales[rank], by_rank(product)[rank])

    gather_and_consume(call, shards, gathered, consume, terms)
    return whole, products


def _gather_fake(
    shard: Tensor, scale: Tensor | None, weights: list[_Weight], dim: int, group_name: str
) -> tuple[Tensor, list[Tensor]]:
    return _gather_outputs(shard, weights, dim, size_of(group_name))


def _scatter_shape(a: Tensor, weight: _Weight, reduce_op: str, dim: int, ranks: int) -> list[int]:
    weight.check(a)
    _check_inner(a.shape[-1], weight)
    _check_dim(a, dim)
    if reduce_op not in ("sum", "avg"):
        raise ValueError(f"reduce_op is {reduce_op!r}; use 'sum' or 'avg'")
    shape = [*a.shape[:-1], weight.matrix.shape[1]]
    if shape[dim] % ranks != 0:
        raise ValueError(f"{shape[dim]} does not divide among {ranks} ranks; pad it")
    shape[dim] //= ranks
    return shape


def _multiply_and_scatter(
    a: Tensor, scale: Tensor | None, weight: _Weight, reduce_op: str, dim: int, group_name: str
) -> Tensor:
    call = Collective(group_name, a)
    ranks = call.group.size
    with call.checks():
        shape = _scatter_shape(a, weight, reduce_op, dim, ranks)
        cuts_columns = dim == a.dim() - 1
        outermost = 0 if cuts_columns else dim
        shape.insert(0, shape.pop(outermost))
        output = a.new_empty(shape, dtype=weight.dtype)
        rows = _rows(a, outermost).contiguous()
        if scale is not None and scale.numel() > 1:
            if scale.numel() != rows.shape[0]:
                raise ValueError("give one A_scale, or one for each row of A")
            scale = _rows(scale.view(*a.shape[:-1], 1), outermost).contiguous()

    def produce(rank: int, out: Tensor) -> None:
        length = out.shape[1 if cuts_columns else 0]
        part = slice(rank * length, (rank + 1) * length)
        if cuts_columns:
            weight.columns(part).multiply(rows, scale, out)
        else:
            is_per_row = scale is not None and scale.numel() > 1
            weight.multiply(
                rows[part], scale[part] if scale is not None and is_per_row else scale, out
            )

    produce_and_reduce(call, produce, _rows(output, 0), reduce_op, (shape, dim))
    return output.movedim(0, outermost).contiguous()


def _scatter_fake(
    a: Tensor, scale: Tensor | None, weight: _Weight, reduce_op: str, dim: int, group_name: str
) -> Tensor:
    shape = _scatter_shape(a, weight, reduce_op, dim, size_of(group_name))
    return a.new_empty(shape, dtype=weight.dtype)


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """The decorated function adapts the schema's arguments, for the kernel and its fake alike."""

    def decorate(adapt: Callable[..., Any]) -> None:
        operation(schema, fake=lambda *args, **kwargs: adapt(fake, *args, **kwargs))(
            lambda *args, **kwargs: adapt(run, *args, **kwargs)
        )

    return decorate


@_define(
    "fused_all_gather_matmul(Tensor A, Tensor[] Bs, int gather_dim, str group_name, *,"
    " bool return_A=True) -> (Tensor?, Tensor[])",
    _gather_and_multiply,
    _gather_fake,
)
def _all_gather_matmul(
    run: Callable[..., Any], a: Tensor, bs: list[Tensor], dim: int, group_name: str, **named: bool
) -> Any:
    whole, products = run(a, None, [_Weight(b, a.dtype) for b in bs], dim, group_name)
    return whole if named.get("return_A", True) else None, products


@_define(
    "fused_all_gather_scaled_matmul(Tensor A, Tensor[] Bs, Tensor A_scale, Tensor[] B_scales,"
    " int gather_dim, str group_name, Tensor?[] biases, Tensor?[] result_scales,"
    " ScalarType?[] out_dtypes, bool[] use_fast_accum) -> (Tensor, Tensor[])",
    _gather_and_multiply,
    _gather_fake,
)
def _all_gather_scaled_matmul(
    run: Callable[..., Any],
    a: Tensor,
    bs: list[Tensor],
    a_scale: Tensor,
    b_scales: list[Tensor],
    dim: int,
    group_name: str,
    *per_matrix: list[Any],
) -> Any:
    if any(len(values) != len(bs) for values in (b_scales, *per_matrix)):
        Collective(group_name, a).require(False, "give each list one entry for each B")
    weights = [
        _Weight(b, _dtype_of(dtype) or b.dtype, scale, bias, result_scale, is_fast)
        for b, scale, bias, result_scale, dtype, is_fast in zip(
            bs, b_scales, *per_matrix, strict=True
        )
    ]
    return run(a, a_scale, weights, dim, group_name)


@_define(
    "fused_matmul_reduce_scatter(Tensor A, Tensor B, str reduce_op, int scatter_dim,"
    " str group_name) -> Tensor",
    _multiply_and_scatter,
    _scatter_fake,
)
def _matmul_reduce_scatter(run: Callable[..., Any], a: Tensor, b: Tensor, *rest: Any) -> Any:
    return run(a, None, _Weight(b, a.dtype), *rest)


@_define(
    "fused_scaled_matmul_reduce_scatter(Tensor A, Tensor B, Tensor A_scale, Tensor B_scale,"
    " str reduce_op, int orig_scatter_dim, int scatter_dim_after_maybe_reshape, str group_name,"
    " SymInt[]? output_shape, Tensor? bias=None, Tensor? result_scale=None,"
    " ScalarType? out_dtype=None, bool use_fast_accum=False) -> Tensor",
    _multiply_and_scatter,
    _scatter_fake,
)
def _scaled_matmul_reduce_scatter(
    run: Callable[..., Any],
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    reduce_op: str,
    dim: int,
    dim_as_passed: int,
    group_name: str,
    output_shape: list[int] | None,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Any:
    if output_shape:  # The compiler may have flattened A, which `dim` does not know of.
        if a.dim() == 0 or math.prod(output_shape[:-1]) != math.prod(a.shape[:-1]):
            Collective(group_name, a).require(False, "give an output_shape with A's rows")
        a = a.reshape(*output_shape[:-1], a.shape[-1])
    weight = _Weight(b, out_dtype or a.dtype, b_scale, bias, result_scale, use_fast_accum)
    return run(a, a_scale.contiguous(), weight, reduce_op, dim, group_name)
