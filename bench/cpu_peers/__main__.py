"""Times the libraries in turns on ranks of several threads. Prints a line of JSON for each time."""

import argparse
import itertools
import json
import multiprocessing.connection
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from .entrants import Entrant, Entrants


def numbers(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python3 -m bench.cpu_peers", description=__doc__)
    add = parser.add_argument
    add("work", nargs="+", help="OPERATION=BYTES,BYTES")
    add("--cpus", type=numbers, required=True, help="one for each thread, rank by rank")
    add("--ranks", type=int, required=True)
    add("--peer", action="append", default=[], help="an operator library to load; may be repeated")
    add("--batches", type=int, default=15, help="of each library at each size")
    add("--batch-seconds", type=float, default=0.01)
    return parser.parse_args()


def thread_ids() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def bind_threads(cpus: list[int]) -> None:
    """A CPU for each of torch's threads, as the engines bind them."""
    torch.set_num_threads(len(cpus))
    others = thread_ids()
    torch.ones(2**16 * len(cpus))  # Starts them.
    pool = sorted(thread_ids() - others)
    for thread, cpu in zip([threading.get_native_id(), *pool], cpus, strict=True):
        os.sched_setaffinity(thread, [cpu])


def combined(value: float, op: dist.ReduceOp.RedOpType) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return tensor.item()


def time_batch(entrant: Entrant, calls: int) -> float:
    """The slowest rank's seconds to rewrite the input and make one call."""
    rewrite, call = entrant.input.fill_, entrant.call
    # Brings the ranks into step, and this entrant's buffers back into the caches.
    rewrite(1)
    call()
    start = time.perf_counter()
    for number in range(calls):
        rewrite(number & 15)
        call()
    return combined((time.perf_counter() - start) / calls, dist.ReduceOp.MAX)


def race(entrants: list[Entrant], batches: int, seconds: float) -> list[list[float]]:
    calls = [max(1, int(seconds / time_batch(each, 2))) for each in entrants]
    times: list[list[float]] = [[] for _ in entrants]
    for batch, turn in itertools.product(range(batches), range(len(entrants))):
        index = (batch + turn) % len(entrants)
        times[index].append(time_batch(entrants[index], calls[index]))
    return times


def run_rank(rank: int, store: Path, arguments: argparse.Namespace) -> None:
    ranks, threads = arguments.ranks, len(arguments.cpus) // arguments.ranks
    bind_threads(arguments.cpus[rank * threads :][:threads])
    dist.init_process_group("symmem", store.as_uri(), rank=rank, world_size=ranks)
    roster = Entrants()
    for operation, _, sizes in (item.partition("=") for item in arguments.work):
        for size in numbers(sizes):
            entrants = list(getattr(roster, operation)(size // torch.bfloat16.itemsize))
            times = race(entrants, arguments.batches, arguments.batch_seconds)
            for entrant, seconds in zip(entrants, times, strict=True):
                record = {
                    "operation": operation,
                    "ranks": ranks,
                    "threads": threads,
                    "bytes": size,
                    "library": entrant.library,
                    "setting": entrant.setting,
                    "times_us": [each * 1e6 for each in seconds],
                    "wrong": int(combined(entrant.check(), dist.ReduceOp.SUM)),
                }
                if rank == 0:
                    print(json.dumps(record), flush=True)
    dist.destroy_process_group()


def launch(arguments: argparse.Namespace) -> None:
    """Forks, so that torch is imported once. The peers would wait for ever for a rank that died."""
    for library in arguments.peer:
        torch.ops.load_library(library)
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        ranks = [
            fork(target=run_rank, args=(rank, Path(folder, "store"), arguments))
            for rank in range(arguments.ranks)
        ]
        for rank in ranks:
            rank.start()
        try:
            while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
                if any(rank.exitcode for rank in ranks):
                    break
                multiprocessing.connection.wait(running)
            if failures := [rank.exitcode for rank in ranks if rank.exitcode]:
                sys.exit(f"a rank ended with status {failures[0]}")
        finally:
            for rank in ranks:
                rank.kill()


if __name__ == "__main__":
    launch(parse_arguments())
