"""Torch's memory pools over symmetric memory, and their registration with a group."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import symmem
from symmem import _core
from symmem.torch import _devices, _memory
from symmem.torch._session import GroupLike, process_group_of, session_of

_torch_pools: dict[torch.device, torch.cuda.MemPool] = {}


def _gpu(device: _devices.DeviceLike) -> torch.device:
    resolved = _devices.resolve(device)
    if resolved.type != "cuda":
        raise ValueError("torch has memory pools only on CUDA devices; on the CPU use empty()")
    return resolved


@functools.cache
def _segment_pool(device: torch.device) -> _core.Pool:
    """Where torch's segments come from. It is not empty()'s, which registering must leave alone."""
    pool = _core.Pool(device, backend=_memory.pool_for(device).backend)
    _core._set_allocator_pool(pool)
    return pool


@functools.cache
def _pluggable_allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    library = Path(symmem.get_prefix(), "lib", "libsymmem.so")
    return torch.cuda.memory.CUDAPluggableAllocator(str(library), "symmem_alloc", "symmem_free")


def get_mempool_allocator(device: _devices.DeviceLike) -> Any:
    """The allocator for a torch.cuda.MemPool of your own."""
    _segment_pool(_gpu(device))
    return _pluggable_allocator().allocator()


def get_mem_pool(device: _devices.DeviceLike) -> torch.cuda.MemPool:
    """Within `torch.cuda.use_mem_pool` of it, every new tensor is in symmetric memory."""
    device = _gpu(device)
    if device not in _torch_pools:
        with torch.cuda.device(device):
            # Unsplit, since tensors in one segment would share a signal pad.
            pool = torch.cuda.MemPool(get_mempool_allocator(device), no_split=True)
        _torch_pools.setdefault(device, pool)
    return _torch_pools[device]


def _device_of(pool: torch.cuda.MemPool) -> torch.device:
    for device, ours in _torch_pools.items():
        if ours is pool:
            return device
    raise ValueError("the pool is not symmem's; pass the one from symmem.torch.get_mem_pool()")


def _nccl_backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    if not dist.is_nccl_available() or torch.device("cuda") not in group._device_types:
        return None
    backend = group._get_backend(device)
    return backend if isinstance(backend, dist.ProcessGroupNCCL) else None


def register_mem_pool(pool: torch.cuda.MemPool, group: GroupLike, mode: str = "symmetric") -> None:
    """Collective. Registers the pool's segments as "symmetric" or "local", later ones as they come.

    In symmetric mode, symmem's collectives use its tensors without copies, and on an NCCL group
    `dist.all_reduce` gets NCCL's symmetric kernels.
    """
    device = _device_of(pool)
    process_group = process_group_of(group)
    # Ours registers each segment first, so a rank that drifts raises before NCCL can hang.
    session_of(group).group(device).register_pool(_segment_pool(device), mode, "immediate")
    if (nccl := _nccl_backend_of(process_group, device)) is not None:
        # Torch makes its communicator at the first collective.
        dist.all_reduce(torch.zeros(1, device=device), group=process_group)
        with torch.cuda.device(device):
            nccl.register_mem_pool(pool, symm=mode.strip().lower() == "symmetric")


def deregister_mem_pool(pool: torch.cuda.MemPool, group: GroupLike) -> None:
    """Collective. Undoes register_mem_pool()."""
    device = _device_of(pool)
    session_of(group).group(device).deregister_pool(_segment_pool(device))
    if (nccl := _nccl_backend_of(process_group_of(group), device)) is not None:
        with torch.cuda.device(device):
            nccl.deregister_mem_pool(pool)
