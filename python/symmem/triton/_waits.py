"""Waiting and giving up, as in include/symmem/device/wait.hpp, and on the same records.

All of it is inlined: a call anywhere in a kernel makes ptxas serialise its matrix instructions.
"""

import triton.language as tl

from symmem import _core
from symmem.triton._machine import (
    device_function,
    load_acquire,
    load_relaxed,
    now_ns,
    replace_acquire,
    rest,
    store_relaxed,
    store_release,
)
from symmem.triton._view import FLAGS, HEALTH, IS_QUEUED, MAX_RANKS, SPINS, TIMEOUT_NS, field

# Each is a global of its own, since only those are part of the key of Triton's cache.
_OF = {name: tl.constexpr(value) for name, value in _core._kernel_constants().items()}
OK, STOPPED, OUT_OF_RANGE = _OF["Status::ok"], _OF["Status::stopped"], _OF["Status::out_of_range"]
_TIMEOUT, _PEER_GONE = _OF["Status::timeout"], _OF["Status::peer_gone"]
SIGNAL, WAIT = _OF["Operation::signal"], _OF["Operation::wait"]
UPDATE, WAIT_UNTIL = _OF["Operation::update"], _OF["Operation::wait_until"]
BARRIER = _OF["Operation::window_barrier"]
_HEALTH_STOPPED, _HEALTH_GONE = _OF["Health::stopped"], _OF["Health::gone"]
_HEALTH_FATAL, _HEALTH_EXPIRED = _OF["Health::fatal"], _OF["Health::expired_signal"]
_HEALTH_HEARTBEAT = _OF["Health::heartbeat"]
_FLAGS_FATAL, _FLAGS_EXPIRED = _OF["FaultFlags::fatal"], _OF["FaultFlags::expired_signal"]
_FLAGS_UNSEEN_EXPIRY = _OF["FaultFlags::has_unseen_expiry"]
_FLAGS_RENEWED, _FLAGS_HEALTH = _OF["FaultFlags::renewed"], _OF["FaultFlags::health"]
_SLOT_WRITTEN, _SLOT_FAULT = _OF["FaultSlot::written"], _OF["FaultSlot::fault"]
_FAULT_STATUS, _FAULT_OPERATION = _OF["Fault::status"], _OF["Fault::operation"]
_FAULT_PEER, _FAULT_CHANNEL = _OF["Fault::peer"], _OF["Fault::channel"]
_FAULT_TIMEOUT, _FAULT_WORDS = _OF["Fault::timeout_ns"], _OF["Fault::mine"]
_LONGEST_GAP_NS = _OF["ThisBlock::kLongestGapNs"]

_LOOK_EVERY_NS = tl.constexpr(1 << 20)


@device_function
def has_failed(view: tl.tensor) -> tl.tensor:
    return load_relaxed(field(view, FLAGS) + _FLAGS_FATAL) != 0


@device_function
def may_publish(view: tl.tensor) -> tl.tensor:
    """Work that follows a failure, or a wait that expired unseen, has no valid data to give."""
    flags = field(view, FLAGS)
    return (load_relaxed(flags + _FLAGS_FATAL) | load_relaxed(flags + _FLAGS_UNSEEN_EXPIRY)) == 0


@device_function
def _pass_on(source: tl.tensor, copy: tl.tensor) -> None:
    # Acquire and release: they pass on what a rank wrote before it went.
    news = load_acquire(source)
    if news != 0:
        store_release(copy, news)


@device_function
def _look_at_health(view: tl.tensor, now: tl.tensor) -> tl.tensor:
    """Health lies across the bus. In each period one thread copies it, and all read the copy."""
    health, flags = field(view, HEALTH), field(view, FLAGS)
    copy = flags + _FLAGS_HEALTH
    period = (now // _LOOK_EVERY_NS).to(tl.int32)
    renewed = load_relaxed(flags + _FLAGS_RENEWED)
    if renewed != period:  # noqa: SIM102 (Triton's `and` evaluates both sides.)
        if replace_acquire(flags + _FLAGS_RENEWED, renewed, period):
            _pass_on(health + _HEALTH_STOPPED, copy + _HEALTH_STOPPED)
            for word in tl.static_range((MAX_RANKS + 31) // 32):
                _pass_on(health + _HEALTH_GONE + 4 * word, copy + _HEALTH_GONE + 4 * word)
            store_relaxed(copy + _HEALTH_HEARTBEAT, load_relaxed(health + _HEALTH_HEARTBEAT))
    return copy


@device_function
def _holds(address: tl.tensor, value: tl.tensor, or_more: tl.constexpr) -> tl.tensor:
    # Acquire: pairs with the release that stored the word.
    beyond = tl.sub(load_acquire(address), value, sanitize_overflow=False)
    return beyond >= 0 if or_more else beyond == 0


@device_function
def wait_for(
    view: tl.tensor,
    may_go_on: tl.tensor,
    peer: tl.tensor,
    address: tl.tensor,
    value: tl.tensor,
    or_more: tl.constexpr = False,
) -> tl.tensor:
    """The calling thread polls a word that `peer` writes. Gives a Status."""
    # The first poll travels together with the loads behind `may_go_on`.
    is_ready = _holds(address, value, or_more)
    status = tl.where(may_go_on, OK, STOPPED)
    spins = field(view, SPINS)
    while may_go_on & ~is_ready & (spins > 0):
        is_ready = _holds(address, value, or_more)
        spins -= 1
    if may_go_on & ~is_ready:
        last_look = now_ns()
        waited = tl.full([], 0, tl.int64)
        most_waited = waited + _LONGEST_GAP_NS
        heartbeat = tl.full([], 0, tl.int32)
        while ~is_ready & (status == OK):
            now = now_ns()
            # A GPU's clock can be set back.
            if (now - last_look >= _LOOK_EVERY_NS) | (now < last_look):
                waited = tl.minimum(waited + tl.maximum(now - last_look, 0), most_waited)
                last_look = now
                health = _look_at_health(view, now)
                # The deadline stands still while the rank's process is stopped.
                beat = load_relaxed(health + _HEALTH_HEARTBEAT)
                if (beat == 0) | (beat != heartbeat):
                    most_waited = waited + _LONGEST_GAP_NS
                heartbeat = beat
                # Acquire: what the peer wrote before it went is visible to the poll below.
                gone = load_acquire(health + _HEALTH_GONE + 4 * (peer >> 5)) >> (peer & 31)
                is_stopped = has_failed(view) | (load_relaxed(health + _HEALTH_STOPPED) != 0)
                status = tl.where(waited >= field(view, TIMEOUT_NS), _TIMEOUT, OK)
                status = tl.where(is_stopped, STOPPED, tl.where(gone & 1 != 0, _PEER_GONE, status))
            elif waited > 0:
                rest()
            is_ready = _holds(address, value, or_more)
        status = tl.where(is_ready, OK, status)
    return status


@device_function
def _store_wide(address: tl.tensor, value: tl.tensor) -> None:
    store_relaxed(address, value)
    store_relaxed(address + 4, value >> 32)


@device_function
def report(
    view: tl.tensor,
    status: tl.tensor,
    operation: tl.constexpr,
    peer: tl.tensor,
    channel: tl.tensor,
    element: tl.tensor = 0,
    size: tl.tensor = 0,
) -> None:
    """Tells the host why the calling thread gave up. The first report wins.

    All but an expired signal or wait fail the group.
    """
    flags = field(view, FLAGS)
    is_expiry = (tl.cast(status, tl.int32) == _TIMEOUT) & (operation != BARRIER)
    claim = flags + tl.where(is_expiry, _FLAGS_EXPIRED, _FLAGS_FATAL)
    slot = field(view, HEALTH) + tl.where(is_expiry, _HEALTH_EXPIRED, _HEALTH_FATAL)
    if is_expiry & (field(view, IS_QUEUED) != 0):
        store_relaxed(flags + _FLAGS_UNSEEN_EXPIRY, 1)
    if replace_acquire(claim, 0, 1):
        # The host clears `written` once it has raised an expiry; until then later ones add nothing.
        if load_acquire(slot + _SLOT_WRITTEN) == 0:
            fault = slot + _SLOT_FAULT
            store_relaxed(fault + _FAULT_STATUS, status)
            store_relaxed(fault + _FAULT_OPERATION, operation)
            store_relaxed(fault + _FAULT_PEER, peer)
            store_relaxed(fault + _FAULT_CHANNEL, channel)
            _store_wide(fault + _FAULT_TIMEOUT, field(view, TIMEOUT_NS))
            _store_wide(fault + _FAULT_WORDS, tl.cast(element, tl.int64))
            _store_wide(fault + _FAULT_WORDS + 8, tl.cast(size, tl.int64))
            # Release: the host reads the fault after the flag.
            store_release(slot + _SLOT_WRITTEN, 1)
        if is_expiry:
            store_release(claim, 0)
