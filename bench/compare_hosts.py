"""Times an all-reduce across two hosts of two ranks, and counts the bytes that each host sends.

The hosts are network namespaces, so it needs root, and also Open MPI, torch and the symmem package.
Usage: compare_hosts.py [--rate 1gbit] [--bytes N] [--layout 0,0,1,1]
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from namespaces import INTERFACE, network_of, why_unavailable

ROUNDS = 9


def bytes_sent() -> int:
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == INTERFACE:
            return int(counters.split()[8])
    raise RuntimeError(f"this host has no {INTERFACE}")


def flat_mpi(address: int, count: int) -> Callable[[], object]:
    """In place, with the Open MPI that symmem has started."""
    mpi = ctypes.CDLL("libmpi.so.40")
    names = "ompi_mpi_float", "ompi_mpi_op_sum", "ompi_mpi_comm_world"
    handles = [ctypes.byref(ctypes.c_char.in_dll(mpi, name)) for name in names]
    in_place = ctypes.c_void_p(1)
    return lambda: mpi.MPI_Allreduce(in_place, ctypes.c_void_p(address), count, *handles)


def run_rank(size: int, store: str) -> None:
    import symmem
    import symmem.torch
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    over_mpi = symmem.Group.from_environment()
    rank, ranks = over_mpi.rank, over_mpi.size
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    assert dist.group.WORLD is not None
    over_gloo = symmem.torch.get_group(dist.group.WORLD, "cpu")
    values = torch.empty(size // 4)
    calls: dict[str, Callable[[], object]] = {
        "symmem over MPI": lambda: symmem.all_reduce(over_mpi, values, values),
        "flat MPI": flat_mpi(values.data_ptr(), values.numel()),
        "symmem over gloo": lambda: symmem.all_reduce(over_gloo, values, values),
        "flat gloo": lambda: dist.all_reduce(values),
    }

    samples: dict[str, list[list[float]]] = {name: [] for name in calls}
    for turn in range(ROUNDS + 1):
        for name, call in calls.items():
            symmem.barrier(over_mpi)
            before = bytes_sent()
            symmem.barrier(over_mpi)
            start = time.perf_counter()
            values.fill_(rank + turn)
            call()
            seconds = time.perf_counter() - start
            symmem.barrier(over_mpi)
            worst = torch.tensor([seconds, bytes_sent() - before], dtype=torch.float64)
            symmem.all_reduce(over_mpi, worst, worst, "max")
            if not (values == sum(range(ranks)) + ranks * turn).all():
                sys.exit(f"{name} gave a wrong sum")
            samples[name].append(worst.tolist())

    if rank == 0:
        print(f"{'':18}{'median ms':>10}{'most sent by a host / payload':>32}")
        for name, (_warm_up, *timed) in samples.items():
            median = statistics.median(seconds for seconds, _ in timed)
            print(f"{name:18}{median * 1e3:10.2f}{max(sent for _, sent in timed) / size:32.3f}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", help="limits what each host sends, in tc's units")
    parser.add_argument("--bytes", type=int, default=16 << 20)
    parser.add_argument("--layout", default="0,0,1,1", help="each rank's host")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.store:
        return run_rank(arguments.bytes, arguments.store)
    if reason := why_unavailable():
        sys.exit(reason)

    layout = [int(host) for host in arguments.layout.split(",")]
    with network_of(max(layout) + 1) as network, tempfile.TemporaryDirectory() as folder:
        for host in network.hosts if arguments.rate else ():
            host.limit_rate(arguments.rate)
        rank = [sys.executable, __file__, f"--bytes={arguments.bytes}", f"--store={folder}/store"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE}
        sys.exit(subprocess.call([*network.mpirun(layout), *rank], env=environment))


if __name__ == "__main__":
    main()
