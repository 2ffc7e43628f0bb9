"""Every element type, through each way in, against torch's own arithmetic."""

import itertools

import numpy as np
import pytest
import symmem
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
from ranks import assert_equal, ops, raises, ranks

pytestmark = ranks(2, backend="symmem")

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
COMPLEX = (torch.complex64, torch.complex128)
Op = dist.ReduceOp
OPERATORS = {
    "sum": (Op.SUM, torch.add),
    "product": (Op.PRODUCT, torch.mul),
    "min": (Op.MIN, torch.minimum),
    "max": (Op.MAX, torch.maximum),
    "bit_and": (Op.BAND, torch.bitwise_and),
    "bit_or": (Op.BOR, torch.bitwise_or),
    "bit_xor": (Op.BXOR, torch.bitwise_xor),
    "avg": (Op.AVG, lambda a, b: (a + b) / 2),
}


def all_reduces(world, own, op):
    """The result by each way in, on the CPU."""
    group = symm_mem.get_group(world.name, world.device)
    plain, through_dist = (own.to(world.device, copy=True) for _ in range(2))
    yield ops.all_reduce(plain, op, world.name).cpu()
    symmem.all_reduce(group, plain, op=op)
    yield plain.cpu()
    dist.all_reduce(through_dist, OPERATORS[op][0])
    yield through_dist.cpu()
    if world.device.type == "cpu" and own.dtype not in FP8:
        symmem.all_reduce(group, array := own.numpy().copy(), op=op)
        yield torch.from_numpy(array)


def random_bits(dtype):
    generator = torch.manual_seed(0)
    return torch.randint(256, (2, 1000 * dtype.itemsize), generator=generator).byte().view(dtype)


def test_integers_wrap(world):
    for dtype, op in itertools.product(INTEGERS, list(OPERATORS)[:-1]):
        inputs = random_bits(dtype)
        # Torch has no arithmetic for these unsigned types. A flipped top bit keeps their order.
        flip = -(2**63) if dtype == torch.uint64 and op in ("min", "max") else 0
        expected = (OPERATORS[op][1](*inputs.long() ^ flip) ^ flip).to(dtype)
        for result in all_reduces(world, inputs[world.rank], op):
            assert result.tolist() == expected.tolist(), (dtype, op)


def test_bools_stay_bools(world):
    inputs = torch.tensor([[False, False, True, True], [False, True, False, True]])
    for op in list(OPERATORS)[:-1]:
        for result in all_reduces(world, inputs[world.rank], op):
            assert_equal(result.view(torch.uint8), OPERATORS[op][1](*inputs).byte())


def test_complex_numbers(world):
    for dtype, op in itertools.product(COMPLEX, ("sum", "avg")):
        inputs = torch.randn(2, 1000, dtype=dtype, generator=torch.manual_seed(0))
        for result in all_reduces(world, inputs[world.rank], op):
            assert_equal(result, OPERATORS[op][1](*inputs))


def test_every_pair_of_8_bit_floats_is_combined_in_float32_and_saturates(world):
    pairs = torch.cartesian_prod(*[torch.arange(256).byte()] * 2).T.contiguous()
    for dtype, op in itertools.product(FP8, ("sum", "avg", "product")):
        inputs, largest = pairs.view(dtype), torch.finfo(dtype).max
        expected = OPERATORS[op][1](*inputs.float()).clamp(-largest, largest).to(dtype)
        is_nan = expected.float().isnan()
        for result in all_reduces(world, inputs[world.rank], op):
            assert_equal(result.float().isnan(), is_nan)
            assert_equal(result.view(torch.uint8)[~is_nan], expected.view(torch.uint8)[~is_nan])


def test_buffers_have_each_type(world):
    pool = symmem.Pool(world.device)
    for dtype in (torch.bool, *INTEGERS, *COMPLEX, *FP8):
        buffer = pool.allocate(3, dtype)
        assert f"torch.{buffer.dtype}" == str(dtype) and torch.from_dlpack(buffer).dtype == dtype
        if world.device.type == "cpu" and dtype not in FP8:
            assert pool.allocate(3, np.asarray(buffer).dtype).dtype == buffer.dtype


def test_bytes_may_stand_for_a_newer_type(world):
    group = symm_mem.get_group(world.name, world.device)
    inputs = random_bits(torch.int16).to(world.device)
    own, as_bytes = inputs[world.rank], inputs.view(torch.uint8)
    symmem.all_gather(group, own, gathered := torch.zeros_like(as_bytes))
    assert_equal(gathered, as_bytes)
    symmem.scatter(group, as_bytes, part := torch.zeros_like(own), 0)
    assert_equal(part, own)
    symmem.all_to_all_v(group, own, [500, 500], gathered[0], [1000, 1000])
    assert_equal(gathered[0], as_bytes.chunk(2, 1)[world.rank].flatten())


CALLS = {
    "all_reduce": symmem.all_reduce,
    "broadcast": lambda group, x: symmem.broadcast(group, x, 0),
    "into bytes": lambda group, x: symmem.all_gather(group, x, x.repeat(2).view(torch.uint8)),
}


@pytest.mark.parametrize("call", CALLS)
def test_ranks_that_differ_in_a_type_of_one_size_all_raise(world, call):
    for pair in (
        FP8,
        (torch.bool, torch.uint8),
        (torch.int16, torch.uint16),
        (torch.uint8, torch.float8_e5m2),
        (torch.complex64, torch.uint64),
    ):
        group = symm_mem.get_group(dist.new_group(), world.device)
        names = [str(dtype).removeprefix("torch.") for dtype in pair]
        own = world.full(4, world.rank).to(pair[world.rank])
        with raises("mismatch", f"(?s)(?=.*{names[0]})(?=.*{names[1]})"):
            CALLS[call](group, own)
            group.synchronize()
        assert own.tolist() == [world.rank] * 4
        world.meet()


def test_numpy_refuses_the_types_that_it_lacks():
    for dtype in ("bfloat16", *FP8):
        buffer = symmem.Pool().allocate(8, dtype)
        bits = f"uint{buffer.nbytes}"
        for convert in (np.asarray, np.array):
            with pytest.raises(TypeError, match=f"NumPy has no {buffer.dtype}.* as {bits} "):
                convert(buffer)
        assert np.asarray(buffer.view(8, bits)).ctypes.data == buffer.pointer


@pytest.mark.parametrize("kind", ["conjugated", "negated"])
def test_lazy_views_are_resolved_by_collectives_and_refused_by_one_sided_calls(world, kind):
    def lazy():
        view = torch.tensor([1 + 2j], device=world.device).conj()
        return view if kind == "conjugated" else view.imag

    values, name = lazy().clone(), world.name
    group = symm_mem.get_group(name, world.device)
    handle = symm_mem.rendezvous(world.symmetric(values), name)
    symmem.all_reduce(group, lazy(), summed := lazy())
    assert_equal(summed, 2 * values)
    symmem.all_gather(group, lazy(), gathered := values.new_zeros(2))
    assert_equal(gathered, values.repeat(2))
    for call in [
        lambda: symmem.copy(group, lazy(), values.clone()),
        lambda: symm_mem.put_signal(lazy(), handle, world.next),
        lambda: symm_mem.get(lazy(), handle, world.next),
    ]:
        with pytest.raises(ValueError, match=f"lazily {kind} view; pass its resolve_"):
            call()

    assert_equal(ops.all_reduce(lazy(), "sum", name), 2 * values)
    assert_equal(ops.all_reduce_(lazy(), "sum", name), 2 * values)
    assert_equal(ops.all_reduce_out(values, "sum", name, lazy()), 2 * values)
    assert_equal(ops._low_contention_all_gather(lazy(), name), values.repeat(2))
    if kind == "negated":  # Torch refuses the other itself.
        dist.all_reduce(summed := lazy())
        assert_equal(summed, 2 * values)
