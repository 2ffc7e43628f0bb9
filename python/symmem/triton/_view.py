"""A window as a kernel sees it: a table of int64 on the window's device."""

import torch
import torch.distributed as dist
import triton.language as tl
from torch.utils.dlpack import from_dlpack

from symmem import _core
from symmem._types import Timeout
from symmem.triton._machine import IS_INTERPRETED, device_function, load_constant

MAX_RANKS = tl.constexpr(_core._kernel_constants()["kMaxRanks"])

_RANK, _WORLD_SIZE, SIZE, CHANNELS, HEALTH, FLAGS, TIMEOUT_NS, SPINS, IS_QUEUED = map(
    tl.constexpr, range(9)
)
# Two lists of addresses follow. Past the last rank each repeats this rank's, so that no index can
# lead astray, and none has to wait for the number of ranks to be loaded.
BUFFERS = tl.constexpr(9)
PADS = BUFFERS + MAX_RANKS + 1


def view(
    window: _core.Window | torch.Tensor,
    group: dist.ProcessGroup | str | None = None,
    *,
    timeout: Timeout = None,
) -> torch.Tensor:
    """The kernel argument for a window, or for a symmetric tensor and its process group.

    Make it once, before any graph is captured. It keeps the window alive. For a tensor that has had
    no rendezvous it is collective. `timeout` is for the kernel's waits, in place of the group's.
    """
    if isinstance(window, torch.Tensor) and group is not None:
        from symmem.torch._handle import rendezvous, window_over

        rendezvous(window, group)
        own, window = window, window_over(window, group)
    elif isinstance(window, _core.Window) and group is None:
        own = from_dlpack(window.local.__dlpack__())
    else:
        raise TypeError("view takes a symmem.Window alone, or a symmetric tensor and its group")

    if own.is_cuda == IS_INTERPRETED:
        raise ValueError(
            f"the window is on {own.device}, so TRITON_INTERPRET must be "
            f"{'unset' if own.is_cuda else '1'} when triton is imported"
        )
    if own.numel() == 0:
        raise ValueError("the window is empty; give it at least one element")
    channels, health, flags, timeout_ns, spins, is_queued = window._signals(timeout)
    ranks = [*range(window.world_size), *[window.rank] * (MAX_RANKS.value + 1 - window.world_size)]
    buffers = [window.peer(rank).pointer for rank in ranks]
    pads = [window.signal_pad.peer(rank).pointer for rank in ranks]
    if any(address % 16 != 0 for address in buffers):
        raise ValueError("the window is not aligned to 16 bytes; start it at such an offset")

    fields = [window.rank, window.world_size, own.numel(), channels, health, flags, timeout_ns]
    fields += [0 if IS_INTERPRETED else spins, is_queued, *buffers, *pads]
    # Triton takes a pointer's type from its tensor, which tells the kernel the window's.
    table = torch.tensor(fields, dtype=torch.int64, device=own.device).view(own.dtype)
    table.untyped_storage().__dict__["_symmem_window"] = window
    return table


@device_function
def field(view: tl.tensor, index: tl.tensor) -> tl.tensor:
    return load_constant(view.to(tl.int64) + 8 * index)


@device_function
def address_on(view: tl.tensor, addresses: tl.constexpr, peer: tl.tensor) -> tl.tensor:
    index = tl.minimum(tl.cast(peer, tl.uint64), MAX_RANKS)
    return field(view, addresses + index.to(tl.int64))


@device_function
def scalar(value: tl.tensor) -> tl.tensor:
    """A peer, channel or index, which may be a constant, as an int64."""
    wide = tl.cast(value, tl.int64)
    tl.static_assert(len(wide.shape) == 0, "a peer, channel or index is one number, not a block")
    return wide


@device_function
def is_below(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return value.to(tl.uint64) < limit.to(tl.uint64)


@device_function
def rank(view: tl.tensor) -> tl.tensor:
    """This rank's number."""
    return field(view, _RANK).to(tl.int32)


@device_function
def world_size(view: tl.tensor) -> tl.tensor:
    """The number of ranks."""
    return field(view, _WORLD_SIZE).to(tl.int32)
