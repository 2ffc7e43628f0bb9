"""The module's functions that are a few lines over an operation or a session."""

import warnings
from collections.abc import Sequence
from types import TracebackType

import torch

from symmem import _core
from symmem.torch import _devices, _memory, _one_sided_ops
from symmem.torch._handle import _SymmetricMemory
from symmem.torch._session import GroupLike, name_of, session_of


def get_group(group: GroupLike, device: _devices.DeviceLike) -> _core.Group:
    """The symmem group behind a torch group, to check or abort. Collective if it is not formed."""
    return session_of(group).group(_devices.resolve(device))


def enable_symm_mem_for_group(group_name: str) -> None:
    warnings.warn(
        "enable_symm_mem_for_group() is not needed: every group is ready; remove the call",
        FutureWarning,
        stacklevel=2,
    )
    session_of(group_name)


def is_symm_mem_enabled_for_group(group_name: str) -> bool:
    """True for every live group."""
    try:
        session_of(group_name)
    except ValueError:
        return False
    return True


def get(dst: torch.Tensor, hdl: _SymmetricMemory, peer: int, offset: int = 0) -> None:
    """Fills `dst` from the peer's buffer, from element `offset` on. The peer takes no part."""
    _one_sided_ops.get_out(dst, hdl, offset, dst.numel(), peer)


def put_signal(src: torch.Tensor, hdl: _SymmetricMemory, peer: int) -> None:
    """Copies `src` to the start of the peer's buffer, then signals on the pad's last channel."""
    _one_sided_ops.put_signal(src, hdl, peer)


def wait_signal(hdl: _SymmetricMemory, peer: int) -> None:
    """Waits for one put_signal() of the peer."""
    _one_sided_ops.wait_signal(hdl, peer)


def reduce_scatter_offset(
    input: torch.Tensor,
    out: list[torch.Tensor],
    group: GroupLike,
    *,
    dim: int,
    offsets: list[int] | None = None,
    dst_ranks: list[int] | None = None,
    red_op: str = "sum",
) -> None:
    """Cuts a matrix into shards that end at `offsets`, and reduces each onto its rank."""
    name = name_of(group)
    torch.ops.symmem.nccl_reduce_scatter_offset(input, out, name, dim, offsets, dst_ranks, red_op)


def all_to_all_nd(
    input: torch.Tensor, out: torch.Tensor, scatter_dim: int, gather_dim: int, *, group: GroupLike
) -> None:
    """An all-to-all that cuts the input along one dimension and joins along the other."""
    torch.ops.symmem.nccl_all_to_all_nd(input, out, scatter_dim, gather_dim, name_of(group))


def make_contiguous_for_perm(t: torch.Tensor, perm: Sequence[int]) -> torch.Tensor:
    """The same values, laid out so that `permute(perm)` of them is contiguous."""
    return torch.empty_permuted(t.shape, list(perm), dtype=t.dtype, device=t.device).copy_(t)


def restride_A_shard_for_fused_all_gather_matmul(t: torch.Tensor, gather_dim: int) -> torch.Tensor:  # noqa: N802
    """The same values, laid out so that the operation needs no copy."""
    return t.movedim(gather_dim, 0).contiguous().movedim(0, gather_dim)


def restride_A_for_fused_matmul_reduce_scatter(t: torch.Tensor, scatter_dim: int) -> torch.Tensor:  # noqa: N802
    """The same values, laid out so that the operation needs no copy."""
    return restride_A_shard_for_fused_all_gather_matmul(t, scatter_dim)


class register_external_nccl_comm:  # noqa: N801
    """Lends an `ncclComm_t` of the group's ranks to the NCCL backend, and keeps `comm` alive.

    Call unregister(), or leave the `with` block, before destroying the communicator.
    """

    def __init__(
        self, group_name: str, comm_ptr: int, device: _devices.DeviceLike, comm: object = None
    ) -> None:
        if not comm_ptr:
            raise ValueError("the communicator is null; pass the address of a live ncclComm_t")
        self._device = _devices.resolve(device)
        self._session = session_of(group_name)
        if self._device in self._session.formed_groups():
            raise RuntimeError("the group is in use on that device; lend the communicator first")
        _memory.set_backend("nccl")
        self._session.lent_communicators[self._device] = comm_ptr
        self._comm = comm

    def unregister(self) -> None:
        """Ends the group's handles. Calling it again does nothing."""
        if self._session.lent_communicators.pop(self._device, None) is not None:
            self._session.close_groups()
        self._comm = None

    def __enter__(self) -> "register_external_nccl_comm":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.unregister()
