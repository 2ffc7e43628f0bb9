"""The plugin for SGLang. No other file has any of its names.

It does not use SGLang's registry of hooks, which goes on without one that it cannot apply.
"""

import logging
from collections import deque
from concurrent.futures import Future
from typing import Any

import symmem
import symmem.torch
import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers import flashinfer_comm_fusion
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.scheduler_pp_mixin import SchedulerPPMixin
from torch import Tensor

from symmem_engines._common import Function, Patch, around, begin_serving, name_group
from symmem_engines._verdicts import Verdicts

_logger = logging.getLogger("sglang.symmem")

_ops = torch.ops.symmem
# Looking an operation up takes as long as the rest of a method.
_all_reduce = _ops.all_reduce.default
_all_reduce_in_place = _ops.all_reduce_.default


def _choose_backend(original: Function, device: str) -> str:
    if device not in ("cpu", "cuda"):
        raise ValueError(f"symmem runs on the CPU and CUDA, not on {device}; unset SYMMEM_SGLANG")
    return "symmem"


def _make_group(original: Function, group: Any, *args: Any, **kwargs: Any) -> None:
    """Without these, SGLang goes through `device_group`. It keeps `ca_comm`, which models call."""
    others = ("use_pynccl", "use_mscclpp", "use_torch_symm_mem_all_reduce")
    original(group, *args, **kwargs | dict.fromkeys(others, False))
    group.symmem_name = name_group(group.device_group, group.unique_name)


def _make_model_groups(original: Function, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    groups = {name: ref() for name, ref in parallel_state._groups.items()}
    sizes = {name: group.world_size for name, group in groups.items() if group is not None}
    begin_serving(_logger, parallel_state.get_world_group().device.type, sizes)


def _reduce(group: Any, input_: Tensor) -> Any:
    """As SGLang's own, it works in place on the CPU."""
    if group.world_size == 1:
        return input_
    reduce = _all_reduce_in_place if input_.is_cpu else _all_reduce
    return reduce(input_, "sum", group.symmem_name)


def _gather_uneven(
    original: Function, group: Any, output: Tensor, input: Tensor, sizes: list[int] | None
) -> None:
    if sizes is None or group.world_size == 1:
        original(group, output, input, sizes)
        return
    ours, row = symmem.torch.get_group(group.symmem_name, input.device), input.shape[1:].numel()
    symmem.all_gather_v(ours, input, output, [size * row for size in sizes])


def _over_device_group(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang would send a pipeline's CPU tensors over gloo, with their descriptions."""
    if group.device.type != "cpu":
        return original(group, *args, **kwargs)
    gloo, group.cpu_group = group.cpu_group, group.device_group
    try:
        return original(group, *args, **kwargs)
    finally:
        group.cpu_group = gloo


def _fused_norm(
    input_tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    max_token_num: int = 0,
    use_attn_tp_group: bool = True,
) -> Any:
    _, _, group = _resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)
    if group.world_size == 1:
        return None, None
    return _ops.all_reduce_rms_norm(input_tensor, weight, eps, group.symmem_name, residual)


_resolve_fusion_group = flashinfer_comm_fusion.resolve_fusion_group


def _stream_output(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A graph's replay raises nothing, so the groups are checked before its tokens leave."""
    symmem.torch.check()
    return original(*args, **kwargs)


def _run_pipeline(original: Function, scheduler: Any) -> Any:
    """Every stage launches the same batches, and takes up their results, in one order."""
    world = symmem.torch.get_group(scheduler.world_group.symmem_name, "cpu")
    # With data-parallel attention, only some of a stage's ranks have these batches.
    width = scheduler.attn_tp_group.world_size * scheduler.attn_cp_group.world_size
    firsts = [rank - rank % width for rank in scheduler.pp_group.ranks]
    workers = world.subgroup([first + place for first in firsts for place in range(width)])
    verdicts = Verdicts(workers, scheduler.tp_group.device)
    pending: deque[Future[None]] = deque()

    def launch(original: Function, *args: Any, **kwargs: Any) -> Any:
        launched = original(*args, **kwargs)
        with scheduler.forward_stream_ctx:
            pending.append(verdicts.after_step())
        return launched

    def take_up(original: Function, *args: Any, **kwargs: Any) -> Any:
        pending.popleft().result()
        return original(*args, **kwargs)

    around(scheduler, "_pp_launch_batch", launch).apply()
    around(scheduler, "_pp_process_batch_result", take_up).apply()
    return original(scheduler)


def list_patches() -> list[Patch]:
    pipeline = [
        "send_tensor_dict",
        "recv_tensor_dict",
        "recv_tensor_dict_host_part",
        "send_recv_tensor_dict",
    ]
    return [
        around(parallel_state, "get_default_distributed_backend", _choose_backend),
        around(parallel_state, "initialize_model_parallel", _make_model_groups),
        Patch(parallel_state, "is_shm_available", lambda *args: False),
        around(GroupCoordinator, "__init__", _make_group),
        Patch(GroupCoordinator, "all_reduce", _reduce),
        around(GroupCoordinator, "_all_gatherv", _gather_uneven),
        *(around(GroupCoordinator, name, _over_device_group) for name in pipeline),
        Patch(flashinfer_comm_fusion, "flashinfer_allreduce_residual_rmsnorm", _fused_norm),
        around(SchedulerOutputStreamer, "stream_output", _stream_output),
        around(SchedulerPPMixin, "event_loop_pp", _run_pipeline),
    ]
