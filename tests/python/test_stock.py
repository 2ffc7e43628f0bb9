"""symmem beside, and in place of, PyTorch's own symmetric memory."""

import os
import re

import pytest
import symmem.torch as symm_mem
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as stock
from ranks import SOURCE, assert_equal, fresh, ops, rank_order_sum, ranks
from symmem.torch._library import kernels


def stock_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return {
        s.name.removeprefix("symm_mem::"): s for s in schemas if s.name.startswith("symm_mem::")
    }


def test_importing_patches_nothing():
    assert stock.empty is not symm_mem.empty
    assert stock._SymmetricMemory is not symm_mem._SymmetricMemory
    with pytest.raises(NotImplementedError):
        torch.ops.symm_mem.one_shot_all_reduce(torch.ones(4), "sum", "0")


def test_the_operations_have_stocks_arguments():
    for name, schema in stock_schemas().items():
        theirs = [argument.name for argument in schema.arguments]
        # In later releases the fp8 operations take block scales, which install() refuses.
        if name in kernels and "scaling_type_a" not in theirs:
            ours = getattr(ops, name).default._schema
            assert [argument.name for argument in ours.arguments][: len(theirs)] == theirs
            assert len(ours.returns) == len(schema.returns)


def test_the_manual_accounts_for_every_stock_name():
    listed = set(re.findall(r"`(\w+)", (SOURCE / "docs/how-to/pytorch.md").read_text()))
    functions = {
        name
        for name, value in vars(stock).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == stock.__name__
    }
    members = {name for name in dir(stock._SymmetricMemory) if not name.startswith("_")}
    assert (functions | members | stock_schemas().keys()) - listed == set()


@fresh
def test_unedited_code_runs_once_installed(world):
    symm_mem.install()
    symm_mem.install()
    name, theirs = world.name, torch.ops.symm_mem
    inputs = world.inputs(16, 16).round()
    tensor = stock.empty(16, 16, device=world.device).copy_(inputs[world.rank])
    handle = stock.rendezvous(tensor, dist.group.WORLD)
    assert isinstance(handle, torch._C._distributed_c10d._SymmetricMemory)
    assert stock.is_symm_mem_enabled_for_group(name)
    theirs._barrier(handle.boxed())
    assert_equal(handle.get_buffer(world.next, (16, 16), torch.float32), inputs[world.next])

    total = rank_order_sum(inputs)
    assert_equal(theirs.one_shot_all_reduce(tensor, "sum", name), total)
    assert_equal(theirs.all_reduce_rms_norm(tensor, total[0], 1e-6, name)[1], total)
    product = theirs.fused_matmul_reduce_scatter(tensor, total, "sum", 0, name)
    assert_equal(product, (total @ total).chunk(2)[world.rank])

    one, fp8 = world.full(1, 1)[0], tensor.to(torch.float8_e4m3fn)
    scaled = {"A": fp8, "Bs": [fp8.t()], "A_scale": one, "B_scales": [one], "gather_dim": 0}
    scaled |= {"group_name": name, "biases": [None], "result_scales": [None]}
    scaled |= {"out_dtypes": [torch.bfloat16], "use_fast_accum": [False]}
    operation = theirs.fused_all_gather_scaled_matmul.default
    _, [product] = operation(*[scaled.get(a.name, 0) for a in operation._schema.arguments])
    assert_equal(product, (inputs.flatten(0, 1) @ tensor.t()).bfloat16())

    assert theirs.multimem_all_reduce_(tensor, "sum", name) is tensor
    assert_equal(tensor, total)
    words = torch.zeros(2, dtype=torch.int32, device=world.device).view(torch.uint32)
    assert theirs.stream_write_value32_(words, 1, 5).tolist() == [0, 5]


@ranks(1, devices="cuda")
@fresh
def test_the_link_matrix_is_still_there_once_installed(world):
    symm_mem.install()
    cuda = torch._C._autograd.DeviceType.CUDA
    matrix = torch._C._distributed_c10d._detect_dma_connectivity(cuda, "nvlink").matrix
    assert [len(row) for row in matrix] == [torch.cuda.device_count()] * torch.cuda.device_count()


def results_of(world, module, operations):
    name, fp8 = world.name, torch.float8_e4m3fn
    values = world.inputs(64, 64)[world.rank]
    whole, one = values.mul(2).round(), world.full(1, 1)[0]

    def symmetric():
        return module.empty(64, 64, device=world.device).copy_(values)

    def waited(tensor):
        return torch.ops._c10d_functional.wait_tensor(tensor)

    handle = module.rendezvous(kept := symmetric(), name)
    handle.barrier()
    pad = handle.get_signal_pad(world.next)
    results = {
        "handle": [handle.rank, handle.world_size, handle.buffer_size, handle.signal_pad_size],
        "pad": [pad.numel(), pad.element_size()],
        "peer": handle.get_buffer(world.next, (3, 5), torch.float32, 7).clone(),
        "one_shot": operations.one_shot_all_reduce(kept, "sum", name),
        "copy": operations.one_shot_all_reduce_copy(symmetric(), values, "sum", name),
        "two_shot": operations.two_shot_all_reduce_(symmetric(), "sum", name),
        "two_shot_out": operations.two_shot_all_reduce_out(symmetric(), "sum", name, values * 0),
        "scatter": operations.reduce_scatter_out(kept, name, True, values.new_empty(64, 32)),
        "gather": waited(operations._low_contention_all_gather(kept, name)),
        "average": waited(operations._low_contention_reduce_scatter(kept, "avg", name)),
    }
    batch = whole.view(4, 16, 64)
    for dim in (0, 1):
        a, [product] = operations.fused_all_gather_matmul(batch, [whole], dim, name)
        part = operations.fused_matmul_reduce_scatter(batch, whole, "sum", dim, name)
        results[f"matmuls {dim}"] = [a, product, part, product.stride(), part.stride()]
    if "scaling_type_a" not in str(stock_schemas()["fused_scaled_matmul_reduce_scatter"]):
        a, b, half = whole.to(fp8), whole.to(fp8).t(), torch.bfloat16
        results["fp8"] = [
            operations.fused_all_gather_scaled_matmul(
                a, [b], one, [one], 0, name, [None], [None], [half], [False]
            )[1],
            operations.fused_scaled_matmul_reduce_scatter(
                a, b, one, one, "sum", 0, 0, name, [64, 64], None, None, half
            ),
        ]
    world.meet()
    return results


@ranks(2, devices="cuda")
def test_results_agree_with_stocks(world):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    assert_equal(results_of(world, symm_mem, ops), results_of(world, stock, torch.ops.symm_mem))
