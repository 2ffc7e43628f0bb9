"""Streams and graphs on a GPU."""

import threading
import time

import pytest
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, ops, rank_order_sum, ranks

pytestmark = ranks(2, devices="cuda")


def keep_busy(seconds):
    torch.cuda._sleep(int(seconds * 2e9))


def prepared(world):
    tensor = world.empty(64).fill_(0)
    handle = symm_mem.rendezvous(tensor, world.name)
    theirs = handle.get_buffer(world.next, (64,), torch.float32)
    # A kernel's first launch waits for the whole GPU.
    theirs.clone().add_(1), keep_busy(0), handle.barrier()
    world.meet()
    return tensor, handle, theirs, torch.cuda.Stream(), torch.cuda.Stream()


def pad_is_zero(world, handle):
    world.meet()
    return not handle.get_signal_pad(world.rank, dtype=torch.int32).any()


def test_set_up_does_not_wait_for_other_streams(world):
    *_, busy, own = prepared(world)
    with torch.cuda.stream(busy):
        keep_busy(1.5)
    with torch.cuda.stream(own):
        handle = symm_mem.rendezvous(world.empty(128).fill_(world.rank), world.name)
        handle.barrier()
        assert handle.get_buffer(world.next, (1,), torch.float32).item() == world.next
    assert not busy.query()


def test_barriers_on_two_streams_are_ordered_but_wait_for_nothing_else(world):
    tensor, handle, theirs, first, second = prepared(world)
    with torch.cuda.stream(first):
        keep_busy(0.05 * world.rank)
        tensor.fill_(world.rank + 1)
        handle.barrier()
        keep_busy(1.5)
    with torch.cuda.stream(second):
        handle.barrier()
        assert theirs[0].item() == world.next + 1
    assert not first.query()
    assert pad_is_zero(world, handle)


def test_a_ring_of_signals_on_two_streams(world):
    tensor, handle, theirs, sender, receiver = prepared(world)
    seen = world.full(4, 0)

    def ring(wait, signal):
        for step in range(4):
            with torch.cuda.stream(receiver):
                wait(world.previous)
                seen[step].copy_(tensor[step])
            with torch.cuda.stream(sender):
                theirs[step].add_(step)
                signal(world.next)
        world.meet()

    ring(int, int)  # Loads the kernels, which cannot be done while a wait is running.
    ring(handle.wait_signal, handle.put_signal)
    world.check()
    assert pad_is_zero(world, handle) and seen.tolist() == [0, 2, 4, 6]


def test_barriers_from_two_threads(world):
    _, handle, _, *streams = prepared(world)

    def work(stream):
        with torch.cuda.stream(stream):
            for _ in range(10):
                handle.barrier()

    threads = [threading.Thread(target=work, args=(stream,)) for stream in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    world.check()
    assert pad_is_zero(world, handle)


def test_all_reduces_on_two_streams(world):
    *_, first, second = prepared(world)
    inputs = world.inputs(6, 4096)
    tensors = [world.symmetric(values) for values in inputs[world.rank]]
    for tensor in tensors:
        ops.all_reduce(tensor, "sum", world.name)
    world.meet()
    results = []
    for index, tensor in enumerate(tensors):
        with torch.cuda.stream((first, second)[index % 2]):
            keep_busy(0.01 * (index % 2 == world.rank))
            results.append(ops.one_shot_all_reduce(tensor, "sum", world.name))
    world.check()
    assert_equal(torch.stack(results), rank_order_sum(inputs))


def test_forked_captures_order_one_group_and_not_two(world):
    tensor, handle, _, *streams = prepared(world)
    names = [world.name, dist.new_group().group_name]
    for name in names:
        ops.all_reduce(tensor, "sum", name)

    def capture(calls):
        graph, results = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            main = torch.cuda.current_stream()
            for stream, call in zip(streams, calls, strict=True):
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    results.append(call())
            for stream in streams:
                main.wait_stream(stream)
        return graph, results

    def reducing(name):
        return lambda: ops.all_reduce(tensor, "sum", name)

    capture([handle.barrier] * 2)  # Never replayed, which must do no harm.
    graphs = [
        capture([handle.barrier] * 2),
        capture([reducing(names[0])] * 2),
        capture([reducing(name) for name in (names if world.rank else names[::-1])]),
    ]
    for step in range(3):
        tensor.fill_(step)
        for graph, results in graphs:
            graph.replay()
            assert all(result is None or result.unique().item() == 2 * step for result in results)
        handle.barrier()
    world.check()
    assert pad_is_zero(world, handle)


@ranks(2, backend="symmem", devices="cuda")
def test_a_captured_step_replays_on_fresh_input_with_a_slow_rank(world):
    name, x = world.name, world.empty(32, 32, dtype=torch.bfloat16)
    weight = world.inputs(32, 32, dtype=torch.bfloat16)[0]
    ids = (torch.arange(32, device=world.device) % 4).view(32, 1)

    def step():
        made_inside = world.empty(32, 32, dtype=torch.bfloat16).copy_(x)
        dist.all_reduce(summed := x.clone())
        rows, table, positions = ops.moe_dispatch(x, ids, 4, 32, name)
        return [
            summed,
            ops.one_shot_all_reduce(x, "sum", name),
            ops.two_shot_all_reduce_(made_inside, "sum", name),
            ops._low_contention_all_gather_ce_multicast(x, name),
            ops.all_reduce_rms_norm(x, weight[0], 1e-6, name)[0],
            ops.fused_all_gather_matmul(x, [weight], 0, name)[1][0],
            ops.fused_matmul_reduce_scatter(x, weight, "avg", 0, name),
            ops.moe_combine(rows, torch.ones_like(ids).float(), table, positions, 32, name),
        ]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for seed in range(3):
        inputs = world.inputs(32, 32, dtype=torch.bfloat16, seed=seed)
        x.copy_(inputs[world.rank])
        time.sleep(0.02 * world.rank)
        graph.replay()
        assert_equal(replayed[:3], [rank_order_sum(inputs)] * 3)
        mean = (inputs.float() @ weight.float()).mean(0).chunk(2)[world.rank]
        torch.testing.assert_close(replayed[6].float(), mean, rtol=1e-2, atol=1e-1)
        assert_equal(replayed, step())
    world.check()


def test_what_must_map_memory_refuses_a_capture(world):
    tensor, *_ = prepared(world)
    in_mapped_segment, fresh = world.empty(999), world.empty(1 << 22)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        symm_mem.rendezvous(in_mapped_segment, world.name)
        with pytest.raises(ValueError, match="before the capture"):
            symm_mem.rendezvous(fresh, world.name)
        with pytest.raises(RuntimeError, match="cannot grow"):
            symm_mem.get_symm_mem_workspace(world.name, 1 << 20)
    symm_mem.rendezvous(fresh, world.name).barrier()
    world.check()
