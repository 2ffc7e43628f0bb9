"""The tensor-parallel matmuls against a gather or sum and a plain matmul."""

import itertools

import pytest
import symmem.torch as symm_mem
import torch
from ranks import assert_equal, ops, raises, ranks

pytestmark = ranks(3)

FP8 = torch.float8_e4m3fn


def whole_numbers(world, *shape, seed=0):
    """Every product and sum of these is exact."""
    return world.inputs(*shape, seed=seed).mul(2).round()


def test_all_gather_then_matmul(world):
    shards = whole_numbers(world, 2, 4, 6)
    for dim in range(3):
        whole = torch.cat(list(shards), dim)
        weights = list(whole_numbers(world, 2, whole.shape[-1], 5, seed=1)[world.rank])
        a, products = ops.fused_all_gather_matmul(shards[world.rank], weights, dim, world.name)
        assert_equal([a, *products], [whole, *(whole @ weight for weight in weights)])
        assert all(t.movedim(dim % 2, 0).is_contiguous() for t in (a, *products))
        columns_first = [weights[0].t().contiguous().t()]
        a, again = ops.fused_all_gather_matmul(
            shards[world.rank], columns_first, dim, world.name, return_A=False
        )
        assert a is None
        assert_equal(again, products[:1])


def test_matmul_then_reduce_scatter(world):
    a, b = whole_numbers(world, 3, 6, 8), whole_numbers(world, 8, 9, seed=1)
    total = (a @ b.unsqueeze(1)).sum(0)
    for dim, op in itertools.product(range(3), ("sum", "avg")):
        part = ops.fused_matmul_reduce_scatter(a[world.rank], b[world.rank], op, dim, world.name)
        expected = (total if op == "sum" else total / 3).chunk(3, dim)[world.rank]
        torch.testing.assert_close(part, expected)
        assert part.is_contiguous()


def test_half_precision_parts_are_summed_in_float32(world):
    a = torch.tensor([256.0, 1, 1], device=world.device)[world.rank].expand(3, 1).bfloat16()
    part = ops.fused_matmul_reduce_scatter(a, torch.ones_like(a[:1]), "sum", 0, world.name)
    assert part.tolist() == [[258]]


def fp8_operands(world, rows):
    a = whole_numbers(world, *rows, 32)
    b = whole_numbers(world, 48, 32, seed=1).transpose(1, 2)
    row_scales = 2 ** whole_numbers(world, *rows, 1, seed=2).clamp(-2, 2)
    column_scales = 2 ** whole_numbers(world, 1, 48, seed=3).clamp(-2, 2)
    return a, b, row_scales, column_scales, torch.tensor(0.5, device=world.device)


def test_scaled_all_gather_then_matmul(world):
    a, b, row_scales, column_scales, half = fp8_operands(world, (2, 16))
    b, column_scales, bias = b[world.rank], column_scales[world.rank], b[0, 0].bfloat16()
    for dim in (0, 1):
        whole, whole_scales = torch.cat(list(a), dim), torch.cat(list(row_scales), dim)
        for given, a_scale, b_scale in [
            (half, half, half),
            (row_scales[world.rank], whole_scales, column_scales),
            (whole_scales, whole_scales, column_scales),
        ]:
            gathered, [product] = ops.fused_all_gather_scaled_matmul(
                a[world.rank].to(FP8),
                [b.to(FP8)],
                given,
                [b_scale],
                dim,
                world.name,
                [bias],
                [None],
                [torch.bfloat16],
                [False],
            )
            assert_equal(gathered.float(), whole)
            torch.testing.assert_close(product, (whole @ b * a_scale * b_scale + bias).bfloat16())


def test_scaled_matmul_then_reduce_scatter(world):
    a, b, row_scales, column_scales, half = fp8_operands(world, (3, 48))
    halves = half.expand(3, 1, 1, 1)
    for dim, (a_scale, b_scale) in itertools.product(
        range(3), [(halves, halves[:, 0]), (row_scales, column_scales)]
    ):
        products = (a @ b.unsqueeze(1) * a_scale * b_scale.unsqueeze(1)).bfloat16()
        part = ops.fused_scaled_matmul_reduce_scatter(
            a[world.rank].flatten(0, 1).to(FP8),
            b[world.rank].to(FP8),
            a_scale[world.rank].flatten(0, 1),
            b_scale[world.rank],
            "sum",
            dim,
            0,
            world.name,
            [3, 48, 48],
            out_dtype=torch.bfloat16,
        )
        torch.testing.assert_close(part, products.sum(0).chunk(3, dim)[world.rank])


@ranks(2)
def test_shards_of_different_sizes_raise_on_every_rank(world):
    ops.fused_all_gather_matmul(world.inputs(8, 4)[0], [world.inputs(4, 4)[0]], 0, world.name)
    shard = world.inputs(2 + world.rank, 4)[0]
    with raises("mismatch", "count"):
        ops.fused_all_gather_matmul(shard, [world.inputs(4, 4)[0]], 0, world.name)
        world.check()


@ranks(2)
@pytest.mark.parametrize("difference", ["dtype", "operator", "dimension"])
def test_other_differences_raise_on_every_rank(world, difference):
    differs = {difference: world.rank}
    a = world.inputs(4, 4, dtype=torch.half if differs.get("dtype") else torch.bfloat16)[0]
    op, dim = "avg" if differs.get("operator") else "sum", differs.get("dimension", 0)
    ops.fused_matmul_reduce_scatter(a.float(), a.float(), "sum", 0, world.name)
    with raises("mismatch", "shape"):
        ops.fused_matmul_reduce_scatter(a, a, op, dim, world.name)
        world.check()


@pytest.mark.parametrize("dim", range(3))
def test_restriding_keeps_the_values(dim):
    tensor = torch.arange(24).view(2, 3, 4)
    order = [dim, *(other for other in range(3) if other != dim)]
    for laid_out in (
        symm_mem.restride_A_shard_for_fused_all_gather_matmul(tensor, dim),
        symm_mem.restride_A_for_fused_matmul_reduce_scatter(tensor, dim),
        symm_mem.make_contiguous_for_perm(tensor, order),
    ):
        assert torch.equal(laid_out, tensor) and laid_out.permute(order).is_contiguous()
