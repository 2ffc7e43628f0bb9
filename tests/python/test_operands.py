"""torch.ops.symmem gives the same for every spelling of its operands, and in every mode."""

import contextlib
import os
import signal
import sys
import threading

import pytest
import symmem
import symmem.torch as symm_mem
import torch
from ranks import assert_equal, ops, raises
from symmem.torch._library import kernels
from test_ordering import collectives
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def negated(tensor):
    return torch._neg_view(-tensor) if tensor.dtype == torch.float32 else tensor.clone()


def outcome(name, arguments, spell):
    """The results, and the operands afterwards."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: spell(tensor.detach()), arguments)
    results = getattr(ops, name)(*arguments)

    def values(tensor):
        return getattr(tensor, "elem", tensor).detach().resolve_neg().double()

    operands = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    return tree_map_only(torch.Tensor, values, (results, operands))


def wanting_gradient(tensor):
    return tensor.clone().requires_grad_(tensor.is_floating_point()).clone()


SPELLINGS = {
    "strided": (strided, contextlib.nullcontext),
    "negated": (negated, contextlib.nullcontext),
    "wrapped": (lambda tensor: AsyncCollectiveTensor(tensor.clone()), contextlib.nullcontext),
    "gradient": (wanting_gradient, contextlib.nullcontext),
    "inference": (torch.clone, torch.inference_mode),
    "autocast": (torch.clone, None),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_rank_may_spell_its_operands_otherwise(world, spelling):
    spell, mode = SPELLINGS[spelling]
    for name, arguments in collectives(world).items():
        if "scaled" in name and spelling == "strided" and world.device.type == "cuda":
            continue  # Torch's fp8 GEMM takes only one layout.
        expected = outcome(name, arguments, torch.clone)
        with mode() if mode else torch.autocast(world.device.type):
            actual = outcome(name, arguments, spell if world.rank else torch.clone)
        tolerance = 1e-5 if "matmul" in name else 0  # A GEMM's order depends on the layout.
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text, n=name: n + text
        )


def test_conjugate_views_are_read_and_written(world):
    x, out = world.full(2, 1 + 2j, torch.complex64), world.full(2, 0, torch.complex64)
    assert ops.all_reduce(x.conj() if world.rank else x, "sum", world.name).tolist() == [2, 2]
    ops.tile_reduce(x.view(1, 2), out.conj().view(1, 2), 0, world.name)
    assert out.tolist() == [0 if world.rank else 2 - 4j] * 2


def test_the_experts_gradients_ignore_autocast(world):
    ids = torch.tensor([[0, 1], [1, 0]], device=world.device)

    def gradients():
        tokens, weights = world.inputs(2, 2, 2, dtype=torch.half)[world.rank].unbind()
        inputs = [tokens.requires_grad_(), weights.requires_grad_()]
        rows, table, positions = ops.moe_dispatch(tokens, ids, 2, 2, world.name)
        output = ops.moe_combine(rows, weights, table, positions, 2, world.name)
        return torch.autograd.grad(output, inputs, torch.ones_like(output))

    with torch.autocast(world.device.type, torch.bfloat16):
        actual = gradients()
    assert_equal(actual, gradients())


def test_the_usual_case_runs_no_python(world):
    cases = tree_map_only(torch.Tensor, torch.detach, collectives(world))
    native = {name: cases[name] for name, operation in kernels.items() if operation.is_native}
    assert {"all_reduce_rms_norm", "all_reduce_rms_norm_out", "moe_dispatch", "moe_combine"} < {
        *native
    }
    for name, arguments in native.items():
        operation, calls = getattr(ops, name).default, []
        operation(*arguments)
        sys.setprofile(
            lambda frame, event, _, calls=calls: event == "call" and calls.append(frame.f_code)
        )
        operation(*arguments)
        sys.setprofile(None)
        assert calls == [type(operation).__call__.__code__], name


def test_a_mode_sees_the_expert_operations_and_their_errors(world):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    tokens, *rest = collectives(world)["moe_dispatch"]
    tokens, flat = tokens.detach(), tokens.detach().flatten()
    with Watching():
        ops.moe_dispatch(tokens, *rest)
        with pytest.raises(ValueError, match="use tokens of"):
            ops.moe_dispatch(flat, *rest)
    assert seen.count(ops.moe_dispatch.default) == 2


REFUSALS = {
    "by the library": lambda x, g: ops.all_reduce_out(x, "sum", g, x[0].clone()),
    "by the plain API": lambda x, g: ops.all_reduce_rms_norm(x, x[0, :1], 0.1, g),
    "by the kernel": lambda x, g: ops.moe_dispatch(x[0], x.long(), 2, 2, g),
    "by a matmul": lambda x, g: ops.fused_scaled_matmul_reduce_scatter(
        x, x, x, x, "sum", 0, 0, g, [3, 2]
    ),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refusal_counts_once(world, refusal):
    x = world.full(4, 1).view(2, 2)
    group = symm_mem.get_group(world.name, world.device)
    with pytest.raises(ValueError):
        if world.rank:
            REFUSALS[refusal](x, world.name)
        else:
            symmem.all_reduce(group, x, op="median")
    assert_equal(ops.all_reduce(x, "sum", world.name), x * 2)


def test_a_native_kernel_raises_the_librarys_error(world):
    x = world.full(4 + world.rank, 1)
    with raises("mismatch"):
        ops.all_reduce_rms_norm(x, x, 0.1, world.name)
        world.check()


@pytest.mark.ranks(2, devices="cpu")
def test_ctrl_c_in_a_native_kernel_is_a_keyboard_interrupt(world):
    x = world.full(4, 1)
    ops.all_reduce_rms_norm(x, x, 0.1, world.name)
    if world.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            ops.all_reduce_rms_norm(x, x, 0.1, world.name)
