"""Symmetric memory for CPUs and GPUs. For PyTorch's names, import `symmem.torch`."""

from pathlib import Path as _Path

from symmem import _core
from symmem._core import (
    BackendInfo,
    Buffer,
    ExpertExchange,
    Group,
    Pool,
    PoolStatistics,
    ThreadWorld,
    Window,
    all_gather,
    all_reduce,
    all_reduce_rms_norm,
    all_to_all,
    all_to_all_v,
    all_to_all_vdev,
    all_to_all_vdev_2d,
    all_to_all_vdev_2d_offset,
    backend_info,
    backends,
    barrier,
    broadcast,
    copy,
    device_count,
    gather,
    has_multicast_support,
    is_cuda_available,
    is_nccl_available,
    is_nvshmem_available,
    local_rank,
    receive,
    reduce,
    reduce_scatter,
    scatter,
    send,
    send_receive,
    tile_reduce,
    write_value,
)
from symmem._types import Error

__all__ = [
    "BackendInfo",
    "Buffer",
    "Error",
    "ExpertExchange",
    "Group",
    "Pool",
    "PoolStatistics",
    "ThreadWorld",
    "Window",
    "all_gather",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "all_to_all_v",
    "all_to_all_vdev",
    "all_to_all_vdev_2d",
    "all_to_all_vdev_2d_offset",
    "backend_info",
    "backends",
    "barrier",
    "broadcast",
    "copy",
    "device_count",
    "gather",
    "get_prefix",
    "has_multicast_support",
    "is_cuda_available",
    "is_nccl_available",
    "is_nvshmem_available",
    "local_rank",
    "receive",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "send_receive",
    "tile_reduce",
    "write_value",
]

__version__: str = _core.version()


def get_prefix() -> str:
    """The folder that holds `include`, `lib` and `bin`, for CMAKE_PREFIX_PATH."""
    return str(_Path(__file__).parent)
