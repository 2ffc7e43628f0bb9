"""PyTorch's own recipes for NVSHMEM, NCCL's symmetric kernels and registered pools."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as stock
from ranks import assert_equal, fresh, launch, ops, raises, ranks, use_backend
from symmem.torch import _nccl

pytestmark = [ranks(2, backend=None, devices="cuda"), fresh]

COUNT = 4096


def module(is_installed):
    if is_installed:
        symm_mem.install()
    return stock if is_installed else symm_mem


def start(world, backend, **options):
    world.backend = backend
    world.init_process_group(**options)


def start_nccl(world, **options):
    """Gives a function that says whether an all-reduce of ones gets a symmetric kernel."""
    use_backend(world, "NCCL")
    symm_mem.set_backend("auto")
    log = world.folder / f"nccl{world.rank}"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="TUNING", NCCL_DEBUG_FILE=str(log))
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1")
    start(world, "nccl", **options)

    def is_symmetric(tensor, group=None):
        def kernels():
            world.meet()
            # Rank 0 alone logs them.
            count = (world.folder / "nccl0").read_text().count("[Symmetric]")
            world.meet()
            return count

        before = kernels()
        dist.all_reduce(tensor.fill_(1), group=group)
        assert_equal(tensor, torch.full_like(tensor, world.size))
        return kernels() > before

    return is_symmetric


def pooled(world, pool, count=COUNT):
    with torch.cuda.use_mem_pool(pool):
        return torch.empty(count, device=world.device)


def new_pool(world, api=symm_mem):
    return torch.cuda.MemPool(api.get_mempool_allocator(world.device))


@pytest.mark.parametrize("way", ["set_backend", "installed with the variable"])
def test_nvshmem_starts_at_the_first_empty(world, way):
    use_backend(world, "NVSHMEM")
    api = module(way != "set_backend")
    if way != "set_backend":
        api.set_backend("auto")
        os.environ["TORCH_SYMMMEM"] = "NVSHMEM"
    os.environ.pop("NVSHMEM_DISABLE_NCCL", None)
    start(world, "gloo")
    tensor = api.empty(COUNT, device=world.device).fill_(world.rank)
    if world.rank == 0:
        api.empty(1 << 20, device=world.device)  # Only the first waits for the peers.
    handle = api.rendezvous(tensor, dist.group.WORLD)
    handle.barrier()
    assert api.get_backend(world.device) == "NVSHMEM"
    seen = handle.get_buffer(world.next, (COUNT,), torch.float32)
    assert_equal(seen, world.full(COUNT, world.next))
    with pytest.raises(RuntimeError, match="SYMMEM_NVSHMEM_ARENA"):
        pooled(world, api.get_mem_pool(world.device), 1 << 29)


def test_nvshmems_first_empty_has_a_deadline(world):
    use_backend(world, "NVSHMEM")
    start(world, "gloo", timeout=timedelta(seconds=3))
    if world.rank == 0:
        with raises("timeout"):
            world.empty(COUNT)


@pytest.mark.parametrize("way", ["lazy", "lazy and wrapped", "non-blocking and installed"])
def test_a_rendezvous_gives_all_reduce_nccls_symmetric_kernels(world, way):
    if "wrapped" in way:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = str(int("non-blocking" in way))
    is_symmetric = start_nccl(world, device_id=None if "lazy" in way else world.device)
    api = module("installed" in way)
    api.set_backend("NCCL")
    own = api.empty(8, device=world.device) if world.rank == 0 else None
    tensor, unmet = (api.empty(COUNT, device=world.device) for _ in range(2))
    handle = api.rendezvous(tensor, dist.group.WORLD)
    assert is_symmetric(tensor) and not is_symmetric(unmet)
    assert_equal(ops.one_shot_all_reduce(tensor, "sum", world.name), world.full(COUNT, 4))

    api.rendezvous(in_pool := pooled(world, api.get_mem_pool(world.device)), world.name)
    assert is_symmetric(in_pool)
    api.rendezvous(unmet, other := dist.new_group())
    assert is_symmetric(unmet, other)

    theirs = handle.get_buffer(world.next, (COUNT,), torch.float32)
    dist.destroy_process_group()
    assert_equal(theirs, world.full(COUNT, 2))
    del own


def test_a_lazy_communicator_starts_only_once_all_ranks_have_come(world):
    start_nccl(world, timeout=timedelta(seconds=3))
    symm_mem.set_backend("NCCL")
    if world.rank == 0:
        with raises("timeout"):
            symm_mem.rendezvous(world.empty(COUNT), world.name)


def test_a_pools_tensor_may_have_its_rendezvous_in_a_capture(world):
    start_nccl(world, device_id=world.device)
    symm_mem.set_backend("NCCL")
    pool, source = symm_mem.get_mem_pool(world.device), world.full(COUNT, 1)

    def step():
        tensor = pooled(world, pool).copy_(source)
        symm_mem.rendezvous(tensor, world.name).barrier()
        dist.all_reduce(tensor)
        source.copy_(tensor)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    for _ in range(2):
        graph.replay()
    assert_equal(source, world.full(COUNT, 8))
    world.check()
    graph.reset()


def test_ranks_whose_windows_differ_raise_before_nccl_sums_wrongly(world):
    is_symmetric = start_nccl(world)
    symm_mem.set_backend("NCCL")
    pair = [world.empty(COUNT), world.empty(COUNT)]
    for index in range(2):
        symm_mem.rendezvous(pair[index], world.name)
    del pair[world.rank]
    with raises("mismatch", "your NCCL communicator"):
        symm_mem.rendezvous(world.empty(COUNT), world.name)
    pair.clear()
    symm_mem.rendezvous(tensor := world.empty(COUNT), world.name)
    assert is_symmetric(tensor)


@ranks(1, backend=None, devices="cuda")
def test_torch_may_end_its_communicator_at_any_time(world):
    for end in ("destroy", "abort"):
        start_nccl(world)
        symm_mem.set_backend("NCCL")
        symm_mem.rendezvous(tensor := world.empty(COUNT).fill_(1), world.name)
        backend = dist.group.WORLD._get_backend(world.device)
        assert symm_mem.get_group(world.name, world.device).nccl_communicator == backend._comm_ptr()
        if end == "abort":
            backend.abort()
            with pytest.raises(RuntimeError, match="abort"):
                symm_mem.rendezvous(world.empty(COUNT), world.name)
        total = ops.all_reduce(tensor, "sum", world.name)
        dist.destroy_process_group()
        assert_equal(total, tensor)


@pytest.mark.parametrize("backend", ["CUDA", "NCCL"])
def test_a_registered_pool_gets_nccls_symmetric_kernels(world, backend):
    is_symmetric = start_nccl(world)
    api = module(backend == "NCCL")
    api.set_backend(backend)
    unused, used, local = (new_pool(world, api) for _ in range(3))
    earlier = pooled(world, used)
    for pool in (unused, used, api.get_mem_pool(world.device)):
        symm_mem.register_mem_pool(pool, dist.group.WORLD)
        assert is_symmetric(pooled(world, pool, 1 << 20))
    assert is_symmetric(earlier)
    with pytest.raises(ValueError, match="already"):
        symm_mem.register_mem_pool(used, dist.group.WORLD)

    # Neither of these meets the peers as it grows.
    symm_mem.register_mem_pool(local, dist.group.WORLD, "local")
    if world.rank == 0:
        pooled(world, local, 1 << 23), pooled(world, new_pool(world))
    assert not is_symmetric(pooled(world, local))

    symm_mem.deregister_mem_pool(used, dist.group.WORLD)
    assert not is_symmetric(earlier)
    with pytest.raises(ValueError, match="not registered"):
        symm_mem.deregister_mem_pool(used, dist.group.WORLD)


@pytest.mark.parametrize("backend", ["CUDA", "NCCL"])
def test_a_refused_segment_raises_its_cause_each_time(world, backend):
    is_symmetric = start_nccl(world)
    symm_mem.set_backend(backend)
    symm_mem.register_mem_pool(pool := new_pool(world), world.name)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)16 MiB new.*32 MiB new") as raised:
            pooled(world, pool, 1 << (22 + world.rank))
        assert not isinstance(raised.value, torch.OutOfMemoryError)
    assert is_symmetric(pooled(world, pool, 1 << 22))


LEAVES_ALL_REGISTERED = """
import os, sys, torch, torch.distributed as dist, symmem.torch as symm_mem
backend, ending, store = sys.argv[1:]
rank = int(os.environ["SYMMEM_RANK"])
dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=1)
symm_mem.set_backend(backend)
pools = symm_mem.get_mem_pool("cuda"), torch.cuda.MemPool(symm_mem.get_mempool_allocator("cuda"))
for pool in pools:
    symm_mem.register_mem_pool(pool, dist.group.WORLD)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.ones(8, device="cuda")
    handle = symm_mem.rendezvous(tensor, dist.group.WORLD)
    dist.all_reduce(tensor)
if ending == "destroy":
    dist.destroy_process_group()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDA", "NCCL"])
@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_a_program_may_end_with_pools_registered(backend, ending, tmp_path):
    done = launch(1, "-c", LEAVES_ALL_REGISTERED, backend, ending, tmp_path / "store")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_pools_that_share_an_allocator_register_as_one(world):
    start(world, "gloo")
    allocator = symm_mem.get_mempool_allocator(world.device)
    pools = [torch.cuda.MemPool(allocator) for _ in range(2)]
    group = symm_mem.get_group(world.name, world.device)
    symm_mem.register_mem_pool(pools[0], world.name)
    with pytest.raises(ValueError, match="for each pool"):
        symm_mem.register_mem_pool(pools[1], world.name, "local")
    symm_mem.register_mem_pool(pools[1], world.name)
    tensor = pooled(world, pools[1], 1 << 20)
    for pool in pools:
        assert group.registration_of(tensor.data_ptr()) == "symmetric"
        symm_mem.deregister_mem_pool(pool, world.name)
    assert group.registration_of(tensor.data_ptr()) is None


def test_async_calls_leave_a_registered_pool_alike_on_all_ranks(world):
    start(world, "symmem")
    symm_mem.register_mem_pool(pool := symm_mem.get_mem_pool(world.device), world.name)
    torch.cuda._sleep(1)
    for step in range(6):
        tensor = pooled(world, pool).fill_(step)
        # Rank 0 asks for the next tensor while this call runs, and rank 1 after it.
        torch.cuda._sleep(50_000_000)
        work = dist.all_reduce(tensor, async_op=True)
        if step % 2:
            work.wait()
            total = tensor.clone()
        del tensor, work
        if world.rank == 1:
            torch.cuda.synchronize()
    assert len(pool.snapshot()) == 1
    assert_equal(total, world.full(COUNT, 10))


@pytest.mark.parametrize("name", ["ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"])
def test_each_of_torchs_nccl_backends_is_recognised(name):
    if not hasattr(torch._C._distributed_c10d, name):
        pytest.skip(f"torch {torch.__version__} has no {name}")
    # None can be made without a GPU, so the class stands in for its objects.
    backend, device = getattr(torch._C._distributed_c10d, name), torch.device("cuda:0")
    for given in (backend, SimpleNamespace(wrapped_pg=backend)):
        group = SimpleNamespace(
            _device_types=[torch.device("cuda")],
            _get_backend=lambda device, given=given: given,
            bound_device_id=device,
        )
        assert _nccl.backend_of(group, device) is backend
        assert _nccl.backend_of(group, torch.device("cuda:1")) is None
    for method in ("_comm_ptr", "allreduce", "register_mem_pool", "deregister_mem_pool"):
        assert callable(getattr(backend, method))
    assert _nccl.is_shared_with_torch()


@pytest.mark.parametrize("backend", ["gloo", "symmem"])
@ranks(1, backend=None, devices="cpu")
def test_other_backends_have_no_communicator(world, backend):
    start(world, backend)
    assert _nccl.backend_of(dist.group.WORLD, torch.device("cuda:0")) is None
