"""An all-gather overlapped with a matmul, in one Triton kernel.

symmem run -n 2 -- python triton_all_gather_matmul.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import symmem
import symmem.triton as st
import torch
import triton
import triton.language as tl
from torch.utils.dlpack import from_dlpack

TILE = 64


@triton.jit
def send_rows(
    gathered: tl.tensor,
    flags: tl.tensor,
    shard: tl.tensor,
    tiles: tl.constexpr,
    k: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Block b sends a tile of rows: to this rank first, and then to the ones after it."""
    rank, own = st.rank(gathered), tl.program_id(0) % tiles
    peer = (rank + tl.program_id(0) // tiles) % st.world_size(gathered)
    offsets = (own * tile + tl.arange(0, tile))[:, None] * k + tl.arange(0, tile)
    for column in range(0, k, tile):
        values = tl.load(shard + offsets + column)
        st.put(gathered, peer, rank * tiles * tile * k + offsets + column, values)
    st.update(flags, peer, rank * tiles + own, 1)


@triton.jit
def gather_and_multiply(
    gathered: tl.tensor,
    flags: tl.tensor,
    shard: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    tiles: tl.constexpr,
    k: tl.constexpr,
    n: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    # The senders come first in the grid, so no block waits for one that has yet to start.
    ranks = st.world_size(gathered)
    work = tl.program_id(0) - ranks * tiles
    if work < 0:
        send_rows(gathered, flags, shard, tiles, k, tile)
        return
    # In the order of arrival, so that the first rows are multiplied while the rest travel.
    step = work // (n // tile)
    sender = (st.rank(gathered) + ranks - step // tiles) % ranks
    row_tile, lanes = sender * tiles + step % tiles, tl.arange(0, tile)
    if st.wait_until(flags, sender, row_tile, 1):
        rows, columns = (row_tile * tile + lanes)[:, None], work % (n // tile) * tile + lanes
        left, right = st.local(gathered) + rows * k + lanes, weight + lanes[:, None] * n + columns
        total = tl.zeros([tile, tile], tl.float32)
        for inner in range(0, k, tile):
            total = tl.dot(tl.load(left + inner), tl.load(right + inner * n), total)
        tl.store(output + rows * n + columns, total)


class AllGatherMatmul:
    """`cat(all ranks' shards) @ weight` in float16, for sizes that are multiples of TILE."""

    def __init__(self, group: symmem.Group, rows: int, k: int) -> None:
        self.shape, self.rows = (rows, k), group.size * rows
        self.gathered = st.view(group.rendezvous(group.allocate((self.rows, k), "float16")))
        self.window = group.rendezvous(group.allocate(self.rows // TILE, "int32"))
        self.flags = st.view(self.window)

    def __call__(self, shard: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        (rows, k), n = self.shape, weight.shape[1]
        assert shard.shape == (rows, k) and len(weight) == k
        assert rows % TILE == k % TILE == n % TILE == 0
        from_dlpack(self.window.local).zero_()
        # Every rank has lowered its flags, and is done with the last call's rows.
        self.window.barrier(stream=torch.cuda.current_stream() if shard.is_cuda else None)
        output = shard.new_empty(self.rows, n)
        grid = (self.rows // TILE * (1 + n // TILE),)
        operands = shard.contiguous(), weight.contiguous(), output
        gather_and_multiply[grid](self.gathered, self.flags, *operands, rows // TILE, k, n, TILE)
        return output


def main() -> None:
    gpus = torch.cuda.device_count()
    device = f"cuda:{symmem.local_rank() % gpus}" if gpus else "cpu"
    if gpus:
        torch.cuda.set_device(device)
    with symmem.Group.from_environment(device=device) as group:
        multiply = AllGatherMatmul(group, 128, 192)
        for seed in range(2):
            torch.manual_seed(seed)
            shards, weight = torch.randn(group.size, 128, 192).half(), torch.randn(192, 128).half()
            product = multiply(shards[group.rank].to(device), weight.to(device)).cpu()
            group.check()  # Raises if a kernel has given up.
            expected = shards.flatten(0, 1).float() @ weight.float()
            assert torch.allclose(product.float(), expected, rtol=2e-3, atol=1e-3)
        print(f"rank {group.rank} has the product")


if __name__ == "__main__":
    main()
