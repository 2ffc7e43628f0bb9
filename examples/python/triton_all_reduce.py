"""An all-reduce in one Triton kernel, on PyTorch's tensors.

torchrun --standalone --nproc-per-node 2 triton_all_reduce.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import symmem
import symmem.torch as symm_mem
import symmem.triton as st
import torch
import torch.distributed as dist
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def push_and_sum(
    inbox: tl.tensor,
    calls: tl.tensor,
    input: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    ranks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    own, lanes = tl.program_id(0), tl.arange(0, block)
    offsets = own * block + lanes
    values = tl.load(input + offsets, offsets < count)
    # Calls use the inbox's halves in turn, which saves a second barrier: a rank that has passed the
    # next call's knows that all have read this half. The count is on the device, for graphs.
    call = tl.load(calls + own)
    slots = (2 * own + (call & 1)) * ranks * block + lanes
    for peer in tl.static_range(ranks):
        st.put(inbox, peer, slots + st.rank(inbox) * block, values)
    received = st.local(inbox) + slots
    if st.barrier(inbox):
        total = tl.load(received).to(tl.float32)
        for peer in tl.static_range(1, ranks):
            total += tl.load(received + peer * block)
        tl.store(output + offsets, total, offsets < count)
        tl.store(calls + own, call + 1)


class AllReduce:
    """Sums in rank order, in float32. `inbox` is a view of room(capacity, ranks) elements."""

    def __init__(self, inbox: torch.Tensor, capacity: int, ranks: int) -> None:
        self.inbox, self.capacity, self.ranks = inbox, capacity, ranks
        blocks = triton.cdiv(capacity, BLOCK)
        self.calls = torch.zeros(blocks, dtype=torch.int32, device=inbox.device)

    @staticmethod
    def room(capacity: int, ranks: int) -> int:
        return 2 * ranks * (capacity + -capacity % BLOCK)

    def __call__(self, input: torch.Tensor, output: torch.Tensor) -> None:
        count = input.numel()
        assert count == output.numel() <= self.capacity
        grid = (triton.cdiv(count, BLOCK),)
        push_and_sum[grid](self.inbox, self.calls, input, output, count, self.ranks, BLOCK)


def main() -> None:
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", symmem.local_rank() % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("symmem")
    rank, ranks, count = dist.get_rank(), dist.get_world_size(), 5000

    inbox = symm_mem.empty(AllReduce.room(count, ranks), device=device)
    all_reduce = AllReduce(st.view(inbox, dist.group.WORLD), count, ranks)

    values, total = torch.arange(float(count), device=device), torch.empty(count, device=device)
    for step in range(3):
        all_reduce(step * values + rank, total)
        on_cpu = total.cpu()
        symm_mem.check()  # Raises if a kernel has given up.
        assert torch.equal(on_cpu, step * ranks * values.cpu() + sum(range(ranks)))
    print(f"rank {rank} has the sum")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
