"""The example's Triton all-reduce beside symmem's own, by graph replay, for tokens of bfloat16.

The ranks are threads on one GPU, so this measures the protocols, and says nothing about NVLink.
"""

import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Or the ranks' streams may share a queue.
sys.path.append(str(Path(__file__).parents[1] / "examples/python"))

import symmem
import symmem.triton as st
import torch
from triton_all_reduce import BLOCK, AllReduce, push_and_sum

HIDDEN, TOKENS, CALLS, REPLAYS = 8192, (1, 4), 200, 15

Call = Callable[[torch.Tensor, torch.Tensor], object]


def microseconds(calls: list[Call], streams: list[torch.cuda.Stream], count: int) -> float:
    """The slowest rank's, as a median over replays, each of new inputs."""
    inputs = torch.empty(len(calls), count, dtype=torch.bfloat16, device="cuda")
    outputs, graphs = torch.empty_like(inputs), [torch.cuda.CUDAGraph() for _ in calls]
    for call, stream, graph, input, output in zip(
        calls, streams, graphs, inputs, outputs, strict=True
    ):
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(CALLS):
                call(input, output)
    times: list[float] = []
    for _ in range(REPLAYS):
        expected = reduce(torch.add, inputs.normal_().float().unbind()).bfloat16()
        torch.cuda.synchronize()
        spans = []
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                graph.replay()  # The ranks are in step after this one.
                start.record()
                graph.replay()
                end.record()
            spans.append((start, end))
        torch.cuda.synchronize()
        times.append(max(start.elapsed_time(end) for start, end in spans) * 1000 / CALLS)
        if not torch.equal(outputs, expected.expand_as(outputs)):
            raise SystemExit("a sum is wrong")
    return statistics.median(times)


def compare(ranks: int) -> None:
    world, capacity = symmem.ThreadWorld(ranks), max(TOKENS) * HIDDEN

    def join(rank: int) -> tuple[symmem.Group, symmem.Window]:
        group = symmem.Group.from_threads(world, rank, device="cuda:0", timeout=10)
        return group, group.rendezvous(group.allocate(AllReduce.room(capacity, ranks), "bfloat16"))

    with ThreadPoolExecutor(ranks) as threads:
        groups, windows = zip(*threads.map(join, range(ranks)), strict=True)
    streams = [torch.cuda.Stream() for _ in groups]
    examples = [AllReduce(st.view(window), capacity, ranks) for window in windows]
    # Loading a kernel waits for those that run, so a grid of no blocks loads it first.
    inbox, calls = examples[0].inbox, examples[0].calls
    push_and_sum[(0,)](inbox, calls, inbox, inbox, HIDDEN, ranks, BLOCK)
    for tokens in TOKENS:
        count = tokens * HIDDEN
        ours = microseconds([partial(symmem.all_reduce, group) for group in groups], streams, count)
        example = microseconds([*examples], streams, count)
        print(f"{ranks:5} {tokens:6} {ours:9.2f} {example:9.2f} {example / ours:6.2f}")
    for group in groups:
        group.check()


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    print("ranks tokens symmem/us Triton/us  ratio")
    for ranks in (2, 4, 8):
        compare(ranks)
