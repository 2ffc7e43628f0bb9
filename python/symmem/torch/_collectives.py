"""Torch's collectives in terms of ours, which take tensors of any layout, and lists of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from symmem import _core
from symmem.torch import _devices

_SUM = ReduceOp.SUM  # A comparison is five times as fast as the table.
_OPERATORS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "bit_and",
    ReduceOp.BOR: "bit_or",
    ReduceOp.BXOR: "bit_xor",
}


@dataclass(slots=True)
class Lane:
    """Where a call goes."""

    group: _core.Group
    device: torch.device
    options: dict[str, Any]

    @contextlib.contextmanager
    def checks(self) -> Iterator[None]:
        """For all that can raise outside the extension, which counts its own refusals.

        If it does, the peers do not pair their call with this rank's next.
        """
        try:
            yield
        except Exception:
            self.count_rejection()
            raise

    def drain(self) -> None:
        """Before torch reads operands, which earlier calls may still be writing."""
        _core._drain(self.group, _devices.current_stream(self.device))

    def count_rejection(self) -> None:
        stream = _devices.current_stream(self.device)
        _core._count_rejection(self.group, stream, self.options["lane"])

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            self.count_rejection()
            raise ValueError(problem)

    def only(self, items: list[Any]) -> Any:
        """Torch passes a list, with an item for each of a rank's devices."""
        if len(items) != 1:
            self.require(False, f"a rank passes one tensor, not {len(items)}")
        return items[0]

    def sizes_of(self, parts: list[Tensor]) -> list[int]:
        ranks = self.group.size
        self.require(len(parts) == ranks, f"give a tensor for each of the {ranks} ranks")
        return [part.numel() for part in parts]


def _terms(lane: Lane, tensors: Any, op: Any) -> tuple[Any, str]:
    """What to reduce, and how."""
    if name := "sum" if op == _SUM else _OPERATORS.get(op.op):
        return tensors, name
    factor = op.__getstate__()[1]  # PREMUL_SUM

    def scaled(tensor: Tensor) -> Tensor:
        product: Tensor = tensor * factor
        return product.to(tensor.dtype) if tensor.is_floating_point() else product

    lane.drain()
    with lane.checks(), torch.no_grad():
        return scaled(tensors) if isinstance(tensors, Tensor) else [*map(scaled, tensors)], "sum"


def all_reduce(lane: Lane, tensors: list[Tensor], op: Any) -> None:
    for tensor in tensors:
        terms, name = _terms(lane, tensor, op)
        output = None if terms is tensor else tensor
        _core.all_reduce(lane.group, terms, output, name, **lane.options)


def all_reduce_sparse(lane: Lane, tensors: list[Tensor], op: Any) -> None:
    """It blocks, since the sizes come from the peers."""
    tensor, ranks = lane.only(tensors), lane.group.size
    lane.require(tensor.is_sparse, "a sparse tensor must have the COO layout; pass its to_sparse()")
    lane.require(op.op in (ReduceOp.SUM, ReduceOp.AVG), "sparse tensors take only SUM and AVG")
    lane.drain()
    with lane.checks(), torch.no_grad():
        own = tensor.detach().coalesce()
        indices, values = own.indices().t(), own.values()
        counts = indices.new_full((ranks,), len(indices))
    shape = hash((own.sparse_dim(), *own.shape)) % 2**64
    _core._barrier_over(lane.group, own.dim(), shape, **lane.options)
    _core.all_gather(lane.group, counts[:1].clone(), counts, **lane.options)
    rows = counts.tolist()
    lane.group.check()
    gathered = [part.new_empty((sum(rows), *part.shape[1:])) for part in (indices, values)]
    for whole, part in zip(gathered, (indices, values), strict=True):
        all_gather(lane, [list(whole.split(rows))], [part])
    total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce() / ranks if op.op == ReduceOp.AVG else total.coalesce())


def reduce(lane: Lane, tensors: list[Tensor], root: int, op: Any) -> None:
    tensor = lane.only(tensors)
    terms, name = _terms(lane, tensor, op)
    output = tensor if lane.group.rank == root else None
    _core.reduce(lane.group, terms, output, root, name, **lane.options)


def broadcast(lane: Lane, tensors: list[Tensor], root: int) -> None:
    _core.broadcast(lane.group, lane.only(tensors), root, **lane.options)


def all_gather_single(lane: Lane, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    lane.require(len(outputs) == len(inputs), "give an output for each input")
    for output, tensor in zip(outputs, inputs, strict=True):
        _core.all_gather(lane.group, tensor, output, **lane.options)


def all_gather(lane: Lane, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
    parts, tensor = lane.only(outputs), lane.only(inputs)
    sizes = lane.sizes_of(parts)
    if min(sizes) == max(sizes):
        _core.all_gather(lane.group, tensor, parts, **lane.options)
        return
    _core.all_gather_v(lane.group, tensor, parts, sizes, **lane.options)


def all_gather_coalesced(lane: Lane, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
    lane.require(
        all(len(of_rank) == len(inputs) for of_rank in outputs), "give an output for each input"
    )
    for index, tensor in enumerate(inputs):
        all_gather(lane, [[of_rank[index] for of_rank in outputs]], [tensor])


def reduce_scatter_single(lane: Lane, outputs: list[Tensor], inputs: list[Any], op: Any) -> None:
    lane.require(len(outputs) == len(inputs), "give an output for each input")
    for output, tensor in zip(outputs, inputs, strict=True):
        terms, name = _terms(lane, tensor, op)
        _core.reduce_scatter(lane.group, terms, output, name, **lane.options)


def reduce_scatter(lane: Lane, outputs: list[Tensor], inputs: list[list[Tensor]], op: Any) -> None:
    output, parts = lane.only(outputs), lane.only(inputs)
    sizes = lane.sizes_of(parts)
    if min(sizes) == max(sizes):
        reduce_scatter_single(lane, [output], [parts], op)
        return
    lane.require(
        output.numel() == sizes[lane.group.rank],
        "the output must have the size of this rank's part",
    )
    terms, name = _terms(lane, parts, op)
    _core.reduce_scatter_v(lane.group, terms, output, sizes, name, **lane.options)


def _roots_parts(lane: Lane, lists: list[list[Tensor]], root: int) -> list[Tensor] | None:
    if lane.group.rank != root:
        return None
    parts: list[Tensor] = lane.only(lists)
    lane.require(len(set(lane.sizes_of(parts))) == 1, "the root's tensors must have one size")
    return parts


def gather_single(lane: Lane, output: Tensor, tensor: Tensor, root: int) -> None:
    gathered = output if lane.group.rank == root else None
    _core.gather(lane.group, tensor, gathered, root, **lane.options)


def gather(lane: Lane, outputs: list[list[Tensor]], inputs: list[Tensor], root: int) -> None:
    tensor, parts = lane.only(inputs), _roots_parts(lane, outputs, root)
    _core.gather(lane.group, tensor, parts, root, **lane.options)


def scatter(lane: Lane, outputs: list[Tensor], inputs: list[list[Tensor]], root: int) -> None:
    output, parts = lane.only(outputs), _roots_parts(lane, inputs, root)
    _core.scatter(lane.group, parts, output, root, **lane.options)


def _counts(lane: Lane, tensor: Tensor, splits: list[int] | None) -> list[int]:
    rows, ranks = tensor.shape[0] if tensor.dim() else 1, lane.group.size
    if not splits:
        lane.require(rows % ranks == 0, f"{rows} rows do not divide among {ranks} ranks")
        splits = [rows // ranks] * ranks
    lane.require(
        len(splits) == ranks and sum(splits) == rows and min(splits) >= 0,
        f"the splits are {splits}; give one for each rank, adding up to the tensor's {rows} rows",
    )
    return [split * tensor.shape[1:].numel() for split in splits]


def all_to_all_single(
    lane: Lane, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int]
) -> None:
    # With counts even if there are no splits, since a peer may have uneven ones.
    sent, received = _counts(lane, tensor, input_splits), _counts(lane, output, output_splits)
    _core.all_to_all_v(lane.group, tensor, sent, output, received, **lane.options)


def all_to_all(lane: Lane, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    sent, received = lane.sizes_of(inputs), lane.sizes_of(outputs)
    _core.all_to_all_v(lane.group, inputs, sent, outputs, received, **lane.options)


def barrier(lane: Lane) -> None:
    _core.barrier(lane.group, **lane.options)
