"""Peer pointers, copies, signals and barriers for Triton kernels, with the group's deadline.

Pass a `view()` to the kernel, and from there to the other functions. They run on a GPU, or on host
memory with TRITON_INTERPRET=1.
"""

from symmem.triton._memory import get, local, peer, put
from symmem.triton._signals import barrier, signal, update, wait, wait_until
from symmem.triton._view import rank, view, world_size

__all__ = [
    "barrier",
    "get",
    "local",
    "peer",
    "put",
    "rank",
    "signal",
    "update",
    "view",
    "wait",
    "wait_until",
    "world_size",
]
