"""torch.ops.symmem against plain loops. Without multicast, its operations take their fallback."""

import itertools

import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, ops, rank_order_sum, ranks

pytestmark = ranks(4)

ALL_REDUCES = {
    "all_reduce": lambda op, x, g: op(x, "sum", g),
    "all_reduce_": lambda op, x, g: op(x, "sum", g),
    "all_reduce_out": lambda op, x, g: op(x, "sum", g, torch.empty_like(x)),
    "one_shot_all_reduce": lambda op, x, g: op(x, "sum", g),
    "one_shot_all_reduce_out": lambda op, x, g: op(x, "sum", g, torch.empty_like(x)),
    "one_shot_all_reduce_copy": lambda op, x, g: op(x, x.clone(), "sum", g),
    "one_shot_all_reduce_copy_out": lambda op, x, g: op(x, x.clone(), "sum", g, x * 0),
    "two_shot_all_reduce_": lambda op, x, g: op(x, "sum", g),
    "two_shot_all_reduce_out": lambda op, x, g: op(x, "sum", g, torch.empty_like(x)),
    "multimem_all_reduce_": lambda op, x, g: op(x, "sum", g),
    "multimem_one_shot_all_reduce": lambda op, x, g: op(x, "sum", g),
    "multimem_one_shot_all_reduce_out": lambda op, x, g: op(x, "sum", g, torch.empty_like(x)),
}
# Elements skipped and elements used: every alignment, and counts that PyTorch refuses.
VIEWS = [(0, 0), (1, 1), (2, 2049), (4, 2048), (8, 300_001)]


def test_every_all_reduce_is_exact_and_spares_its_neighbours(world):
    for dtype in (torch.float32, torch.bfloat16):
        inputs = world.inputs(300_100, dtype=dtype)
        expected = rank_order_sum(inputs)
        whole = world.empty(300_100, dtype=dtype)
        for (name, call), (start, count) in itertools.product(ALL_REDUCES.items(), VIEWS):
            part = slice(start, start + count)
            view = whole.copy_(inputs[world.rank])[part]
            result = call(getattr(ops, name), view, world.name)
            assert_equal(result, expected[part])
            assert (result is view) == name.endswith("_")
            view.copy_(inputs[world.rank][part]) if result is view else None
            assert_equal(whole, inputs[world.rank])


def test_all_reduce_takes_any_memory_operator_and_type(world):
    inputs = world.inputs(33, dtype=torch.int64)
    own = inputs[world.rank]
    assert_equal(ops.one_shot_all_reduce(own, "max", world.name), inputs.amax(0))
    assert_equal(ops.all_reduce(own.double(), "avg", world.name), inputs.double().mean(0))


def test_an_operation_makes_no_rendezvous_that_a_peer_could_miss(world):
    ordinary = world.full(1 << 20, 1)
    ops.all_reduce_(world.empty(1 << 20).fill_(1) if world.rank else ordinary, "sum", world.name)
    assert_equal(ordinary, world.full(1 << 20, 1 if world.rank else 4))
    tensor = world.empty(1 << 20).fill_(4)
    symm_mem.rendezvous(tensor, world.name)
    assert symmem.all_reduce(symm_mem.get_group(world.name, world.device), tensor) == "two_shot"
    assert_equal(tensor, world.full(1 << 20, 16))


def test_reductions_onto_some_ranks(world):
    rank, name = world.rank, world.name
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        inputs = world.inputs(128, 128, dtype=dtype)
        total = rank_order_sum(inputs)
        own = world.symmetric(inputs[rank])

        def zeros(*shape, dtype=dtype):
            return torch.zeros(*shape, dtype=dtype, device=world.device)

        out = ops.multimem_one_shot_reduce_out(own, "sum", 2, name, zeros(128, 128))
        assert_equal(out, total * (rank == 2))
        assert_equal(
            ops.reduce_scatter_out(own.view(-1), name, False, zeros(4096)), total.view(4, -1)[rank]
        )
        assert_equal(
            ops.reduce_scatter_out(own.view(2, 64, 128), name, True, zeros(2, 64, 32)),
            total.view(2, 64, 128).chunk(4, -1)[rank],
        )
        for tensor in (own, own.clone()):
            assert_equal(
                ops._low_contention_reduce_scatter(tensor, "sum", name), total.chunk(4)[rank]
            )
        mean = (rank_order_sum(inputs.float()) / 4).to(dtype)
        assert_equal(ops._low_contention_reduce_scatter(own, "avg", name), mean.chunk(4)[rank])

        out, expected = zeros(128, 128), zeros(128, 128)
        ops.tile_reduce(own[32:64, 32:64], out[32:64, 32:64], 1, name)
        expected[32:64, 32:64] = total[32:64, 32:64] * (rank == 1)
        assert_equal(out, expected)
        for roots in ([0, 1, 2, 3], [3, 1]):
            tiles = [own[:32, 32 * root : 32 * root + 32] for root in roots]
            ops.multi_root_tile_reduce(tiles, out := zeros(32, 32), roots, name)
            assert_equal(out, total[:32, 32 * rank : 32 * rank + 32] * (rank in roots))

        for dim, ends in itertools.product((0, 1), (None, [4, 8, 12, 16, 44, 72, 100, 128])):
            blocks = total.tensor_split(ends[:-1] if ends else 4, dim)[rank::4]
            outs = [zeros(block.shape) for block in blocks]
            symm_mem.reduce_scatter_offset(own, outs, name, dim=dim, offsets=ends)
            assert_equal(outs, list(blocks))
        assert_equal(own, inputs[rank])
    assert ops.reduce_scatter_out(world.empty(0, 8), name, True, world.empty(0, 2)).shape == (0, 2)


def test_data_moves(world):
    rank, name = world.rank, world.name
    inputs = world.inputs(8, 12, dtype=torch.int16)
    own = world.symmetric(inputs[rank])
    gathered = inputs.flatten(0, 1)
    for tensor in (own, own.clone()):
        result = ops._low_contention_all_gather(tensor, name)
        assert_equal(torch.ops._c10d_functional.wait_tensor(result), gathered)
    assert_equal(ops._low_contention_all_gather(own[2:4], name), inputs[:, 2:4].flatten(0, 1))
    assert_equal(ops._low_contention_all_gather_ce_multicast(own, name), gathered)
    assert_equal(ops._low_contention_all_gather_ce_multicast(own[0, 0], name), inputs[:, 0, 0])
    room = world.empty(400, dtype=torch.int16)
    for start in (2, 4, 8):
        out = room.zero_()[start : start + 384].view(32, 12)
        assert_equal(ops.multimem_all_gather_out(own.clone(), name, out), gathered)
        assert room[start - 1] == room[start + 384] == 0
    assert_equal(ops._low_contention_all_gather_ce_multicast_out(own, name, out.zero_()), gathered)
    # The second has gaps, and so takes the kernel in Python.
    for tensor in (own, own.t().contiguous().t()):
        assert_equal(ops.all_gather_out(tensor, name, out.zero_()), gathered)
        ops.gather_out(tensor, 1, name, out.zero_() if rank == 1 else None)
        assert_equal(out, gathered)

    rows = inputs[:, 2 * rank : 2 * rank + 2]
    assert_equal(ops.nvshmem_all_to_all(own, torch.empty_like(own), name), rows.flatten(0, 1))
    columns = inputs[:, :, 3 * rank : 3 * rank + 3]
    for shapes, dims, expected in [
        (([(8, 12), (8, 4, 3)], [(4, 8, 3), (32, 3)]), (1, 0), columns),
        (([(8, 12), (4, 2, 12)], [(2, 4, 12), (2, 48)]), (0, 1), rows.transpose(0, 1)),
    ]:
        for in_shape, out_shape in itertools.product(*shapes):
            out = own.new_zeros(out_shape)
            symm_mem.all_to_all_nd(own.view(in_shape), out, *dims, group=name)
            assert_equal(out, expected.reshape(out_shape))
    assert_equal(ops.nvshmem_broadcast(own, 3, name), inputs[3])


def exchange_with_counts(world, group, members):
    """Dispatches rows that name their sender and chunk, and brings them back."""
    size, rank, name = len(members), members.index(world.rank), group.group_name

    def table(count):
        return torch.zeros(2, count, dtype=torch.int64, device=world.device)

    def rows(sender, chunk, splits):
        return [1000 * members[sender] + chunk] * splits[sender][chunk]

    def prepare(chunks):
        splits = torch.randint(0, 5, (size, chunks), generator=torch.manual_seed(chunks)).tolist()
        sent = [row for chunk in range(chunks) for row in rows(rank, chunk, splits)]
        own = torch.tensor(sent + [-1] * (5 * chunks - len(sent)), dtype=torch.int32)
        own_splits = torch.tensor(splits[rank], device=world.device)
        return splits, sent, world.symmetric(own.unsqueeze(1).expand(-1, 3)), own_splits

    splits, _, own, own_splits = prepare(size)
    out, found = own.new_full((400, 3), -2), table(size)
    ops.all_to_all_vdev(own, out, own_splits, found, name)
    expected = [row for sender in range(size) for row in rows(sender, rank, splits)]
    assert out[: len(expected) + 1, 2].tolist() == [*expected, -2]
    sizes = [splits[sender][rank] for sender in range(size)]
    assert found.tolist() == [sizes, [0, *itertools.accumulate(sizes[:-1])]]

    splits, sent, own, own_splits = prepare(size * 8)
    for align in (1, 8, 16):
        expected, starts = [], []
        for expert in range(8):
            begin = len(expected)
            for sender in range(size):
                starts.append(len(expected))
                expected += rows(sender, rank * 8 + expert, splits)
            used = len(expected) - begin
            expected += [-2] * (max(align, -(-used // align) * align) - used)
        found, back, restored = table(size * 8), table(size * 8), torch.zeros_like(own)
        ops.all_to_all_vdev_2d(own, out.fill_(-2), own_splits, found, name, align)
        assert out[: len(expected), 0].tolist() == expected and found[1].tolist() == starts
        ops.all_to_all_vdev_2d_offset(out, restored, found, back, name)
        assert restored[: len(sent), 1].tolist() == sent and back[0].tolist() == splits[rank]


def test_exchanges_with_counts_on_the_device(world):
    exchange_with_counts(world, dist.group.WORLD, [0, 1, 2, 3])
    halves = [dist.new_group(members) for members in ([0, 1], [2, 3])]
    half = world.rank // 2
    exchange_with_counts(world, halves[half], [2 * half, 2 * half + 1])


@ranks(2)
def test_a_rank_may_send_an_empty_view(world):
    rows, out = world.empty(4, 3).fill_(7), world.full(12, 0).view(4, 3)
    splits = torch.tensor([world.rank] * 2, device=world.device)
    ops.all_to_all_vdev(rows[: 2 * world.rank], out, splits, splits.new_zeros(2, 2), world.name)
    assert out[:, 0].tolist() == [7, 0, 0, 0]


@ranks(2)
@pytest.mark.parametrize("align", [1, 4])
def test_a_mixture_of_experts_matches_a_dense_one_with_gradients(world, align):
    experts, top_k, count = 6, 2, 5 + 2 * world.rank
    tokens = world.inputs(7, 16)[world.rank, :count].requires_grad_()
    scores, ids = world.inputs(7, experts, seed=1)[world.rank, :count].topk(top_k)
    ids[1, 0] = ids[3] = -1
    weights = scores.softmax(-1).requires_grad_()
    gains = world.inputs(experts, 16, seed=2)[0]

    def layer(x):
        rows, table, positions = ops.moe_dispatch(x, ids, experts, 8, world.name, align)
        firsts = table[1, :: world.size].contiguous()
        row = torch.arange(len(rows), device=world.device)
        expert = torch.bucketize(row, firsts, right=True) - 1 + 3 * world.rank
        results = rows.tanh() * gains[expert]
        return ops.moe_combine(results, weights, table, positions, 8, world.name, align)

    def dense(x):
        return (x.tanh().unsqueeze(1) * gains[ids] * (weights * (ids >= 0)).unsqueeze(-1)).sum(1)

    def outcome(function):
        # Two layers, so that the first one's routing must outlive the second's.
        output = function(function(tokens).flip(0))
        return output, torch.autograd.grad(output.square().sum(), (tokens, weights))

    torch.testing.assert_close(outcome(layer), outcome(dense))


@ranks(2)
@pytest.mark.parametrize("fault", ["expert", "position"])
def test_bad_routing_raises_and_touches_nothing_out_of_bounds(world, fault):
    tokens = world.inputs(2, 8)[world.rank]
    ids = torch.tensor([[0], [99 if fault == "expert" else 1]], device=world.device)
    with pytest.raises(ValueError, match=f"{fault} (99|1 is)"):
        rows, table, positions = ops.moe_dispatch(tokens, ids, 2, 2, world.name)
        world.check()
        positions[1] = 2**40
        ops.moe_combine(rows, torch.ones_like(ids).float(), table, positions, 2, world.name)
        world.check()


@ranks(3)
def test_the_fused_norm_matches_float64(world):
    inputs = world.inputs(5, 256, dtype=torch.bfloat16)
    residual, weight = world.inputs(5, 256, dtype=torch.bfloat16, seed=1)[0], world.inputs(256)[1]
    total = inputs.double().sum(0) + residual
    expected = total * (total.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (weight + 1)
    own = world.symmetric(inputs[world.rank])

    out, summed = ops.all_reduce_rms_norm(own, weight, 1e-5, world.name, residual, 1)
    torch.testing.assert_close((out, summed), (expected.bfloat16(), total.bfloat16()))
    fp8, scale = torch.empty_like(own, dtype=torch.float8_e4m3fn), world.full(1, 0.5)
    ops.all_reduce_rms_norm_out(own, weight, 1e-5, world.name, own, residual, 1, fp8, scale)
    assert_equal((own, residual), (out, summed))
    torch.testing.assert_close(fp8.double() * 0.5, expected, rtol=0.07, atol=0.002)


@ranks(2)
def test_the_fused_norm_chooses_scales_as_vllm_does(world):
    inputs, weight = world.inputs(5, 384, dtype=torch.bfloat16).clone(), world.inputs(384)[1]
    inputs[:, 1] = 0
    inputs[:, 2, 128:256] = 0
    total = inputs.double().sum(0)
    normed = total * (total.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight
    by_row = (normed.abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    by_group = normed.view(5, 3, 128).abs().amax(-1).clamp(min=1e-10) / 448
    for options, expected, strides in [
        ({}, by_row, (1, 1)),
        ({"scale_layout": "groups_by_row"}, by_group, (3, 1)),
        ({"scale_layout": "groups_by_column"}, by_group, (1, 5)),
        (
            {"scale_layout": "groups_by_column", "power_of_two": True, "row_align": 4},
            by_group.log2().ceil().exp2(),
            (1, 8),
        ),
    ]:
        fp8, scales, summed = ops.all_reduce_rms_norm_fp8(
            inputs[world.rank], weight, 1e-5, world.name, **options
        )
        assert scales.stride() == strides
        torch.testing.assert_close(scales.double(), expected, rtol=1e-5, atol=0)
        unscaled = normed / expected.repeat_interleave(384 // expected.shape[1], 1)
        torch.testing.assert_close(fp8.double(), unscaled, rtol=0.063, atol=0.001)
        assert_equal(summed, total.bfloat16())
    with pytest.raises(ValueError, match="not whole groups of 128"):
        ops.all_reduce_rms_norm_fp8(
            total[:, :200].float(), weight[:200], 0.1, world.name, scale_layout="groups_by_row"
        )


@ranks(2)
def test_bad_input_on_every_rank_leaves_the_group_usable(world):
    name, good = world.name, world.empty(4, 6).fill_(1)
    for message, call in [
        ("not defined for bool", lambda: ops.all_reduce(good.bool(), "avg", name)),
        ("choose from sum", lambda: ops.all_reduce(good, "median", name)),
        ("no process group", lambda: ops.all_reduce(good, "sum", "nobody")),
        ("must have 24", lambda: ops.all_reduce_out(good, "sum", name, good[0] + 1)),
        ("must be float32", lambda: ops.all_reduce_out(good, "sum", name, good.half())),
        ("one shape", lambda: ops.one_shot_all_reduce_copy(good, good[0] + 1, "sum", name)),
        ("do not divide", lambda: ops.reduce_scatter_out(good[0, :5], name, False, good[1, :2])),
        ("root 2", lambda: ops.nvshmem_broadcast(good, 2, name)),
        ("root 2", lambda: ops.gather_out(good, 2, name, None)),
        ("must have 48", lambda: ops.all_gather_out(good, name, good + 1)),
        ("each rank once", lambda: ops.multi_root_tile_reduce([good] * 2, good + 1, [0, 0], name)),
        ("ends that rise", lambda: ops.nccl_reduce_scatter_offset(good, [good], name, 0, [3, 2])),
        ("0 and 1", lambda: ops.nccl_all_to_all_nd(good, good + 1, 0, 0, name)),
        ("a weight for each", lambda: ops.all_reduce_rms_norm(good, good[0, :3], 0.1, name)),
        ("6 columns", lambda: ops.fused_all_gather_matmul(good, [good], 0, name)),
        ("'sum' or 'avg'", lambda: ops.fused_matmul_reduce_scatter(good, good.t(), "max", 0, name)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    if world.device.type == "cuda":
        with pytest.raises(ValueError, match="copy it there first"):
            ops.all_reduce_out(good, "sum", name, good.cpu())
    assert_equal(ops.all_reduce(good, "sum", name), good * 2)


@ranks(2)
@pytest.mark.parametrize("refuser", ["native", "python"])
def test_a_call_that_one_rank_refuses_is_never_paired_with_its_next(world, refuser):
    good = world.full(4, 1)
    ops.all_reduce(good, "sum", world.name)
    if world.rank == 0:
        with pytest.raises(ValueError, match=r"choose from|0 and 1"):
            if refuser == "native":
                ops.all_reduce(good, "median", world.name)
            else:
                ops.nccl_all_to_all_nd(good, good, 0, 0, world.name)
    with pytest.raises(RuntimeError, match="rejected"):
        ops.all_reduce(good, "sum", world.name)
        world.check()
