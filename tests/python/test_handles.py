"""symmem.torch: allocation, the rendezvous and its handle."""

import ctypes
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, fresh, ops, raises, ranks
from symmem.torch import _SymmetricMemory


def filled(world, count=64, group=None):
    """A tensor of this rank's number, and its handle, once every rank has one."""
    tensor = world.empty(count).fill_(world.rank)
    handle = symm_mem.rendezvous(tensor, group or dist.group.WORLD)
    handle.barrier()
    return tensor, handle


def theirs(handle, rank, count=64):
    return handle.get_buffer(rank, (count,), torch.float32)


def read_table(world, address):
    if world.device.type == "cpu":
        return list((ctypes.c_uint64 * world.size).from_address(address))

    class Table:
        __cuda_array_interface__ = dict(  # noqa: C408, RUF012
            shape=(world.size,), typestr="<i8", data=(address, False), version=2
        )

    return torch.as_tensor(Table(), device=world.device).tolist()


@ranks(1)
def test_queries_need_no_rendezvous(world):
    device = world.device
    assert symm_mem.get_backend(device) == symm_mem.get_backend(device.type)
    assert symm_mem.get_backend(device) == ("HOST" if device.type == "cpu" else "CUDA")
    assert symm_mem.get_backend("meta") is None
    assert symm_mem.is_nvshmem_available() == symmem.backend_info("nvshmem").available
    assert not _SymmetricMemory.has_multicast_support(torch._C._autograd.DeviceType.CPU, 0)
    tensor = world.empty(2, 3)
    assert (tensor.shape, tensor.device, tensor._base) == ((2, 3), device, None)
    assert symm_mem.is_symm_mem_tensor(tensor) and symm_mem.is_symm_mem_tensor(tensor[1])
    assert symm_mem.is_symm_mem_tensor(world.empty(0))
    assert not symm_mem.is_symm_mem_tensor(tensor.clone())
    assert symm_mem.is_symm_mem_enabled_for_group(world.name)
    assert not symm_mem.is_symm_mem_enabled_for_group("nobody")
    with pytest.warns(FutureWarning, match="not needed"):
        symm_mem.enable_symm_mem_for_group(world.name)


@ranks(1)
def test_the_backend_is_fixed_by_a_gpus_first_use(world):
    symm_mem.set_backend("cuda")
    world.empty(1)
    with pytest.raises(ValueError, match="choose from"):
        symm_mem.set_backend("MPI")
    if world.device.type == "cuda":
        with pytest.raises(RuntimeError, match="before the first allocation"):
            symm_mem.set_backend("NVSHMEM")
    else:
        symm_mem.set_backend("NVSHMEM")
        assert symm_mem.rendezvous(world.empty(1), world.name).world_size == 1


@ranks(3)
def test_a_handle_reaches_every_peer_and_outlives_its_tensor(world):
    tensor, handle = filled(world)
    assert (handle.rank, handle.world_size, handle.device) == (world.rank, 3, world.device)
    assert (handle.buffer_size, handle.offset) == (256, 0)
    assert symm_mem.rendezvous(tensor[5:], world.name) is handle
    assert handle.buffer_ptrs[world.rank] == tensor.data_ptr()
    assert read_table(world, handle.buffer_ptrs_dev) == handle.buffer_ptrs
    assert read_table(world, handle.signal_pad_ptrs_dev) == handle.signal_pad_ptrs
    # Ranks on one GPU have no multicast, whatever the device could do.
    assert handle.multicast_ptr == 0
    views = ops.get_remote_tensors(tensor[8:12], world.name)
    assert [view.tolist() for view in views] == [[rank] * 4 for rank in range(3)]
    assert views[world.rank].data_ptr() == tensor[8:].data_ptr()

    del tensor, views
    gc.collect()
    world.empty(64).fill_(-1)
    for rank in range(3):
        assert_equal(theirs(handle, rank), world.full(64, rank))
    handle.barrier()
    handle.get_remote_tensor(world.next, (8, 8), torch.float32).fill_(10 + world.rank)
    handle.put_signal(world.next, channel=1)
    handle.wait_signal(world.previous, channel=1)
    assert_equal(theirs(handle, world.rank), world.full(64, 10 + world.previous))


def test_a_freed_block_is_reused_with_its_mapping(world):
    addresses = set()
    for _ in range(3):
        tensor, handle = filled(world)
        addresses.add((tensor.data_ptr(), *handle.buffer_ptrs))
        handle.barrier()
        del tensor, handle
    assert len(addresses) == 1


def test_many_live_allocations(world):
    tensors = [world.empty(16).fill_(world.rank + index) for index in range(256)]
    handles = [symm_mem.rendezvous(tensor, world.name) for tensor in tensors]
    handles[0].barrier()
    assert all(symm_mem.rendezvous(t, world.name) is h for t, h in zip(tensors, handles))  # noqa: B905
    firsts = torch.cat([theirs(handle, world.next, 1) for handle in handles])
    assert firsts.tolist() == [world.next + index for index in range(256)]


def test_a_large_allocation(world):
    tensor = world.empty(2**31, dtype=torch.uint8)
    tensor[-1] = world.rank + 1
    handle = symm_mem.rendezvous(tensor, world.name)
    handle.barrier()
    assert handle.get_buffer(world.next, (1,), torch.uint8, 2**31 - 1).item() == world.next + 1


def test_signal_pads_lie_apart_and_can_be_resized(world):
    assert symm_mem.get_signal_pad_size() == _SymmetricMemory.signal_pad_size == 9216
    tensor, handle = filled(world)
    pad = handle.get_signal_pad(world.rank)
    assert (pad.shape, pad.dtype) == ((2304,), torch.uint32)
    assert pad.data_ptr() == handle.signal_pad_ptrs[world.rank]
    assert handle.get_signal_pad(world.next, (8, 8), torch.int64).shape == (8, 8)
    assert handle.get_signal_pad(world.next, dtype=torch.int64).shape == (1152,)
    tensor.fill_(-1)
    assert not pad.view(torch.int32).any()
    world.meet()

    _SymmetricMemory.signal_pad_size = 2 * 9216
    _, larger = filled(world)
    assert (handle.signal_pad_size, larger.signal_pad_size) == (9216, 2 * 9216)
    larger.barrier(channel=2303)
    handle.barrier(channel=1151)
    assert_equal(ops.all_reduce(tensor, "sum", world.name), world.full(64, -2))
    symm_mem.set_signal_pad_size(0)
    assert symm_mem.get_signal_pad_size() == 9216


@ranks(3)
def test_one_tensor_joins_overlapping_groups(world):
    tensor = world.empty(64).fill_(world.rank)
    for members in ([0, 1], [1, 2], [0, 1, 2]):
        group = dist.new_group(members)
        if world.rank in members:
            handle = symm_mem.rendezvous(tensor, group)
            handle.barrier()
            assert [theirs(handle, i)[0].item() for i in range(len(members))] == members
    assert symm_mem.rendezvous(tensor, dist.group.WORLD).world_size == 3


def test_a_destroyed_group_takes_its_state_even_if_its_name_returns(world):
    tensor, old = filled(world)
    old_group, old_name = dist.group.WORLD, world.name
    ops.all_reduce(tensor, "sum", old_name)
    world.meet()
    dist.destroy_process_group()
    assert_equal(theirs(old, world.next), world.full(64, world.next))
    with pytest.raises(ValueError, match="closed"):
        old.barrier()
    with pytest.raises(ValueError, match="no process group is named"):
        ops.all_reduce(tensor, "sum", old_name)

    world.init_process_group()
    assert world.name == old_name
    with pytest.raises(ValueError, match="destroyed"):
        symm_mem.rendezvous(tensor, old_group)
    new = symm_mem.rendezvous(tensor, old_name)
    assert new is not old
    new.barrier()
    assert_equal(ops.all_reduce(tensor, "sum", old_name), world.full(64, 1))


@ranks(2, backend="symmem")
def test_mappings_outlive_an_aborted_group(world):
    _, handle = filled(world)
    world.meet()
    dist.group.WORLD.abort()
    assert_equal(theirs(handle, world.next), world.full(64, world.next))
    with raises("aborted"):
        handle.barrier()


def test_strided_and_persistent_allocations(world):
    def allocate(size, stride, **options):
        return _SymmetricMemory.empty_strided_p2p(
            size, stride, torch.float32, world.device, world.name, **options
        )

    assert _SymmetricMemory.rendezvous(world.full(4, 0)) is None
    tensor = allocate((4, 4), (8, 1))
    assert tensor.stride() == (8, 1) and _SymmetricMemory.rendezvous(tensor).buffer_size == 112

    tensor = allocate((16,), (1,), alloc_id=42)
    address = tensor.data_ptr()
    with pytest.raises(RuntimeError, match="still in use"):
        allocate((16,), (1,), alloc_id=42)
    del tensor
    with pytest.raises(RuntimeError, match="has 64 bytes, not 68"):
        allocate((17,), (1,), alloc_id=42)
    assert world.empty(16).data_ptr() != address
    assert allocate((16,), (1,), alloc_id=42).data_ptr() == address


@fresh
@ranks(2, devices="cuda")
def test_no_device_has_to_be_current(world):
    def allocate_and_meet():
        tensor = symm_mem.empty(64, device=world.device)
        return tensor, symm_mem.rendezvous(tensor, world.name)

    assert not torch.cuda.is_initialized()
    # A new thread has no context, before torch has made one and after.
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            tensor, handle = thread.submit(allocate_and_meet).result()
        tensor.fill_(world.rank)
        handle.barrier()
        assert_equal(theirs(handle, world.next), world.full(64, world.next))
        handle.barrier()


def test_the_workspace_only_grows(world):
    small = symm_mem.get_symm_mem_workspace(world.name, 100, world.device)
    large = symm_mem.get_symm_mem_workspace(world.name, 5000, world.device)
    assert small.buffer_size >= 100 and large.buffer_size >= 5000
    assert symm_mem.get_symm_mem_workspace(world.name, 200, world.device) is large


def test_get_reads_any_range(world):
    tensor = world.symmetric(torch.arange(64.0) + 100 * world.rank)
    ops._barrier(ops._rendezvous(tensor, world.name))
    handle = symm_mem.rendezvous(tensor, world.name)
    expected = (torch.arange(64.0) + 100 * world.next).to(world.device)
    symm_mem.get(whole := world.full(64, 0), handle, world.next)
    assert_equal(whole, expected)
    ops.nccl_get_out(whole.zero_(), handle.boxed(), 1, 2, world.next)
    assert whole[:3].tolist() == [*expected[1:3].tolist(), 0]
    symm_mem.get((part := world.full(8, 0))[2:6], handle, world.next, offset=60)
    assert part.tolist() == [0, 0, *expected[60:].tolist(), 0, 0]
    for message, destination, peer, offset in [
        ("contiguous", whole[::2], 0, 0),
        ("0 or more", part, 0, -1),
        ("rank 2", part, 2, 0),
        ("pass the end", part, 0, 57),
    ]:
        with pytest.raises(ValueError, match=message):
            symm_mem.get(destination, handle, peer, offset)
    with pytest.raises(TypeError, match="pass a handle"):
        symm_mem.get(part, tensor, 0)


def test_puts_and_gets_keep_a_views_offset(world):
    tensor, handle = filled(world)
    pad = handle.get_signal_pad(world.rank, (1,), torch.int64, 8)

    def expect(start, value):
        assert tensor[start - 1 : start + 5].tolist() == [world.rank, *[value] * 4, world.rank]

    if world.rank == 0:
        ops.nvshmem_put(tensor[2:6], 1)
        ops.nccl_put(tensor[12:16], 1)
        ops.nvshmem_put_with_signal(tensor[22:26], pad, 7, 1)
        ops.nvshmem_get(tensor[42:46], 1)
        ops.nccl_get(tensor[52:56], 1)
        expect(42, 1)
        expect(52, 1)
    else:
        ops.nvshmem_wait_for_signal(pad, 7, 0)
        for start in (2, 12, 22):
            expect(start, 0)
    world.meet()
    if world.rank == 0:
        ops.nccl_put_with_signal(tensor[32:36], 5, 1)
        symm_mem.put_signal(world.full(2, 9), handle, 1)
    else:
        ops.nccl_wait_for_signal(tensor, 4)
        expect(32, 0)
        symm_mem.wait_signal(handle, 0)
        assert tensor[:2].tolist() == [9, 9]
    world.meet()
    ops.memcpy_to_multicast_(tensor, world.full(1, 50 + world.rank), 4 * world.rank, world.name)
    handle.barrier(channel=5)
    assert tensor[:2].tolist() == [50, 51]


@pytest.mark.parametrize("wait", ["barrier", "put_signal", "wait_signal"])
def test_a_lone_wait_times_out_and_the_device_lives_on(world, wait):
    _, handle = filled(world)
    if world.rank == 0:
        with raises("timeout", "rank 1"):
            if wait == "barrier":
                handle.barrier(timeout_ms=200)
            else:
                getattr(handle, wait)(1, timeout_ms=200)
                handle.put_signal(1, timeout_ms=200) if wait == "put_signal" else None
            world.check()
        assert world.full(2, 1).sum().item() == 2


def test_bad_input_says_what_to_do(world):
    tensor, handle = filled(world)
    handle.barrier(channel=1151)
    for error, message, call in [
        (ValueError, "use 0 to 1151", lambda: handle.barrier(channel=1152)),
        (ValueError, "use 0 to 1151", lambda: handle.put_signal(0, channel=1152)),
        (ValueError, "use 0 to 1151", lambda: handle.wait_signal(0, channel=-1)),
        (ValueError, "rank -1", lambda: handle.put_signal(-1)),
        (ValueError, "rank 2", lambda: handle.wait_signal(2)),
        (ValueError, "rank 2", lambda: theirs(handle, 2)),
        (ValueError, "do not lie within", lambda: theirs(handle, 0, 65)),
        (ValueError, "do not lie within", lambda: handle.get_buffer(0, (1,), torch.int8, -1)),
        (ValueError, "overflows", lambda: handle.get_buffer(0, (2**40, 2**40), torch.int8)),
        (ValueError, "do not lie within", lambda: handle.get_signal_pad(0, (2305,))),
        (ValueError, "symmem.torch.empty", lambda: symm_mem.rendezvous(tensor + 1, world.name)),
        (ValueError, "symmem.torch.empty", lambda: ops.nvshmem_put(tensor + 1, 0)),
        (TypeError, "ProcessGroup or its name", lambda: symm_mem.rendezvous(tensor, 0)),
        (TypeError, "takes a tensor", lambda: symm_mem.rendezvous([1], world.name)),
        (ValueError, "no process group", lambda: symm_mem.rendezvous(tensor, "nobody")),
        (ValueError, "use 'cpu' or 'cuda'", lambda: symm_mem.empty(1, device="meta")),
        (ValueError, "use 0 or more", lambda: world.empty(-1)),
        (TypeError, "torch.dtype", lambda: world.empty(1, dtype="float32")),
    ]:
        with pytest.raises(error, match=message):
            call()
    with raises("mismatch", "1024 bytes, but rank 1 gave 1028"):
        symm_mem.rendezvous(world.empty(256 + world.rank), world.name)
    handle.barrier()
    world.check()


def test_an_ordinary_tensor_on_one_rank_fails_the_rendezvous_on_all(world):
    tensor = world.empty(8)
    time.sleep(0.05 * world.rank)
    with pytest.raises(ValueError):
        symm_mem.rendezvous(tensor.clone() if world.rank == 0 else tensor, world.name)
    symm_mem.rendezvous(tensor, world.name).barrier()


@ranks(1)
def test_words_are_written_in_range(world):
    words = torch.zeros(6, dtype=torch.int32, device=world.device).view(torch.uint32)
    assert _SymmetricMemory.stream_write_value32(words, 0, 2**32 - 1) is words
    ops.stream_write_value32_(words, 5, 3)
    _SymmetricMemory.memset32(words, 1, 2**31)
    ops.memset32_(words, 2, 7, 2)
    assert words.tolist() == [2**32 - 1, 2**31, 7, 7, 0, 3]
    # The wording is what stock's own tests look for.
    for message, (tensor, offset, value, count) in [
        ("input must be a flat, contiguous uint32 tensor", (words.view(2, 3), 0, 0, 1)),
        ("input must be a flat, contiguous uint32 tensor", (words[::2], 0, 0, 1)),
        ("input must be a flat, contiguous uint32 tensor", (words.view(torch.int32), 0, 0, 1)),
        ("offset must be greater than or equal to 0", (words, -1, 0, 1)),
        ("count must be a positive integer", (words, 0, 0, 0)),
        (r"val must be in the range of.*\(uint32_t\)", (words, 0, 2**32, 1)),
        (r"val must be in the range of.*\(uint32_t\)", (words, 0, -1, 1)),
        (r"do not lie among.*offset \+ count.*exceeded the numel of the input", (words, 5, 0, 2)),
        ("do not lie among.*exceeded the numel of the input", (words, 6, 0, 1)),
    ]:
        calls = [(_SymmetricMemory.memset32, (count,)), (ops.memset32_, (count,))]
        if count == 1:
            calls += [(_SymmetricMemory.stream_write_value32, ()), (ops.stream_write_value32_, ())]
        for call, more in calls:
            with pytest.raises(RuntimeError, match=message) as raised:
                call(tensor, offset, value, *more)
            assert isinstance(raised.value, ValueError)
    with pytest.raises(TypeError):
        _SymmetricMemory.memset32(words, 0, 1.5)
    assert words.tolist() == [2**32 - 1, 2**31, 7, 7, 0, 3]
