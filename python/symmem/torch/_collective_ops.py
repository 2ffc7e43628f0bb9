"""torch.ops.symmem: reductions, gathers and all-to-alls."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from symmem import _core
from symmem.torch._library import Collective, operation, size_of


def _like_first(tensor: Tensor, *args: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _like_second(buffer: Tensor, tensor: Tensor, *args: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


_REDUCE = "str reduce_op, str group_name"
_OUT = "Tensor(a!) out) -> Tensor(a!)"


def _define_all_reduces(algorithm: str, new: tuple[str, ...], in_place: tuple[str, ...]) -> None:
    @operation(*(f"{name}_out(Tensor input, {_REDUCE}, {_OUT}" for name in new), is_native=True)
    def into(input: Tensor, reduce_op: str, group_name: str, out: Tensor) -> None:
        group = Collective(group_name, input).group
        _core.all_reduce(group, input, out, reduce_op, algorithm=algorithm)

    @operation(
        *(f"{name}(Tensor input, {_REDUCE}) -> Tensor" for name in new),
        fake=_like_first,
        is_native=True,
    )
    def into_new(input: Tensor, reduce_op: str, group_name: str) -> Tensor:
        with Collective(group_name, input).checks():
            out = _like_first(input)
        into(input, reduce_op, group_name, out)
        return out

    @operation(
        *(f"{name}(Tensor(a!) input, {_REDUCE}) -> Tensor(a!)" for name in in_place), is_native=True
    )
    def into_input(input: Tensor, reduce_op: str, group_name: str) -> None:
        into(input, reduce_op, group_name, input)


_define_all_reduces(
    "auto", ("all_reduce", "one_shot_all_reduce"), ("all_reduce_", "two_shot_all_reduce_")
)
_define_all_reduces("multicast", ("multimem_one_shot_all_reduce",), ("multimem_all_reduce_",))


@operation(
    f"two_shot_all_reduce_out(Tensor(a!) input, {_REDUCE}, Tensor(b!) output) -> Tensor(b!)",
    unwritten="input",
    is_native=True,
)
def _two_shot_out(input: Tensor, reduce_op: str, group_name: str, output: Tensor) -> None:
    _core.all_reduce(Collective(group_name, input).group, input, output, reduce_op)


_COPY = f"Tensor symm_buffer, Tensor local_input, {_REDUCE}"


@operation(f"one_shot_all_reduce_copy_out({_COPY}, {_OUT}", is_native=True)
def _copy_out(buffer: Tensor, input: Tensor, reduce_op: str, group_name: str, out: Tensor) -> None:
    call = Collective(group_name, input)
    call.require(
        buffer.numel() == input.numel(),
        f"the input has {input.numel()} elements, but the symmetric buffer {buffer.numel()}; "
        "give them one shape",
    )
    _core.all_reduce(call.group, input, out, reduce_op)


@operation(f"one_shot_all_reduce_copy({_COPY}) -> Tensor", fake=_like_second, is_native=True)
def _copy(buffer: Tensor, input: Tensor, reduce_op: str, group_name: str) -> Tensor:
    with Collective(group_name, input).checks():
        out = _like_first(input)
    _copy_out(buffer, input, reduce_op, group_name, out)
    return out


@operation(
    f"multimem_one_shot_reduce_out(Tensor input, str reduce_op, int root, str group_name, {_OUT}"
)
def _reduce(input: Tensor, reduce_op: str, root: int, group_name: str, out: Tensor) -> None:
    group = Collective(group_name, input).group
    _core.reduce(group, input, out, root, reduce_op, algorithm="multicast")


@operation(
    "reduce_scatter_out(Tensor(a!) input, str group_name, bool split_last_dim, Tensor(b!) output)"
    " -> Tensor(b!)",
    unwritten="input",
)
def _reduce_scatter(input: Tensor, group_name: str, split_last_dim: bool, output: Tensor) -> None:
    call = Collective(group_name, input)
    if not split_last_dim or input.numel() == 0:
        _core.reduce_scatter(call.group, input, output)
        return
    call.require(
        input.shape[:-1] == output.shape[:-1],
        "the input and output must differ only in their last dimension",
    )
    rows = input.shape[:-1].numel()
    with call.checks():
        source, target = input.reshape(rows, -1), output.view(rows, -1)
    _core.reduce_scatter(call.group, source, target, axis=1)


@operation(
    f"multimem_all_gather_out(Tensor input, str group_name, {_OUT}",
    f"_low_contention_all_gather_ce_multicast_out(Tensor tensor, str group_name, {_OUT}",
)
def _multicast_all_gather(input: Tensor, group_name: str, out: Tensor) -> None:
    _core.all_gather(Collective(group_name, out).group, input, out, algorithm="multicast")


@operation(f"all_gather_out(Tensor input, str group_name, {_OUT}", is_native=True)
def _all_gather(input: Tensor, group_name: str, out: Tensor) -> None:
    _core.all_gather(Collective(group_name, input).group, input, out)


@operation(
    "gather_out(Tensor input, int root, str group_name, Tensor(a!)? out) -> ()", is_native=True
)
def _gather(input: Tensor, root: int, group_name: str, out: Tensor | None) -> None:
    _core.gather(Collective(group_name, input).group, input, out, root)


def _gathered(tensor: Tensor, group_name: str) -> Tensor:
    rows = tensor.shape[0] if tensor.dim() else 1
    return tensor.new_empty((rows * size_of(group_name), *tensor.shape[1:]))


def _scattered(tensor: Tensor, reduce_op: str, group_name: str) -> Tensor:
    return tensor.new_empty((tensor.shape[0] // size_of(group_name), *tensor.shape[1:]))


def _least_contention(call: Collective, tensor: Tensor) -> str:
    """Copy engines need the peers' addresses, which only a rendezvous gives."""
    is_in_place = tensor.is_contiguous() and _core._has_window(call.group, tensor.data_ptr())
    return "copy_engine" if is_in_place else "auto"


@operation(
    "_low_contention_all_gather(Tensor tensor, str group_name) -> Tensor",
    "_low_contention_all_gather_ce_multicast(Tensor tensor, str group_name) -> Tensor",
    fake=_gathered,
)
def _low_contention_all_gather(tensor: Tensor, group_name: str) -> Tensor:
    call = Collective(group_name, tensor)
    with call.checks():
        out = _gathered(tensor, group_name)
    _core.all_gather(call.group, tensor, out, algorithm=_least_contention(call, tensor))
    return out


@operation(f"_low_contention_reduce_scatter(Tensor tensor, {_REDUCE}) -> Tensor", fake=_scattered)
def _low_contention_reduce_scatter(tensor: Tensor, reduce_op: str, group_name: str) -> Tensor:
    call = Collective(group_name, tensor)
    with call.checks():
        out = _scattered(tensor, reduce_op, group_name)
    _core.reduce_scatter(
        call.group, tensor, out, reduce_op, algorithm=_least_contention(call, tensor)
    )
    return out


@operation("nvshmem_all_to_all(Tensor input, Tensor(a!) out, str group_name) -> Tensor(a!)")
def _all_to_all(input: Tensor, out: Tensor, group_name: str) -> None:
    _core.all_to_all(Collective(group_name, input).group, input, out)


@operation("nvshmem_broadcast(Tensor(a!) input, int root, str group_name) -> Tensor(a!)")
def _broadcast(input: Tensor, root: int, group_name: str) -> None:
    _core.broadcast(Collective(group_name, input).group, input, root)


@operation(
    "nccl_all_to_all_nd(Tensor input, Tensor(a!) out, int scatter_dim, int gather_dim,"
    " str group_name) -> ()"
)
def _all_to_all_nd(
    input: Tensor, out: Tensor, scatter_dim: int, gather_dim: int, group_name: str
) -> None:
    call = Collective(group_name, input)
    call.require(
        {scatter_dim, gather_dim} == {0, 1} and input.dim() in (2, 3) and out.dim() in (2, 3),
        "use tensors of 2 or 3 dimensions, and a scatter_dim and gather_dim of 0 and 1",
    )

    def matrix(tensor: Tensor, cut: int) -> Tensor:
        """A third dimension is that of the ranks, which goes with the one that is cut."""
        if tensor.dim() == 2 or cut == 1:
            return tensor
        return tensor.view(tensor.shape[0] * tensor.shape[1], tensor.shape[2])

    with call.checks():
        source, target = matrix(input, scatter_dim), matrix(out, gather_dim)
    _core.all_to_all(call.group, source, target, (scatter_dim, gather_dim))


@operation(
    "tile_reduce(Tensor in_tile, Tensor(a!) out_tile, int root, str group_name,"
    ' str reduce_op="sum") -> ()'
)
def _tile_reduce(
    in_tile: Tensor, out_tile: Tensor, root: int, group_name: str, reduce_op: str = "sum"
) -> None:
    _multi_root_tile_reduce([in_tile], out_tile, [root], group_name, reduce_op)


@operation(
    "multi_root_tile_reduce(Tensor[] in_tiles, Tensor(a!) out_tile, int[] roots, str group_name,"
    ' str reduce_op="sum") -> ()'
)
def _multi_root_tile_reduce(
    in_tiles: list[Tensor],
    out_tile: Tensor,
    roots: list[int],
    group_name: str,
    reduce_op: str = "sum",
) -> None:
    call = Collective(group_name, *in_tiles or [out_tile])
    call.require(len(set(roots)) == len(roots), f"the roots are {roots}; name each rank once")
    outputs = [out_tile] if call.group.rank in roots else []
    _core.tile_reduce(call.group, in_tiles, roots, outputs, reduce_op)


@operation(
    "nccl_reduce_scatter_offset(Tensor input, Tensor(a!)[] out, str group_name, int dim,"
    ' int[]? offsets=None, int[]? dst_ranks=None, str red_op="sum") -> ()'
)
def _reduce_scatter_offset(
    input: Tensor,
    out: list[Tensor],
    group_name: str,
    dim: int,
    offsets: list[int] | None = None,
    dst_ranks: list[int] | None = None,
    red_op: str = "sum",
) -> None:
    call = Collective(group_name, input)
    ranks = call.group.size
    call.require(input.dim() == 2 and dim in (0, 1), "use a matrix, and a dim of 0 or 1")
    length = input.shape[dim]
    if offsets is None:
        call.require(length % ranks == 0, f"{length} does not divide among {ranks} ranks")
        offsets = [length // ranks * (rank + 1) for rank in range(ranks)]
    bounds = list(pairwise([0, *offsets]))
    call.require(
        all(start <= end <= length for start, end in bounds),
        f"the offsets are {offsets}; use ends that rise from 0 to at most {length}",
    )
    shards = [input.narrow(dim, start, end - start) for start, end in bounds]
    roots = dst_ranks if dst_ranks is not None else [i % ranks for i in range(len(shards))]
    _core.tile_reduce(call.group, shards, roots, out, red_op)


_NORM = "Tensor input, Tensor weight, float epsilon, str group_name"


@operation(
    f"all_reduce_rms_norm_out({_NORM}, Tensor(a!)? out, Tensor(b!)? residual=None,"
    " float weight_offset=0, Tensor(c!)? fp8_out=None, Tensor? scale=None) -> ()",
    is_native=True,
)
def _norm_out(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    group_name: str,
    out: Tensor | None,
    residual: Tensor | None = None,
    weight_offset: float = 0,
    fp8_out: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    """The residual is added to the sum, and replaced by it."""
    call = Collective(group_name, input)
    if fp8_out is not None:
        call.require(fp8_out.dtype == torch.float8_e4m3fn, "fp8_out must be float8_e4m3fn")
    _core.all_reduce_rms_norm(
        call.group, input, out, weight, epsilon, residual, residual, weight_offset, fp8_out, scale
    )


@operation(
    f"all_reduce_rms_norm({_NORM}, Tensor? residual=None, float weight_offset=0)"
    " -> (Tensor, Tensor)",
    fake=lambda input, *args: (_like_first(input), _like_first(input)),
    is_native=True,
)
def _norm(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    group_name: str,
    residual: Tensor | None = None,
    weight_offset: float = 0,
) -> tuple[Tensor, Tensor]:
    """Gives the normalised sum, and the sum, which is the next residual."""
    call = Collective(group_name, input)
    with call.checks():
        out, total = _like_first(input), _like_first(input)
    _core.all_reduce_rms_norm(
        call.group, input, out, weight, epsilon, residual, total, weight_offset
    )
    return out, total


def _fp8_outputs(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    group_name: str,
    residual: Tensor | None = None,
    weight_offset: float = 0,
    scale: Tensor | None = None,
    scale_layout: str = "per_row",
    power_of_two: bool = False,
    row_align: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    rows = math.prod(input.shape[:-1])
    groups = 1 if scale_layout == "per_row" else input.shape[-1] // 128
    if scale is not None:
        scales = input.new_empty(0, dtype=torch.float32)
    elif scale_layout == "groups_by_column":
        padded = (rows + row_align - 1) // row_align * row_align
        scales = input.new_empty(groups, padded, dtype=torch.float32).t()[:rows]
    else:
        scales = input.new_empty(rows, groups, dtype=torch.float32)
    return input.new_empty(input.shape, dtype=torch.float8_e4m3fn), scales, _like_first(input)


@operation(
    f"all_reduce_rms_norm_fp8({_NORM}, Tensor? residual=None, float weight_offset=0,"
    ' Tensor? scale=None, str scale_layout="per_row", bool power_of_two=False, int row_align=1)'
    " -> (Tensor, Tensor, Tensor)",
    fake=_fp8_outputs,
)
def _norm_fp8(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    group_name: str,
    residual: Tensor | None = None,
    weight_offset: float = 0,
    scale: Tensor | None = None,
    scale_layout: str = "per_row",
    power_of_two: bool = False,
    row_align: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the normalised sum in fp8, its scales unless one is given, and the sum."""
    call = Collective(group_name, input)
    call.require(row_align > 0, f"row_align is {row_align}; use a positive number")
    with call.checks():
        fp8, scales, total = _fp8_outputs(
            input, weight, epsilon, group_name, None, 0, scale, scale_layout, False, row_align
        )
    _core.all_reduce_rms_norm(
        call.group,
        input,
        None,
        weight,
        epsilon,
        residual,
        total,
        weight_offset,
        fp8,
        scale,
        scale_output=scales.as_strided([scales.untyped_storage().nbytes() // 4], [1]),
        scale_layout=scale_layout,
        power_of_two=power_of_two,
    )
    return fp8, scales, total
