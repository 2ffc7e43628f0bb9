"""The time that the vLLM plugin adds to a call. Run it in vLLM's environment, with SYMMEM_VLLM=1.

The group has one rank, so that no wait for a peer hides the difference.
"""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.import_utils import resolve_obj_by_qualname

CALLS, BATCHES = 100, 100


def microseconds(call: Callable[[], object]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    load_general_plugins()
    dist.init_process_group(current_platform.dist_backend, store=HashStore(), rank=0, world_size=1)
    token = torch.ones(1, 4096, dtype=torch.bfloat16, device=current_platform.device_type)
    make = resolve_obj_by_qualname(current_platform.get_device_communicator_cls())
    plugin = make(dist.new_group(backend="gloo"), token.device, dist.group.WORLD, "pp:0")
    operands = {"all_reduce": ("sum",), "all_gather": (-1,), "reduce_scatter": (-1, "sum")}
    for name, rest in operands.items():
        bare = functools.partial(getattr(torch.ops.symmem, name).default, token, *rest, plugin.name)
        ours = functools.partial(getattr(plugin, name), token)
        pairs = [(microseconds(bare), microseconds(ours)) for _ in range(BATCHES)]
        alone, through = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name} on {token.device}: {alone:.2f} us bare, {through:.2f} us through the plugin")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
