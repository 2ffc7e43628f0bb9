"""Threads for what may block, started when all others are busy."""

import os
import queue
import threading
from collections.abc import Callable


class Workers:
    """Unlike a ThreadPoolExecutor's, they do not hold up the interpreter's exit."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._start_empty()
        os.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._idle, self._spare = threading.Semaphore(0), threading.Semaphore(self._most)

    def submit(self, task: Callable[[], object]) -> None:
        """The task must not raise."""
        self._tasks.put(task)
        if not self._idle.acquire(blocking=False) and self._spare.acquire(blocking=False):
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._tasks.get()()
            self._idle.release()
