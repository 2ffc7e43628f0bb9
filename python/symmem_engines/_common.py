"""What the plugins share."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import symmem
import symmem.torch
import torch.distributed as dist
from symmem.torch._session import add_alias

Function = Callable[..., Any]


class Patch:
    """Replaces an attribute of an engine's class or module. Making one checks that it is there."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._original = getattr(owner, name)
        self._owner, self._name, self._value = owner, name, value

    def apply(self) -> None:
        setattr(self._owner, self._name, self._value)
        if not isinstance(self._owner, ModuleType) or isinstance(self._original, type):
            return
        # Modules that have imported a function hold it under their own names.
        package = self._owner.__name__.partition(".")[0] + "."
        for name, module in list(sys.modules.items()):
            if name.startswith(package) and vars(module).get(self._name) is self._original:
                setattr(module, self._name, self._value)


def around(owner: object, name: str, hook: Function) -> Patch:
    """The function becomes `hook(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return Patch(owner, name, hooked)


def alias_of(engines_name: str) -> str:
    """A name for torch.ops.symmem that means the same when a compiled graph is loaded again."""
    return f"engine/{engines_name}"


def name_group(group: dist.ProcessGroup, engines_name: str) -> str:
    add_alias(group, alias_of(engines_name))
    return alias_of(engines_name)


def begin_serving(logger: logging.Logger, device: str, groups: dict[str, int]) -> symmem.Group:
    """Once a worker has its groups, given by names and sizes. Gives all ranks' on host memory."""
    assert dist.group.WORLD is not None
    world = symmem.torch.get_group(dist.group.WORLD, "cpu")

    log_once = functools.cache(logger.error)  # A death fails several groups.

    def spread(error: symmem.Error) -> None:
        """The rank that gives out tokens is not in every group that they depend on."""
        log_once("symmem: %s", str(error))
        world.abort(str(error))

    symmem.torch.on_failure(spread)
    if world.rank == 0:
        carried = ", ".join(f"{name} ({size} ranks)" for name, size in groups.items() if size > 1)
        version = symmem.__version__
        logger.info(
            "symmem %s carries the %s collectives of %s", version, device, carried or "none"
        )
    return world


@contextlib.contextmanager
def naming_the_cause() -> Iterator[None]:
    """Gloo may meet a dead rank first, and its error names none. So a group's goes before it."""
    try:
        yield
    except symmem.Error:
        raise
    except RuntimeError:
        for _ in range(50):  # The groups' monitor threads hear of it at about the same time.
            symmem.torch.check()
            time.sleep(0.01)
        raise
