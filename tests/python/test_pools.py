"""Torch's memory pools, and the vendors' backends, on a GPU."""

import ctypes
import gc
import weakref

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, fresh, ops, raises, ranks, use_backend
from symmem import _core

pytestmark = ranks(2, devices="cuda")


@pytest.mark.parametrize("backend", ["CUDA", "NCCL", "NVSHMEM"])
@fresh
def test_results_land_in_the_pool_and_its_blocks_are_reused(world, backend):
    use_backend(world, backend)
    pool, name = symm_mem.get_mem_pool("cuda:0"), world.name
    assert pool is symm_mem.get_mem_pool(world.device) and symm_mem.get_backend("cuda") == backend
    weight = world.inputs(64, 64).round()
    weight[0] @ weight[0]  # cuBLAS takes its workspace here, and not from the pool.
    addresses = set()
    for _ in range(2):
        with torch.cuda.use_mem_pool(pool):
            numbers = torch.arange(1 << 22, device=world.device, dtype=torch.float32)
            product = weight[world.rank] @ weight[0]
        assert symm_mem.is_symm_mem_tensor(numbers) and symm_mem.is_symm_mem_tensor(product)
        addresses.add(numbers.data_ptr())
        assert_equal(ops.one_shot_all_reduce(numbers, "sum", name), numbers * 2)
        assert_equal(ops.nvshmem_broadcast(product, 1, name), weight[1] @ weight[0])
        handle = symm_mem.rendezvous(numbers.fill_(-1), name)
        assert not handle.get_signal_pad(world.rank, dtype=torch.int32).any()
        world.meet()
        handle.barrier()
        dist.all_reduce(product)
        assert_equal(product, 2 * weight[1] @ weight[0])
        del numbers, product, handle
    assert len(addresses) == 1
    symm_mem.rendezvous(world.empty(8), name).barrier()
    world.check()


@fresh
def test_tensors_that_share_a_segment_have_tables_of_their_own(world):
    pool = torch.cuda.MemPool(symm_mem.get_mempool_allocator(world.device))
    with torch.cuda.use_mem_pool(pool):
        first, second = world.full(1024, world.rank), world.full(1024, 10 + world.rank)
    assert second.data_ptr() == first.data_ptr() + 4096
    handles = [symm_mem.rendezvous(tensor, world.name) for tensor in (first, second)]
    assert [handle.offset for handle in handles] == [0, 0]
    assert handles[1].buffer_ptrs == [address + 4096 for address in handles[0].buffer_ptrs]
    assert handles[1].buffer_ptrs_dev != handles[0].buffer_ptrs_dev
    handles[0].barrier()
    handles[1].get_remote_tensor(world.next, (1024,), torch.float32).add_(100)
    handles[0].barrier()
    assert_equal(ops.all_reduce(second, "sum", world.name), world.full(1024, 221))
    assert_equal(first, world.full(1024, world.rank))


def carver(world):
    """Cuts tensors from one segment at given offsets, as torch's allocator does."""
    _, address, _ = _core._new_allocator("auto")
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    segment = allocate(address)(2 << 20, -1, None)

    def carve(offset, count):
        memory = (ctypes.c_float * count).from_address(segment + offset)
        return torch.frombuffer(memory, dtype=torch.float32)

    return carve


@ranks(3, devices="cpu")
def test_tensors_cut_from_a_segment_are_paired_wherever_they_lie(world):
    carve, handles = carver(world), []
    for step in range(6):
        # Rank 0 recycles one range, and the others move. Old handles stay.
        count = 64 << step
        tensor = carve(512 * (step * world.rank % 4), count).fill_(10 * step + world.rank)
        handles.append(handle := symm_mem.rendezvous(tensor, world.name))
        assert handle is symm_mem.rendezvous(tensor[1:], world.name)
        assert handle.buffer_ptrs[world.rank] == tensor.data_ptr()
        table = (ctypes.c_uint64 * world.size).from_address(handle.buffer_ptrs_dev)
        assert list(table) == handle.buffer_ptrs
        seen = handle.get_buffer(world.next, (count,), torch.float32)
        assert_equal(seen, world.full(count, 10 * step + world.next))
        handle.barrier()
        assert_equal(ops.all_reduce_(tensor, "sum", world.name), world.full(count, 30 * step + 3))
    assert len({handle.signal_pad_ptrs[0] for handle in handles}) == len(handles)
    larger = carve(0, 1 << 16).fill_(1)
    assert_equal(ops.all_reduce(larger, "sum", world.name), world.full(1 << 16, 3))
    with raises("mismatch", "same size"):
        symm_mem.rendezvous(carve(0, 8 + world.rank), world.name)


@pytest.mark.parametrize("no_split", [False, True])
@fresh
def test_ranks_may_recycle_a_pools_tensors_differently(world, no_split):
    pool = torch.cuda.MemPool(symm_mem.get_mempool_allocator(world.device), no_split=no_split)

    def met(value):
        with torch.cuda.use_mem_pool(pool):
            tensor = world.full(1024, value + world.rank)
        handle = symm_mem.rendezvous(tensor, world.name)
        handle.barrier()
        seen = handle.get_buffer(world.next, (1024,), torch.float32)
        assert_equal(seen, world.full(1024, value + world.next))
        handle.barrier()
        return tensor

    kept = [met(10), met(20)]
    del kept[world.rank]
    assert_equal(ops.all_reduce(met(30), "sum", world.name), world.full(1024, 61))
    world.check()


@ranks(1, devices="cuda")
@fresh
def test_a_pools_memory_goes_back_with_it(world):
    pool = torch.cuda.MemPool(symm_mem.get_mempool_allocator(world.device))
    with torch.cuda.use_mem_pool(pool):
        tensor = world.full(1 << 22, 1)
        with pytest.raises(torch.OutOfMemoryError):
            world.full(1 << 40, 1)
    source = _core._allocator_pool(_core._allocator_of(tensor.data_ptr()), 0)
    symm_mem.rendezvous(tensor, world.name)
    assert source.statistics().reserved_bytes == 16 << 20
    del tensor, pool
    torch.cuda.empty_cache()
    assert source.statistics().reserved_bytes == 0


@ranks(2, backend="symmem", devices="cuda")
@fresh
def test_registration_covers_later_segments_of_that_pool_alone(world):
    pool, group = symm_mem.get_mem_pool(world.device), symm_mem.get_group(world.name, world.device)
    for mode, count in [("symmetric", 1 << 20), ("local", 1 << 23)]:
        symm_mem.register_mem_pool(pool, world.name, mode)
        with torch.cuda.use_mem_pool(pool):
            tensor = world.full(count, 1)
        assert group.registration_of(tensor.data_ptr()) == mode
        assert group.registration_of(world.empty(count).data_ptr()) is None
        assert (symmem.all_reduce(group, tensor) == "two_shot") == (mode == "symmetric")
        assert_equal(tensor, world.full(count, 2))
        symm_mem.deregister_mem_pool(pool, world.name)
        assert group.registration_of(tensor.data_ptr()) is None
    with pytest.raises(ValueError, match="get_mem_pool"):
        symm_mem.register_mem_pool(torch.cuda.MemPool(), world.name)


@ranks(1, backend="nccl", devices="cuda")
@fresh
def test_a_communicator_is_lent_and_taken_back(world):
    use_backend(world, "NCCL")
    dist.all_reduce(world.full(1, 1))
    address = dist.group.WORLD._get_backend(world.device)._comm_ptr()
    with pytest.raises(ValueError, match="null"):
        symm_mem.register_external_nccl_comm(world.name, 0, world.device)

    owner = torch.nn.Identity()
    watched = weakref.ref(owner)
    with symm_mem.register_external_nccl_comm(world.name, address, world.device, owner) as loan:
        del owner
        handle = symm_mem.rendezvous(world.empty(4), world.name)
        handle.barrier()
        assert symm_mem.get_group(world.name, world.device).nccl_communicator == address
        assert watched() is not None
    loan.unregister()
    assert watched() is None
    with pytest.raises(ValueError, match="closed"):
        handle.barrier()
    dist.all_reduce(still := world.full(1, 1))
    assert still.item() == 1


@ranks(1, devices="cuda")
def test_a_freed_block_is_reused_only_after_its_pending_work(world):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    world.full(1, 1), torch.cuda._sleep(1)
    with torch.cuda.stream(first):
        tensor = world.empty(1024)
        torch.cuda._sleep(200_000_000)
        address = tensor.fill_(1).data_ptr()
        del tensor
    with torch.cuda.stream(second):
        tensor = world.empty(1024).fill_(2)
    torch.cuda.synchronize()
    assert (tensor.data_ptr(), tensor.unique().item()) == (address, 2)


@ranks(1, backend=None, devices="cuda")
@fresh
def test_teardown_after_a_device_fault_does_not_abort(world):
    world.backend = "gloo"
    world.init_process_group()
    tensor = symm_mem.empty(4, device="cuda")
    handle = symm_mem.rendezvous(tensor, world.name)
    handle.barrier()
    with pytest.raises(RuntimeError, match="assert"):
        tensor[torch.tensor([9], device=world.device)].item()
    del tensor, handle
    gc.collect()
    dist.destroy_process_group()
    world.has_broken_gpu = True


@ranks(1, devices="cpu")
def test_the_cpu_has_no_pool(world):
    with pytest.raises(ValueError, match="on the CPU use empty"):
        symm_mem.get_mem_pool("cpu")
