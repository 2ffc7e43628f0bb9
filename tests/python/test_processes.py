"""Ranks that are forked, end without closing, or die while a group forms."""

import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import fresh, raises, ranks

CHILDREN = """
import multiprocessing, sys, threading, time
import symmem.torch as symm_mem, torch, torch.distributed as dist
from symmem.torch import _memory

def run(size, body):
    def start(rank):
        dist.init_process_group("symmem", "file://" + sys.argv[1], rank=rank, world_size=size)
        body(rank)
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=start, args=(rank,)) for rank in range(size)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    print([child.exitcode for child in children])
"""

FORKED_POOL = """
def persistent():
    return _memory.empty_strided([4], [1], torch.float32, "cpu", 1)

def body(rank):
    for x in (symm_mem.empty(4, device="cpu"), persistent()):
        symm_mem.rendezvous(x.fill_(rank + 1), dist.group.WORLD)
        dist.all_reduce(x)
        assert x.tolist() == [3] * 4
    assert inherited.pop().tolist() == [7] * 4

inherited = [symm_mem.empty(4, device="cpu").fill_(7)]
symm_mem.empty(4, device="cpu"), persistent()
holder = threading.Thread(target=_memory._lock.acquire)
holder.start()
holder.join()
run(2, body)
"""

EARLY_END = """
def body(rank):
    dist.barrier()
    group = symm_mem.get_group(dist.group.WORLD, "cpu")
    if rank == 1:
        assert sys.argv[2] == "returns"
        return
    time.sleep(1)
    group.check()

run(2, body)
"""


def exit_codes(script, *arguments):
    command = [sys.executable, "-c", CHILDREN + script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    return done.stdout.strip(), done.stderr


def test_forked_ranks_start_with_empty_pools(tmp_path):
    codes, errors = exit_codes(FORKED_POOL, tmp_path / "store")
    assert codes == "[0, 0]", errors


@pytest.mark.parametrize(("ending", "expected"), [("returns", "[0, 0]"), ("raises", "[1, 1]")])
def test_a_child_that_returns_is_not_dead(tmp_path, ending, expected):
    codes, errors = exit_codes(EARLY_END, tmp_path / "store", ending)
    assert codes == expected, errors
    assert ("rank 1 has died" in errors) == (ending == "raises")


@ranks(3, backend="symmem")
@fresh
def test_a_death_ends_the_making_of_a_group(world):
    world.meet()
    if world.rank == 2:
        time.sleep(0.3)
        world.die()
    with raises("peer_lost", "rank 2"):
        dist.new_group(timeout=timedelta(seconds=30))
    survivors = dist.new_group([0, 1])
    dist.all_reduce(values := torch.ones(4), group=survivors)
    assert values.tolist() == [2] * 4
