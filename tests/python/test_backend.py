"""What the backend "symmem" has beside collectives, and the parts of torch that rely on it."""

import json
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, fresh, raises, ranks
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _coalescing_manager

pytestmark = ranks(3, backend="symmem")

needs_dispatcher = pytest.mark.skipif(
    not hasattr(c10d.Backend, "all_gather_single_coalesced"),
    reason="this torch's Backend cannot be subclassed",
)


def summed(world, group=None):
    dist.all_reduce(value := world.full(1, world.rank), group=group)
    return value.item()


@needs_dispatcher
@ranks(2, backend="symmem")
def test_a_traced_graph_keeps_its_collective(world):
    from torch.fx.experimental.proxy_tensor import make_fx

    def double(values):
        dist.all_reduce(copy := values.clone())
        return copy

    assert dist.group.WORLD.name() == dist.group.WORLD._get_backend(world.device).name() == "symmem"
    assert make_fx(double)(world.full(1, 1))(world.full(1, 3)).item() == 6


@needs_dispatcher
@ranks(2, backend="symmem", devices="cpu")
def test_ddp_compiles(world):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    torch.compile(model, backend="aot_eager")(world.full(1, 4 * world.rank)).sum().backward()
    assert model.module.weight.grad.item() == 2


@needs_dispatcher
def test_a_group_splits(world):
    group = dist.split_group(split_ranks=[[2, 0]], timeout=timedelta(seconds=50))
    if world.rank != 1:
        assert summed(world, group) == 2
        assert symm_mem.get_group(group, "cpu").rank == dist.get_rank(group)
    assert summed(world) == 3


@needs_dispatcher
@fresh
@ranks(3, backend="symmem", devices="cpu")
def test_survivors_shrink_a_group_that_has_failed(world):
    dist.barrier()
    world.meet()
    if world.rank == 1:
        world.die()
    with raises("peer_lost", "rank 1"):
        summed(world)
    assert dist.group.WORLD._get_backend(world.device).get_error() == c10d.ErrorType.REMOTE_ERROR
    group = dist.shrink_group([1])
    assert (summed(world), dist.get_world_size()) == (2, 2)
    assert torch.ops.symmem.all_reduce(world.full(1, 1), "sum", group.group_name).item() == 2


@needs_dispatcher
@ranks(2, backend="cpu:gloo,cuda:symmem", devices="cpu")
def test_each_device_gets_the_backend_that_a_mixed_string_names(world):
    backends = [dist.group.WORLD._get_backend(torch.device(name)) for name in ("cpu", "cuda")]
    assert [backend.name() for backend in backends] == ["gloo", "symmem"]
    assert summed(world) == 1


@needs_dispatcher
@ranks(3, backend="symmem", devices="cpu")
def test_a_monitored_barrier_names_the_absent_and_leaves_the_group_usable(world):
    dist.monitored_barrier()
    if world.rank != 2:
        with raises("timeout", ["Ranks 2 failed to pass", "Rank 1 successfully"][world.rank]):
            dist.monitored_barrier(timeout=timedelta(seconds=1), wait_all_ranks=True)
    assert summed(world) == 3


def test_sparse_tensors_are_summed(world):
    dense = torch.zeros(3, 4, 2, device=world.device)
    dense[1, 3], dense[2, 1:] = 5, 2
    sparse = dense[world.rank].to_sparse(1)
    future = dist.all_reduce(sparse, async_op=True).get_future()
    assert_equal([future.wait()[0].to_dense(), sparse.to_dense()], [dense.sum(0)] * 2)


def test_coalesced_calls_end_together(world):
    values, received = world.full(2, world.rank), world.full(2, 0)
    with _coalescing_manager(device=world.device, async_ops=True) as manager:
        dist.broadcast(first := values.clone(), 2, async_op=True)
        dist.send(values, world.next)
        dist.recv(received, world.previous)
    manager.wait()
    assert (first[0], received[0]) == (2, world.previous)


@ranks(2, backend="symmem")
def test_a_call_means_the_same_however_each_rank_spells_it(world):
    rank, rows = world.rank, world.inputs(5, 3)
    sent, output = rows[rank, : 4 + rank], rows.new_zeros(4 + rank, 3)
    dist.all_to_all_single(output, sent, *[[2, 3] if rank else None] * 2)
    assert_equal(output, torch.cat([rows[0, 2 * rank :][:2], rows[1, 2 * rank :][: 2 + rank]]))
    dist.all_to_all_single(in_place := rows[rank, :4].clone(), in_place)
    assert_equal(in_place, rows[:, 2 * rank :][:, :2].flatten(0, 1))

    gathered = torch.zeros_like(rows)
    if rank:
        dist.all_gather(list(gathered), rows[rank], async_op=True).wait()
    else:
        dist.all_gather_into_tensor(gathered, rows[rank])
    assert_equal(gathered, rows)


@ranks(2, backend="symmem")
def test_a_broadcast_compares_8_bit_floats(world):
    dist.broadcast(values := world.full(4, world.rank).to(torch.float8_e5m2), 1)
    assert values.float().tolist() == [1] * 4
    with raises("mismatch", "float8_e4m3"):
        dist.broadcast(values.to(torch.float8_e4m3fn) if world.rank else values, 0)
        dist.barrier()


@ranks(2, backend="symmem")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_refusal_counts_once_wherever_it_is_found(world, is_async):
    values = world.full(4, 1)
    with pytest.raises(ValueError):
        if world.rank:
            work = dist.all_to_all_single(values.clone(), values, [2, 2], [5, 1], async_op=is_async)
        else:
            work = dist.all_reduce(values, dist.ReduceOp.BXOR, async_op=is_async)
        work.wait()
    assert summed(world) == 1


@ranks(2, backend="symmem")
def test_a_scaled_sum_follows_the_calls_before_it(world):
    values = world.full(4, 1, torch.bfloat16)
    time.sleep(0.1 * world.rank)
    halved = dist._make_nccl_premul_sum(world.full(1, 0.5))
    for work in [dist.all_reduce(values, op, async_op=True) for op in (dist.ReduceOp.SUM, halved)]:
        work.wait()
    assert values.tolist() == [2] * 4


@ranks(2, backend="symmem", devices="cpu")
def test_threads_take_turns_and_a_blocking_call_has_a_work(world):
    group, options, values = dist.group.WORLD, c10d.AllreduceOptions(), world.full(2, 1)
    options.asyncOp = False
    time.sleep(0.2 * world.rank)
    other = threading.Thread(target=lambda: group.allreduce([values], options).wait())
    other.start()
    time.sleep(0.05)
    assert group.allreduce([values], options).wait()
    other.join()
    assert values.tolist() == [4, 4]


@ranks(2, backend="symmem", devices="cpu")
def test_a_callback_may_wait_for_messages_and_for_earlier_futures(world):
    received, other = world.full(1, 0), dist.new_group()
    time.sleep(0.1 * world.rank)
    first = dist.all_reduce(world.full(1, 1), async_op=True).get_future()
    time.sleep(0.1 * world.rank)
    second = dist.all_reduce(world.full(1, 2), group=other, async_op=True).get_future()

    def callback(_):
        total = second.wait()[0]
        arrival = dist.irecv(received, world.next).get_future()
        dist.isend(total, world.next).wait()
        return arrival.wait()

    assert first.then(callback).wait()[0].item() == 4


@ranks(2, backend="symmem", devices="cpu")
def test_a_messages_future_has_the_deadline(world):
    group = dist.new_group()
    group.set_timeout(timedelta(milliseconds=100))
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="rank 1 did not send"):
            dist.irecv(world.full(1, 0), 1, group).get_future().wait()


@ranks(2, backend="symmem", devices="cpu")
def test_hooks_whose_callbacks_make_collectives_keep_the_replicas_equal(world):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    torch.manual_seed(0)
    layers = nn.Sequential(*[nn.Linear(64, 64) for _ in range(6)])
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook)
    for step in range(5):
        model.zero_grad()
        model(world.inputs(4, 64, seed=step)[world.rank]).square().sum().backward()
        own = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        dist.all_gather(both := [own.clone(), own.clone()], own)
        assert_equal(*both)


@ranks(2, backend="symmem", devices="cpu")
def test_a_tag_costs_no_thread_or_descriptor(world):
    counts = []
    for tag in range(30):
        (dist.recv if world.rank else dist.send)(torch.ones(100_000), world.next, tag=tag)
        counts.append([len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")])
    assert counts[-1][0] <= counts[0][0] + 1 and counts[-1][1] == counts[0][1]


@ranks(2, backend="symmem", devices="cpu")
def test_destroying_a_group_after_an_exception_frees_the_peer(world):
    group = dist.new_group()
    if world.rank == 0:
        pending = dist.irecv(torch.ones(1), 1, group)
        try:
            raise KeyError
        except KeyError:
            dist.destroy_process_group(group)
        with raises("aborted", "closed the group"):
            pending.wait()
    else:
        with raises("peer_lost", "rank 0"):
            summed(world, group)


@ranks(2, backend="symmem", devices="cpu")
def test_abort_ends_a_wait_and_a_new_timeout_counts(world):
    aborted, hurried = dist.new_group(), dist.new_group()
    if world.rank == 0:
        threading.Timer(0.05, aborted.abort).start()
        with raises("aborted"):
            summed(world, aborted)
        hurried.set_timeout(timedelta(milliseconds=50))
        with raises("timeout", "50 ms"):
            summed(world, hurried)


@ranks(2, backend="symmem")
def test_the_profiler_sees_each_call(world):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        dist.all_reduce(world.full(7, 1))
    [event] = [event for event in profile.events() if event.name == "symmem:all_reduce"]
    assert event.input_shapes == [[7]]


@needs_dispatcher
@ranks(2, backend="symmem", devices="cpu")
def test_the_flight_recorder_has_each_call(world):
    dist.broadcast(world.full(11, 1), 0)
    trace = json.loads(c10d._dump_fr_trace_json(backend="symmem"))
    assert trace["entries"][-1]["profiling_name"] == "symmem:broadcast"
    assert trace["entries"][-1]["input_sizes"] == [[11]]


@ranks(2, backend="symmem", devices="cuda")
def test_a_pool_on_the_backends_allocator_registers(world):
    backend = dist.group.WORLD._get_backend(world.device)
    pool = torch.cuda.MemPool(backend.mem_allocator)
    backend.register_mem_pool(pool, symm=True)
    with torch.cuda.use_mem_pool(pool):
        values = world.full(1 << 20, 1)
    group = symm_mem.get_group(world.name, world.device)
    assert group.registration_of(values.data_ptr()) == "symmetric"
    dist.all_reduce(values, async_op=True).wait()
    assert_equal(values, world.full(1 << 20, 2))
    backend.deregister_mem_pool(pool)
    assert group.registration_of(values.data_ptr()) is None


@ranks(3, backend="symmem", devices="cuda")
def test_gpu_messages_need_no_third_rank_and_can_be_captured(world):
    if world.rank == 2:
        return
    values, move = world.full(4, world.rank), dist.irecv if world.rank else dist.isend
    time.sleep(0.1 * world.rank)
    move(values, 1 - world.rank).wait()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        move(values, 1 - world.rank).wait()
    values.fill_(5 + world.rank)
    graph.replay()
    assert values.tolist() == [5] * 4
