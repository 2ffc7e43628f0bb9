"""A kernel's accesses to the ranks' elements."""

import triton.language as tl

from symmem.triton._machine import device_function, thread
from symmem.triton._view import (
    BUFFERS,
    MAX_RANKS,
    SIZE,
    address_on,
    field,
    is_below,
    scalar,
    world_size,
)
from symmem.triton._waits import OUT_OF_RANGE, UPDATE, report


@device_function
def admit(view: tl.tensor, peer: tl.tensor, element: tl.tensor) -> tl.tensor:
    """Whether the peer and the element exist. If not, it fails the group."""
    size = field(view, SIZE)
    exists = is_below(peer, world_size(view)) & is_below(element, size)
    if ~exists & (thread() == 0):
        report(view, OUT_OF_RANGE, UPDATE, peer, 0, element, size)
    return exists


@device_function
def _admit_all(view: tl.tensor, peer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """One answer for the whole block, since a mask for each element would forbid wide accesses."""
    unsigned = tl.cast(offsets, tl.int64).to(tl.uint64)  # A negative one is the furthest.
    if mask is not None:
        unsigned = tl.where(mask, unsigned, 0)
    furthest = unsigned if len(unsigned.shape) == 0 else tl.max(unsigned)
    # The interpreter cannot broadcast the result of a comparison of scalars.
    exists = tl.where(admit(view, peer, furthest.to(tl.int64)), True, False)
    return exists if mask is None else mask & exists


@device_function
def _start_on(view: tl.tensor, peer: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address_on(view, BUFFERS, peer).to(view.dtype), 16)


@device_function
def local(view: tl.tensor) -> tl.tensor:
    """A pointer to this rank's first element."""
    return _start_on(view, MAX_RANKS)


@device_function
def peer(view: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """A pointer to that rank's first element. A bad rank fails the group, and gives local()."""
    admit(view, scalar(rank), scalar(0))
    return _start_on(view, scalar(rank))


@device_function
def put(
    view: tl.tensor, peer: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor = None
) -> None:
    """Stores to the peer's elements. A bad peer or offset fails the group, and stores nothing."""
    inside = _admit_all(view, scalar(peer), offsets, mask)
    tl.store(_start_on(view, scalar(peer)) + offsets, values, inside)


@device_function
def get(view: tl.tensor, peer: tl.tensor, offsets: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    """Loads the peer's elements, and zeros where masked. A bad peer or offset fails the group."""
    inside = _admit_all(view, scalar(peer), offsets, mask)
    return tl.load(_start_on(view, scalar(peer)) + offsets, inside, 0.0)
