"""Torch's own NCCL backend, whose collectives gain from windows on its communicator."""

from typing import Any

import torch
import torch.distributed as dist

from symmem import _core


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """None unless the group's collectives on the device are NCCL's."""
    if torch.device("cuda") not in group._device_types:
        return None
    if group.bound_device_id not in (None, device):
        return None
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    # Torch has several such classes, with no common base.
    return backend if hasattr(backend, "_comm_ptr") else None


def communicator_of(backend: Any, device: torch.device) -> int:
    """The address of its ncclComm_t, or 0 if it has none."""
    with torch.cuda.device(device):
        return int(backend._comm_ptr())


def start(backend: Any, device: torch.device) -> int:
    """The same, but collective if torch has yet to make the communicator."""
    if not communicator_of(backend, device):
        backend.allreduce([torch.zeros(1, device=device)]).wait()
    return communicator_of(backend, device)


def is_shared_with_torch() -> bool:
    """A torch that was built from source may have another NCCL inside it."""
    theirs = dist.ProcessGroupNCCL.get_runtime_nccl_version()  # type: ignore[call-arg]
    return ".".join(map(str, theirs)) == _core.backend_info("nccl").version
