"""The operations under torch's compiler and its own checks."""

import random
import re
from unittest import mock

import pytest
import symmem.torch as symm_mem
import torch
from ranks import assert_equal, fresh, ops, rank_order_sum, ranks
from symmem.torch._library import kernels
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized_v2,
    auto_functionalized_v2_dense,
)
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

FP8 = torch.float8_e4m3fn
HANDLES = ("hdl", "symm")


def samples(world):
    """Arguments for every operation but the one-sided ones."""
    g, x, square = world.name, world.inputs(4, 16)[world.rank], world.inputs(16, 16)[0]

    def blank(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=world.device)

    def counts(*values):
        return torch.tensor(values, device=world.device)

    table, ids, one = blank(2, 2, dtype=torch.int64), counts([0], [1], [1], [0]), blank() + 1
    rows, routes, positions = ops.moe_dispatch(x, ids, 2, 4, g)
    by_expert, places, shares, *_ = ops.moe_dispatch_fixed(x, ids, 2, 4, g, x[:, :1], None, 8)
    a, b = square.repeat(2, 1).to(FP8), square.to(FP8).t()
    words = blank(4, dtype=torch.int32).view(torch.uint32)
    gathers = ["_low_contention_all_gather", "_low_contention_all_gather_ce_multicast"]
    reduces = ["all_reduce", "one_shot_all_reduce", "multimem_one_shot_all_reduce"]
    in_place = ["all_reduce_", "two_shot_all_reduce_", "multimem_all_reduce_"]
    return {
        **dict.fromkeys([*reduces, *in_place, "_low_contention_reduce_scatter"], (x, "sum", g)),
        **{f"{n}_out": (x, "sum", g, blank(4, 16)) for n in [*reduces, "two_shot_all_reduce"]},
        **dict.fromkeys(gathers, (x, g)),
        "all_gather": (x, -1, g),
        "reduce_scatter": (x, 1, "sum", g),
        "all_gather_v": (x[: 1 + world.rank], [1, 2], 0, g),
        "reduce_scatter_v": (x, [11, 5], 1, "sum", g),
        "one_shot_all_reduce_copy": (x + 1, x, "sum", g),
        "one_shot_all_reduce_copy_out": (x + 1, x, "sum", g, blank(4, 16)),
        "multimem_one_shot_reduce_out": (x, "sum", 1, g, blank(4, 16)),
        "reduce_scatter_out": (x, g, True, blank(4, 8)),
        "all_gather_out": (x, g, blank(8, 16)),
        "gather_out": (x, 1, g, blank(8, 16)),
        "multimem_all_gather_out": (x, g, blank(8, 16)),
        "_low_contention_all_gather_ce_multicast_out": (x, g, blank(8, 16)),
        "nvshmem_all_to_all": (x, blank(4, 16), g),
        "nvshmem_broadcast": (x, 0, g),
        "nccl_all_to_all_nd": (x, blank(8, 8), 1, 0, g),
        "tile_reduce": (x, blank(4, 16), 0, g),
        "multi_root_tile_reduce": ([x, x + 1], blank(4, 16), [1, 0], g),
        "nccl_reduce_scatter_offset": (x, [blank(2, 16)], g, 0),
        "all_reduce_rms_norm": (x, square[0], 1e-5, g, x + 1),
        "all_reduce_rms_norm_fp8": (
            *(x.repeat(1, 16)[:3], square[0].repeat(16), 1e-5, g, None, 0.0, None),
            *("groups_by_column", False, 4),
        ),
        "all_reduce_rms_norm_out": (x, square[0], 1e-5, g, blank(4, 16), x + 1),
        "all_to_all_vdev": (x, blank(8, 16), counts(1, 3), table, g),
        "all_to_all_vdev_2d": (x, blank(8, 16), counts(1, 3), table, g, 2),
        "all_to_all_vdev_2d_offset": (x, blank(8, 16), counts([1, 2], [0, 2]), table, g),
        "moe_dispatch": (x.clone().requires_grad_(), ids, 2, 4, g),
        "moe_combine": (
            rows.requires_grad_(),
            x[:, :1].clone().requires_grad_(),
            routes,
            positions,
            4,
            g,
        ),
        "moe_dispatch_fixed": (x.clone().requires_grad_(), ids, 2, 4, g, x[:, :1] + 1, x + 1),
        "moe_combine_fixed": (
            *(by_expert.requires_grad_(), places, ids, 2, g),
            shares.requires_grad_(),
        ),
        "fused_all_gather_matmul": (x, [square], 0, g),
        "fused_matmul_reduce_scatter": (x, square, "sum", 0, g),
        "fused_all_gather_scaled_matmul": (
            *(a, [b], one, [one], 0, g),
            *([None], [None], [torch.bfloat16], [False]),
        ),
        "fused_scaled_matmul_reduce_scatter": (
            *(a, b, one, one, "sum", 0, 0, g),
            *([32, 16], None, None, torch.bfloat16),
        ),
        "stream_write_value32_": (words, 1, 7),
        "memset32_": (words, 1, 7, 2),
    }


def one_sided_samples(world):
    """With the rank as its own peer, since the checks call each operation many times."""
    g, x = world.name, world.empty(4).fill_(1)
    flag = world.empty(1, dtype=torch.int64).fill_(3)
    handle = symm_mem.rendezvous(x, g).boxed()
    return {
        **dict.fromkeys(["nvshmem_put", "nvshmem_get", "nccl_put", "nccl_get"], (x, 0)),
        **dict.fromkeys(["nvshmem_get_out", "nccl_get_out"], (x + 1, handle, 0, 4, 0)),
        "nvshmem_put_with_signal": (x, flag, 3, 0),
        "nvshmem_wait_for_signal": (flag, 3, 0),
        "nccl_put_with_signal": (x, 3, 0),
        "nccl_wait_for_signal": (x, 0),
        "nccl_put_signal": (x + 1, handle, 0),
        "nccl_wait_signal": (handle, 0),
        "_rendezvous": (x, g),
        "_barrier": (handle,),
        "get_remote_tensors": (x, g),
        "memcpy_to_multicast_": (x, x + 1, 0, g),
    }


def opcheck(name, arguments):
    try:
        torch.library.opcheck(getattr(ops, name).default, arguments)
    except Exception as error:
        raise AssertionError(name) from error


def test_opcheck_passes(world):
    cases = samples(world)
    halves = {"moe_dispatch_send", "moe_combine_send"}  # They cannot be repeated.
    assert cases.keys() | one_sided_samples(world).keys() | halves == kernels.keys()
    # The check compares arguments before and after with allclose, which has no fp8.
    allclose = torch.allclose
    with mock.patch("torch.allclose", lambda a, b, **k: allclose(a.double(), b.double(), **k)):
        for name, arguments in cases.items():
            opcheck(name, arguments)


def is_tracing():
    return torch._guards.detect_fake_mode() is not None


class SymmetricClones(TorchDispatchMode):
    """The checks clone their arguments, and a one-sided call needs them in symmetric memory."""

    supports_higher_order_operators = True

    def __init__(self, world, name):
        super().__init__()
        self.world, self.name = world, name

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is auto_functionalized_v2 and not is_tracing():
            with self:
                return auto_functionalized_v2_dense(*args, **kwargs)
        if function.namespace != "symmem" or types:
            return function(*args, **kwargs or {})
        stand_ins = [self.stand_in(*pair) for pair in zip(function._schema.arguments, args)]  # noqa: B905
        result = function(*stand_ins)
        for argument, value, stand_in in zip(function._schema.arguments, args, stand_ins):  # noqa: B905
            if argument.is_write and argument.name not in HANDLES:
                value.copy_(stand_in)
        return args[0] if result is stand_ins[0] else result

    def stand_in(self, argument, value):
        if not isinstance(value, torch.Tensor):
            return value
        if argument.name not in HANDLES:
            room = self.world.empty(value.storage_offset() + value.numel(), dtype=value.dtype)
            return room[value.storage_offset() :].view(value.shape).copy_(value)
        handle = symm_mem.rendezvous(self.world.empty(4).fill_(1), self.world.name)
        # A fresh pad has no signal to take, and keeps one that is left.
        handle.get_signal_pad(0, dtype=torch.int32)[-1] = self.name == "nccl_wait_signal"
        return handle.boxed()


@ranks(1)
def test_opcheck_passes_for_one_sided_calls(world):
    for name, arguments in one_sided_samples(world).items():
        with SymmetricClones(world, name):
            opcheck(name, arguments)


def test_compiled_code_works_in_place_and_reuses_its_buffers(world):
    name = world.name

    def layers(x, weight, buffer, gathered):
        for _ in range(3):
            x = ops.all_reduce_(x @ weight, "sum", name)
        ops.one_shot_all_reduce_out(x, "sum", name, buffer)
        ops.two_shot_all_reduce_(buffer, "sum", name)
        ops.multimem_all_gather_out(x, name, gathered)
        return ops.one_shot_all_reduce_copy(buffer, x, "sum", name)

    def arguments():
        x, weight = world.inputs(2, 8, 8).round()[world.rank]
        return x, weight, world.empty(8, 8), world.empty(16, 8)

    eager, compiled = arguments(), arguments()
    result, [code] = run_and_get_code(torch.compile(layers, fullgraph=True), *compiled)
    assert_equal((result, compiled), (layers(*eager), eager))
    # Two buffers take turns as the matmuls' outputs, and no kernel copies anything.
    assert code.count(f"= empty_strided_{world.device.type}(") == 2, code
    assert "async_compile.cpp" not in code and "async_compile.triton" not in code, code


@fresh
@ranks(1)
def test_one_sided_calls_end_the_compilers_graph(world):
    symm_mem.install()
    x = world.empty(4).fill_(1)
    handle = symm_mem.rendezvous(x, world.name).boxed()
    for call in (
        lambda: ops._barrier(handle),
        lambda: ops.get_remote_tensors(x, world.name),
        lambda: ops.nccl_wait_for_signal(x, 0),
        lambda: torch.ops.symm_mem.nvshmem_put(x, 0),
        lambda: torch.ops.symm_mem.get_remote_tensors(x, world.name),
    ):
        graphs = []

        def around(call=call):
            before = x + 1
            call()
            return before + x

        torch._dynamo.reset()
        compiled = torch.compile(around, backend=lambda g, _, seen=graphs: seen.append(g) or g)
        assert compiled().tolist() == [3] * 4
        assert graphs and not any("symm" in graph.code for graph in graphs)


@ranks(2, devices="cuda")
def test_the_compiler_captures_graphs(world):
    name = world.name
    compiled = torch.compile(
        lambda x: ops.all_reduce(x + 1, "sum", name) * 2, fullgraph=True, mode="reduce-overhead"
    )
    for seed in range(4):
        inputs = world.inputs(64, seed=seed)
        assert_equal(compiled(inputs[world.rank]), rank_order_sum(inputs + 1) * 2)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False) is not None


@fresh
def test_inductors_own_rewrites_run_on_symmem_once_installed(world):
    symm_mem.install()
    import torch.distributed._functional_collectives as funcol

    name = world.name
    torch._inductor.config._collective.auto_select = True

    def layers(x):
        for _ in range(2):
            x = funcol.wait_tensor(funcol.all_reduce(x + 1, "sum", name))
        # An input of the graph is ordinary memory.
        return x, torch.ops.symm_mem.one_shot_all_reduce(own, "sum", name)

    inputs = world.inputs(64)
    own = inputs[world.rank].clone()
    once = rank_order_sum(inputs + 1)
    results, [code] = run_and_get_code(torch.compile(layers, fullgraph=True), own)
    assert len(re.findall(r"(?m)^[^#\n']*torch\.ops\.\S*one_shot_all_reduce", code)) == 3, code
    assert_equal(results, ((once + 1) * 2, rank_order_sum(inputs)))

    # Its own symmetric buffers could neither change in size nor be results that the caller keeps.
    @torch.compile(fullgraph=True, dynamic=True)
    def with_operand(x):
        x = x + 1
        return x, torch.ops.symm_mem.one_shot_all_reduce(x, "sum", name)

    batches = [world.inputs(count) for count in (64, 64, 96)]
    results = [with_operand(batch[world.rank].clone()) for batch in batches]
    assert_equal(results, [(batch[world.rank] + 1, rank_order_sum(batch + 1)) for batch in batches])


def define_peek():
    """A user's operation, which needs its operand in symmetric memory."""
    # Importing these starts CUDA, which the process that forks the ranks must not do.
    from torch._inductor import comm_lowering, ir, lowering

    library = torch.library.Library("user", "DEF")
    library.define("peek(Tensor input, str group_name) -> Tensor")

    def peek(input, group_name):
        handle = symm_mem.rendezvous(input, group_name)
        handle.barrier()
        theirs = handle.get_buffer(1 - handle.rank, input.shape, input.dtype).clone()
        handle.barrier()
        return theirs

    library.impl("peek", peek, "CompositeExplicitAutograd")
    library.impl("peek", lambda input, _: torch.empty_like(input), "Meta")
    if hasattr(library, "register_symm_mem_args"):
        library.register_symm_mem_args("peek", ["input"])
        return library

    # What that does, for releases that lack it.
    @lowering.register_lowering(torch.ops.user.peek)
    def lower(input, group_name):
        comm_lowering.realize_as_comm_buffer(input, ir.CommBufferType.SYMM_MEM, group_name)
        kernel = ir.FallbackKernel.create(torch.ops.user.peek.default, input, group_name)
        return ir.TensorBox.create(kernel)

    return library


@fresh
def test_the_compiler_gives_custom_operations_symmetric_buffers_whatever_the_seed(world):
    symm_mem.install()
    library, name, ids = define_peek(), world.name, []

    def layers(x):
        for _ in range(3):
            x = torch.ops.user.peek(x + 1, name)
        return x

    for count in (64, 96):
        random.seed(0)
        torch._dynamo.reset()
        compiled = torch.compile(layers, fullgraph=True)
        inputs = world.inputs(count).round()
        with torch._inductor.config.patch(fx_graph_cache=False):
            result, [code] = run_and_get_code(compiled, inputs[world.rank])
        assert_equal([result, compiled(inputs[world.rank])], [inputs[world.next] + 3] * 2)
        ids += re.findall(r"alloc_id=(\d+)", code)
    # Each graph reuses one buffer for its three calls.
    assert len(set(ids)) == len(ids) == 2
    del library


@pytest.mark.parametrize("dim", [0, 3])
@ranks(1, devices="cpu")
def test_fake_kernels_check_shapes(world, dim):
    a, b = torch.empty(4, 6, device="meta"), torch.empty(5, 2, device="meta")
    with pytest.raises(ValueError, match="use 0 to 1" if dim else "6 columns"):
        ops.fused_all_gather_matmul(a, [b], dim, world.name)
