"""What Python adds to the ways of failing: signals, garbage collection, fork and exit."""

import gc
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import fresh, launch, ops, raises, ranks

pytestmark = ranks(2, backend=None, devices="cpu")


def press_ctrl_c_soon():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.parametrize("wait", ["all_reduce", "signal", "rendezvous", "forming"])
def test_ctrl_c_ends_a_wait(world, wait):
    group = symmem.Group.from_environment()
    window = group.rendezvous(group.allocate(1))
    if world.rank == 0:
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            {
                "all_reduce": lambda: symmem.all_reduce(group, np.ones(1)),
                "signal": lambda: window.wait(1),
                "rendezvous": lambda: group.rendezvous(group.allocate(2)),
                "forming": lambda: symmem.Group.from_environment(name="alone"),
            }[wait]()
    world.meet()
    if wait in ("all_reduce", "signal"):
        # Until the news comes, a barrier would be paired with the all-reduce.
        with raises("aborted", "rank 0 was interrupted"):
            window.wait(1 - world.rank)
        with raises("aborted", "rank 0 was interrupted"):
            symmem.barrier(group)
    else:
        symmem.barrier(group)


@ranks(2, backend=None, devices="cuda")
def test_ctrl_c_ends_a_wait_for_the_gpu(world):
    group = symmem.Group.from_environment(device=world.device)
    if world.rank == 0:
        symmem.barrier(group)
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            group.synchronize()
        assert world.full(1, 2).sum().item() == 2
    world.meet()


@ranks(2, backend="symmem", devices="cpu")
@pytest.mark.parametrize("through", ["operation", "process group"])
def test_ctrl_c_ends_a_wait_in_torch(world, through):
    if world.rank == 0:
        press_ctrl_c_soon()
        if through == "operation":
            with pytest.raises(KeyboardInterrupt):
                ops.all_reduce(torch.ones(1), "sum", world.name)
        else:
            with pytest.raises(KeyboardInterrupt):
                dist.all_reduce(torch.ones(1), async_op=True).wait()
            dist.group.WORLD.abort()
    world.meet()


@fresh
def test_a_handler_that_returns_lets_the_wait_go_on(world):
    group = symmem.Group.from_environment()
    if world.rank == 0:
        signal.signal(signal.SIGINT, lambda *_: world.store.set("handled", ""))
        press_ctrl_c_soon()
    else:
        world.store.wait(["handled"])
    symmem.all_reduce(group, values := np.ones(1))
    assert values[0] == 2


@pytest.mark.parametrize("wait", ["barrier", "rendezvous"])
@fresh
def test_a_handler_may_close_the_group_that_it_interrupts(world, wait):
    group = symmem.Group.from_environment()
    if world.rank == 0:
        signal.signal(signal.SIGINT, lambda *_: group.close())
        press_ctrl_c_soon()
        with pytest.raises((ValueError, symmem.Error)):
            symmem.barrier(group) if wait == "barrier" else group.rendezvous(group.allocate(1))
    world.meet()


def test_objects_may_be_collected_in_any_order(world):
    for order in itertools.permutations(range(4)):
        objects = [symmem.Group.from_environment(), symmem.Pool()]
        objects.append(objects[1].allocate(4))
        objects.append(objects[0].rendezvous(objects[2]))
        theirs = np.asarray(objects[3].peer(world.next))
        np.asarray(objects[2])[:] = world.rank
        objects[3].barrier()
        for index in order:
            objects[index] = None
        assert theirs.tolist() == [world.next] * 4
        del theirs


@ranks(2, devices="cpu")
@fresh
def test_cycles_of_tensors_and_groups_leak_nothing(world):
    def usage():
        gc.collect()
        maps = Path("/proc/self/maps").read_text()
        return len(list(Path("/proc/self/fd").iterdir())), maps.count("memfd:")

    def cycle():
        group = dist.new_group()
        for count in range(1, 20):
            symm_mem.rendezvous(world.empty(count * 1000), group).barrier()
        dist.destroy_process_group(group)

    cycle()
    before = usage()
    for _ in range(5):
        cycle()
    assert usage() == before


def test_a_forked_child_cannot_use_or_harm_the_group(world):
    group = symmem.Group.from_environment()
    child = os.fork()
    if child == 0:
        try:
            symmem.barrier(group)
        except ValueError as error:
            group.close()
            del group
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    symmem.barrier(group)


@ranks(3, backend=None)
@fresh
def test_survivors_name_the_dead_and_go_on(world):
    group = symmem.Group.from_environment(device=world.device)
    values = world.full(4, 1)
    world.meet()
    if world.rank == 1:
        if os.fork() == 0:  # A data loader's worker, which keeps the rank's sockets open.
            time.sleep(3)
            os._exit(0)
        world.die()
    with raises("peer_lost", "rank 1") as raised:
        symmem.all_reduce(group, values)
        group.synchronize()
    assert raised.value.rank == 1

    group = group.shrink()
    assert group.global_ranks == [0, 2]
    symmem.all_reduce(group, values.fill_(1))
    group.synchronize()
    assert values.tolist() == [2] * 4


LEFT_OPEN = """
import threading, time, numpy, symmem
group = symmem.Group.from_environment()
window = group.rendezvous(group.allocate(4))
theirs = numpy.asarray(window.peer(1 - group.rank))
cycle = [window, theirs]
cycle.append(cycle)
def wait():
    try:
        window.wait(group.rank)
    except Exception:
        while True:
            group.pool.trim()
threading.Thread(target=wait, daemon=True).start()
time.sleep(0.1 * group.rank)
group.check()
"""

LEFT_OPEN_IN_TORCH = """
import os, sys, torch, torch.distributed as dist, symmem.torch as symm_mem
rank = int(os.environ["SYMMEM_RANK"])
dist.init_process_group("symmem", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
tensor = symm_mem.empty(4, device=sys.argv[2]).fill_(1)
theirs = symm_mem.rendezvous(tensor, dist.group.WORLD).get_buffer(1 - rank, [4], torch.float32)
if tensor.is_cuda:
    with torch.cuda.use_mem_pool(symm_mem.get_mem_pool(tensor.device)):
        pooled = tensor + 1
    torch.ops.symmem.all_reduce(pooled, "sum", dist.group.WORLD.group_name)
dist.all_reduce(tensor, async_op=True).wait()
assert tensor.tolist() == [2] * 4
"""


def test_exit_with_everything_open_and_a_thread_waiting():
    result = launch(2, "-c", LEFT_OPEN)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_exit_without_destroying_the_process_group(tmp_path, device):
    result = launch(2, "-c", LEFT_OPEN_IN_TORCH, tmp_path / "store", device)
    assert (result.returncode, result.stderr) == (0, "")
