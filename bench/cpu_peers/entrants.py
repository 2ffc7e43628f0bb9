"""Each library's way to do each operation on bfloat16 tensors, and the check of its result."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import symmem.torch
import torch
import torch.distributed as dist
from torch import Tensor

HIDDEN = 8192
EPSILON = 1e-5

Call = Callable[[], object]


@dataclass(frozen=True)
class Entrant:
    library: str
    setting: str
    # What is rewritten before each call.
    input: Tensor
    call: Call
    # Makes a call on varied input, and counts the elements that it got wrong.
    check: Callable[[], int]


def _pattern(count: int, seed: int) -> Tensor:
    """Whole numbers, whose sums are exact in any order. The period is a prime."""
    period = 65521
    values = torch.randint(-8, 9, (period,), generator=torch.Generator().manual_seed(seed))
    return values.bfloat16().repeat(count // period + 1)[:count]


def _empty(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.bfloat16)


class Entrants:
    """Making this is collective. A peer takes part if its operator library has been loaded."""

    def __init__(self) -> None:
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        assert dist.group.WORLD is not None
        self._group = dist.group.WORLD.group_name
        self._vllm: int | None = None
        self._has_deepspeed = hasattr(torch.ops.deepspeed, "initialize")

        name = f"symmem-bench-{os.getppid()}-{self._ranks}x{torch.get_num_threads()}"
        try:
            if self._has_deepspeed:
                torch.ops.deepspeed.initialize(name, self._ranks, self._rank)
            if hasattr(vllm := torch.ops.vllm_shm, "init_shm_manager"):
                threads = torch.get_num_threads()
                self._vllm = vllm.init_shm_manager(name, self._ranks, self._rank, threads)
                dist.barrier()
                vllm.join_shm_manager(self._vllm, name)
            dist.barrier()
        finally:
            # Both would leave their files behind.
            for file in Path("/dev/shm").glob(f"*{name}*_{self._rank}"):
                file.unlink()

    def all_reduce(self, count: int) -> Iterator[Entrant]:
        total = self._sum(count)
        for setting, x in self._placements(count):
            call = partial(torch.ops.symmem.all_reduce_, x, "sum", self._group)
            yield self._entrant("symmem", setting, x, call, x, total)
        if self._vllm is not None:
            x = _empty(count)
            call = partial(torch.ops.vllm_shm.shm_allreduce, self._vllm, x)
            yield self._entrant("vLLM", "", x, call, x, total)
        if self._has_deepspeed:
            x = _empty(count)
            call = partial(torch.ops.deepspeed.inference_all_reduce_, x)
            yield self._entrant("DeepSpeed", "", x, call, x, total)

    def all_gather(self, count: int) -> Iterator[Entrant]:
        """`count` is the output's, as in `symmem bench`."""
        shard = count // self._ranks
        expected = torch.cat([_pattern(shard, rank) for rank in range(self._ranks)])
        x, out = _empty(shard), _empty(len(expected))
        call = partial(torch.ops.symmem.all_gather_out, x, self._group, out)
        yield self._entrant("symmem", "", x, call, out, expected)
        if self._vllm is not None:
            x, out = _empty(shard), _empty(len(expected))
            call = partial(torch.ops.vllm_shm.shm_all_gather, self._vllm, x, out)
            yield self._entrant("vLLM", "", x, call, out, expected)

    def gather(self, count: int) -> Iterator[Entrant]:
        """Each call is followed by an all-reduce of one element, the same for all libraries.

        vLLM's senders never wait, and hang the root if they get two calls ahead of it.
        """
        shard, token = count // self._ranks, torch.zeros(1)
        meet = partial(torch.ops.symmem.all_reduce_, token, "sum", self._group)
        senders = range(self._ranks if self._rank == 0 else 0)
        expected = torch.cat([_empty(0), *(_pattern(shard, rank) for rank in senders)])

        def gather_and_meet(gather: Callable[..., object], *arguments: object) -> None:
            gather(*arguments)
            meet()

        x, out = _empty(shard), _empty(len(expected))
        call = partial(gather_and_meet, torch.ops.symmem.gather_out, x, 0, self._group, out)
        yield self._entrant("symmem", "", x, call, out, expected)
        if self._vllm is not None:
            x, out = _empty(shard), _empty(len(expected))
            shards = list(out.chunk(self._ranks)) if senders else None
            call = partial(gather_and_meet, torch.ops.vllm_shm.shm_gather, self._vllm, x, shards, 0)
            yield self._entrant("vLLM", "", x, call, out, expected)

    def all_reduce_rms_norm(self, count: int) -> Iterator[Entrant]:
        """In place, with a residual; and our all-reduce alone."""
        shape = (count // HIDDEN, HIDDEN)
        weight, first_residual = _pattern(HIDDEN, -1), _pattern(count, -2).view(shape)
        total = self._sum(count).view(shape) + first_residual
        expected = torch.nn.functional.rms_norm(total.float(), (HIDDEN,), weight.float(), EPSILON)

        def check(x: Tensor, residual: Tensor, call: Call) -> int:
            residual.copy_(first_residual)
            wrong = self._check(x, call, residual, total)
            return wrong + int((~torch.isclose(x.float(), expected, 2**-7, 0)).count_nonzero())

        norm = torch.ops.symmem.all_reduce_rms_norm_out
        for setting, flat in self._placements(count):
            x, residual = flat.view(shape), first_residual.clone()
            call = partial(norm, x, weight, EPSILON, self._group, x, residual)
            yield Entrant("symmem", setting, x, call, partial(check, x, residual, call))
        for each in self.all_reduce(count):
            if each.library == "symmem":
                yield Entrant("all-reduce alone", each.setting, each.input, each.call, each.check)

    def _entrant(
        self, library: str, setting: str, x: Tensor, call: Call, out: Tensor, expected: Tensor
    ) -> Entrant:
        return Entrant(library, setting, x, call, partial(self._check, x, call, out, expected))

    def _placements(self, count: int) -> Iterator[tuple[str, Tensor]]:
        yield "", _empty(count)
        symmetric = symmem.torch.empty(count, dtype=torch.bfloat16, device="cpu")
        symmem.torch.rendezvous(symmetric, self._group)
        yield "symmetric", symmetric

    def _sum(self, count: int) -> Tensor:
        total = _pattern(count, 0)
        for rank in range(1, self._ranks):
            total += _pattern(count, rank)
        return total

    def _check(self, x: Tensor, call: Call, out: Tensor, expected: Tensor) -> int:
        x.view(-1).copy_(_pattern(x.numel(), self._rank))
        call()
        return int((out != expected).count_nonzero())
