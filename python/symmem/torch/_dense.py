"""Torch's collectives, on tensors of any layout and dtype, in terms of ours."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from symmem import _core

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
    options: dict[str, Any]


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself, if its memory holds just its values in order."""
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # The result of a functional collective.
    if tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _store(tensor: Tensor, values: Tensor) -> None:
    if values is not tensor:
        tensor.detach().copy_(values.view(tensor.shape))


def _numbers(tensor: Tensor, op: Any) -> tuple[Tensor, str]:
    """What to reduce, and how."""
    name = _OPERATORS.get(op.op)
    if name is None:  # PREMUL_SUM
        return _dense(tensor.detach() * op.__getstate__()[1]), "sum"
    return _dense(tensor), name


def _check_parts(lane: Lane, parts: list[Tensor], like: Tensor) -> bool:
    """Whether the ranks' parts have one size."""
    if len(parts) != lane.group.size or any(part.dtype != like.dtype for part in parts):
        raise ValueError(f"give a tensor of {like.dtype} for each of the {lane.group.size} ranks")
    return all(part.numel() == parts[0].numel() for part in parts)


def _join(parts: list[Tensor]) -> Tensor:
    return _dense(torch.cat([part.detach().reshape(-1) for part in parts]))


def _spread(joined: Tensor, parts: list[Tensor]) -> None:
    for part, values in zip(parts, joined.split([part.numel() for part in parts]), strict=True):
        _store(part, values)


def all_reduce(lane: Lane, tensor: Tensor, op: Any) -> None:
    values, name = _numbers(tensor, op)
    _core.all_reduce(lane.group, values, None, name, **lane.options)
    _store(tensor, values)


def reduce(lane: Lane, tensor: Tensor, output: Tensor, root: int, op: Any) -> None:
    values, name = _numbers(tensor, op)
    result = _dense(output) if lane.group.rank == root else None
    _core.reduce(lane.group, values, result, root, name, **lane.options)
    if result is not None:
        _store(output, result)


def broadcast(lane: Lane, tensor: Tensor, root: int) -> None:
    values = _dense(tensor)
    _core.broadcast(lane.group, values, root, **lane.options)
    if lane.group.rank != root:
        _store(tensor, values)


def all_gather_single(lane: Lane, output: Tensor, tensor: Tensor) -> None:
    gathered = _dense(output)
    _core.all_gather(lane.group, _dense(tensor), gathered, **lane.options)
    _store(output, gathered)


def all_gather(lane: Lane, parts: list[Tensor], tensor: Tensor) -> None:
    if _check_parts(lane, parts, tensor):
        joined = tensor.new_empty(len(parts) * parts[0].numel())
        all_gather_single(lane, joined, tensor)
        _spread(joined, parts)
        return
    _store(parts[lane.group.rank], _dense(tensor))
    for root, part in enumerate(parts):
        broadcast(lane, part, root)


def reduce_scatter_single(lane: Lane, output: Tensor, tensor: Tensor, op: Any) -> None:
    values, name = _numbers(tensor, op)
    result = _dense(output)
    _core.reduce_scatter(lane.group, values, result, name, **lane.options)
    _store(output, result)


def reduce_scatter(lane: Lane, output: Tensor, parts: list[Tensor], op: Any) -> None:
    if _check_parts(lane, parts, output):
        reduce_scatter_single(lane, output, _join(parts), op)
        return
    for root, part in enumerate(parts):
        reduce(lane, part, output, root, op)


def gather_single(lane: Lane, output: Tensor | None, tensor: Tensor, root: int) -> None:
    gathered = _dense(output) if output is not None and lane.group.rank == root else None
    _core.gather(lane.group, _dense(tensor), gathered, root, **lane.options)
    if output is not None and gathered is not None:
        _store(output, gathered)


def gather(lane: Lane, parts: list[Tensor], tensor: Tensor, root: int) -> None:
    if lane.group.rank != root:
        gather_single(lane, None, tensor, root)
        return
    if not _check_parts(lane, parts, tensor):
        raise ValueError("gather needs tensors of one size")
    joined = tensor.new_empty(len(parts) * parts[0].numel())
    gather_single(lane, joined, tensor, root)
    _spread(joined, parts)


def scatter(lane: Lane, output: Tensor, parts: list[Tensor], root: int) -> None:
    is_root = lane.group.rank == root
    if is_root and not _check_parts(lane, parts, output):
        raise ValueError("scatter needs tensors of one size")
    values = _dense(output)
    _core.scatter(lane.group, _join(parts) if is_root else None, values, root, **lane.options)
    _store(output, values)


def _counts(tensor: Tensor, splits: list[int], ranks: int) -> list[int]:
    rows = tensor.shape[0] if tensor.dim() else 1
    splits = splits or [rows // ranks] * ranks
    if sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"the splits {splits} do not add up to the tensor's {rows} rows")
    return [split * tensor.shape[1:].numel() for split in splits]


def all_to_all_single(
    lane: Lane, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int]
) -> None:
    result = _dense(output)
    if output_splits or input_splits:
        sent = _counts(tensor, input_splits, lane.group.size)
        received = _counts(output, output_splits, lane.group.size)
        _core.all_to_all_v(lane.group, _dense(tensor), sent, result, received, **lane.options)
    else:
        _core.all_to_all(lane.group, _dense(tensor), result, **lane.options)
    _store(output, result)


def all_to_all(lane: Lane, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    _check_parts(lane, inputs, inputs[0])
    _check_parts(lane, outputs, inputs[0])
    received = [part.numel() for part in outputs]
    joined = outputs[0].new_empty(sum(received))
    all_to_all_single(lane, joined, _join(inputs), received, [part.numel() for part in inputs])
    _spread(joined, outputs)


def barrier(lane: Lane) -> None:
    _core.barrier(lane.group, **lane.options)


def send(lane: Lane, tensor: Tensor) -> None:
    _core.send(lane.group, _dense(tensor), 1 - lane.group.rank)


def receive(lane: Lane, tensor: Tensor) -> None:
    values = _dense(tensor)
    _core.receive(lane.group, values, 1 - lane.group.rank)
    _store(tensor, values)
