"""Times symmem beside torch's own, in turns within one run, and checks every result.

torchrun --standalone --nproc-per-node 2 bench/compare_torch.py [--model NAME]

On the CPU the peer is gloo. On a GPU it is torch's symmetric memory, and the time is the host's.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import symmem
import symmem.torch
import torch
import torch.distributed as dist

Call = Callable[[], object]


def median_times(calls: dict[str, Call], repeats: int, rounds: int) -> dict[str, float]:
    """The slowest rank's seconds for one call."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            seconds = torch.tensor((time.perf_counter() - start) / repeats)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            samples[name].append(seconds.item())
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def report(title: str, times: dict[str, float], show: Callable[[float], str]) -> None:
    (ours, our_time), (peer, peer_time) = times.items()
    if dist.get_rank() == 0:
        print(
            f"{title:<34}{ours} {show(our_time):>10}   {peer} {show(peer_time):>10}   "
            f"{peer_time / our_time:.2f} times as fast",
            flush=True,
        )


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} us"


def check_sum(tensor: torch.Tensor) -> None:
    if not bool((tensor == dist.get_world_size()).all()):
        raise SystemExit("a sum is wrong")


def compare_all_reduce(groups: dict[str, Any], rounds: int) -> None:
    tensors = {name: torch.empty(4096) for name in groups}

    def all_reduce(name: str) -> Call:
        return lambda: dist.all_reduce(tensors[name].fill_(1), group=groups[name])

    times = median_times({name: all_reduce(name) for name in groups}, 300, rounds)
    for tensor in tensors.values():
        check_sum(tensor)
    report("dist.all_reduce, 16 KiB", times, microseconds)


def compare_generation(groups: dict[str, Any], name: str, rounds: int) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples" / "python"))
    from generate import ShardedGpt2
    from transformers import AutoModelForCausalLM

    model = ShardedGpt2(AutoModelForCausalLM.from_pretrained(name), groups["symmem"])
    count, texts = 32, set()

    def generation(group: Any) -> Call:
        return lambda: texts.add(tuple(model.generate([464, 14162, 835], count, group)))

    times = median_times({name: generation(group) for name, group in groups.items()}, 1, rounds)
    if len(texts) != 1:
        raise SystemExit("the backends generate different tokens")
    report("generation, tokens a second", times, lambda seconds: f"{count / seconds:.1f}")


def compare_host_times(gloo: Any, rounds: int) -> None:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    import torch.distributed._symmetric_memory as stock

    device = torch.device("cuda", symmem.local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    modules: dict[str, Any] = {"symmem": symmem.torch, "torch": stock}
    operations = {"symmem": torch.ops.symmem, "torch": torch.ops.symm_mem}
    tensors = {name: module.empty(4096, device=device).fill_(1) for name, module in modules.items()}
    group_name = gloo.group_name

    def rendezvous(name: str) -> Call:
        function, tensor = modules[name].rendezvous, tensors[name]
        return lambda: function(tensor, gloo)

    def all_reduce(name: str) -> Call:
        function, tensor = operations[name].one_shot_all_reduce, tensors[name]
        return lambda: function(tensor, "sum", group_name)

    times = median_times({name: rendezvous(name) for name in modules}, 2000, rounds)
    report("repeated rendezvous, host time", times, microseconds)
    # Few enough that the GPU's queue never fills.
    times = median_times({name: all_reduce(name) for name in modules}, 50, rounds)
    for name in modules:
        result = all_reduce(name)()
        assert isinstance(result, torch.Tensor)
        check_sum(result)
    report("one_shot_all_reduce, host time", times, microseconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    dist.init_process_group("symmem")
    groups = {"symmem": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    if torch.cuda.is_available():
        compare_host_times(groups["gloo"], arguments.rounds)
    else:
        compare_all_reduce(groups, arguments.rounds)
        compare_generation(groups, arguments.model, arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
