"""The rendezvous, and the handle that it gives."""

import contextlib
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.distributed import distributed_c10d as c10d

from symmem import Error, _core
from symmem.torch import _devices, _mem_pool, _memory
from symmem.torch._session import GroupLike, Session, session_of

# Attributes of a storage, which live as long as its memory does.
_HANDLES = "_symmem_handles"
_DEFAULT_GROUP = "_symmem_default_group"
_PADS = "_symmem_pads"
_BOXED = "_symmem_boxed"


class _Settings(type):
    @property
    def signal_pad_size(cls) -> int:
        return _memory.get_signal_pad_size()

    @signal_pad_size.setter
    def signal_pad_size(cls, size: int) -> None:
        _memory.set_signal_pad_size(size)


class _BadWordsError(ValueError, RuntimeError):
    """Stock raises the second, and its users' tests match the wording."""


def _check_words(input: torch.Tensor, offset: int, val: int, count: int) -> None:
    offset, val, count = map(operator.index, (offset, val, count))
    outside = f"{count} words from {offset} do not lie among {input.numel()}"
    if input.dim() != 1 or not input.is_contiguous() or input.dtype != torch.uint32:
        raise _BadWordsError("the input must be a flat, contiguous uint32 tensor")
    if offset < 0:
        raise _BadWordsError(f"{outside}: offset must be greater than or equal to 0")
    if count < 1:
        raise _BadWordsError(f"{outside}: count must be a positive integer")
    if not 0 <= val < 2**32:
        raise _BadWordsError(
            f"{val} does not fit a uint32: val must be in the range of [0, {2**32 - 1}] (uint32_t)"
        )
    if offset + count > input.numel():
        raise _BadWordsError(f"{outside}: offset + count exceeded the numel of the input")


_StockHandle = torch._C._distributed_c10d._SymmetricMemory


class _SymmetricMemory(metaclass=_Settings):
    """One tensor's storage as it is on every rank of a group. It keeps all of them alive."""

    #: The tables start at the tensor's storage.
    offset = 0

    def __init__(self, session: Session, window: _core.Window, device: torch.device) -> None:
        self._session = session
        self._window = window
        self._pads = window.signal_pad
        self._storages: dict[tuple[bool, int], torch.UntypedStorage] = {}
        self._table: torch.Tensor | None = None
        self._address = window.local.pointer
        self.device = device
        self.group_name = session.name
        self.rank = window.rank
        self.world_size = window.world_size
        self.buffer_size = window.local.nbytes
        self.multicast_ptr = window.multicast_pointer

    @property
    def signal_pad_size(self) -> int:
        return self._pads.local.nbytes

    @property
    def buffer_ptrs(self) -> list[int]:
        return [self._window.peer(rank).pointer for rank in range(self.world_size)]

    @property
    def signal_pad_ptrs(self) -> list[int]:
        return [self._pads.peer(rank).pointer for rank in range(self.world_size)]

    @property
    def buffer_ptrs_dev(self) -> int:
        if self._window.offset == 0:
            return self._window.pointer_table
        if self._table is None:
            self._table = torch.tensor(self.buffer_ptrs, dtype=torch.int64, device=self.device)
        return self._table.data_ptr()

    @property
    def signal_pad_ptrs_dev(self) -> int:
        return self._pads.pointer_table

    def _view(
        self, of_pad: bool, rank: int, sizes: Sequence[int], dtype: torch.dtype, offset: int
    ) -> torch.Tensor:
        storage = self._storages.get((of_pad, rank))
        if storage is None:
            storage = _memory.storage_of((self._pads if of_pad else self._window).peer(rank))
            if of_pad and rank == self.rank:
                setattr(storage, _PADS, self._pads)
            self._storages[of_pad, rank] = storage
        nbytes = _memory.bytes_for(sizes, dtype)
        if offset < 0 or offset * dtype.itemsize + nbytes > storage.nbytes():
            raise ValueError(
                f"{list(sizes)} of {dtype} from element {offset} do not lie within the "
                f"{storage.nbytes()} bytes of the {'signal pad' if of_pad else 'buffer'}"
            )
        return _memory.tensor_over(storage, sizes, dtype, offset)

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        """A tensor over that rank's memory, on this rank's device."""
        return self._view(False, rank, sizes, dtype, storage_offset)

    def get_remote_tensor(
        self, peer: int, sizes: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        return self._view(False, peer, sizes, dtype, 0)

    def get_signal_pad(
        self,
        rank: int,
        sizes: Sequence[int] = (),
        dtype: torch.dtype | None = None,
        storage_offset: int = 0,
    ) -> torch.Tensor:
        """By default the whole pad, as uint32."""
        dtype = dtype or torch.uint32
        sizes = sizes or (self.signal_pad_size // dtype.itemsize,)
        return self._view(True, rank, sizes, dtype, storage_offset)

    # A timeout of 0 means the group's.

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        stream = _devices.current_stream(self.device)
        self._window.barrier(channel, stream=stream, timeout=timeout_ms / 1000 or None)

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        stream = _devices.current_stream(self.device)
        self._window.signal(dst_rank, channel, stream=stream, timeout=timeout_ms / 1000 or None)

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        stream = _devices.current_stream(self.device)
        self._window.wait(src_rank, channel, stream=stream, timeout=timeout_ms / 1000 or None)

    def boxed(self) -> torch.Tensor:
        """The handle as operations take it: an empty tensor that knows the handle."""
        storage = _memory.storage_of(self._window.local)
        setattr(storage, _BOXED, self)
        return _memory.tensor_over(storage, (0,), torch.uint8)

    @staticmethod
    def empty_strided_p2p(
        size: Sequence[int],
        stride: Sequence[int],
        dtype: torch.dtype,
        device: _devices.DeviceLike,
        group_name: str | None = None,
        alloc_id: int | None = None,
    ) -> torch.Tensor:
        tensor = _memory.empty_strided(size, stride, dtype, device, alloc_id)
        setattr(tensor.untyped_storage(), _DEFAULT_GROUP, group_name)
        return tensor

    @staticmethod
    def rendezvous(
        tensor: torch.Tensor, group_name: str | None = None
    ) -> "_SymmetricMemory | None":
        """None for an ordinary tensor, so that it can serve as a test."""
        if not _memory.is_symm_mem_tensor(tensor):
            return None
        group_name = group_name or getattr(tensor.untyped_storage(), _DEFAULT_GROUP, None)
        if group_name is None:
            raise ValueError("the tensor was allocated without a group; pass group_name")
        return rendezvous(tensor, group_name)

    @staticmethod
    def set_group_info(group_name: str, rank: int, world_size: int, store: object) -> None:
        """Groups need no enabling, so this only checks the name."""
        session_of(group_name)

    @staticmethod
    def memset32(input: torch.Tensor, offset: int, val: int, count: int = 1) -> torch.Tensor:
        _check_words(input, offset, val, count)
        input.view(torch.int32)[offset : offset + count] = val - 2**32 * (val >= 2**31)
        return input

    @staticmethod
    def stream_write_value32(input: torch.Tensor, offset: int, val: int) -> torch.Tensor:
        _check_words(input, offset, val, 1)
        if not input.is_cuda:
            return _SymmetricMemory.memset32(input, offset, val)
        # It must need no kernel, and has no group through which symmem could reach the driver.
        _StockHandle.stream_write_value32(input, offset, val)
        return input

    has_multicast_support = staticmethod(_memory.has_multicast_support)
    is_symm_mem_tensor = staticmethod(_memory.is_symm_mem_tensor)
    set_backend = staticmethod(_memory.set_backend)
    get_backend = staticmethod(_memory.get_backend)
    get_mempool_allocator = staticmethod(_mem_pool.get_mempool_allocator)


def unboxed(handle: object) -> _SymmetricMemory:
    if isinstance(handle, torch.Tensor):
        handle = getattr(handle.untyped_storage(), _BOXED, None)
    if not isinstance(handle, _SymmetricMemory):
        raise TypeError("pass a handle from symmem.torch.rendezvous(), or its boxed()")
    return handle


def rendezvous(tensor: torch.Tensor, group: GroupLike) -> _SymmetricMemory:
    """Maps the tensor's storage on every rank. Collective once for each storage."""
    try:
        storage = tensor.untyped_storage()
        handle: _SymmetricMemory = storage.__dict__[_HANDLES][group]
        if handle._address == storage.data_ptr() and not handle._session.is_closed:
            return handle
    except (AttributeError, KeyError, TypeError):
        pass
    return _meet(tensor, group)


def handle_of(tensor: torch.Tensor, group: GroupLike | None) -> _SymmetricMemory:
    """For one-sided calls, which the peers need not make, and so must not wait for them."""
    session = session_of(group or c10d._get_default_group())
    handle = tensor.untyped_storage().__dict__.get(_HANDLES, {}).get(session.name)
    if handle is not None and handle._session is session:
        return rendezvous(tensor, session.name)
    # Release 0.1 made the rendezvous here, which works if all ranks come together.
    advice = "the tensor has had no rendezvous; call rendezvous() on it first, on every rank"
    try:
        met = _meet(tensor, session.name, timeout=1)
    except Error as error:
        if error.code != "timeout":
            raise
        raise Error(advice, error.code, error.rank) from None
    warnings.warn(advice, FutureWarning, stacklevel=2)
    return met


def _meet(tensor: torch.Tensor, group: GroupLike, timeout: float | None = None) -> _SymmetricMemory:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"rendezvous takes a tensor from empty(), not {type(tensor).__name__}")
    session = session_of(group)
    device = _devices.resolve(tensor.device)
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    stream = _devices.current_stream(device)
    handles: dict[Any, _SymmetricMemory] = storage.__dict__.setdefault(_HANDLES, {})
    handle = handles.get(session.name)
    if handle is None or handle._session is not session or handle._address != address:
        buffer = _core._find_in_allocator(address, storage.nbytes(), stream)
        if buffer is None:
            _refuse_ordinary(session, device)
        whole = session.group_for_rendezvous(device).rendezvous(
            buffer, stream=stream, timeout=timeout
        )
        window = whole.view(storage.nbytes(), "uint8", address - buffer.pointer)
        handle = handles[session.name] = _SymmetricMemory(session, window, device)
    handles[group] = handle
    return handle


def _refuse_ordinary(session: Session, device: torch.device) -> NoReturn:
    # Peers that are in this rendezvous must raise too, and not pair it with the next.
    with contextlib.suppress(TypeError):
        session.group(device).rendezvous(None)
    raise ValueError(
        "the tensor is not in symmetric memory; allocate it with symmem.torch.empty(), "
        "or within torch.cuda.use_mem_pool(symmem.torch.get_mem_pool(device))"
    )


def window_over(tensor: torch.Tensor, group: GroupLike | None) -> _core.Window:
    """The tensor's own bytes on every rank: of a symmetric tensor, or of a signal pad."""
    if not tensor.is_contiguous():
        raise ValueError("the tensor is not contiguous; pass a contiguous part of its buffer")
    whole: _core.Window = (
        getattr(tensor.untyped_storage(), _PADS, None) or handle_of(tensor, group)._window
    )
    return whole.view(tensor.nbytes, "uint8", int(tensor.storage_offset()) * tensor.itemsize)


def workspace(session: Session, device: torch.device, min_size: int) -> _SymmetricMemory:
    # Smaller ones stay, since a captured graph may use them; together they are less than the last.
    handles: list[_SymmetricMemory] = session.cache.setdefault(("workspaces", device), [])
    if not handles or handles[-1].buffer_size < min_size:
        if _devices.is_capturing(device):
            raise RuntimeError(
                f"the workspace cannot grow to {min_size} bytes while a graph is captured; "
                "run the code once first, or call get_symm_mem_workspace() with that size"
            )
        size = max(min_size, 2 * handles[-1].buffer_size if handles else 0)
        tensor = _memory.empty(size, dtype=torch.uint8, device=device)
        handles.append(rendezvous(tensor, session.name))
    return handles[-1]


def get_symm_mem_workspace(
    group_name: GroupLike, min_size: int, device: _devices.DeviceLike | None = None
) -> _SymmetricMemory:
    """The group's scratch, on the current GPU if there is one. Collective when it must grow."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return workspace(session_of(group_name), _devices.resolve(device), min_size)
