"""symmem.triton on three ranks. The argument is `cpu`, with TRITON_INTERPRET=1, or `cuda`.

Triton reads that variable as it is imported, so test_triton.py runs this in a process of its own.
"""

import os
import re
import runpy
import signal
import sys
import tempfile
import time

import pytest
import symmem
import symmem.torch as symm_mem
import symmem.triton as st
import torch
import triton
import triton.language as tl
from ranks import SOURCE, World, raises, rank_order_sum
from workers import Workers

sys.path.append(str(SOURCE / "examples/python"))
import triton_all_gather_matmul
from triton_all_reduce import AllReduce


@triton.jit(do_not_specialize=["peer", "number", "value"])
def call(view, answer, peer, number, value, name: tl.constexpr):
    """One function by its name. `number` is its channel, index or first offset."""
    offsets, ok = number + tl.arange(0, 4), True
    if name == "signal":
        ok = st.signal(view, peer, number)
    elif name == "wait":
        ok = st.wait(view, peer, number)
    elif name == "barrier":
        ok = st.barrier(view, number)
    elif name == "update":
        ok = st.update(view, peer, number, value)
    elif name == "wait_until":
        ok = st.wait_until(view, peer, number, value)
    elif name == "put":
        st.put(view, peer, offsets, value)
    elif name == "get":
        ok = tl.sum(st.get(view, peer, offsets)) != 0
    else:
        ok = st.peer(view, peer).to(tl.int64) != st.local(view).to(tl.int64)
    # Every thread has a copy of a scalar, and all must agree.
    tl.store(answer + tl.arange(0, 128), tl.where(ok, 1, 0))


@triton.jit
def rotate(view, output, count, rounds, block: tl.constexpr):
    """In each round the next rank gets this rank's elements plus one. A grid has two dimensions."""
    offsets = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * block
    offsets += tl.arange(0, block)
    following = (st.rank(view) + 1) % st.world_size(view)
    for _ in range(rounds):
        values = tl.load(st.local(view) + offsets, offsets < count)
        st.barrier(view)
        st.put(view, following, offsets, values + 1, offsets < count)
        st.barrier(view)
    tl.store(output + offsets, st.get(view, following, offsets, offsets < count))


class Flags:
    """A new group, with a window of 64 sevens between two guards."""

    def __init__(self, world, timeout=None):
        self.world = world
        self.group = symmem.Group.from_environment(device=world.device)
        whole = self.group.rendezvous(self.group.allocate(3 * 64, "int32"))
        self.window = whole.view(64, "int32", 4 * 64)
        self.memory = torch.from_dlpack(whole.local).fill_(7)
        self.pad = torch.from_dlpack(whole.signal_pad.local).view(torch.int32)
        self.view = st.view(self.window, timeout=timeout)
        world.meet()

    def __call__(self, name, peer=0, number=0, value=0):
        answer = self.world.full(128, -1, torch.int32)
        call[(1,)](self.view, answer, peer, number, value, name)
        [answer] = answer.unique().tolist()
        return bool(answer)


def check_blocks_exchange_a_tensors_elements(world):
    count, rounds, inputs = 700, 2, world.inputs(700, dtype=torch.int64)
    whole = world.symmetric(world.full(1024, -1, torch.int64))
    whole[2 : 2 + count] = inputs[world.rank]
    view, output = st.view(whole[2 : 2 + count], world.name), world.full(1024, -1, torch.int64)
    rotate[(2, 2)](view, output, count, rounds, 256)
    world.check()
    assert torch.equal(output[:count], inputs[(world.next - rounds) % world.size] + rounds)
    assert not output[count:].any()
    assert whole[:2].eq(-1).all() and whole[2 + count :].eq(-1).all()

    with pytest.raises(ValueError, match="not aligned to 16 bytes"):
        st.view(whole[1:], world.name)
    with pytest.raises(ValueError, match="is empty"):
        st.view(whole[:0], world.name)
    with pytest.raises(ValueError, match="timeout"):
        st.view(whole, world.name, timeout=-1)
    with pytest.raises(TypeError, match="and its group"):
        st.view(whole)
    with pytest.raises(ValueError, match="not in symmetric memory"):
        st.view(output, world.name)


def check_the_examples_and_the_manual(world):
    dtype = torch.bfloat16 if world.device.type == "cuda" else torch.float32
    inbox = world.empty(AllReduce.room(2100, world.size), dtype=dtype)
    all_reduce = AllReduce(st.view(inbox, world.name), 2100, world.size)
    for count in (2100, 1000, 2100):
        inputs = world.inputs(count, dtype=dtype, seed=count + world.meetings)
        own, output = inputs[world.rank].clone(), world.full(count, 0, dtype)
        all_reduce(own, output)
        assert torch.equal(output, rank_order_sum(inputs))
        world.meet()
    if world.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            all_reduce(own, output)
        for seed in range(3):
            inputs = world.inputs(count, dtype=dtype, seed=seed)
            own.copy_(inputs[world.rank]), graph.replay()
            assert torch.equal(output, rank_order_sum(inputs))
    triton_all_gather_matmul.main()
    page = (SOURCE / "docs/how-to/triton.md").read_text()
    script = world.folder / f"ring{world.rank}.py"
    script.write_text(re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1])
    runpy.run_path(str(script))


def check_kernels_pair_with_the_librarys_calls(world):
    flags, last = Flags(world), 9216 // 4 // world.size - 1
    assert flags("signal", world.next, last)
    flags.window.wait(world.previous, last)
    flags.window.signal(world.next, 1)
    assert flags("wait", world.previous, 1)
    assert flags("barrier", number=2) if world.rank else flags.window.barrier(2) is None
    # A counter that has wrapped has passed the values before.
    assert flags("update", world.next, 63, -(2**31) + 1)
    flags.window.view(64, "uint32").wait_until(world.previous, 63, "==", 2**31 + 1)
    assert flags("wait_until", world.previous, 63, 2**31 - 2)
    assert flags("peer", world.next) and flags("get", world.next)
    flags.group.synchronize()
    world.meet()
    assert not flags.pad.any()


def check_a_wait_that_expires_names_the_peer(world):
    flags = Flags(world, timeout="50ms")
    if world.rank == 0:
        assert flags("signal", 2, 5)
        for arguments, text in [
            (("wait", 1, 3), "wait: rank 1 did not signal on channel 3 within 50 ms"),
            (("signal", 2, 5), "signal: rank 2 did not take the previous signal on channel 5"),
            (("wait_until", 2, 0, 8), "rank 2 did not write the awaited value"),
        ]:
            assert not flags(*arguments)
            with raises("timeout", text) as caught:
                flags.group.synchronize()
            assert caught.value.rank == arguments[1]
    world.meet()
    symmem.barrier(flags.group)
    flags.group.synchronize()
    world.meet()

    if world.rank == 1:
        flags.window.signal(0, 4)
    world.meet()
    if world.rank == 0:
        assert not flags("barrier", number=4)
        with raises("timeout", "window barrier: rank 2 did not arrive on channel 4"):
            flags.group.synchronize()
        assert not flags("signal", 1, 6) and not flags("update", 1, 0, 1)
    world.meet()
    assert flags.pad[6 * world.size] == 0 and flags.memory.eq(7).all()


def check_nothing_out_of_range_is_written(world):
    channels = 9216 // 4 // world.size
    for arguments, text in [
        (("signal", 1, channels), f"channel {channels}"),
        (("signal", 1, -1), "channel -1"),
        (("wait", 3, 0), "peer 3"),
        (("barrier", 0, channels), f"channel {channels}"),
        (("put", 1, 61), "element 64 of a window of 64"),
        (("put", -1, 0), "peer -1; use 0 to 2"),
        (("get", 1, -2), "element -1 of"),
        (("update", 1, 64), "element 64 of"),
        (("wait_until", 1000, 0), "peer 1000"),
        (("peer", 3), "peer 3"),
    ]:
        flags = Flags(world)
        if world.rank == 0:
            assert not flags(*arguments) or arguments[0] == "put"
            with pytest.raises(ValueError, match=f"a kernel of rank 0 named .*{text}"):
                flags.group.synchronize()
        world.meet()
        assert flags.memory.eq(7).all() and not flags.pad.any()


def check_a_stopped_process_loses_no_time(world):
    flags = Flags(world, timeout=1)
    assert flags("signal", world.rank, 1) and flags("wait", world.rank, 1)  # Loads the kernels.
    world.store.set(f"pid{world.rank}", str(os.getpid()))
    world.meet()
    if world.rank == 0:
        assert flags("wait", 1)
    elif world.rank == 1:
        for step, seconds in [(signal.SIGSTOP, 0.1), (signal.SIGCONT, 1.1)]:
            time.sleep(seconds)
            os.kill(int(world.store.get("pid0")), step)
        time.sleep(0.05)
        flags.window.signal(0)
    world.meet()


def check_a_peer_that_leaves_or_dies_ends_the_wait(world):
    flags = Flags(world)
    if world.rank == 2:
        flags.group.close()
    elif world.rank == 0:
        assert not flags("wait", 2)
        with raises("peer_lost", "rank 2 has left"):
            flags.group.synchronize()
    world.meet()

    flags = Flags(world)
    if world.rank == 2:
        time.sleep(0.1)
        world.die()
    assert not flags("barrier")
    with raises("peer_lost", "rank 2 has died"):
        flags.group.synchronize()
    with raises("peer_lost"):
        while True:  # Each group's own monitor hears of it.
            symm_mem.check()


if __name__ == "__main__":
    workers = Workers()
    try:
        for name, check in [item for item in globals().items() if item[0].startswith("check_")]:
            with tempfile.TemporaryDirectory() as folder:
                workers.run(check, {"world": World(3, sys.argv[1], "symmem", folder)})
            print(name, "has passed")
    finally:
        workers.stop()
