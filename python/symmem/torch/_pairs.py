"""GPU messages of the process-group backend.

Forming a GPU's group takes every rank, which a message must not need. So each pair of ranks has a
group of its own. It forms on a thread, since the peer may first be busy with another pair.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
from torch import Tensor

from symmem import Error, _core
from symmem.torch import _devices, _failures, _memory
from symmem.torch._session import Session, Store

Operation = Callable[..., object]


class Pair:
    def __init__(self, session: Session, device: torch.device, peer: int) -> None:
        if _devices.is_capturing(device):
            raise RuntimeError("two ranks must trade a message before a graph of one is captured")
        self.peer = peer
        self.ranks = sorted({session.rank, peer})
        self.group: _core.Group | None = None
        self.error: Exception | None = None
        #: Set once there is a group or an error, and all that waited for it has been started.
        self.is_settled = threading.Event()
        self._session = session
        self._device = device
        self._side = _devices.SideStream(device)
        self._lock = threading.Lock()
        self._waiting: list[Callable[[], None]] = []
        threading.Thread(target=self._form, name="symmem-pair", daemon=True).start()

    def start(
        self, operation: Operation, tensor: Tensor, tag: int, timeout: timedelta | None
    ) -> "Message":
        message = Message(self)

        def post() -> None:
            if self.group is None:
                raise self.error or AssertionError
            peer = self.ranks.index(self.peer)
            with self.naming_ranks():
                message.request = _core.start(
                    operation, self.group, tensor, peer, tag=tag, timeout=timeout
                )

        with self._lock:
            if not self.is_settled.is_set():
                ready = self._side.mark_current()
                self._waiting.append(lambda: self._post_later(message, post, ready))
                return message
        post()
        return message

    def _post_later(
        self, message: "Message", post: Callable[[], None], ready: torch.cuda.Event | None
    ) -> None:
        try:
            with self._side.after(ready):
                post()
        except Exception as error:
            message.error = error

    def _form(self) -> None:
        session, store = self._session, Store(self._session.store._store)
        try:
            store._symmem_parent = session.group(_devices.CPU), self.ranks
            self.group = _core.Group.from_store(
                store,
                self.ranks.index(session.rank),
                len(self.ranks),
                device=self._device,
                # Whatever the session's backend is, a pair can form this one alone.
                backend="auto" if _memory.is_automatic(self._device, "cuda") else "cuda",
                timeout=session.timeout,
                name=f"torch/pair/{self.ranks[0]}/{self.ranks[-1]}",
                on_failure=_failures.notify,
            )
            _failures.groups.add(self.group)
        except Exception as error:
            self.error = error
        with self._lock:
            while self._waiting:
                self._waiting.pop(0)()
            self.is_settled.set()

    @contextlib.contextmanager
    def naming_ranks(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(
                f"between ranks {self.ranks[0]} and {self.ranks[-1]}, here called 0 and 1: {error}",
                error.code,
                None if error.rank is None else self.ranks[error.rank],
            ) from None


class Message:
    """A request that may still be waiting for its pair."""

    def __init__(self, pair: Pair) -> None:
        self.source = pair.peer
        self.request: _core.Request | None = None
        self.error: Exception | None = None
        self._pair = pair

    def _started(self, timeout: timedelta | None = None) -> _core.Request:
        if not self._pair.is_settled.wait(timeout.total_seconds() if timeout else None):
            raise Error(
                f"rank {self.source} did not arrive within {timeout}", "timeout", self.source
            )
        if self.request is None:
            raise self.error or AssertionError
        return self.request

    def test(self) -> bool:
        return self._pair.is_settled.is_set() and self._started().test()

    def wait(self, timeout: timedelta | None = None, *, stream: int | None = None) -> None:
        request = self._started(timeout)
        try:
            request.wait(timeout, stream=stream)
        except Error:
            with self._pair.naming_ranks():
                raise

    def on_completion(self, callback: Callable[[], object]) -> None:
        self._started().on_completion(callback)
