"""Symmetric memory for CPUs and GPUs. For PyTorch's names, import `symmem.torch`."""

import typing as _typing
from pathlib import Path as _Path

from symmem import _core
from symmem._core import *  # noqa: F403
from symmem._types import Error as Error

__version__: str = _core._version()


def get_prefix() -> str:
    """The folder that holds `include`, `lib` and `bin`, for CMAKE_PREFIX_PATH."""
    return str(_Path(__file__).parent)


# A type checker would take a computed list for an empty one.
if not _typing.TYPE_CHECKING:
    __all__ = ["Error", "get_prefix", *(name for name in dir(_core) if not name.startswith("_"))]
