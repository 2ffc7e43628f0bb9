"""Collectives on torch's own threads, and on those of a plain group."""

import os
import re
import signal
import threading
from pathlib import Path

import pytest
import symmem
import torch
import torch.distributed as dist
from ranks import fresh, ops, rank_order_sum, ranks
from symmem.torch import _session

COUNT = 100_003


def start_with_threads(world, threads):
    # A grain of our own has the pool used even where the ranks' threads outnumber the cores.
    _session.CPU_GRAIN_BYTES = 4096
    torch.set_num_threads(threads)
    world.backend = "symmem"
    world.init_process_group()
    dist.barrier()


@ranks(2, backend=None, devices="cpu")
@fresh
def test_collectives_follow_set_num_threads(world):
    log = world.folder / f"log{world.rank}"
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    os.environ["SYMMEM_LOG"] = "debug"
    start_with_threads(world, 8)
    inputs = world.inputs(COUNT, dtype=torch.bfloat16)
    for counts in [(8, 8), (3, 8), (8, 1), (4, 5)]:
        torch.set_num_threads(counts[world.rank])
        for _ in range(2):
            summed = ops.all_reduce_(inputs[world.rank].clone(), "sum", world.name)
            assert torch.equal(summed, rank_order_sum(inputs))
            gathered = torch.empty_like(inputs)
            dist.all_gather_into_tensor(gathered.view(-1), inputs[world.rank])
            assert torch.equal(gathered, inputs)
        threads = re.findall(r"staged(?:, threads (\d+))?", log.read_text())[-2:]
        assert [int(count or 1) for count in threads] == [min(counts)] * 2


@ranks(2, backend=None, devices="cpu")
@fresh
def test_ctrl_c_ends_the_wait_of_every_thread(world):
    start_with_threads(world, 4)
    if world.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ops.all_reduce_(torch.ones(COUNT), "sum", world.name)
        assert torch.ones(COUNT).sum() == COUNT
    world.meet()


@ranks(2, backend=None, devices="cpu")
def test_a_plain_group_starts_threads_on_request(world):
    def workers():
        names = (task.read_text() for task in Path("/proc/self/task").glob("*/comm"))
        return sum(name == "symmem-worker\n" for name in names)

    with pytest.raises(ValueError, match="cpu_threads is 0"):
        symmem.Group.from_environment(cpu_threads=0)
    with symmem.Group.from_environment(cpu_threads=3 + world.rank) as group:
        inputs = world.inputs(8 * COUNT)
        values = inputs[world.rank].clone()
        symmem.all_reduce(group, values)
        assert torch.equal(values, rank_order_sum(inputs))
        assert workers() == 2
