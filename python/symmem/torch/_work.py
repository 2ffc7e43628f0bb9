"""What a call of the process-group backend returns."""

import contextlib
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from symmem.torch import _devices
from symmem.torch._session import Session
from symmem.torch._workers import Workers

Future = torch.futures.Future[list[Tensor]]

_NO_TIMEOUT = timedelta(0)


class Request(Protocol):
    """A symmem.Request, or one that has yet to be started."""

    @property
    def source(self) -> int | None: ...
    def test(self) -> bool: ...
    def wait(self, timeout: timedelta | None = None, *, stream: int | None = None) -> None: ...
    def on_completion(self, callback: Callable[[], object]) -> None: ...


# A future's callbacks may wait for other requests, so they cannot have the progress thread.
_callbacks = Workers("symmem-future", 16)
# A message's deadline runs only while somebody waits for it, and a future's waiter is not seen.
_deadlines = Workers("symmem-deadline", 1)


def _finished() -> dist.Work:
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return c10d._create_work_from_future(future)


#: For every call that is not async.
FINISHED = _finished()


def _wait_quietly(request: Request) -> None:
    with contextlib.suppress(RuntimeError, ValueError):
        request.wait()


def _is_in_python_hook(caller: FrameType | None) -> bool:
    """Whether a backward pass has called Python code, such as one of DDP's hooks."""
    return (
        caller is not None
        and torch._C._current_graph_task_id() != -1
        and not caller.f_globals.get("__name__", "").startswith("torch.autograd")
    )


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

    def exception(self) -> Exception | None:
        try:
            if self._request is not None:
                self._request.test()
        except (RuntimeError, ValueError) as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future:
        if self._future is None:
            is_on_gpu, caller = self._device.type == "cuda", sys._getframe().f_back
            self._future = self._gpu_future() if is_on_gpu else self._cpu_future(caller)
        return self._future

    def _gpu_future(self) -> Future:
        future = Future(devices=[self._device])
        side = self._session.side_stream(self._device)
        # A future remembers the current stream, for those who wait on it.
        with side.after(side.mark_current() if self._request is None else None):
            self.wait()
            future.set_result(self._results)
        return future

    def _cpu_future(self, caller: FrameType | None) -> Future:
        ended, request, results = Future(), self._request, self._results
        if request is None:
            ended.set_result(results)
            return ended

        def checked(_: Future) -> list[Tensor]:
            request.test()
            return results

        # Only an error from a callback reaches C++, such as DDP's, as an error.
        future: Future = ended.then(checked)
        self._attend(request, caller)
        if self.is_completed():
            ended.set_result(results)
        else:
            request.on_completion(lambda: _callbacks.submit(lambda: ended.set_result(results)))
        return future

    def _attend(self, request: Request, caller: FrameType | None) -> None:
        # A hook's callbacks may make collectives, which must come before the next hook's on every
        # rank. They do if the future is complete at once, as NCCL's are.
        if _is_in_python_hook(caller):
            _wait_quietly(request)


class MessageWork(Work):
    def _attend(self, request: Request, caller: FrameType | None) -> None:
        _deadlines.submit(lambda: _wait_quietly(request))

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
        left, lock = len(self._requests) + 1, threading.Lock()

        def count_down() -> None:
            nonlocal left
            with lock:
                left -= 1
                is_last = left == 0
            if is_last:
                callback()

        for request in self._requests:
            request.on_completion(count_down)
        count_down()
