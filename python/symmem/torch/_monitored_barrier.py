"""A barrier in which rank 0 says who is missing. It leaves the group usable.

Programs match its errors, so those begin with the words that gloo's do.
"""

import time
from datetime import timedelta

from symmem import Error, _core

#: Far from the tags that users of the same lane choose. Each barrier takes the next.
_FIRST_TAG = 2**30


def monitored_barrier(
    group: _core.Group, number: int, timeout: timedelta, wait_all_ranks: bool
) -> None:
    tag = _FIRST_TAG + number % _FIRST_TAG
    if group.rank == 0:
        _await_peers(group, tag, timeout, wait_all_ranks)
        return
    all_came = bytearray(1)
    try:
        _core.start(_core.send, group, b"", 0, tag=tag).wait()
        _core.start(_core.receive, group, all_came, 0, tag=tag).wait()
        if not all_came[0]:
            raise Error("another rank did not come in time; rank 0's error names it", "timeout")
    except Error as error:
        raise Error(
            f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank 0: {error}",
            error.code,
            error.rank,
        ) from None


def _await_peers(group: _core.Group, tag: int, timeout: timedelta, wait_all_ranks: bool) -> None:
    end = time.monotonic() + timeout.total_seconds()
    peers = range(1, group.size)
    missing: dict[int, Error] = {}
    for peer in peers if timeout else ():
        request = None
        try:
            request = _core.start(_core.receive, group, bytearray(), peer, tag=tag)
            request.wait(max(end - time.monotonic(), 1e-3))
        except Error as error:
            missing[peer] = error
            if request is not None:
                request.cancel()
            if not wait_all_ranks:
                break
    for peer in peers:
        try:
            _core.start(
                _core.send, group, bytes([bool(timeout) and not missing]), peer, tag=tag
            ).wait()
        except Error as error:
            if timeout and not missing:
                missing[peer] = error
    if not timeout and peers:
        raise Error("Rank 0 timed out in monitoredBarrier, whose timeout is 0", "timeout")
    if missing:
        peer, cause = next(iter(missing.items()))
        who = f"Ranks {', '.join(map(str, missing))}" if wait_all_ranks else f"Rank {peer}"
        raise Error(f"{who} failed to pass monitoredBarrier: {cause}", cause.code, peer)
