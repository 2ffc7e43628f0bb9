"""Calls of the process-group backend that end after they have returned."""

import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from symmem.torch._devices import SideStream


class Work(dist.Work):
    """One call. On a GPU it is done once it has been enqueued, and `wait` orders the streams."""

    #: The stream that must wait for this call before its tensors are let go.
    _lender: torch.cuda.Stream | None = None

    def __init__(
        self,
        sequence: "Sequence",
        action: Callable[[], object],
        inputs: list[Tensor],
        results: list[Tensor],
    ) -> None:
        super().__init__()
        self._sequence = sequence
        self._action: Callable[[], object] | None = action
        self._inputs = inputs  # A GPU reads them after the action has ended.
        self._results = results
        self._start = sequence.side.mark_current()
        self._end: torch.cuda.Event | None = None
        self._error: BaseException | None = None
        self._future: torch.futures.Future[list[Tensor]] | None = None
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._lender = sequence.side.borrow(inputs + results)

    def __del__(self) -> None:
        if self._lender is not None and self._end is not None:
            self._lender.wait_event(self._end)

    def run(self) -> None:
        assert self._action is not None
        side = self._sequence.side
        with side.after(self._start), torch.no_grad():
            try:
                self._action()
            except BaseException as error:
                self._error = error
            self._action = None
            self._end = side.mark_current()
        with self._lock:
            self._done.set()
            future = self._future
        if future is not None:
            self._fulfil(future)

    def _fulfil(self, future: torch.futures.Future[list[Tensor]]) -> None:
        # A future remembers the current stream, for those who wait on it.
        with self._sequence.side.after(self._end):
            future.set_result(self._results)

    def _checked(self, future: torch.futures.Future[list[Tensor]]) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return future.value()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        with self._lock:
            is_new = self._future is None
            if self._future is None:
                device = self._sequence.device
                self._future = torch.futures.Future(
                    devices=[device] if device.type == "cuda" else []
                )
            must_fulfil = is_new and self._done.is_set()
        if must_fulfil:
            self._fulfil(self._future)
        # Only an error from a callback reaches C++, such as DDP's, as an error.
        return self._future.then(self._checked)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not timeout:
            self._sequence.run_until(self)
        elif not self._done.wait(timeout.total_seconds()):
            raise RuntimeError(f"the call did not end within {timeout}; it is still running")
        if self._error is not None:
            raise self._error
        self._sequence.side.wait_for(self._end)
        self._lender = None
        return True

    def is_completed(self) -> bool:
        return self._done.is_set() and (self._end is None or self._end.query())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Tensor]:
        return self._results


class _Finished(dist.Work):
    """Stands for every call that has ended by the time it returns."""

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


FINISHED = _Finished()


class Sequence:
    """Runs calls in order: on a thread of its own, or on one that waits for them anyway."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.side = SideStream(device)
        #: Held by the thread that runs calls.
        self.turn = threading.RLock()
        self.queue: deque[Work] = deque()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._runner: int | None = None
        self._is_closed = False

    def submit(
        self, action: Callable[[], object], inputs: list[Tensor], results: list[Tensor]
    ) -> Work:
        work = Work(self, action, inputs, results)
        self.queue.append(work)
        return work

    def run_in_background(self) -> None:
        if self._runner == threading.get_ident():
            # A future's callback has submitted, and may wait on the one thread that could run it.
            self.run_until()
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="symmem", daemon=True)
            self._thread.start()
        self._wake.set()

    def run_until(self, last: Work | None = None) -> None:
        """Without a `last`, until none is left."""
        while last is None or not last._done.is_set():
            # One call a turn, so that a thread that waits for an earlier one gets in.
            if not self.turn.acquire(timeout=0.001 if last is not None else -1):
                continue
            try:
                if not self.queue or (last is not None and last._done.is_set()):
                    return
                work = self.queue.popleft()
                outer, self._runner = self._runner, threading.get_ident()
                try:
                    work.run()
                finally:
                    self._runner = outer
            finally:
                self.turn.release()
            if isinstance(work._error, KeyboardInterrupt | SystemExit):
                raise work._error

    def _serve(self) -> None:
        while not self._is_closed:
            self._wake.wait()
            self._wake.clear()
            self.run_until()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
