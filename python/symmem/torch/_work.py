"""What a call of the process-group backend returns."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from symmem.torch import _devices
from symmem.torch._session import Session

Future = torch.futures.Future[list[Tensor]]

_NO_TIMEOUT = timedelta(0)


class Request(Protocol):
    """A symmem.Request, or one that has yet to be started."""

    @property
    def source(self) -> int | None: ...
    def test(self) -> bool: ...
    def wait(self, timeout: timedelta | None = None, *, stream: int | None = None) -> None: ...
    def on_completion(self, callback: Callable[[], object]) -> None: ...


class _Callbacks(threading.local):
    #: Whether this thread is in a future's callbacks, which keeps it from any other request.
    are_running = False


_callbacks = _Callbacks()


class Work(dist.Work):
    """On a GPU, `wait` and the future order streams, as NCCL's do."""

    _future: Future | None = None

    def __init__(
        self, request: Request | None, results: list[Tensor], session: Session, device: torch.device
    ) -> None:
        """Without a request, the call has ended, or has been enqueued on the current stream."""
        super().__init__()
        self._request = request
        self._results = results
        self._session = session
        self._device = device

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if self._request is not None:
            self._request.wait(timeout or None, stream=_devices.current_stream(self._device))
        return True

    def synchronize(self) -> None:
        if self._device.type == "cuda":
            self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        with contextlib.suppress(RuntimeError, ValueError):
            return self._request is None or self._request.test()
        return True

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future:
        if self._future is None:
            self._future = self._gpu_future() if self._device.type == "cuda" else self._cpu_future()
        return self._future

    def _gpu_future(self) -> Future:
        future = Future(devices=[self._device])
        side = self._session.side_stream(self._device)
        # A future remembers the current stream, for those who wait on it.
        with side.after(side.mark_current() if self._request is None else None):
            self.wait()
            future.set_result(self._results)
        return future

    def _cpu_future(self) -> Future:
        ended, request, results = Future(), self._request, self._results
        if request is None:
            ended.set_result(results)
            return ended

        def checked(_: Future) -> list[Tensor]:
            request.test()
            return results

        def end() -> None:
            were_running, _callbacks.are_running = _callbacks.are_running, True
            try:
                ended.set_result(results)
            finally:
                _callbacks.are_running = were_running

        # Only an error from a callback reaches C++, such as DDP's, as an error.
        future: Future = ended.then(checked)
        if _callbacks.are_running:
            # The caller may wait on the future, and this is the thread that would complete it.
            with contextlib.suppress(RuntimeError, ValueError):
                request.wait()
        request.on_completion(end)
        return future


class ReceiveWork(Work):
    def source_rank(self) -> int:
        assert self._request is not None
        if (source := self._request.source) is None:
            raise RuntimeError("the sender is not known yet; call wait() first")
        return source

    _source_rank = source_rank


class Together:
    """Several requests as one."""

    source = None

    def __init__(self, requests: list[Request]) -> None:
        self._requests = requests

    def test(self) -> bool:
        return all(request.test() for request in self._requests)

    def wait(self, timeout: timedelta | None = None, *, stream: int | None = None) -> None:
        for request in self._requests:
            request.wait(timeout, stream=stream)

    def on_completion(self, callback: Callable[[], object]) -> None:
        if not self._requests:
            callback()
            return
        first, *rest = self._requests
        first.on_completion(lambda: Together(rest).on_completion(callback))
