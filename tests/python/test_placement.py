"""Ranks that allocate, collect and slice differently, through symmem.torch."""

import gc
import random

import pytest
import symmem.torch as symm_mem
import torch
from ranks import assert_equal, ops, raises


@pytest.mark.parametrize("seed", [1, 2])
def test_results_are_exact_whatever_each_rank_holds(world, seed):
    shared = random.Random(seed)
    own = random.Random(100 * seed + world.rank)
    after = (world.rank + 1) % world.size
    kept = []
    for step in range(12):
        if own.random() < 0.4:
            kept.append(world.empty(own.choice([7, 5000, 600_000])))
        if own.random() < 0.3:
            kept.clear()
        if own.random() < 0.1:
            gc.collect()

        count = shared.choice([64, 5000, 70_000])
        tensor = world.empty(count + 16).fill_(step + world.rank)
        if tensor.is_cuda:
            torch.cuda.synchronize()
        handle = symm_mem.rendezvous(tensor, world.name)
        theirs = handle.get_buffer(after, (count,), tensor.dtype)
        assert_equal(theirs, world.full(count, step + after))
        handle.barrier()

        view = tensor[own.randrange(16) :][:count]
        operand = view.clone() if own.random() < 0.1 else view
        ops.all_reduce_(operand, "sum", world.name)
        assert_equal(operand, world.full(count, sum(range(step, step + world.size))))

        if own.random() < 0.5:
            cycle = [tensor, handle]  # Only a collection frees it.
            cycle.append(cycle)
            del cycle
        del tensor, handle, theirs, view, operand


def test_a_put_does_not_wait_for_a_rendezvous_that_no_peer_makes(world):
    symm_mem.rendezvous(world.empty(4), world.name)
    tensor = world.empty(8).fill_(world.rank)
    if world.rank == 0:
        with raises("timeout", "has had no rendezvous"):
            ops.nvshmem_put(tensor, 1)
    world.meet()
    tensor = world.empty(16).fill_(3)
    world.meet()
    with pytest.warns(FutureWarning, match="has had no rendezvous"):
        ops.nvshmem_get(tensor, world.next)
    world.meet()
