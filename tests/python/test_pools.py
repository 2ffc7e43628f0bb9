"""Torch's memory pools, and the vendors' backends, on a GPU."""

import gc
import os
import weakref

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, fresh, ops, ranks

pytestmark = ranks(2, devices="cuda")


def use(backend):
    info = symmem.backend_info(backend)
    if not info.available:
        pytest.skip(info.reason)
    if "cannot share a GPU" in info.limits and dist.get_world_size() > 1:
        pytest.skip(f"NCCL {info.version} takes one rank on a GPU")
    symm_mem.set_backend(backend)


@pytest.mark.parametrize("backend", ["CUDA", "NCCL", "NVSHMEM"])
@fresh
def test_results_land_in_the_pool_and_its_blocks_are_reused(world, backend):
    use(backend)
    pool, name = symm_mem.get_mem_pool("cuda:0"), world.name
    assert pool is symm_mem.get_mem_pool(world.device) and symm_mem.get_backend("cuda") == backend
    symm_mem.get_group(name, world.device)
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


@ranks(2, backend=None, devices="cuda")
@pytest.mark.parametrize("mode", ["symmetric", "local"])
@fresh
def test_a_registered_pool_gets_nccls_symmetric_kernels(world, mode):
    if "cannot share a GPU" in (info := symmem.backend_info("nccl")).limits:
        pytest.skip(f"NCCL {info.version} takes one rank on a GPU")
    log = world.folder / f"nccl{world.rank}"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="TUNING", NCCL_DEBUG_FILE=str(log))
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1")
    world.backend = "nccl"
    world.init_process_group()
    pool = symm_mem.get_mem_pool(world.device)
    symm_mem.register_mem_pool(pool, dist.group.WORLD, mode)
    with torch.cuda.use_mem_pool(pool):
        tensor = world.full(4096, 1)
    dist.all_reduce(tensor)
    assert_equal(tensor, world.full(4096, 2))
    if world.rank == 0:
        assert ("[Symmetric]" in log.read_text()) == (mode == "symmetric"), log.read_text()
    symm_mem.deregister_mem_pool(pool, dist.group.WORLD)


@ranks(1, backend="nccl", devices="cuda")
@fresh
def test_a_communicator_is_lent_and_taken_back(world):
    use("NCCL")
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
