"""Signals on a window's pads, as in include/symmem/device/signals.hpp, and flags in its elements.

A slot has one sender, which turns 0 into 1, and one receiver, which turns it back. So each polls
and then stores, and no atomic operation has to cross a link.
"""

import triton.language as tl

from symmem.triton._machine import (
    device_function,
    store_relaxed,
    store_release,
    sync_all,
    thread,
    threads,
)
from symmem.triton._memory import admit
from symmem.triton._view import (
    BUFFERS,
    CHANNELS,
    MAX_RANKS,
    PADS,
    address_on,
    field,
    is_below,
    rank,
    scalar,
    world_size,
)
from symmem.triton._waits import (
    BARRIER,
    OK,
    OUT_OF_RANGE,
    SIGNAL,
    STOPPED,
    UPDATE,
    WAIT,
    WAIT_UNTIL,
    has_failed,
    may_publish,
    report,
    wait_for,
)


@device_function
def _sync() -> None:
    sync_all(tl.full([], True, tl.int1))


@device_function
def _pass_signal(
    view: tl.tensor,
    peer: tl.tensor,
    channel: tl.tensor,
    operation: tl.constexpr,
    sends: tl.constexpr,
) -> tl.tensor:
    """The calling thread gives a signal, or takes one. False if it gave up."""
    status = tl.full([], OUT_OF_RANGE, tl.int32)
    if is_below(peer, world_size(view)) & is_below(channel, field(view, CHANNELS)):
        first = channel * world_size(view)
        if sends:
            slot = address_on(view, PADS, peer) + 4 * (first + rank(view))
            status = wait_for(view, may_publish(view), peer, slot, 0)
            if status == OK:
                # Release: the block's accesses, gathered by the sync before, precede the flag.
                store_release(slot, 1)
        else:
            slot = address_on(view, PADS, MAX_RANKS) + 4 * (first + peer)
            status = wait_for(view, ~has_failed(view), peer, slot, 1)
            if status == OK:
                store_relaxed(slot, 0)  # Relaxed: it announces nothing but room for the next.
    if status != OK:
        report(view, status, operation, peer, channel)
    return status == OK


@device_function
def signal(view: tl.tensor, peer: tl.tensor, channel: tl.tensor = 0) -> tl.tensor:
    """Raises this rank's flag on the peer, after the block's writes so far. False if it gave up."""
    _sync()
    ok = tl.full([], True, tl.int1)
    if thread() == 0:
        ok = _pass_signal(view, scalar(peer), scalar(channel), SIGNAL, True)
    return sync_all(ok)


@device_function
def wait(view: tl.tensor, peer: tl.tensor, channel: tl.tensor = 0) -> tl.tensor:
    """Takes one signal from the peer, whose writes so far are then visible. False if it gave up."""
    ok = tl.full([], True, tl.int1)
    if thread() == 0:
        ok = _pass_signal(view, scalar(peer), scalar(channel), WAIT, False)
    return sync_all(ok)


@device_function
def barrier(view: tl.tensor, channel: tl.tensor = None) -> tl.tensor:
    """Meets the block of every other rank that uses the channel. False if it gave up.

    By default the channel is the block's place in the grid.
    """
    if channel is None:
        plane = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
        chosen = scalar(plane) * tl.num_programs(0) + tl.program_id(0)
    else:
        chosen = scalar(channel)
    _sync()
    ok = tl.full([], True, tl.int1)
    for step in tl.static_range(2):
        peer = thread()
        while ok & (peer < world_size(view)):
            # A rank needs no signal from itself, but even one that is alone checks the channel.
            if (peer != rank(view)) | ~is_below(chosen, field(view, CHANNELS)):
                ok = _pass_signal(view, peer, chosen, BARRIER, step == 0)
            peer += threads()
    return sync_all(ok)


@device_function
def _word_on(flags: tl.tensor, owner: tl.tensor, index: tl.tensor) -> tl.tensor:
    kind: tl.constexpr = flags.dtype.element_ty
    tl.static_assert(kind.is_int32() or kind.is_uint32(), "flags are int32 or uint32")
    return address_on(flags, BUFFERS, owner) + 4 * index


@device_function
def update(flags: tl.tensor, peer: tl.tensor, index: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Sets the peer's element, after the block's earlier writes. False if the group has failed."""
    _sync()
    ok = admit(flags, scalar(peer), scalar(index))
    if ok & (thread() == 0):
        ok = may_publish(flags)
        if ok:
            # Release: the block's accesses, gathered by the sync before, precede the flag.
            store_release(_word_on(flags, scalar(peer), scalar(index)), scalar(value))
        else:
            report(flags, STOPPED, UPDATE, scalar(peer), 0)
    return sync_all(ok)


@device_function
def wait_until(flags: tl.tensor, peer: tl.tensor, index: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Waits until this rank's element, which the peer sets, reaches the value. False if it gave up.

    Any number of blocks can wait for one element. It counts as reached for the next 2**31 values,
    so a counter may wrap.
    """
    ok = admit(flags, scalar(peer), scalar(index))
    if ok & (thread() == 0):
        word = _word_on(flags, MAX_RANKS, scalar(index))
        least = scalar(value).to(tl.int32)
        status = wait_for(flags, ~has_failed(flags), scalar(peer), word, least, True)
        ok = status == OK
        if ~ok:
            report(flags, status, WAIT_UNTIL, scalar(peer), 0)
    return sync_all(ok)
