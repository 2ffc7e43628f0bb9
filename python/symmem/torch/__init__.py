"""PyTorch's symmetric memory on symmem, for CPU and CUDA tensors.

Import it in place of `torch.distributed._symmetric_memory`. Importing defines `torch.ops.symmem`
and the process-group backend "symmem", and changes nothing of torch's own.
"""

from symmem import is_nvshmem_available
from symmem.torch import (  # noqa: F401
    _collective_ops,
    _expert_ops,
    _fixed_expert_ops,
    _matmul_ops,
    _one_sided_ops,
    _shard_ops,
)
from symmem.torch._failures import check, on_failure
from symmem.torch._functions import (
    all_to_all_nd,
    enable_symm_mem_for_group,
    get,
    get_group,
    is_symm_mem_enabled_for_group,
    make_contiguous_for_perm,
    put_signal,
    reduce_scatter_offset,
    register_external_nccl_comm,
    restride_A_for_fused_matmul_reduce_scatter,
    restride_A_shard_for_fused_all_gather_matmul,
    wait_signal,
)
from symmem.torch._handle import _SymmetricMemory, get_symm_mem_workspace, rendezvous
from symmem.torch._install import install
from symmem.torch._mem_pool import (
    deregister_mem_pool,
    get_mem_pool,
    get_mempool_allocator,
    register_mem_pool,
)
from symmem.torch._memory import (
    empty,
    get_backend,
    get_signal_pad_size,
    has_multicast_support,
    is_symm_mem_tensor,
    set_backend,
    set_signal_pad_size,
)
from symmem.torch._process_group import register_backend as _register_backend
from symmem.torch._suspension import resume, suspend

__all__ = [
    "_SymmetricMemory",
    "all_to_all_nd",
    "check",
    "deregister_mem_pool",
    "empty",
    "enable_symm_mem_for_group",
    "get",
    "get_backend",
    "get_group",
    "get_mem_pool",
    "get_mempool_allocator",
    "get_signal_pad_size",
    "get_symm_mem_workspace",
    "has_multicast_support",
    "install",
    "is_nvshmem_available",
    "is_symm_mem_enabled_for_group",
    "is_symm_mem_tensor",
    "make_contiguous_for_perm",
    "on_failure",
    "put_signal",
    "reduce_scatter_offset",
    "register_external_nccl_comm",
    "register_mem_pool",
    "rendezvous",
    "restride_A_for_fused_matmul_reduce_scatter",
    "restride_A_shard_for_fused_all_gather_matmul",
    "resume",
    "set_backend",
    "set_signal_pad_size",
    "suspend",
    "wait_signal",
]

_register_backend()
