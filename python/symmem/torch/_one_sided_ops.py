"""torch.ops.symmem: puts, gets and flags. Without a group's name they use the default group."""

from torch import Tensor, uint8

from symmem import _core
from symmem.torch import _devices
from symmem.torch._handle import _SymmetricMemory, handle_of, rendezvous, unboxed, window_over
from symmem.torch._library import eager_operation, size_of

_GROUP = "str? group_name=None"


def _first_word(words: _core.Window) -> _core.Window:
    return words.view(1, "uint64")


def _pad_of(tensor: Tensor, group_name: str | None) -> _core.Window:
    return handle_of(tensor, group_name)._pads


@eager_operation(
    "nvshmem_put(Tensor(a!) tensor, int peer) -> ()",
    f"nccl_put(Tensor(a!) tensor, int peer, {_GROUP}) -> ()",
)
def _put(tensor: Tensor, peer: int, group_name: str | None = None) -> None:
    window_over(tensor, group_name).put(peer, tensor)


@eager_operation(
    "nvshmem_get(Tensor(a!) tensor, int peer) -> ()",
    f"nccl_get(Tensor(a!) tensor, int peer, {_GROUP}) -> ()",
)
def _get(tensor: Tensor, peer: int, group_name: str | None = None) -> None:
    window_over(tensor, group_name).get(peer, tensor)


# PyTorch's schemas mark no argument of the next four as written.


@eager_operation(
    "nvshmem_put_with_signal(Tensor(a!) tensor, Tensor(b!) sigpad, int signal, int peer) -> ()"
)
def _put_with_flag(tensor: Tensor, sigpad: Tensor, signal: int, peer: int) -> None:
    flag = _first_word(window_over(sigpad, None))
    window_over(tensor, None).put_with_signal(peer, tensor, flag, 0, "set", signal % 2**64)


@eager_operation("nvshmem_wait_for_signal(Tensor(a!) sigpad, int signal, int peer) -> ()")
def _wait_for_flag(sigpad: Tensor, signal: int, peer: int) -> None:
    stream = _devices.current_stream(sigpad.device)
    _first_word(window_over(sigpad, None)).wait_until(peer, 0, "==", signal % 2**64, stream=stream)


@eager_operation(f"nccl_put_with_signal(Tensor(a!) tensor, int signal, int peer, {_GROUP}) -> ()")
def _put_with_pad(tensor: Tensor, signal: int, peer: int, group_name: str | None = None) -> None:
    window = window_over(tensor, group_name)
    flag = _first_word(_pad_of(tensor, group_name))
    window.put_with_signal(peer, tensor, flag, 0, "set", signal % 2**64)


@eager_operation(f"nccl_wait_for_signal(Tensor(a!) sigpad, int signal, {_GROUP}) -> ()")
def _wait_for_pad(data: Tensor, signal: int, group_name: str | None = None) -> None:
    flag = _first_word(_pad_of(data, group_name))
    # Any rank may be the writer, so no peer can be blamed.
    stream = _devices.current_stream(data.device)
    flag.wait_until(flag.rank, 0, ">=", signal % 2**64, stream=stream)


@eager_operation(
    "nvshmem_get_out(Tensor(a!) dst, Tensor hdl, int offset, int size, int peer) -> ()",
    "nccl_get_out(Tensor(a!) dst, Tensor hdl, int offset, int size, int peer) -> ()",
)
def get_out(dst: Tensor, hdl: object, offset: int, size: int, peer: int) -> None:
    handle = unboxed(hdl)
    if dst.device != handle.device:
        raise ValueError(f"dst is on {dst.device}, but the handle on {handle.device}; move it")
    if offset < 0 or not 0 <= size <= dst.numel() or not dst.is_contiguous():
        raise ValueError("use a contiguous dst, a size that it holds, and an offset of 0 or more")
    part = handle._window.view(size * dst.itemsize, "uint8", offset * dst.itemsize)
    part.get(peer, dst.view(-1)[:size])


@eager_operation("nccl_put_signal(Tensor src, Tensor(a!) hdl, int peer) -> ()")
def put_signal(src: Tensor, hdl: object, peer: int) -> None:
    handle = unboxed(hdl)
    handle._window.put(peer, src, stream=_devices.current_stream(handle.device))
    handle.put_signal(peer, handle._window.channels - 1)


@eager_operation("nccl_wait_signal(Tensor(a!) hdl, int peer) -> ()")
def wait_signal(hdl: object, peer: int) -> None:
    handle = unboxed(hdl)
    handle.wait_signal(peer, handle._window.channels - 1)


@eager_operation(
    "_rendezvous(Tensor tensor, str? group_name=None) -> Tensor",
    fake=lambda tensor, *args: tensor.new_empty(0, dtype=uint8),
)
def _rendezvous(tensor: Tensor, group_name: str | None = None) -> Tensor:
    handle = _SymmetricMemory.rendezvous(tensor, group_name)
    if handle is None:
        raise ValueError("the tensor is not in symmetric memory; allocate it with empty()")
    return handle.boxed()


@eager_operation("_barrier(Tensor(a!) symm) -> ()")
def _barrier(symm: object) -> None:
    unboxed(symm).barrier()


@eager_operation(
    "get_remote_tensors(Tensor x, str group_name) -> Tensor[]",
    fake=lambda x, group_name: [
        x.new_empty(x.untyped_storage().nbytes() // x.itemsize).as_strided(
            x.shape, x.stride(), x.storage_offset()
        )
        for _ in range(size_of(group_name))
    ],
)
def _get_remote_tensors(x: Tensor, group_name: str) -> list[Tensor]:
    handle = rendezvous(x, group_name)
    whole = (handle.buffer_size // x.itemsize,)
    return [
        handle.get_buffer(rank, whole, x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
        for rank in range(handle.world_size)
    ]


@eager_operation(
    "memcpy_to_multicast_(Tensor(a!) symm_mem_out, Tensor src, int byte_offset, str group_name)"
    " -> Tensor(a!)"
)
def _copy_to_all(symm_mem_out: Tensor, src: Tensor, byte_offset: int, group_name: str) -> None:
    if byte_offset < 0:
        raise ValueError(f"byte_offset is {byte_offset}; use 0 or more")
    part = window_over(symm_mem_out, group_name).view(src.nbytes, "uint8", byte_offset)
    for peer in range(part.world_size):
        part.put(peer, src, stream=_devices.current_stream(symm_mem_out.device))


@eager_operation("stream_write_value32_(Tensor(a!) input, int offset, int val) -> Tensor(a!)")
def _stream_write_value32(input: Tensor, offset: int, val: int) -> None:
    _SymmetricMemory.stream_write_value32(input, offset, val)


@eager_operation("memset32_(Tensor(a!) input, int offset, int val, int count) -> Tensor(a!)")
def _memset32(input: Tensor, offset: int, val: int, count: int) -> None:
    _SymmetricMemory.memset32(input, offset, val, count)
