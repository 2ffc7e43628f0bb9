"""Carries CPU memory between hosts over gloo, for the ranks of any torch process group."""

import contextlib
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, Store, Work

#: Whether it is a send, the peer, the tag, and the bytes.
Transfer = tuple[bool, int, int, memoryview]
#: Takes the number of transfers that are complete, and why the next has failed, if it has.
Report = Callable[[int, str], None]
_Batch = tuple[list[Work], Report]

# symmem keeps the deadlines. One of gloo's would close the connections to all peers.
_NO_DEADLINE = timedelta(days=365)
_UNUSED_TAG = 2**31 - 1


class _Watcher:
    """A thread that waits for one channel's transfers, since gloo's cannot be polled."""

    def __init__(self) -> None:
        self.batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._watch, name="symmem-gloo", daemon=True)
        self.thread.start()

    def _watch(self) -> None:
        for works, report in iter(self.batches.get, None):
            for finished, work in enumerate(works):
                try:
                    work.wait(_NO_DEADLINE)
                except RuntimeError as error:
                    report(finished, str(error))
                    break
                report(finished + 1, "")


class GlooEngine:
    """A gloo group of its own, so that no message of the caller's can match one of ours."""

    def __init__(self, store: Store, job: str, rank: int, size: int, timeout: float) -> None:
        # Torch's stubs leave out its methods.
        self._group: Any = torch.distributed.ProcessGroupGloo(
            PrefixStore(f"symmem/{job}/gloo", store),
            rank,
            size,
            timedelta(seconds=min(timeout, _NO_DEADLINE.total_seconds())),
        )
        self._watchers: dict[int, _Watcher] = {}

    def start(self, channel: int, transfers: list[Transfer], report: Report) -> None:
        works: list[Work] = []
        for is_send, peer, tag, memory in transfers:
            begin = self._group.send if is_send else self._group.recv
            try:
                works.append(begin([torch.frombuffer(memory, dtype=torch.uint8)], peer, tag))
            except RuntimeError as error:
                report(len(works), str(error))
                return
        if channel not in self._watchers:
            self._watchers[channel] = _Watcher()
        self._watchers[channel].batches.put((works, report))

    def close(self) -> None:
        """Leaves no thread inside torch, where the interpreter's exit would abort the process."""
        for watcher in self._watchers.values():
            watcher.batches.put(None)
        for watcher in self._watchers.values():
            watcher.thread.join(0.1)
            if watcher.thread.is_alive():
                self._end_waits()
                watcher.thread.join(1)

    def _end_waits(self) -> None:
        """A wait that times out is the one way to make gloo give up on the others."""
        with contextlib.suppress(RuntimeError):
            self._group.recv_anysource([torch.empty(1)], _UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )
