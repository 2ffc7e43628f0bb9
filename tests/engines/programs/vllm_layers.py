"""The plugin under vLLM's own layers, on two ranks.

Each argument names checks, with commas between, that one pair of processes runs.
"""

# The plugin must be loaded before these imports, as it is before those of a model.
# ruff: noqa: E402

import contextlib
import functools
import itertools
import multiprocessing
import sys
import tempfile
import time
import types

import symmem
import symmem.torch
import torch
import torch.distributed as dist
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch.testing import assert_close
from vllm import distributed, ir, plugins

plugins.load_general_plugins()

from vllm.compilation.backends import VllmIRInplaceFunctionalizationPass
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.config.utils import Range
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import fused_allreduce_gemma_rms_norm
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_stand_ins import apply_experts, install_experts, run_experts

DEVICE, HIDDEN = current_platform.device_type, 256


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def shared(*shape, seed=0, dtype=torch.float32):
    """The same on all ranks."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu").to(DEVICE, dtype)


@contextlib.contextmanager
def parallel(rank, check):
    """Two ranks of the parallelism that the check needs."""
    settings = {
        "custom_ops": ["none"],
        "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},
    }
    config = VllmConfig(compilation_config=settings)
    layout = config.parallel_config
    if check is check_experts:
        layout.data_parallel_size, layout.data_parallel_rank = 2, rank
        layout.enable_expert_parallel = layout.is_moe_model = True
    elif check is check_stages:
        layout.pipeline_parallel_size = 2
    else:
        layout.tensor_parallel_size = 2
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel(
            layout.tensor_parallel_size, layout.pipeline_parallel_size
        )
        yield
        distributed.destroy_model_parallel()


def check_communicator(rank):
    group, inputs, sizes = distributed.get_tp_group(), shared(2, 6, 4), [1, 5]
    own, total = inputs[rank], inputs[0] + inputs[1]
    same(group.all_reduce(own), total)
    for dim in (0, -1):
        same(group.all_gather(own, dim), torch.cat([*inputs], dim))
        same(group.reduce_scatter(own, dim), total.chunk(2, dim)[rank])
    same(group.all_gatherv([each.split(sizes)[rank] for each in inputs], 0, sizes), [*inputs])
    same(group.reduce_scatterv(own, 0, sizes), total.split(sizes)[rank])
    output = torch.empty(sizes[rank], 4)
    group.reduce_scatterv_into_output(own, output, 0, sizes)
    same(output, total.split(sizes)[rank])
    same(group.gather(own, 1, 0), torch.cat([*inputs]) if rank == 1 else None)
    stage = {"hidden": inputs[0], "shape": (2, 3), "none": own[:0]}
    with torch.device("cpu"):  # vLLM's descriptions of the tensors go there.
        if rank == 0:
            group.send_tensor_dict(stage)
        else:
            same(group.recv_tensor_dict(), stage)


class Layer(torch.nn.Module):
    """The end of an attention, and the start of what follows."""

    def __init__(self, norm, has_residual, fp8, rank):
        super().__init__()
        self.projection = RowParallelLinear(HIDDEN, HIDDEN, bias=False, return_bias=False)
        self.projection.weight.data = shared(2, HIDDEN, HIDDEN // 2)[rank].bfloat16()
        self.projection.cpu_linear = torch.nn.functional.linear
        self.norm, self.has_residual, self.fp8 = norm(HIDDEN, eps=3e-4), has_residual, fp8
        self.norm.weight.data = shared(HIDDEN, seed=1).bfloat16()
        is_static = "static" in fp8
        shape = GroupShape.PER_TENSOR if is_static else GroupShape.PER_TOKEN
        shape = GroupShape(1, 128) if "groups" in fp8 else shape
        scales = {"column_major_scales": "column" in fp8, "tma_aligned_scales": "aligned" in fp8}
        quant = QuantFP8(is_static, shape, use_ue8m0=False, compile_native=False, **scales)
        self.quantize = quant.forward_cuda if "kernel" in fp8 else quant.forward_native
        self.register_buffer("scale", torch.tensor([0.02]) if is_static else None)

    def forward(self, hidden, residual):
        total = self.projection(hidden)
        normed, residual = (
            self.norm(total, residual) if self.has_residual else (self.norm(total), total)
        )
        if not self.fp8:
            return normed, residual
        fp8, scales = self.quantize(normed, self.scale)
        if "groups" in self.fp8:
            scales = scales.repeat_interleave(128, -1)
        return fp8.float() * scales + (normed if "shared" in self.fp8 else 0), residual


@functools.cache
def define_fp8_kernels():
    """As vLLM's CUDA library declares them, which is loaded only where there is a GPU."""

    def static(result, input, scale, group_shape=None):
        result.copy_((input.float() / scale).clamp(-448, 448))

    def per_token(result, input, scale, scale_ub):
        static(result, input, scale.copy_(input.float().abs().amax(-1, keepdim=True) / 448))

    def per_group(input, output_q, output_s, *_):
        scales = output_s.copy_(input.float().unflatten(1, (-1, 128)).abs().amax(-1) / 448)
        static(output_q, input, scales.repeat_interleave(128, -1))

    each = "Tensor(a!) result, Tensor input"
    groups = (
        "Tensor input, Tensor(a!) output_q, Tensor(b!) output_s, int group_size, float eps, "
        "float fp8_min, float fp8_max, bool scale_ue8m0, bool transposed, bool aligned"
    )
    library = torch.library.Library("_C", "FRAGMENT")
    for name, arguments, kernel in [
        ("static_scaled_fp8_quant", f"{each}, Tensor scale, int[]? group_shape=None", static),
        (
            "dynamic_per_token_scaled_fp8_quant",
            f"{each}, Tensor(b!) scale, Tensor? scale_ub",
            per_token,
        ),
        ("per_token_group_fp8_quant", groups, per_group),
    ]:
        if not hasattr(torch.ops._C, name):
            library.define(f"{name}({arguments}) -> ()")
        library.impl(name, kernel, "CompositeExplicitAutograd")
    return library


def compile_layer(layer, config, generates_code):
    """As vLLM does on a GPU. Also gives a list, which gets the operations that the passes leave."""
    manager = resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
    manager.configure(config)
    assert manager.uuid()
    manager.fix_functionalization = lambda graph: None  # It looks up the CUDA kernels.
    left = []

    def run_passes(graph):
        manager(graph)
        left.extend(str(node.target) for node in graph.nodes)

    def interpret(module, inputs, **_):
        compile_fx._recursive_post_grad_passes(module, is_inference=True)
        module.recompile()
        return make_boxed_func(module)

    backend = functools.partial(
        compile_fx.compile_fx,
        inner_compile=compile_fx.compile_fx_inner if generates_code else interpret,
        config_patches={
            "pre_grad_custom_pass": VllmIRInplaceFunctionalizationPass(config),
            "post_grad_custom_post_pass": run_passes,
            "enable_auto_functionalized_v2": False,
            "force_disable_caches": True,
        },
    )
    torch.compiler.reset()
    return torch.compile(layer, backend=backend, fullgraph=True), left


@pass_context(Range(1, 64))
def check_fusion(rank):
    config = get_current_vllm_config()
    define_fp8_kernels()
    ir.set_default_torch_wrap(True)
    distributed.get_tp_group().use_custom_op_call = True
    # Off a GPU it would take a Triton kernel for the groups.
    fp8_utils.current_platform = types.SimpleNamespace(is_cuda_alike=lambda: True)
    for norm, has_residual, fp8 in [
        (RMSNorm, True, ""),
        (RMSNorm, False, "static"),
        (GemmaRMSNorm, True, "static kernel"),
        (RMSNorm, True, "per token"),
        (GemmaRMSNorm, False, "per token kernel"),
        (RMSNorm, True, "kernel, groups by column, aligned"),
        (RMSNorm, True, "static shared"),
    ]:
        layer = Layer(norm, has_residual, fp8, rank)
        compiled, left = compile_layer(layer, config, generates_code=not fp8)
        for tokens in (5, 9):
            hidden = shared(2, tokens, HIDDEN // 2, seed=2, dtype=torch.bfloat16)[rank]
            residual = shared(tokens, HIDDEN, seed=3, dtype=torch.bfloat16)
            expected = layer(hidden, residual.clone())
            for tensor in (hidden, residual):
                torch._dynamo.mark_dynamic(tensor, 0)
            # The unfused layer rounds the sum first, which may move a value to fp8's next.
            assert_close(
                compiled(hidden, residual), expected, rtol=0.15 if fp8 else 0.02, atol=0.05
            )
        fused = "all_reduce_rms_norm" + ("_fp8" if fp8 and "shared" not in fp8 else "")
        ours = [name for name in left if name.startswith(("symmem", "vllm"))]
        assert ours == [f"symmem.{fused}.default"], (norm, fp8, left)

    inputs, residual = shared(2, 5, HIDDEN), shared(5, HIDDEN, seed=1)
    for function, norm in [
        (fused_allreduce_rms_norm, RMSNorm(HIDDEN)),
        (fused_allreduce_gemma_rms_norm, GemmaRMSNorm(HIDDEN)),
    ]:
        with calls() as names:
            results = function(inputs[rank], residual, norm)
        assert_close(results, norm(inputs[0] + inputs[1], residual))
        assert names == ["all_reduce_rms_norm"]


@contextlib.contextmanager
def calls():
    """The operations of torch.ops.symmem that run."""
    names = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if str(function).startswith("symmem."):
                names.append(str(function).split(".")[1])
            return function(*args, **kwargs or {})

    with Watch():
        yield names


def check_experts(rank):
    config = get_current_vllm_config()

    def route(gating_output, topk, **_):
        scores, ids = gating_output.topk(topk)
        return scores.softmax(-1), ids.int()

    install_experts()
    init_workspace_manager(torch.device(DEVICE))

    experts, top_k = 7, 2
    first, second = shared(experts, 64, HIDDEN) / 16, shared(experts, HIDDEN, 32, seed=1) / 8
    layer = FusedMoEFactory(
        experts,
        top_k,
        HIDDEN,
        32,
        params_dtype=torch.float32,
        prefix="moe",
        custom_routing_function=route,
    )
    holder = layer.routed_experts
    holder.w13_weight.data, holder.w2_weight.data = (w.split(4)[rank] for w in (first, second))
    holder.quant_method.process_weights_after_loading(holder)
    kernel = holder.quant_method.moe_kernel
    exchange, type(kernel.fused_experts).apply = kernel.prepare_finalize, apply_experts

    routed = {"moe_dispatch_fixed", "moe_combine_fixed"}
    for counts in ([3, 3], [1, 20], [exchange.MOST_TOKENS + 1, 2]):
        tokens = shared(counts[rank], HIDDEN, seed=rank)
        logits = shared(counts[rank], experts, seed=2 + rank)
        across = {
            "num_tokens": len(tokens),
            "num_tokens_across_dp": torch.tensor(counts, device="cpu"),
        }
        with set_forward_context(None, config, **across), calls() as names:
            graph, output = capture(functools.partial(layer._forward_impl, tokens, logits, None))
        if graph:
            tokens.neg_(), logits.neg_(), graph.replay()
        assert_close(output, run_experts(tokens, first, second, *route(logits, top_k)))
        # On a GPU, vLLM has the reduce-scatter write its output, which is no operation of torch's.
        to_all = {"all_gather_v"} if graph else {"all_gather_v", "reduce_scatter_v"}
        assert set(names) == (routed if max(counts) < 100 else to_all), names

    # No CPU experts take fp8, so the class is called directly: with scales, and with padding.
    define_fp8_kernels()
    quant = FusedMoEQuantConfig.make(torch.float8_e4m3fn, per_act_token_quant=True)
    inputs, ids = shared(2, 3, HIDDEN), torch.tensor([[0, 6], [-1, -1], [5, 4]], dtype=torch.int32)
    across = {"num_tokens": 3, "num_tokens_across_dp": torch.tensor([3, 3], device="cpu")}
    with set_forward_context(None, config, **across), layer._sequence_parallel_context():
        rows, scales, _, routes, _ = exchange.prepare(
            inputs[rank], torch.ones(3, 2), ids, experts, None, False, quant
        )
    has_come = (holder.expert_map[routes] >= 0).any(1)
    assert has_come.tolist() == [True, False, rank == 1] * 2
    assert_close(
        (rows.float() * scales)[has_come], inputs.flatten(0, 1)[has_come], rtol=0.07, atol=0.01
    )


class Later(AsyncModelRunnerOutput):
    def get_output(self):
        return TOKENS

    get_kv_connector_output = get_output


TOKENS = types.SimpleNamespace(req_ids=["request"])


def start_worker(execute_model, sample_tokens):
    wrapper = WorkerWrapperBase()
    wrapper.vllm_config = get_current_vllm_config()
    wrapper.mm_receiver_cache = wrapper._worker_extension_cls = None
    wrapper.worker = types.SimpleNamespace(
        init_device=lambda: None, execute_model=execute_model, sample_tokens=sample_tokens
    )
    wrapper.init_device()
    return wrapper


def assert_raises(text, function):
    try:
        function()
    except symmem.Error as error:
        assert text in str(error), error
    else:
        raise AssertionError("tokens have left after a failure")


def check_steps(rank):
    """As a graph's replay would, the step succeeds whatever becomes of its group."""

    def execute_model(meets_gloo):
        if meets_gloo:
            raise RuntimeError("Connection reset by peer")
        return TOKENS

    wrapper = start_worker(execute_model, lambda _: Later())
    assert wrapper.execute_model(None) == wrapper.sample_tokens(None).get_output() == TOKENS
    pending, alone, gloo = (
        wrapper.sample_tokens(None),
        dist.new_group([1]),
        dist.new_group(backend="gloo"),
    )
    dist.barrier(gloo)
    if rank == 1:  # Rank 0 is not in that group.
        symmem.torch.get_group(alone, "cpu").abort("a group has failed")
    with contextlib.suppress(symmem.Error):
        symmem.receive(
            symmem.torch.get_group(dist.group.WORLD, "cpu"), torch.empty(1, device="cpu"), 1 - rank
        )
    assert_raises("a group has failed", pending.get_output)
    assert_raises("a group has failed", lambda: wrapper.execute_model(None))
    assert_raises("a group has failed", lambda: wrapper.execute_model(True))
    dist.barrier(gloo)


def check_stages(rank):
    """A wait of the first stage expires after the last has its tokens, and nobody is told."""
    alone, gloo = dist.new_group([0]), dist.new_group(backend="gloo")
    if rank == 0:
        handle = symmem.torch.rendezvous(symmem.torch.empty(1), alone)

    def first_stage(has_fault):
        if has_fault and DEVICE == "cuda":
            handle.wait_signal(0, timeout_ms=500)
        elif has_fault:  # The CPU queues nothing, so this stands in for a kernel.
            time.sleep(0.5)
            symmem.torch.get_group(alone, "cpu").abort("rank 0 did not signal")

    wrapper = start_worker(*[first_stage] * 2 if rank == 0 else [lambda _: None, lambda _: Later()])
    # The first stage runs ahead.
    if rank == 0:
        for _ in range(3):
            assert wrapper.execute_model(False) is None
    dist.barrier(gloo)
    if rank == 1:
        for _ in range(3):
            assert wrapper.execute_model(False) is None
            assert wrapper.sample_tokens(None).get_output() == TOKENS
    dist.barrier(gloo)
    with contextlib.suppress(symmem.Error):
        wrapper.execute_model(True)
    if rank == 1:
        assert_raises("rank 0 did not signal", lambda: wrapper.sample_tokens(None).get_output())
    dist.barrier(gloo)


def capture(function):
    """A graph of the function as vLLM would capture it, and its results. The CPU has no graphs."""
    if DEVICE == "cpu":
        return None, function()
    graph = torch.cuda.CUDAGraph()
    with distributed.get_tp_group().graph_capture() as context:
        function()
        with torch.cuda.graph(graph, stream=context.stream):
            return graph, function()


def check_graphs(rank):
    group, inputs, sizes = distributed.get_tp_group(), shared(2, 6, HIDDEN), [1, 5]
    own, norm = inputs[rank].clone(), RMSNorm(HIDDEN)
    graph, results = capture(
        lambda: [
            group.all_reduce(own),
            group.all_gather(own, -1),
            group.reduce_scatter(own, 0),
            group.all_gatherv(own.split(sizes)[rank], 0, sizes),
            group.reduce_scatterv(own, 0, sizes),
            fused_allreduce_rms_norm(own, own, norm)[0],
        ]
    )
    for seed in (0, 1, 2) if graph else (0,):
        inputs = shared(2, 6, HIDDEN, seed=seed)
        own.copy_(inputs[rank])
        # What a worker does when it sleeps, and for each of the two tags with which it wakes up.
        distributed.parallel_state.suspend_device_comms()
        assert group.device_communicator.group.is_suspended
        for _ in range(2):
            distributed.parallel_state.resume_device_comms()
        same(group.all_reduce(own), inputs[0] + inputs[1])
        if graph:
            graph.replay()
        total = inputs[0] + inputs[1]
        exact = [total, torch.cat([*inputs], -1), total.chunk(2)[rank]]
        exact += [torch.cat([inputs[0, :1], inputs[1, 1:]]), total.split(sizes)[rank]]
        same(results[:-1], exact)
        assert_close(results[-1], norm.forward_native(total + own))


def on_two_ranks(*checks):
    @torch.inference_mode()
    def main(rank):
        gpu = rank % max(torch.cuda.device_count(), 1)
        if DEVICE == "cuda":
            torch.cuda.set_device(gpu)
            distributed.set_custom_all_reduce(False)  # With PyNccl off too, ranks can share a GPU.
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(
                2, rank, store, gpu, current_platform.dist_backend
            )
        for check in checks:
            with parallel(rank, check), torch.device(DEVICE):
                check(rank)
            print(f"{check.__name__} has passed on {DEVICE}")

    # Forked, so that vLLM is imported once.
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        ranks = [
            multiprocessing.get_context("fork").Process(target=main, args=(r,)) for r in (0, 1)
        ]
        for step, process in itertools.product(("start", "join"), ranks):
            getattr(process, step)()
    return not any(process.exitcode for process in ranks)


if __name__ == "__main__":
    for names in sys.argv[1:]:
        assert on_two_ranks(*(globals()[f"check_{name}"] for name in names.split(",")))
