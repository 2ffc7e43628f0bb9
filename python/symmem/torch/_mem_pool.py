"""Torch's memory pools over symmetric memory, and their registration with a group."""

import ctypes
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from symmem import _core
from symmem.torch import _devices, _memory, _nccl
from symmem.torch._session import GroupLike, process_group_of, session_of

# An attribute of a MemPool.
_SOURCE = "_symmem_source"

_torch_pools: dict[torch.device, torch.cuda.MemPool] = {}
# By number. They must outlive the memory that they gave.
_allocators: dict[int, Any] = {}


class _Source(NamedTuple):
    """Where a MemPool's segments come from."""

    allocator: int
    device: torch.device

    def pool(self) -> _core.Pool:
        return _core._allocator_pool(self.allocator, self.device.index)


@dataclass
class _Registration:
    """A source's, with one group."""

    group: _core.Group
    mode: str
    #: Torch's NCCL backend, if it registers the segments too.
    nccl: Any
    #: Kept alive, since ranks would free their segments at different times.
    pools: list[torch.cuda.MemPool] = field(default_factory=list)


def _gpu(device: _devices.DeviceLike) -> torch.device:
    resolved = _devices.resolve(device)
    if resolved.type != "cuda":
        raise ValueError("torch has memory pools only on CUDA devices; on the CPU use empty()")
    return resolved


def _new_allocator(device: torch.device) -> int:
    number, allocate, free = _core._new_allocator(_memory.started_pool_for(device).backend)
    _allocators.setdefault(number, torch._C._cuda_customAllocator(allocate, free))
    return number


def get_mempool_allocator(device: _devices.DeviceLike) -> Any:
    """An allocator for a torch.cuda.MemPool of your own. Pools that share one register as one."""
    return _allocators[_new_allocator(_gpu(device))]


def get_mem_pool(device: _devices.DeviceLike) -> torch.cuda.MemPool:
    """Within `torch.cuda.use_mem_pool` of it, every new tensor is in symmetric memory."""
    device = _gpu(device)
    _memory.started_pool_for(device)
    if device not in _torch_pools:
        allocator = _new_allocator(device)
        with torch.cuda.device(device):
            # Unsplit, since NCCL takes all that lies in a window for symmetric.
            pool = torch.cuda.MemPool(_allocators[allocator], no_split=True)
        setattr(pool, _SOURCE, _Source(allocator, device))
        _torch_pools.setdefault(device, pool)
    return _torch_pools[device]


def _source_of(pool: torch.cuda.MemPool) -> _Source:
    """A MemPool does not tell its allocator, but its segments do."""
    if not isinstance(pool, torch.cuda.MemPool):
        raise ValueError(f"{pool!r} is no torch.cuda.MemPool; pass the one from get_mem_pool()")
    if not hasattr(pool, _SOURCE):
        if not pool.snapshot():
            device = _gpu("cuda")
            with torch.cuda.use_mem_pool(pool, device):
                torch.empty(1, device=device)
        segment = pool.snapshot()[0]
        allocator = _core._allocator_of(segment["address"])
        if allocator is None:
            raise ValueError(
                "the pool is not symmem's, or not of the current device; pass the one from "
                "symmem.torch.get_mem_pool(), or build one on get_mempool_allocator()"
            )
        setattr(pool, _SOURCE, _Source(allocator, torch.device("cuda", segment["device"])))
    source: _Source = getattr(pool, _SOURCE)
    return source


def _register(source: _Source, group: GroupLike, mode: str) -> _Registration:
    """Ours sees each segment before torch does, so ranks that differ raise before NCCL hangs."""
    session = session_of(group)
    session.check_communicator(source.device)
    ours = session.group(source.device)
    nccl = _nccl.backend_of(process_group_of(group), source.device)
    if nccl is not None:
        _core._compare_registered_pools(ours)
    ours.register_pool(source.pool(), mode, "immediate")
    # NCCL takes no range twice.
    if nccl is not None and _nccl.start(nccl, source.device) == ours.nccl_communicator:
        nccl = None
    return _Registration(ours, mode, nccl)


def register_mem_pool(pool: torch.cuda.MemPool, group: GroupLike, mode: str = "symmetric") -> None:
    """Collective. Registers the pool's segments as "symmetric" or "local", later ones as they come.

    The pool is get_mem_pool()'s, or one built on get_mempool_allocator(). In symmetric mode,
    symmem's collectives use its tensors without copies, and on an NCCL group `dist.all_reduce`
    gets NCCL's symmetric kernels.
    """
    source, cache, mode = _source_of(pool), session_of(group).cache, mode.strip().lower()
    if source not in cache:
        cache[source] = _register(source, group, mode)
    registration: _Registration = cache[source]
    if pool in registration.pools:
        raise ValueError("the pool is registered with this group already; deregister it first")
    if mode != registration.mode:
        raise ValueError(
            f"a pool with the same allocator is registered as {registration.mode}; "
            "call get_mempool_allocator() for each pool"
        )
    registration.pools.append(pool)
    if registration.nccl is not None:
        with torch.cuda.device(source.device):
            registration.nccl.register_mem_pool(pool, symm=mode == "symmetric")
        # Torch 2.11 aborts if a registered pool is destroyed after the group, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))


def deregister_mem_pool(pool: torch.cuda.MemPool, group: GroupLike) -> None:
    """Collective. Undoes register_mem_pool()."""
    source, session = _source_of(pool), session_of(group)
    registration: _Registration | None = session.cache.get(source)
    if registration is None or pool not in registration.pools:
        raise ValueError("the pool is not registered with this group; call register_mem_pool first")
    session.check_communicator(source.device)
    # NCCL unmaps a window at once, even under its own kernels.
    registration.group.synchronize(_devices.current_stream(source.device))
    if registration.pools == [pool]:
        registration.group.deregister_pool(source.pool())
        del session.cache[source]
    registration.pools.remove(pool)
    if registration.nccl is not None:
        with torch.cuda.device(source.device):
            registration.nccl.deregister_mem_pool(pool)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(pool))
