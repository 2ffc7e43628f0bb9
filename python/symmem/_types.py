"""The exception, and what arguments may be."""

from datetime import timedelta
from typing import TypeAlias

#: Anything that speaks DLPack or the buffer protocol.
ArrayLike: TypeAlias = object
#: A name such as "float32" or "bf16", or NumPy's or torch's dtype.
DTypeLike: TypeAlias = object
#: "cpu", "cuda:N", or a torch.device.
DeviceLike: TypeAlias = object
#: A stream of torch, CuPy or cuda.core, or its address.
StreamLike: TypeAlias = object
#: Seconds, or text such as "500ms".
Timeout: TypeAlias = float | str | timedelta | None


class Error(RuntimeError):
    """A failure other than a bad argument, which is a ValueError or a TypeError."""

    __module__ = "symmem"

    def __init__(self, message: str, code: str = "system", rank: int | None = None) -> None:
        super().__init__(message)
        #: mismatch, timeout, peer_lost, aborted, out_of_memory, unavailable or system.
        self.code = code
        #: The rank at fault, if there is one.
        self.rank = rank
