"""How code that only replays graphs, and so makes no call that could raise, learns of a failure."""

import os
from collections.abc import Callable

from symmem import Error, _core

#: Every open group behind torch's process groups.
groups: set[_core.Group] = set()
_callbacks: list[Callable[[Error], object]] = []

os.register_at_fork(after_in_child=groups.clear)


def check() -> None:
    """Raises the failure of any of this process's groups. It does not wait for a GPU."""
    for group in tuple(groups):
        group.check()


def on_failure(callback: Callable[[Error], object]) -> None:
    """From now on, calls it on a new thread for each of this process's groups that fails."""
    _callbacks.append(callback)


def notify(error: Error) -> None:
    for callback in _callbacks:
        callback(error)
