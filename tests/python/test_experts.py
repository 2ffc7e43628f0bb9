"""The dispatch and the combine with a fixed capacity, against a dense layer."""

import pytest
import symmem
import symmem.torch as symm_mem
import torch
from ranks import assert_equal, ops, ranks

pytestmark = ranks(3)

BY_RANK = [4, 0, 2]
EXPERTS, TOP_K, CAPACITY, HIDDEN = sum(BY_RANK), 3, 7, 16


def routed_tokens(world, rank):
    count = (7, 4, 0)[rank]
    scores, ids = world.inputs(CAPACITY, EXPERTS, seed=1)[rank, :count].topk(TOP_K)
    ids[1:2, 0] = ids[3:4] = -1
    return world.inputs(CAPACITY, HIDDEN)[rank, :count], ids, scores.softmax(-1)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("layout", ["by_rank", "by_expert"])
def test_a_layer_matches_a_dense_one_with_gradients(world, layout, backend):
    tokens, ids, weights = routed_tokens(world, world.rank)
    gains, name = world.inputs(EXPERTS, HIDDEN, seed=2)[0], world.name
    first = sum(BY_RANK[: world.rank])
    own_gains = gains[first : first + BY_RANK[world.rank]].unsqueeze(1)
    room = None if layout == "by_rank" else 2 * CAPACITY
    in_halves = backend != "aot_eager"

    def layer(x, weights):
        out = (x, ids, EXPERTS, CAPACITY, name, weights, x[:, :1].cos(), room, BY_RANK)
        if in_halves:
            ops.moe_dispatch_send(*out)
        shared = ops.all_reduce(gains[0], "sum", name)
        rows, routes, shares, scales, _ = ops.moe_dispatch_fixed(*out, sent=in_halves)
        results = rows.tanh() * scales
        if layout == "by_rank":
            results, shares = results * (gains[routes] * shares.unsqueeze(-1)).sum(1), None
        else:
            results = results * own_gains
        back = (results, routes, ids, EXPERTS, name, shares, BY_RANK)
        if in_halves:
            ops.moe_combine_send(*back)
        return ops.moe_combine_fixed(*back, sent=in_halves) + shared

    def dense(x, weights):
        mixed = (gains[ids] * (weights * (ids >= 0)).unsqueeze(-1)).sum(1)
        return x.tanh() * x[:, :1].cos() * mixed + 3 * gains[0]

    def outcome(function):
        leaves = [tokens.clone().requires_grad_(), weights.clone().requires_grad_()]
        # Two layers, so that the first one's routing must outlive the second's.
        output = function(function(*leaves).flip(0), leaves[1])
        return output, torch.autograd.grad(output.square().sum(), leaves)

    torch._dynamo.reset()
    model = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    torch.testing.assert_close(outcome(model), outcome(dense), rtol=1e-4, atol=1e-4)


def test_fp8_rows_and_their_scales_arrive_in_the_exchanges_buffers(world):
    def payloads(rank):
        tokens, ids, _ = routed_tokens(world, rank)
        return [tokens.to(torch.float8_e4m3fn), tokens[:, :2].contiguous()], ids

    exchange = symmem.ExpertExchange(
        symm_mem.get_group(world.name, world.device),
        experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=2 * CAPACITY,
        dtype="bfloat16",
        side_bytes=[8],
        experts_by_rank=BY_RANK,
    )
    inputs, ids = payloads(world.rank)
    buffers, routes, _ = exchange.buffers()
    slots = world.size * CAPACITY
    routes = torch.from_dlpack(routes)[: slots * TOP_K].view(world.size, CAPACITY, TOP_K)
    outputs = [
        torch.from_dlpack(buffer).view(given.dtype)[: slots * given.shape[1]].view(slots, -1)
        for buffer, given in zip(buffers, inputs, strict=False)
    ]
    exchange.dispatch_fixed(inputs, ids.to(torch.uint32), outputs, routes)

    first = sum(BY_RANK[: world.rank])
    for sender in range(world.size):
        sent, ids = payloads(sender)
        is_here = (ids >= first) & (ids < first + BY_RANK[world.rank])
        assert_equal(routes[sender, : len(ids)], ids.where(is_here, -1).int())
        assert routes[sender, len(ids) :].eq(-1).all()
        for output, rows in zip(outputs, sent, strict=True):
            arrived = output[sender * CAPACITY :][: len(ids)]
            assert_equal(arrived.float()[is_here.any(1)], rows.float()[is_here.any(1)])


def test_shapes_share_their_memory(world):
    pool = symm_mem.get_group(world.name, world.device).pool

    def dispatch(hidden, top_k, max_tokens):
        tokens = torch.ones(1, hidden, device=world.device)
        ids = torch.zeros(1, top_k, dtype=torch.int64, device=world.device)
        ops.moe_dispatch(tokens, ids, 3, max_tokens, world.name)
        ops.moe_dispatch_fixed(tokens, ids, 3, max_tokens, world.name)
        return pool.statistics().used_bytes

    largest = dispatch(2048, 4, 64)
    assert {dispatch(2048 - less, 1 + less % 4, 64 - less) for less in range(1, 9)} == {largest}


def test_bad_arguments_are_refused_and_the_group_goes_on(world):
    tokens, ids, _ = routed_tokens(world, 0)
    rows, routes, *_ = ops.moe_dispatch_fixed(tokens, ids, EXPERTS, CAPACITY, world.name)
    with pytest.raises(ValueError, match="7 tokens, but the routing's capacity is 5"):
        ops.moe_dispatch_fixed(tokens, ids, EXPERTS, 5, world.name)
    with pytest.raises(ValueError, match="a row for each token"):
        ops.moe_dispatch_fixed(tokens[0], ids, EXPERTS, CAPACITY, world.name)
    with pytest.raises(ValueError, match="takes no weights"):
        ops.moe_combine_fixed(rows, routes, ids, EXPERTS, world.name, routes.float())
    with pytest.raises(ValueError, match="experts_by_rank has 1 counts"):
        ops.moe_dispatch_fixed(tokens, ids, EXPERTS, 7, world.name, experts_by_rank=[EXPERTS])
    owners = torch.stack([(ids // 2 == rank).any(1) for rank in range(3)]).sum(0, keepdim=True)
    assert_equal(ops.moe_combine_fixed(rows, routes, ids, EXPERTS, world.name), tokens * owners.t())
