"""Times symmem beside torch's own, in turns within one run, and checks every result.

torchrun --standalone --nproc-per-node 2 bench/compare_torch.py [--model NAME]

On the CPU the peer is gloo. On a GPU it is torch's symmetric memory, and the time is the host's.
"""

import argparse
import math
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


def report_cost(title: str, times: dict[str, float]) -> None:
    (name, cost), (base, base_cost) = times.items()
    if dist.get_rank() == 0:
        print(
            f"{title:<34}{name} {microseconds(cost):>10}   {base} {microseconds(base_cost):>10}   "
            f"{cost / base_cost:.2f} times as long",
            flush=True,
        )


def compare_small_calls(rounds: int) -> None:
    """On ranks 0 and 1, a message goes there and back."""
    tensor, rank = torch.empty(2), dist.get_rank()

    def plain() -> None:
        dist.all_reduce(tensor.fill_(1))

    def started() -> None:
        work = dist.all_reduce(tensor.fill_(1), async_op=True)
        assert work is not None
        work.wait()

    def there_and_back() -> None:
        for move in ((dist.send, dist.recv), (dist.recv, dist.send), ())[min(rank, 2)]:
            move(tensor.fill_(dist.get_world_size() * (move is dist.send)), 1 - rank)

    for title, name, call in [
        ("all_reduce and wait, 8 B", "async", started),
        ("send and recv, 8 B", "round trip", there_and_back),
    ]:
        times = median_times({name: call, "plain all_reduce": plain}, 2000, rounds)
        call()
        check_sum(tensor)
        report_cost(title, times)


def compare_training(groups: dict[str, Any], rounds: int) -> None:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, ranks = dist.get_rank(), dist.get_world_size()
    losses: dict[str, float] = {}

    def new_model() -> tuple[torch.nn.Module, torch.optim.Optimizer, torch.Tensor]:
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 2)
        return model, torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 16, 128) + rank

    def ddp_step(name: str) -> Call:
        model, optimizer, batch = new_model()
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=groups[name])

        def step() -> None:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(batch), batch)
            torch.autograd.backward(loss)
            optimizer.step()
            losses[name] = loss.item()

        return step

    def pipeline_step(name: str) -> Call:
        model, optimizer, batch = new_model()
        stage = PipelineStage(model, rank, ranks, torch.device("cpu"), group=groups[name])
        schedule = Schedule1F1B(stage, 4, torch.nn.functional.mse_loss)

        def step() -> None:
            optimizer.zero_grad()
            own: list[torch.Tensor] = []
            schedule.step(*[batch] * (rank == 0), target=batch, losses=own)
            optimizer.step()
            losses[name] = sum(loss.item() for loss in own)

        return step

    for title, make in [("DDP step", ddp_step), ("1F1B pipeline step", pipeline_step)]:
        times = median_times({name: make(name) for name in groups}, 10, rounds)
        if not math.isclose(losses["symmem"], losses["gloo"], rel_tol=1e-4):
            raise SystemExit(f"the backends give different losses in the {title}")
        report(title, times, lambda seconds: f"{seconds * 1e3:.2f} ms")


def compare_with_nccl(device: torch.device, rounds: int) -> None:
    """On groups of one rank, since NCCL may refuse ranks that share a GPU."""
    groups = {name: dist.new_subgroups(1, backend=name)[0] for name in ("symmem", "nccl")}
    tensor = torch.ones(4096, device=device)

    def all_reduce(name: str, is_async: bool) -> Call:
        def call() -> None:
            if work := dist.all_reduce(tensor, group=groups[name], async_op=is_async):
                work.wait()

        return call

    for title, is_async in [("dist.all_reduce, host time", False), ("the same, async", True)]:
        times = median_times({name: all_reduce(name, is_async) for name in groups}, 200, rounds)
        check_sum(tensor * dist.get_world_size())
        report(title, times, microseconds)


def compare_fused_norm(group: Any, rounds: int) -> None:
    ops, ranks, group_name = torch.ops.symmem, group.size(), group.group_name
    row, total, out, weight = (torch.ones(64) for _ in range(4))
    calls: dict[str, Call] = {
        "norm": lambda: ops.all_reduce_rms_norm_out(row.fill_(1), weight, 0.0, group_name, out),
        "all_reduce_": lambda: ops.all_reduce_(total.fill_(1), "sum", group_name),
    }
    times = median_times(calls, 2000, rounds)
    check_sum(total)
    check_sum((out * ranks).round(decimals=3))
    report_cost("all_reduce_rms_norm_out, 256 B", times)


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
    compare_with_nccl(device, rounds)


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
        compare_small_calls(arguments.rounds)
        compare_training(groups, arguments.rounds)
        compare_fused_norm(groups["symmem"], arguments.rounds)
        compare_generation(groups, arguments.model, arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
