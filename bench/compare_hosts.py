"""Times an all-reduce across two hosts of two ranks, and counts the bytes that each host sends.

The hosts are network namespaces, so it needs root, and also Open MPI, torch and the symmem package.
With --loopback they are teams of this machine, and all of MPI's bytes go over TCP.
Usage: compare_hosts.py [--rate 1gbit] [--bytes N,N] [--layout 0,0,1,1] [--loopback]
"""

import argparse
import contextlib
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
# Smaller calls are timed in batches.
SMALL_BYTES, SMALL_CALLS = 64 << 10, 50
LOOPBACK_MPIRUN = (
    "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 "
    "--mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
)


def bytes_sent() -> int:
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == os.environ["GLOO_SOCKET_IFNAME"]:
            return int(counters.split()[8])
    raise RuntimeError("this host lacks its interface")


def flat_mpi(address: int, count: int) -> Callable[[], object]:
    """In place, with the Open MPI that symmem has started."""
    mpi = ctypes.CDLL("libmpi.so.40")
    names = "ompi_mpi_float", "ompi_mpi_op_sum", "ompi_mpi_comm_world"
    handles = [ctypes.byref(ctypes.c_char.in_dll(mpi, name)) for name in names]
    in_place = ctypes.c_void_p(1)
    return lambda: mpi.MPI_Allreduce(in_place, ctypes.c_void_p(address), count, *handles)


def run_rank(sizes: list[int], store: str) -> None:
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

    def compare(size: int) -> None:
        values = torch.empty(size // 4)
        batch = SMALL_CALLS if size < SMALL_BYTES else 1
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
                for _ in range(batch):
                    values.fill_(rank + turn)
                    call()
                seconds = (time.perf_counter() - start) / batch
                symmem.barrier(over_mpi)
                worst = torch.tensor(
                    [seconds, (bytes_sent() - before) / batch], dtype=torch.float64
                )
                symmem.all_reduce(over_mpi, worst, worst, "max")
                if not (values == sum(range(ranks)) + ranks * turn).all():
                    sys.exit(f"{name} gave a wrong sum")
                samples[name].append(worst.tolist())

        if rank == 0:
            print(f"{f'{size} bytes':18}{'median ms':>10}{'most sent by a host / payload':>32}")
            for name, (_warm_up, *timed) in samples.items():
                median = statistics.median(seconds for seconds, _ in timed)
                print(f"{name:18}{median * 1e3:10.3f}{max(sent for _, sent in timed) / size:32.3f}")

    for size in sizes:
        compare(size)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", help="limits what each host sends, in tc's units")
    parser.add_argument("--bytes", default=str(16 << 20))
    parser.add_argument("--layout", default="0,0,1,1", help="each rank's host")
    parser.add_argument("--loopback", action="store_true", help="needs no namespaces")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.store:
        return run_rank([int(size) for size in arguments.bytes.split(",")], arguments.store)
    if not arguments.loopback and (reason := why_unavailable()):
        sys.exit(reason)

    layout = [int(host) for host in arguments.layout.split(",")]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if arguments.loopback:
            launch = [*LOOPBACK_MPIRUN.split(), "-n", str(len(layout))]
            settings = {"GLOO_SOCKET_IFNAME": "lo", "SYMMEM_TEAMS": arguments.layout}
        else:
            network = stack.enter_context(network_of(max(layout) + 1))
            for host in network.hosts if arguments.rate else ():
                host.limit_rate(arguments.rate)
            launch, settings = network.mpirun(layout), {"GLOO_SOCKET_IFNAME": INTERFACE}
        rank = [sys.executable, __file__, f"--bytes={arguments.bytes}", f"--store={folder}/store"]
        sys.exit(subprocess.call([*launch, *rank], env=os.environ | settings))


if __name__ == "__main__":
    main()
