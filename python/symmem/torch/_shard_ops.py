"""torch.ops.symmem: all-gather and reduce-scatter along any dimension, of even shards or uneven."""

from torch import Tensor

from symmem import _core
from symmem.torch._library import Collective, operation, size_of
from symmem.torch._session import session_of


def _length(tensor: Tensor, dim: int) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"a tensor of {tensor.dim()} dimensions has no dimension {dim}")
    return tensor.shape[dim]


def _resized(tensor: Tensor, dim: int, length: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = length
    return tensor.new_empty(shape)


def _check_sizes(sizes: list[int], ranks: int) -> None:
    if len(sizes) != ranks or any(size < 0 for size in sizes):
        raise ValueError(f"the sizes are {sizes}; give a length for each of the {ranks} ranks")


def _as_rows(dim: int, *tensors: Tensor) -> tuple[list[Tensor], int | None]:
    """Matrices whose columns start at `dim`, and the axis to cut. One row goes as an array."""
    rows = tensors[0].shape[:dim].numel()
    if rows == 1 or tensors[0].numel() == 0:
        return list(tensors), None
    return [tensor.reshape(rows, -1) for tensor in tensors], 1


def _counts(whole: Tensor, dim: int, sizes: list[int]) -> list[int]:
    each = whole.movedim(dim, 0).shape[1:].numel()
    return [size * each for size in sizes]


def _gathered(input: Tensor, dim: int, group_name: str) -> Tensor:
    return _resized(input, dim, _length(input, dim) * size_of(group_name))


@operation(
    "all_gather(Tensor input, int dim, str group_name) -> Tensor", fake=_gathered, is_native=True
)
def _all_gather(input: Tensor, dim: int, group_name: str) -> Tensor:
    call = Collective(group_name, input)
    with call.checks():
        out = _gathered(input, dim, group_name)
        (source, target), axis = _as_rows(dim, input, out)
    _core.all_gather(call.group, source, target, axis)
    return out


def _scattered(input: Tensor, dim: int, reduce_op: str, group_name: str) -> Tensor:
    length, ranks = _length(input, dim), size_of(group_name)
    if length % ranks != 0:
        raise ValueError(f"{length} does not divide among {ranks} ranks; use reduce_scatter_v")
    return _resized(input, dim, length // ranks)


@operation(
    "reduce_scatter(Tensor input, int dim, str reduce_op, str group_name) -> Tensor",
    fake=_scattered,
    is_native=True,
)
def _reduce_scatter(input: Tensor, dim: int, reduce_op: str, group_name: str) -> Tensor:
    call = Collective(group_name, input)
    with call.checks():
        out = _scattered(input, dim, reduce_op, group_name)
        (source, target), axis = _as_rows(dim, input, out)
    _core.reduce_scatter(call.group, source, target, reduce_op, axis)
    return out


def _gathered_v(input: Tensor, sizes: list[int], dim: int, group_name: str) -> Tensor:
    _length(input, dim)
    _check_sizes(sizes, size_of(group_name))
    return _resized(input, dim, sum(sizes))


@operation(
    "all_gather_v(Tensor input, SymInt[] sizes, int dim, str group_name) -> Tensor",
    fake=_gathered_v,
)
def _all_gather_v(input: Tensor, sizes: list[int], dim: int, group_name: str) -> Tensor:
    """Rank r's input has the length `sizes[r]` along `dim`."""
    call = Collective(group_name, input)
    with call.checks():
        out = _gathered_v(input, sizes, dim, group_name)
    own = sizes[call.group.rank]
    call.require(
        input.shape[dim] == own, f"the input's length is {input.shape[dim]}, but its size is {own}"
    )
    counts = _counts(out, dim, sizes)
    _core.all_gather_v(call.group, input.movedim(dim, 0), out.movedim(dim, 0), counts)
    return out


def _scattered_v(
    input: Tensor, sizes: list[int], dim: int, reduce_op: str, group_name: str
) -> Tensor:
    _length(input, dim)
    _check_sizes(sizes, size_of(group_name))
    return _resized(input, dim, sizes[session_of(group_name).rank])


@operation(
    "reduce_scatter_v(Tensor input, SymInt[] sizes, int dim, str reduce_op, str group_name)"
    " -> Tensor",
    fake=_scattered_v,
)
def _reduce_scatter_v(
    input: Tensor, sizes: list[int], dim: int, reduce_op: str, group_name: str
) -> Tensor:
    """Rank r's result has the length `sizes[r]` along `dim`."""
    call = Collective(group_name, input)
    with call.checks():
        out = _scattered_v(input, sizes, dim, reduce_op, group_name)
    call.require(
        input.shape[dim] == sum(sizes),
        f"the input's length is {input.shape[dim]}, but the sizes add up to {sum(sizes)}",
    )
    counts = _counts(input, dim, sizes)
    _core.reduce_scatter_v(
        call.group, input.movedim(dim, 0), out.movedim(dim, 0), counts, reduce_op
    )
    return out
