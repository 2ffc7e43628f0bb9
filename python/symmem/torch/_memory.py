"""Symmetric tensors, and the process-wide settings that PyTorch's API has for them."""

import math
import operator
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack

from symmem import _core
from symmem.torch import _devices

DEFAULT_PAD_BYTES = 9216
_SEGMENT_BYTES = 2 << 20

_lock = threading.RLock()
_gpu_backend = "auto"
_pad_bytes = DEFAULT_PAD_BYTES
_pools: dict[torch.device, _core.Pool] = {}
_persistent: dict[int, tuple[_core.Buffer, StorageWeakRef]] = {}
# Replays of a graph use these long after their tensors have gone.
_captured: list[_core.Buffer] = []
#: The backends on which this process has formed a group.
started_backends: set[str] = set()


def _start_empty_after_fork() -> None:
    """The pools empty themselves. The lock's holder may be a thread that the child lacks."""
    global _lock
    _lock = threading.RLock()
    _persistent.clear()


os.register_at_fork(after_in_child=_start_empty_after_fork)


def set_backend(name: str) -> None:
    """Chooses "CUDA", "NCCL" or "NVSHMEM" for GPUs, before their first use. CPUs use "HOST"."""
    global _gpu_backend
    chosen = _core.backend_info(name).name if name.lower() != "auto" else "auto"
    if chosen == "host":
        return
    with _lock:
        for device, pool in _pools.items():
            if device.type == "cuda" and chosen not in ("auto", pool.backend):
                raise RuntimeError(
                    f"{device} uses the {pool.backend} backend already; "
                    "call set_backend() before the first allocation or collective"
                )
        _gpu_backend = chosen


def is_automatic(device: torch.device, backend: str) -> bool:
    """Whether the library would choose that backend for the device by itself."""
    return _gpu_backend == "auto" and _core.Pool(device).backend == backend


def get_backend(device: _devices.DeviceLike) -> str | None:
    """The backend that the device's memory comes from, or None if there can be none."""
    kind = torch.device(device).type
    if kind == "cpu":
        return "HOST"
    if kind != "cuda" or not _core.is_cuda_available():
        return None
    device = _devices.resolve(device)
    # Asking does not fix the choice.
    return (_pools.get(device) or _core.Pool(device, backend=_gpu_backend)).backend.upper()


def set_signal_pad_size(size: int) -> None:
    """The bytes of each pad from the next rendezvous on; 0 restores the default."""
    global _pad_bytes
    if size < 0 or size % 4 != 0:
        raise ValueError(f"the signal pad's size is {size}; use a multiple of 4, or 0")
    _pad_bytes = size or DEFAULT_PAD_BYTES


def get_signal_pad_size() -> int:
    return _pad_bytes


def has_multicast_support(device_type: Any, device_idx: int = 0) -> bool:
    """Whether the device could be part of a multicast address. A handle may still have none."""
    if isinstance(device_type, torch.device):
        device_type, device_idx = device_type.type, device_type.index or device_idx
    is_cuda = str(getattr(device_type, "name", device_type)).lower() == "cuda"
    has_device = is_cuda and 0 <= device_idx < _core.device_count()
    return has_device and _core.has_multicast_support(f"cuda:{device_idx}")


def pool_for(device: torch.device) -> _core.Pool:
    """The pool behind empty(). The first use of a GPU fixes its backend."""
    pool = _pools.get(device)
    if pool is None:
        with _lock:
            backend = _gpu_backend if device.type == "cuda" else "auto"
            pool = _pools.setdefault(device, _core.Pool(device, backend=backend))
    return pool


def started_pool_for(device: torch.device) -> _core.Pool:
    """NVSHMEM has no memory until all ranks have started it, so then this is collective once."""
    pool = pool_for(device)
    if pool.backend == "nvshmem" and "nvshmem" not in started_backends and dist.is_initialized():
        from symmem.torch._session import session_of

        session_of(dist.distributed_c10d._get_default_group()).group(device)
    return pool


def storage_of(buffer: _core.Buffer) -> torch.UntypedStorage:
    return from_dlpack(buffer.__dlpack__()).untyped_storage()


def tensor_over(
    storage: torch.UntypedStorage,
    size: Sequence[int],
    dtype: torch.dtype,
    offset: int = 0,
    stride: Sequence[int] | None = None,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, offset, size, stride or ())


def bytes_for(size: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None = None) -> int:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    lengths = [operator.index(length) for length in size]
    if min(*lengths, *(stride or ()), 0, 0) < 0:
        raise ValueError(f"the shape {lengths} or its strides are negative; use 0 or more")
    count = math.prod(lengths)
    if stride is not None and count != 0:
        count = 1 + sum((length - 1) * step for length, step in zip(lengths, stride, strict=True))
    if count * dtype.itemsize >= 2**62:
        raise ValueError(f"the shape {lengths} overflows the size of memory")
    return count * dtype.itemsize


def _allocate(nbytes: int, device: torch.device) -> _core.Buffer:
    stream = _devices.current_stream(device)
    pool = started_pool_for(device)
    # Torch gives an empty storage no address, by which it could be found again.
    nbytes = max(nbytes, 1)
    if pool.backend == "nccl" and dist.is_initialized() and "nccl" in dist.get_backend_config():
        # NCCL takes all that lies in a window for symmetric, so a tensor shares its own with none.
        room = -(-nbytes // _SEGMENT_BYTES) * _SEGMENT_BYTES
        buffer = pool.allocate(room, "uint8", stream=stream).view(nbytes, "uint8")
    else:
        buffer = pool.allocate(nbytes, "uint8", stream=stream)
    if _devices.is_capturing(device):
        _captured.append(buffer)
    return _core._list_in_allocator(buffer)


def empty(
    *size: Any, dtype: torch.dtype | None = None, device: _devices.DeviceLike | None = None
) -> torch.Tensor:
    """An uninitialised tensor in symmetric memory. It reuses freed memory.

    Local, except that on the NVSHMEM backend the first call meets the default group's ranks.
    """
    if len(size) == 1 and isinstance(size[0], Sequence):
        size = tuple(size[0])
    dtype = dtype or torch.get_default_dtype()
    buffer = _allocate(bytes_for(size, dtype), _devices.resolve(device))
    return tensor_over(storage_of(buffer), size, dtype)


def empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: _devices.DeviceLike,
    alloc_id: int | None,
) -> torch.Tensor:
    """With an `alloc_id`, the memory is never freed, and the id always gives the same."""
    nbytes = bytes_for(size, dtype, stride)
    with _lock:
        if alloc_id is not None and alloc_id in _persistent:
            buffer, last_use = _persistent[alloc_id]
            if not last_use.expired():
                raise RuntimeError(f"alloc_id {alloc_id} is still in use; delete its tensor first")
            if buffer.nbytes != max(nbytes, 1):
                raise RuntimeError(
                    f"alloc_id {alloc_id} has {buffer.nbytes} bytes, not {nbytes}; use another id"
                )
        else:
            buffer = _allocate(nbytes, _devices.resolve(device))
        storage = storage_of(buffer)
        if alloc_id is not None:
            _persistent[alloc_id] = buffer, StorageWeakRef(storage)
    return tensor_over(storage, size, dtype, stride=stride)


def is_symm_mem_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor lies in memory from empty() or get_mem_pool(). Local."""
    return _core._is_in_allocator(tensor.untyped_storage().data_ptr())
