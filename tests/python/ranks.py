"""A test's view of its ranks, and the references that results are compared with."""

import functools
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from symmem.torch import _memory

SOURCE = Path(__file__).parents[2]

fresh = pytest.mark.fresh
ranks = pytest.mark.ranks
ops = torch.ops.symmem


class World:
    def __init__(self, size, device, backend, folder):
        self.size = size
        self.device = torch.device("cpu" if device == "cpu" else "cuda:0")
        self.backend = backend
        self.folder = Path(folder)
        self.starts = 0
        self.has_broken_gpu = False

    def enter(self, rank):
        # A shell ignores it for what it starts in the background.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.rank = rank
        self.next = (rank + 1) % self.size
        self.previous = (rank - 1) % self.size
        os.environ.update(
            SYMMEM_RANK=str(rank), SYMMEM_WORLD_SIZE=str(self.size), SYMMEM_JOB=self.folder.name
        )
        self.store = dist.FileStore(str(self.folder / "meetings"), -1)
        self.meetings = 0
        if self.backend:
            self.init_process_group()

    def init_process_group(self, **options):
        self.starts += 1
        store = dist.FileStore(str(self.folder / f"store{self.starts}"), -1)
        dist.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=self.size, **options
        )
        self.name = dist.group.WORLD.group_name

    def meet(self):
        """A barrier, for the GPU too, that owes nothing to symmem."""
        if torch.cuda.is_initialized() and not self.has_broken_gpu:
            torch.cuda.synchronize()
        self.meetings += 1
        self.store.set(f"{self.meetings}/{self.rank}", "")
        alive = [rank for rank in range(self.size) if not self.was_killed(rank)]
        self.store.wait([f"{self.meetings}/{rank}" for rank in alive])

    def leave(self):
        """Leaves the process as the next test expects it."""
        self.meet()
        if dist.is_initialized():
            dist.destroy_process_group()
        _memory._pools.clear()
        symm_mem.set_backend("auto")
        gc.collect(1)

    def die(self):
        (self.folder / f"killed{self.rank}").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    def was_killed(self, rank):
        return (self.folder / f"killed{rank}").exists()

    def check(self):
        """Raises what a GPU has found."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        symm_mem.get_group(self.name, self.device).check()

    def inputs(self, *shape, dtype=torch.float32, seed=0):
        """Every rank's input, the same on all."""
        generator = torch.Generator().manual_seed(seed)
        values = torch.randn(self.size, *shape, generator=generator)
        return (values if dtype.is_floating_point else values * 9).to(dtype).to(self.device)

    def empty(self, *shape, dtype=torch.float32):
        return symm_mem.empty(*shape, dtype=dtype, device=self.device)

    def symmetric(self, values):
        return self.empty(values.shape, dtype=values.dtype).copy_(values)

    def full(self, count, value, dtype=torch.float32):
        return torch.full((count,), value, dtype=dtype, device=self.device)


def use_backend(world, backend):
    """Skips the test where the backend cannot serve that many ranks on one GPU."""
    info = symmem.backend_info(backend)
    if not info.available:
        pytest.skip(info.reason)
    if "cannot share a GPU" in info.limits and world.size > 1:
        pytest.skip(f"NCCL {info.version} takes one rank on a GPU")
    symm_mem.set_backend(backend)


def rank_order_sum(inputs):
    is_half = inputs[0].dtype in (torch.float16, torch.bfloat16)
    wide = [values.float() if is_half else values for values in inputs]
    return functools.reduce(torch.add, wide).to(inputs[0].dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def raises(code, match=None):
    return pytest.raises(symmem.Error, match=match, check=lambda error: error.code == code)


def launch(count, *arguments, **options):
    """Runs Python on ranks of `symmem run`."""
    command = [sys.executable, "-m", "symmem", "run", "-n", str(count), "--", sys.executable]
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options
    )
