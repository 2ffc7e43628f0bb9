"""Gathers and reduce-scatters that overlap with compute.

Parts move through the group's workspace as plain copies on a side stream. A GPU gives those to its
copy engines, which leaves every multiprocessor to the matmuls.
"""

import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symmem import _core
from symmem.torch._handle import _SymmetricMemory, workspace
from symmem.torch._library import Collective

_ALIGNMENT = 256


def _open(call: Collective, nbytes: int, terms: object) -> _SymmetricMemory:
    """Compares `terms` across the ranks."""
    # Also waits until every rank is done with what the workspace held.
    _core._barrier_over(call.group, nbytes, zlib.crc32(repr(terms).encode()), stream=call.stream)
    return workspace(call.session, call.device, nbytes)


def _barrier(call: Collective) -> None:
    _core.barrier(call.group, stream=call.stream)


def _others(call: Collective) -> list[int]:
    """Starting at the next rank, so that the ranks spread over the links."""
    return [(call.group.rank + step) % call.group.size for step in range(1, call.group.size)]


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def gather_and_consume(
    call: Collective,
    shards: Sequence[Tensor],
    gathered: Sequence[Tensor],
    consume: Callable[[int], object],
    terms: object,
) -> None:
    """Fills `gathered[i][rank]` with each rank's `shards[i]`, and then calls `consume(rank)`."""
    rank = call.group.rank
    offsets = [0]
    for shard in shards:
        offsets.append(offsets[-1] + -(-shard.nbytes // _ALIGNMENT) * _ALIGNMENT)
    scratch = _open(call, offsets[-2] + shards[-1].nbytes, (terms, [s.dtype for s in shards]))

    def slot(owner: int, index: int) -> Tensor:
        return scratch.get_buffer(owner, (shards[index].nbytes,), torch.uint8, offsets[index])

    for index, shard in enumerate(shards):
        gathered[index][rank].copy_(shard)
        slot(rank, index).copy_(_as_bytes(gathered[index][rank]))
    _barrier(call)

    side = call.session.side_stream(call.device)
    arrivals = {}
    with side.after(side.mark_current()):
        for peer in _others(call):
            for index in range(len(shards)):
                _as_bytes(gathered[index][peer]).copy_(slot(peer, index))
            arrivals[peer] = side.mark_current()
    consume(rank)
    for peer, arrival in arrivals.items():
        side.wait_for(arrival)
        consume(peer)
    _barrier(call)


def produce_and_reduce(
    call: Collective,
    produce: Callable[[int, Tensor], None],
    output: Tensor,
    reduce_op: str,
    terms: object,
) -> None:
    """Calls `produce(rank, part)` for each rank's part, and reduces this rank's into `output`."""
    rank, ranks = call.group.rank, call.group.size
    scratch = _open(call, ranks * output.nbytes, (terms, output.dtype, reduce_op))

    def slots(owner: int) -> Tensor:
        return scratch.get_buffer(owner, (ranks, *output.shape), output.dtype)

    side = call.session.side_stream(call.device)
    parts = output.new_empty((ranks - 1, *output.shape))
    sent = None
    for part, peer in zip(parts, _others(call), strict=True):
        produce(peer, part)
        with side.after(side.mark_current()):
            slots(peer)[rank].copy_(part)
            sent = side.mark_current()
    produce(rank, slots(rank)[rank])
    side.wait_for(sent)
    _barrier(call)
    (torch.sum if reduce_op == "sum" else torch.mean)(slots(rank), 0, out=output)
    _barrier(call)
