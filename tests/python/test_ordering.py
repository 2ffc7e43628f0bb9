"""Every way of tracing runs the collectives that the eager program does, once each and in order."""

import itertools

import pytest
import symmem.torch as symm_mem
import torch
from ranks import assert_equal, fresh, ops, ranks
from test_compile import one_sided_samples, samples
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils._pytree import tree_flatten, tree_unflatten


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def pruned(graph_module):
    graph_module.graph.eliminate_dead_code()
    graph_module.recompile()
    return graph_module


def exported(function, args):
    return torch.export.export(Module(function), tuple(args))


TRACERS = {
    "aot_eager": lambda f, args: torch.compile(f, backend="aot_eager", fullgraph=True),
    "inductor": lambda f, args: torch.compile(f, fullgraph=True),
    "make_fx": lambda f, args: pruned(make_fx(f, tracing_mode="fake")(*args)),
    "export": lambda f, args: pruned(exported(f, args).module()),
    "decomposed": lambda f, args: pruned(exported(f, args).run_decompositions().module()),
}


def collectives_run_by(function, *args):
    """The outermost operations of ours that ran, as the profiler saw them, and the result."""
    with torch.autograd.profiler.profile() as profile:
        result = function(*args)

    def is_ours(event):
        return event.name.startswith(("symmem::", "symm_mem::"))

    def is_inner(event):
        return (parent := event.cpu_parent) is not None and (is_ours(parent) or is_inner(parent))

    events = sorted(profile.function_events, key=lambda event: event.time_range.start)
    names = [e.name.partition("::")[2] for e in events if is_ours(e) and not is_inner(e)]
    return [name.removeprefix("_ordered_") for name in names], result


def ignoring_results(cases, namespace=ops):
    """A function that calls each operation twice, and its arguments."""
    leaves, layout = tree_flatten(cases)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[place].detach() for place in places]
    constants = [None if i in places else leaf for i, leaf in enumerate(leaves)]

    def function(*given):
        filled = list(constants)
        for place, tensor in zip(places, given, strict=True):
            filled[place] = tensor + 0 if tensor.itemsize > 1 else tensor
        for name, arguments in tree_unflatten(filled, layout).items():
            getattr(namespace, name)(*arguments)
            getattr(namespace, name)(*arguments)
        return given[0] + 1

    return function, [tensor.clone() for tensor in tensors]


def collectives(world):
    return {name: args for name, args in samples(world).items() if not name.endswith("32_")}


def twice(names):
    return [name for name in names for _ in range(2)]


@pytest.mark.parametrize("tracer", TRACERS)
def test_no_collective_is_dropped_merged_or_moved(world, tracer):
    cases = collectives(world)
    function, args = ignoring_results(cases)
    torch._dynamo.reset()
    traced = TRACERS[tracer](function, args)
    traced(*args)
    assert collectives_run_by(traced, *args)[0] == twice(cases)


@fresh
def test_nor_is_one_under_stocks_name(world):
    symm_mem.install()
    cases = {name: args for name, args in collectives(world).items() if "scaled" not in name}
    function, args = ignoring_results(cases, torch.ops.symm_mem)
    for tracer in ("aot_eager", "make_fx"):
        traced = TRACERS[tracer](function, args)
        traced(*args)
        assert collectives_run_by(traced, *args)[0] == twice(cases)


@ranks(1)
@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_graphs_keep_one_sided_calls(world, tracer):
    cases = one_sided_samples(world)
    function, args = ignoring_results(cases)
    nodes = TRACERS[tracer](function, args).graph.nodes
    ours = [node for node in nodes if getattr(node.target, "namespace", None) == "symmem"]
    assert [node.target._opname for node in ours] == twice(cases)


@ranks(1)
def test_a_one_sided_call_is_not_exported_as_a_function_of_copies(world):
    program = exported(*ignoring_results({"nvshmem_put": (world.empty(4), 0)}))
    with pytest.raises(RuntimeError, match="without decomposing"):
        program.run_decompositions()


def test_ranks_may_use_the_results_in_different_orders(world):
    name, rank = world.name, world.rank

    @torch.compile(fullgraph=True)
    def step(a, b, eye):
        sums = [ops.all_reduce(a, "sum", name), ops.all_reduce_(b @ eye, "sum", name)]
        return sums[rank] @ eye, sums[1 - rank] @ eye

    eye = torch.eye(4, device=world.device)
    results = step(eye * 1, eye * 100, eye)
    assert_equal([results[rank], results[1 - rank]], [eye * 2, eye * 200])


def test_tracing_runs_no_collective_on_a_constant(world):
    name, device = world.name, world.device

    def count(x):
        return x + ops.all_reduce(torch.tensor(1.0, device=device), "sum", name)

    x = world.full(1, 0)
    # Only one rank compiles.
    step = count if world.rank else torch.compile(count, backend="aot_eager", fullgraph=True)
    assert [step(x).item(), step(x).item(), ops.all_reduce(x + 5, "sum", name).item()] == [2, 2, 10]


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.name = name
        ops.one_shot_all_reduce(x, "sum", name)
        return ops.all_reduce(ops.all_reduce_(x * 1, "sum", name), "max", name)

    @staticmethod
    def backward(ctx, grad):
        # The first depends on no gradient, and nothing depends on it.
        ops.one_shot_all_reduce(torch.ones_like(grad), "sum", ctx.name)
        return ops.two_shot_all_reduce_(grad * 1, "sum", ctx.name), None


def recompute_all():
    return checkpoint.create_selective_checkpoint_contexts(
        lambda *args, **kwargs: checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
    )


@pytest.mark.parametrize(
    ("backend", "saving"),
    [
        *itertools.product(["aot_eager"], ["all", "checkpoint", "selective", "little", "none"]),
        ("inductor", "checkpoint"),
    ],
)
def test_training_repeats_no_collective(world, backend, saving):
    name, ids = world.name, torch.tensor([[0], [1], [1], [0]], device=world.device)

    def layer(x, weight):
        x = Summed.apply(x @ weight, name) @ weight
        rows, table, positions = ops.moe_dispatch(x, ids, 2, 4, name)
        return ops.moe_combine(rows @ weight, x[:, :1], table, positions, 4, name)

    def checkpointed(x, weight):
        options = {"context_fn": recompute_all} if saving == "selective" else {}
        return checkpoint.checkpoint(layer, x, weight, use_reentrant=False, **options)

    def train(function):
        args = [t.requires_grad_() for t in world.inputs(2, 4, 4).round()[world.rank].unbind()]
        output = function(*args)
        return output, torch.autograd.grad(output.sum(), args)

    torch._dynamo.reset()
    model = checkpointed if saving in ("checkpoint", "selective") else layer
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    budget = {"little": 0.01, "none": 0}.get(saving, 1)
    with torch._functorch.config.patch(activation_memory_budget=float(budget)):
        train(compiled)
    (names, results), (eager_names, expected) = (
        collectives_run_by(train, function) for function in (compiled, layer)
    )
    # A backward pass for which nothing is saved has to run the forward pass again.
    assert names == eager_names[:5] * (saving == "none") + eager_names and len(eager_names) == 10
    torch.testing.assert_close(results, expected)


def test_compiled_code_writes_through_a_conjugate_view(world):
    name = world.name

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x, out):
        ops.all_reduce_out(x, "sum", name, out.conj())

    step(world.full(2, 1 + 2j, torch.complex64), out := world.full(2, 0, torch.complex64))
    assert out.tolist() == [2 - 4j] * 2


def test_a_branch_may_hold_collectives(world):
    name = world.name

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        x = ops.all_reduce(x, "sum", name)
        x = torch.cond(x.sum() > 0, lambda x: ops.all_reduce(x, "sum", name), torch.neg, (x,))
        return ops.all_reduce(x, "sum", name)

    assert [step(world.full(1, value)).item() for value in (1, -1)] == [8, 4]


def test_exactly_the_written_operands_get_a_new_version(world):
    spared = {("two_shot_all_reduce_out", "input"), ("reduce_scatter_out", "input")}
    for name, arguments in samples(world).items():
        operation = getattr(ops, name).default
        operands = [
            (tensor, argument.is_write and (name, argument.name) not in spared)
            for argument, value in zip(operation._schema.arguments, arguments, strict=False)
            for tensor in tree_flatten(value)[0]
            if isinstance(tensor, torch.Tensor)
        ]
        before = [tensor._version for tensor, _ in operands]
        operation(*arguments)
        bumped = [t._version > old for (t, _), old in zip(operands, before, strict=True)]
        assert bumped == [is_written for _, is_written in operands], name


def test_inference_tensors_may_be_written_in_any_mode(world):
    with torch.inference_mode():
        x = world.full(4, 1)
        ops.all_reduce_(x, "sum", world.name)
    ops.all_reduce_(x, "sum", world.name)
    ops.nvshmem_broadcast(x, 0, world.name)
    assert x.tolist() == [4] * 4


@pytest.mark.parametrize("is_compiled", [False, True])
def test_backward_notices_that_a_saved_tensor_was_written(world, is_compiled):
    name = world.name

    def loss(weight):
        x = torch.ones_like(weight)
        result = (weight * x).sum()
        ops.all_reduce_(x, "sum", name)
        return result

    step = torch.compile(loss, backend="aot_eager", fullgraph=True) if is_compiled else loss
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(world.full(4, 1).requires_grad_()).backward()


def test_experts_compile_once_for_any_number_of_tokens(world):
    name = world.name

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def layer(x, ids, weights):
        rows, table, positions = ops.moe_dispatch(x, ids, 2, 8, name)
        return ops.moe_combine(rows * 3, weights, table, positions, 8, name)

    for count in (3, 5 + world.rank):
        x = world.inputs(count, 16).round()[0].requires_grad_()
        ids = (torch.arange(count, device=world.device) % 2).view(count, 1)
        with torch.compiler.set_stance("default" if count == 3 else "fail_on_recompile"):
            output = layer(x, ids, torch.ones_like(ids, dtype=torch.float32))
        assert_equal((output, *torch.autograd.grad(output.sum(), x)), (x * 3, x * 0 + 3))


def test_a_decomposed_program_can_be_saved(world):
    name, file = world.name, world.folder / f"{world.rank}.pt2"

    def step(x):
        return ops.all_reduce_(ops.all_reduce(x, "sum", name), "sum", name)

    torch.export.save(exported(step, [world.full(2, 1)]).run_decompositions(), file)
    assert torch.export.load(file).module()(world.full(2, 1)).tolist() == [4, 4]
