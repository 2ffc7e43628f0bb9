"""dist.init_process_group("symmem")."""

import copy
import time
from datetime import timedelta

import pytest
import symmem.torch
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from ranks import assert_equal, fresh, raises, rank_order_sum, ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = ranks(3, backend="symmem")

Op = dist.ReduceOp


def strided(tensor):
    """The same values, with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("lay_out", [torch.clone, strided])
def test_collectives(world, lay_out, is_async):
    rank, inputs = world.rank, world.inputs(3, 5)
    total = rank_order_sum(inputs)

    def own():
        return lay_out(inputs[rank])

    def blank(*shape):
        return lay_out(inputs.new_zeros(shape))

    def run(collective, *arguments, **options):
        work = collective(*arguments, async_op=is_async, **options)
        assert (work is not None) == is_async
        if is_async:
            work.wait()
        return arguments[0]

    assert dist.get_backend() == "symmem"
    assert_equal(run(dist.all_reduce, own()), total)
    assert_equal(run(dist.all_reduce, own(), Op.AVG), (total.double() / 3).float())
    assert_equal(run(dist.all_reduce, own(), Op.MIN), inputs.amin(0))
    assert_equal(run(dist.all_reduce, own(), dist._make_nccl_premul_sum(2.0)), total * 2)
    assert_equal(run(dist.reduce, own(), 1), total if rank == 1 else own())
    assert_equal(run(dist.broadcast, own(), 2), inputs[2])
    assert_equal(run(dist.all_gather, [blank(3, 5) for _ in range(3)], own()), list(inputs))
    assert_equal(run(dist.all_gather_into_tensor, blank(9, 5), own()), inputs.view(9, 5))
    assert_equal(run(dist.reduce_scatter, blank(5), list(own())), total[rank])
    assert_equal(run(dist.reduce_scatter_tensor, blank(1, 5), own()), total[rank : rank + 1])
    assert_equal(run(dist.all_to_all_single, blank(3, 5), own()), inputs[:, rank])
    assert_equal(
        run(dist.scatter, blank(5), list(own()) if rank == 1 else None, 1), inputs[1, rank]
    )
    parts = [blank(3, 5) for _ in range(3)] if rank == 2 else None
    run(dist.gather, own(), parts, 2)
    assert_equal(parts, list(inputs) if rank == 2 else None)

    # Rank r's part has r rows.
    uneven = [blank(rows, 5) for rows in range(3)]
    assert_equal(run(dist.all_gather, uneven, own()[:rank]), [inputs[r, :r] for r in range(3)])
    split = list(own().split([0, 1, 2]))
    mine = slice(rank * (rank - 1) // 2, rank * (rank + 1) // 2)
    assert_equal(run(dist.reduce_scatter, blank(rank, 5), split), total[mine])
    received = run(dist.all_to_all, [blank(rank, 5) for _ in range(3)], split)
    assert_equal(received, list(inputs[:, mine]))
    received = run(dist.all_to_all_single, blank(3 * rank, 5), own(), [rank] * 3, [0, 1, 2])
    assert_equal(received, inputs[:, mine].flatten(0, 1))
    work = dist.barrier(async_op=is_async)
    assert work is None or (work.wait() and work.is_completed())


def test_a_scalar_that_requires_a_gradient(world):
    dist.all_reduce(scalar := torch.tensor(2.0, device=world.device, requires_grad=True))
    assert scalar.item() == 6


@ranks(3, backend="symmem", devices="cpu")
def test_objects(world):
    rank = world.rank
    dist.all_gather_object(everyones := [None] * 3, {"text": "x" * 1000 * rank})
    assert [len(item["text"]) for item in everyones] == [0, 1000, 2000]
    dist.broadcast_object_list(items := [rank, str(rank)], 1)
    assert items == [1, "1"]
    dist.scatter_object_list(mine := [None], ["a", "bb", "c"] if rank == 0 else None)
    assert mine == [["a", "bb", "c"][rank]]
    dist.gather_object(rank, gathered := [None] * 3 if rank == 0 else None)
    assert gathered == ([0, 1, 2] if rank == 0 else None)
    if rank == 0:
        dist.send_object_list(["hello"], 2)
    elif rank == 2:
        dist.recv_object_list(mine, 0)
        assert mine == ["hello"]


def test_messages_do_not_hold_each_other_up(world):
    inputs = world.inputs(1 << 20)
    received = strided(torch.zeros_like(inputs[0]))
    ring = [
        dist.P2POp(dist.irecv, received, world.previous),
        dist.P2POp(dist.isend, inputs[world.rank], world.next),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_equal(received, inputs[world.previous])

    if world.rank == 0:
        works = [dist.isend(world.full(1, tag), 1, tag=tag) for tag in (1, 2)]
        assert all(work.wait() for work in works)
    elif world.rank == 1:
        for tag in (2, 1):
            dist.recv(value := world.full(1, 0), 0, tag=tag)
            assert value.item() == tag
    if world.device.type == "cuda":
        with pytest.raises(ValueError, match="pass src"):
            dist.recv(received)


@ranks(2, backend="symmem")
def test_an_async_call_returns_before_the_peers_arrive(world):
    other = dist.new_group()
    first, second = world.full(4, 1), world.full(4, 2)
    dist.all_reduce(first.clone()), dist.all_reduce(first.clone(), group=other)
    calls = [(first, None), (second, other)][:: 1 if world.rank == 0 else -1]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls]
    assert_equal(works[0].get_future().wait(), [calls[0][0]])
    works[1].wait()
    assert (first.tolist(), second.tolist()) == ([2] * 4, [4] * 4)


def test_subgroups_and_functional_collectives(world):
    pair = dist.new_group([0, 2])
    own = world.full(6, world.rank)
    if world.rank != 1:
        assert_equal(funcol.all_reduce(own, "sum", pair) + 0, world.full(6, 2))
        dist.destroy_process_group(pair)
    group = dist.group.WORLD
    assert funcol.all_gather_tensor(own[:1], 0, group).tolist() == [0, 1, 2]
    assert funcol.reduce_scatter_tensor(own, "sum", 0, group).tolist() == [3, 3]
    assert funcol.all_to_all_single(own, None, None, group).tolist() == [0, 0, 1, 1, 2, 2]
    assert funcol.broadcast(own, 1, group).tolist() == [1] * 6
    assert [t.tolist() for t in funcol.all_reduce_coalesced([own[:1]] * 2, "max", group)] == [
        [2]
    ] * 2


@ranks(2, backend="symmem")
def test_a_wrapper_tensor_is_unwrapped(world):
    summed = funcol.all_reduce(world.full(4, 1), "sum", dist.group.WORLD)
    symmem.all_reduce(symmem.torch.get_group(world.name, world.device), summed[2:])
    dist.all_reduce(summed[1:])
    assert summed.tolist() == [2, 4, 8, 8]


@ranks(2, backend="symmem")
def test_a_futures_callback_may_wait_for_another_collective(world):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    time.sleep(0.1 * world.rank)
    future = dist.all_reduce(world.full(1, 1), async_op=True).get_future().then(again)
    assert future.wait()[0].item() == 4


@ranks(2, backend="symmem")
def test_a_message_that_nobody_waited_for_outlives_its_group(world):
    group = dist.new_group()
    if world.rank == 0:
        dist.isend(world.full(1, 5), 1, group)
        dist.destroy_process_group(group)
    else:
        time.sleep(0.1)
        dist.recv(value := world.full(1, 0), 0, group)
        assert value.item() == 5


@fresh
@ranks(2, backend="symmem", devices="cpu")
def test_a_first_receive_names_a_sender_that_has_died(world):
    if world.rank == 1:
        time.sleep(0.1)
        world.die()
    with raises("peer_lost", "rank 1"):
        dist.recv(torch.zeros(1), 1)


def small_model(world):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6)).to(world.device)


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "tensor_parallel"])
def test_training_matches_one_process(world, kind):
    batches = world.inputs(4, 6)
    alone, batch = small_model(world), batches[world.rank]
    model = copy.deepcopy(alone)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif kind == "fsdp2":
        mesh = init_device_mesh(world.device.type, (3,))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        mesh = init_device_mesh(world.device.type, (3,))
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        batch = batches.flatten(0, 1)
    torch.testing.assert_close(train(model, batch), train(alone, batches.flatten(0, 1)))


@ranks(2, backend="symmem")
def test_the_groups_timeout_names_the_absent_rank(world):
    group = dist.new_group(timeout=timedelta(seconds=4 if world.device.type == "cuda" else 1))
    world.meet()
    dist.all_reduce(world.full(1, 1), group=group)
    if world.rank == 0:
        with raises("timeout", "rank 1"):
            dist.all_reduce(world.full(1, 1), group=group, async_op=True).wait()
            dist.barrier(group)


@ranks(2, backend="symmem")
@pytest.mark.parametrize("fault", ["count", "type", "refused", "splits"])
def test_ranks_that_disagree_all_raise(world, fault):
    dist.all_reduce(world.full(1, 1))
    dtype = torch.int32 if fault == "type" and world.rank else torch.float32
    tensor = world.full(4 + (fault == "count") * world.rank, 1, dtype)
    if fault == "refused" and world.rank == 0:
        with pytest.raises(ValueError, match="avg is not defined for bool"):
            dist.all_reduce(tensor.bool(), Op.AVG)
    if fault == "splits" and world.rank == 0:
        with pytest.raises(ValueError, match="3 rows do not divide"):
            dist.all_to_all_single(tensor[:3].clone(), tensor[:3])
    with raises("mismatch", {"refused": "rejected", "splits": "rejected"}.get(fault, fault)):
        dist.all_reduce(tensor)
        dist.barrier()
    assert tensor.unique().tolist() == [1]


@ranks(2, backend="symmem", devices="cpu")
@fresh
def test_a_death_fails_ddps_backward_pass(world):
    model = nn.parallel.DistributedDataParallel(small_model(world))
    loss = model(world.inputs(4, 6)[0]).sum()
    if world.rank == 1:
        time.sleep(0.1)
        world.die()
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()
