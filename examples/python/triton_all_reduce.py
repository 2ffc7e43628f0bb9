"""An all-reduce as a Triton kernel on symmem's pointer table.

torchrun --standalone --nproc-per-node 2 triton_all_reduce.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def sum_peers(table, output, count, ranks: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    is_inside = offsets < count
    pointers = table.to(tl.int64).to(tl.pointer_type(tl.int64))
    total = tl.zeros([block], tl.float32)
    for rank in tl.static_range(ranks):
        buffer = tl.load(pointers + rank).to(tl.pointer_type(tl.float32))
        total += tl.load(buffer + offsets, mask=is_inside)
    tl.store(output + offsets, total, mask=is_inside)


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    handle = symm_mem.rendezvous(tensor, group)
    output = torch.empty_like(tensor)
    handle.barrier()  # Every input has been written.
    grid = (triton.cdiv(tensor.numel(), BLOCK),)
    sum_peers[grid](handle.buffer_ptrs_dev, output, tensor.numel(), handle.world_size, BLOCK)
    handle.barrier()  # Every rank has read it.
    return output


def main() -> None:
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", symmem.local_rank() % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("symmem")
    group = dist.group.WORLD
    assert group is not None
    rank, ranks = group.rank(), group.size()

    values = torch.arange(5000.0, device=device)
    tensor = symm_mem.empty(5000, device=device).copy_(values + rank)
    total = all_reduce(tensor, group)
    dist.barrier()
    torch.testing.assert_close(total, ranks * values + sum(range(ranks)), rtol=0, atol=0)
    print(f"rank {rank} has the sum")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
