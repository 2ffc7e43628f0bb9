"""The plugin for vLLM. No other file has any of its names."""

import functools
import os
from concurrent.futures import Future
from typing import Any

import symmem
import symmem.torch
import torch
import torch.distributed as dist
from torch import Tensor
from vllm import envs
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass
from vllm.distributed import get_ep_group, get_tp_group, parallel_state, stateless_coordinator
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import (
    MoEPrepareAndFinalizeNaiveDPEPModular,
    _quantize_and_setup_dispatch,
    _unwrap_scale_and_prepare_for_moe,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceContiguous,
    TopKWeightAndReduceDelegate,
)
from vllm.models.common.ops import fused_allreduce_rms_norm
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from symmem_engines import _fusion
from symmem_engines._common import (
    Function,
    Patch,
    alias_of,
    around,
    begin_serving,
    name_group,
    naming_the_cause,
)
from symmem_engines._verdicts import Verdicts

# vLLM prints only the loggers beneath its own.
_logger = init_logger("vllm.symmem")

_ops = torch.ops.symmem
# Looking an operation up takes as long as the rest of a method.
_all_reduce = _ops.all_reduce.default
_all_gather = _ops.all_gather.default
_reduce_scatter = _ops.reduce_scatter.default


class _Collectives(DeviceCommunicatorBase):
    """What the two communicators share. The rest goes through `device_group`, which is ours."""

    def _meet(self) -> None:
        self.name = name_group(self.device_group, self.unique_name)
        self.group = symmem.torch.get_group(self.name, self.device)

    def all_reduce(self, input_: Tensor) -> Any:
        return _all_reduce(input_, "sum", self.name)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        return _all_gather(input_, dim, self.name)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        return _reduce_scatter(input_, dim, "sum", self.name)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        if sizes is None or min(sizes) == max(sizes):
            return self.all_gather(input_, dim)
        return _ops.all_gather_v(input_, sizes, dim, self.name)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
        if sizes is None or min(sizes) == max(sizes):
            return self.reduce_scatter(input_, dim)
        return _ops.reduce_scatter_v(input_, sizes, dim, "sum", self.name)

    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if dim != 0 or sizes is None:
            return output.copy_(self.reduce_scatterv(input_, dim, sizes))
        row = input_.shape[1:].numel()
        symmem.reduce_scatter_v(self.group, input_, output, [size * row for size in sizes])
        return output

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        symmem.broadcast(self.group, tensor, src)
        return tensor

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        following = (self.rank_in_group + 1) % self.world_size
        symmem.send(self.group, tensor, following if dst is None else dst)

    def recv(self, size: torch.Size, dtype: torch.dtype, src: int | None = None) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=self.device)
        previous = (self.rank_in_group - 1) % self.world_size
        symmem.receive(self.group, tensor, previous if src is None else src)
        return tensor

    def suspend(self) -> None:
        symmem.torch.suspend(self.name, keep_contents=True)
        super().suspend()

    def resume(self) -> None:
        super().resume()
        symmem.torch.resume(self.name)

    def checkpoint_prepare(self) -> None:
        """A snapshot cannot hold memory that is shared with other processes."""
        symmem.torch.suspend(self.name, keep_contents=True)
        super().checkpoint_prepare()

    def checkpoint_restore(self) -> None:
        super().checkpoint_restore()
        symmem.torch.resume(self.name)


class SymmemCudaCommunicator(_Collectives, CudaCommunicator):
    """It keeps vLLM's own communicators, which some models and the expert balancer call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._meet()

    def custom_all_gather(self, input_: Tensor) -> Any:
        return self.all_gather(input_, 0)

    def custom_reduce_scatter(self, input_: Tensor) -> Any:
        return self.reduce_scatter(input_, 0)

    def _log_all_reduce_backend_selection(self) -> None:
        """None of those is used."""


class SymmemCpuCommunicator(_Collectives, CpuCommunicator):
    dist_module = dist
    # Otherwise a pipeline's tensors would go over gloo.
    supports_tensor_dict = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # CpuCommunicator's would set up shared memory of its own.
        DeviceCommunicatorBase.__init__(self, *args, **kwargs)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)
        self._meet()

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        tensors = {key: value for key, value in tensor_dict.items() if isinstance(value, Tensor)}
        blanks = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        dist.send_object_list([tensor_dict | blanks, [*blanks]], self.ranks[dst], self.device_group)
        for tensor in tensors.values():
            self.send(tensor, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, Any]:
        header: list[Any] = [None, None]
        dist.recv_object_list(header, self.ranks[src], self.device_group)
        values, keys = header
        for key in keys:
            shape, dtype = values[key]
            values[key] = self.recv(shape, dtype, src)
        return dict(values)


class _CheckedOutput(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput, verdict: Future[None] | None) -> None:
        self._output, self._verdict = output, verdict

    def get_output(self) -> Any:
        return _checked(self._output.get_output(), self._verdict)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def _checked(output: Any, verdict: Future[None] | None) -> Any:
    """A graph's replay raises nothing, so the groups are checked once its tokens are on the CPU."""
    if isinstance(output, AsyncModelRunnerOutput):
        return _CheckedOutput(output, verdict)
    symmem.torch.check()
    # An earlier stage has no tokens, and must not wait for the last.
    if verdict is not None and getattr(output, "req_ids", None):
        verdict.result()
    return output


def _check_steps(wrapper: Any, verdicts: Verdicts | None) -> None:
    """On the wrapper, which the executor calls alike on all workers."""
    execute, sample = wrapper.execute_model, wrapper.sample_tokens
    verdict = None

    def execute_model(*args: Any, **kwargs: Any) -> Any:
        nonlocal verdict
        with naming_the_cause():
            output = execute(*args, **kwargs)
        verdict = verdicts.after_step() if verdicts else None
        return _checked(output, verdict)

    def sample_tokens(*args: Any, **kwargs: Any) -> Any:
        with naming_the_cause():
            output = sample(*args, **kwargs)
        return _checked(output, verdict)

    wrapper.execute_model, wrapper.sample_tokens = execute_model, sample_tokens


def _init_device(original: Function, wrapper: Any) -> None:
    original(wrapper)
    groups = {name: ref() for name, ref in parallel_state._groups.items()}
    sizes = {name: group.world_size for name, group in groups.items() if group is not None}
    world = begin_serving(_logger, current_platform.device_type, sizes)

    # Tensor parallelism alone has one group, whose failure every worker sees for itself.
    verdicts, layout = None, wrapper.vllm_config.parallel_config
    count = layout.tensor_parallel_size * layout.pipeline_parallel_size
    count *= layout.prefill_context_parallel_size
    others = [size for name, size in sizes.items() if not name.startswith(("world:", "tp:"))]
    if count > 1 and max(others) > 1:
        first = world.rank - world.rank % count  # Each data-parallel engine has its own steps.
        verdicts = Verdicts(world.subgroup(range(first, first + count)), get_tp_group().device)
    _check_steps(wrapper, verdicts)


class NormFusionPass(VllmInductorPass):
    _WORDS = _fusion.Vocabulary(
        all_reduce="vllm::all_reduce",
        norm="vllm_ir::rms_norm",
        add_norm="vllm_ir::fused_add_rms_norm",
        static_fp8="_C::static_scaled_fp8_quant",
        per_token_fp8="_C::dynamic_per_token_scaled_fp8_quant",
        per_group_fp8="_C::per_token_group_fp8_quant",
        group_name=alias_of,
    )

    def __call__(self, graph: torch.fx.Graph) -> None:
        self.matched_count = _fusion.fuse(graph, self._WORDS)
        _logger.debug("symmem has fused %d all-reduces with their norms", self.matched_count)

    def uuid(self) -> Any:
        return self.hash_source(type(self), symmem.__version__)


def _choose_passes(original: Function, manager: Any, config: Any) -> None:
    original(manager, config)
    if not config.additional_config["symmem"]["fuses_norms"]:
        return
    # Where vLLM has its own: after those that tidy the graph, before a norm is fused with fp8.
    tidying = ("NoOpEliminationPass", "AddRMSNormFusionPass")
    place = sum(type(each).__name__ in tidying for each in manager.passes)
    manager.passes.insert(place, NormFusionPass(config))


@functools.cache
def _name_pass_manager() -> str:
    """Importing it loads GPU libraries, which only a process that compiles should do."""
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    around(PostGradPassManager, "configure", _choose_passes).apply()
    return _name_of(PostGradPassManager)


def _configure(original: Function, config: Any) -> None:
    """Runs before vLLM fills in its defaults."""
    if config.parallel_config.enable_fault_tolerance or envs.VLLM_DISTRIBUTED_USE_SPLIT_GROUP:
        raise ValueError(
            "symmem works with neither --enable-fault-tolerance nor "
            "VLLM_DISTRIBUTED_USE_SPLIT_GROUP; turn that off, or unset SYMMEM_VLLM"
        )
    original(config)
    passes = config.compilation_config.pass_config
    ours = {"version": symmem.__version__, "fuses_norms": passes.fuse_allreduce_rms is not False}
    # It is part of the key of vLLM's cache of compiled graphs. A copy of a config has it already.
    config.additional_config = {"symmem": ours, **config.additional_config}
    passes.fuse_allreduce_rms = False  # FlashInfer's.
    # Workers inherit these. The first two would take memory, and never be called.
    os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
    os.environ.setdefault("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")
    os.environ.setdefault("VLLM_PP_TRANSPORT", "nccl")  # Which means `device_group`.


def _fusing(weight_offset: float) -> Function:
    """For models that are not compiled, and ask for the fusion themselves."""

    def fuse(original: Function, hidden_states: Tensor, residual: Tensor | None, norm: Any) -> Any:
        ours = get_tp_group().device_communicator
        is_plain = getattr(norm, "variance_size_override", None) is None
        if ours is None or not is_plain or not _fusion.fits(hidden_states, norm.weight, residual):
            return original(hidden_states, residual, norm)
        return _ops.all_reduce_rms_norm(
            hidden_states, norm.weight, norm.variance_epsilon, ours.name, residual, weight_offset
        )

    return fuse


class RoutedPrepareAndFinalize(MoEPrepareAndFinalizeNaiveDPEPModular):
    """Sends a token only to the ranks that have its experts. The base class sends it to all."""

    #: Of one rank. Beyond it the exchange would take much memory, so the base class takes the step.
    MOST_TOKENS = 512

    def __init__(self, experts: int, is_sequence_parallel: bool) -> None:
        group = get_ep_group()
        super().__init__(is_sequence_parallel, group.world_size)
        self._name, self._experts = group.device_communicator.name, experts
        each, more = divmod(experts, group.world_size)
        self._experts_by_rank = [each + (rank < more) for rank in range(group.world_size)]
        self._foreign_expert = experts - 1 if group.rank_in_group == 0 else 0
        self._routing: tuple[Tensor, Tensor] | None = None

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> Any:
        metadata = get_forward_context().dp_metadata
        capacity = max(metadata.get_chunk_sizes_across_dp_rank()) if metadata else len(a1)
        self._routing = None
        if 0 < capacity <= self.MOST_TOKENS:
            tokens = a1 * topk_weights.to(a1.dtype) if apply_router_weight_on_input else a1
            tokens, sent, scale = _quantize_and_setup_dispatch(
                tokens, quant_config, defer_input_quant
            )
            if sent is None or scale.dim() == 2:
                rows, routes, weights, scales, _ = _ops.moe_dispatch_fixed(
                    *(tokens, topk_ids, self._experts, capacity, self._name, topk_weights),
                    scales=scale if sent else None,
                    experts_by_rank=self._experts_by_rank,
                )
                self._routing = routes, topk_ids
                if sent:
                    scale = _unwrap_scale_and_prepare_for_moe([scales], quant_config)
                # Some kernels would look -1 up in the map of experts; all skip another rank's.
                ids = routes.masked_fill(routes < 0, self._foreign_expert).to(topk_ids.dtype)
                return rows, scale, None, ids, weights.to(topk_weights.dtype)
        return super().prepare(
            *(a1, topk_weights, topk_ids, num_experts, expert_map),
            *(apply_router_weight_on_input, quant_config, defer_input_quant),
        )

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        operands = fused_expert_output, topk_weights, topk_ids, apply_router_weight_on_input
        routing, self._routing = self._routing, None
        if routing is None:
            super().finalize(output, *operands, weight_and_reduce_impl)
            return
        if isinstance(weight_and_reduce_impl, TopKWeightAndReduceDelegate):
            weight_and_reduce_impl = TopKWeightAndReduceContiguous()
        results = weight_and_reduce_impl.apply(None, *operands)
        sums = _ops.moe_combine_fixed(
            results, *routing, self._experts, self._name, experts_by_rank=self._experts_by_rank
        )
        output.copy_(sums)

    def _allocate_combine_input(self, *args: Any) -> None:
        """Any memory will do."""


def _route_tokens(original: Function, moe: Any, *args: Any, **kwargs: Any) -> Any:
    chosen, layout = original(moe, *args, **kwargs), moe.moe_parallel_config
    has_own_tokens = layout.is_sequence_parallel or get_tp_group().world_size == 1
    if (
        type(chosen) is MoEPrepareAndFinalizeNaiveDPEPModular
        and layout.use_all2all_kernels
        and has_own_tokens
        and layout.pcp_size == 1
        and not moe.is_lora_enabled
        and not isinstance(get_ep_group(), stateless_coordinator.StatelessGroupCoordinator)
    ):
        return RoutedPrepareAndFinalize(moe.num_experts, layout.is_sequence_parallel)
    return chosen


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def list_patches() -> list[Patch]:
    platform = type(current_platform)
    if not current_platform.is_cpu() and not current_platform.is_cuda():
        raise RuntimeError(f"it runs on {platform.__name__}, and symmem on the CPU and CUDA")
    communicator = SymmemCpuCommunicator if current_platform.is_cpu() else SymmemCudaCommunicator
    set_defaults = platform.apply_config_platform_defaults
    return [
        Patch(platform, "dist_backend", "symmem"),
        Patch(
            platform, "get_device_communicator_cls", staticmethod(lambda: _name_of(communicator))
        ),
        Patch(platform, "get_pass_manager_cls", staticmethod(_name_pass_manager)),
        Patch(
            platform,
            "apply_config_platform_defaults",
            staticmethod(lambda config: _configure(set_defaults, config)),
        ),
        # Elastic expert parallelism asks for the class by name.
        Patch(stateless_coordinator, "CudaCommunicator", SymmemCudaCommunicator),
        around(WorkerWrapperBase, "init_device", _init_device),
        around(all2all_utils, "maybe_make_prepare_finalize", _route_tokens),
        around(fused_allreduce_rms_norm, "fused_allreduce_rms_norm", _fusing(0.0)),
        around(fused_allreduce_gemma_rms_norm, "fused_allreduce_gemma_rms_norm", _fusing(1.0)),
    ]
