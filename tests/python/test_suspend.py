"""Groups that give their memory back."""

import os
import re
from pathlib import Path

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, fresh, ops, raises, ranks

MIB = 1 << 20


def held_bytes(world):
    """On the CPU, the pages of this rank's shared files, mapped or not, and its private ones."""
    world.meet()
    if world.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        held = (total - free) // world.size
    else:
        files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        held = sum(512 * path.stat().st_blocks for path in files if "memfd" in str(path.readlink()))
        held += 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    world.meet()
    return held


@ranks(2, backend="symmem")
def test_torch_suspends_every_group_behind_its_own(world):
    group = dist.group.WORLD
    tensor = world.empty(16 * MIB).fill_(1)
    handle = symm_mem.rendezvous(tensor, group)
    head, message = tensor[:256], world.full(4, world.rank)

    def step():
        return ops.all_reduce(head, "sum", world.name)

    def pass_message():
        dist.recv(message, 0) if world.rank else dist.send(message, 1)

    total, graph = step(), None
    pass_message()
    if world.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = step()

    awake = held_bytes(world)
    symm_mem.suspend(group)
    symm_mem.suspend(group)
    assert awake - held_bytes(world) >= 0.95 * tensor.nbytes
    fresh_tensor = world.empty(16 * MIB).fill_(3)
    for call in (
        step,
        pass_message,
        handle.barrier,
        dist.barrier,
        lambda: dist.all_reduce(message),
        lambda: symm_mem.rendezvous(fresh_tensor, group),
    ):
        with raises("unavailable", "suspended"):
            call()
    symm_mem.check()
    symm_mem.resume(group)
    symm_mem.resume(group)
    tensor.fill_(world.rank + 1)

    backend = group._get_backend(world.device)
    backend.suspend()
    assert symm_mem.get_group(group, world.device).is_suspended
    backend.resume()
    graph.replay() if graph else total.copy_(step())
    assert_equal(total, world.full(256, 3))
    assert (handle.get_buffer(world.next, tensor.shape, tensor.dtype) == world.next + 1).all()
    assert (fresh_tensor == 3).all()
    message.fill_(5 + world.rank)
    pass_message()
    assert_equal(message, world.full(4, 5))
    world.check()


@fresh
@ranks(3, backend="", devices="cpu")
def test_a_group_across_hosts_gives_its_memory_back(world):
    os.environ["SYMMEM_TEAMS"] = "0,1,0"
    world.backend = "gloo"
    world.init_process_group()
    group = symm_mem.get_group(world.name, "cpu")
    buffer = group.allocate(4 * MIB)
    group.rendezvous(buffer)
    tensor = torch.from_dlpack(buffer)
    symmem.all_reduce(group, tensor.fill_(1))
    awake = held_bytes(world)
    group.suspend()
    assert group.engine == "gloo" and awake - held_bytes(world) >= tensor.nbytes + 16 * MIB
    with pytest.raises(symmem.Error, match="suspended"):
        symmem.barrier(group)
    group.resume()
    symmem.all_reduce(group, tensor.fill_(world.rank))
    assert (tensor == 3).all()
