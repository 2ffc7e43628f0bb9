#!/usr/bin/env python3
"""Give symmem, Open MPI, MPICH and gloo the same faults, and show what each rank then sees.

Three ranks sum 1000 float32 ones. Rank 1 is killed, never comes, passes 500 elements, or passes
int32. MPI is told to return its errors; symmem and gloo get a timeout, which MPI does not offer.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from compare.children import ComparisonError, ask
from compare.mpi import BENCH, LOOPBACK, MPICH, OPEN_MPI, Mpi, find_system_mpi

RANKS = 3
FAULTS = ("none", "dead", "absent", "count", "type")
STARTUP_SECONDS = 120


@dataclass(frozen=True)
class Library:
    name: str
    # The command for a fault.
    command: Callable[[str], list[str]]
    # If not, the command is one rank, and is started once for each.
    has_launcher: bool


def symmem(program: Path) -> Library:
    if not program.is_file():
        raise ComparisonError(f"{program} is missing; run 'make test', or pass --program")
    return Library("symmem", lambda fault: [str(program), fault], has_launcher=False)


def build_mpi(mpi: Mpi, folder: Path) -> Library:
    program = mpi.build("mpi_faults.cpp", folder)
    launcher = mpi.launch_line(RANKS, len(os.sched_getaffinity(0)))
    return Library(mpi.name, lambda fault: [*launcher, program, fault], has_launcher=True)


def gloo(python: str, folder: Path) -> Library:
    ask(python, "-c", "import torch.distributed")
    script = str(BENCH / "gloo_faults.py")
    return Library(
        "gloo", lambda fault: [python, script, str(folder / fault), fault], has_launcher=False
    )


def start(library: Library, fault: str, timeout: float, log: Path) -> list[subprocess.Popen[bytes]]:
    shared = os.environ | LOOPBACK | {"GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"SYMMEM_JOB": str(log), "SYMMEM_WORLD_SIZE": str(RANKS)}
    shared |= {"SYMMEM_TIMEOUT": str(timeout)}
    with log.open("ab") as output:
        return [
            subprocess.Popen(
                library.command(fault),
                env=shared | {"SYMMEM_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            for rank in range(1 if library.has_launcher else RANKS)
        ]


def stop(processes: list[subprocess.Popen[bytes]]) -> None:
    # Not SIGKILL at first: a launcher must get to end its ranks.
    for process in processes:
        process.terminate()
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def watch(
    processes: list[subprocess.Popen[bytes]], ranks: list[int], patience: float, log: Path
) -> dict[int, str]:
    """What becomes of each of those ranks, and how long after the fault."""
    outcomes: dict[int, str] = {}
    began = time.monotonic()
    has_started = False
    while len(outcomes) < len(ranks):
        time.sleep(0.01)
        statuses = [process.poll() for process in processes]
        text = log.read_text(errors="replace")
        if not has_started and "started 1" in text:
            has_started, began = True, time.monotonic()
        waited = time.monotonic() - began
        if not has_started:
            if waited > STARTUP_SECONDS or any(status is not None for status in statuses):
                raise ComparisonError(f"the ranks did not start:\n{text}")
            continue
        for rank in set(ranks) - set(outcomes):
            status = statuses[rank % len(statuses)]
            if found := re.search(rf"outcome {rank} (\w+) ?(.*)\n", text):
                outcomes[rank] = f"{found[1]} after {waited:.1f} s  {found[2]}".strip()
            elif status is not None and len(processes) == 1:
                outcomes[rank] = f"ended by the launcher after {waited:.1f} s"
            elif status is not None:
                how = signal.Signals(-status).name if status < 0 else f"status {status}"
                outcomes[rank] = f"crashed after {waited:.1f} s  {how}"
            elif waited > patience:
                outcomes[rank] = f"still waiting after {patience:g} s"
    return outcomes


def compare(library: Library, arguments: argparse.Namespace, folder: Path) -> None:
    for fault in FAULTS:
        log = folder / f"{library.name}-{fault}.log"
        ranks = [rank for rank in range(RANKS) if rank != 1 or fault not in ("dead", "absent")]
        processes = start(library, fault, arguments.timeout, log)
        try:
            outcomes = watch(processes, ranks, 3 * arguments.timeout, log)
        finally:
            stop(processes)
        for rank, outcome in sorted(outcomes.items()):
            print(f"{library.name:9}{fault:7}rank {rank}: {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--full", action="store_true", help="run the other libraries too")
    parser.add_argument(
        "--timeout", type=float, default=3, help="in seconds; a rank gets thrice that to answer"
    )
    parser.add_argument("--python", default=sys.executable, help="one that has PyTorch, for gloo")
    parser.add_argument(
        "--program", type=Path, default=BENCH.parent / "build/bin/bench_faults", help="for symmem"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        libraries = [symmem(arguments.program.resolve())]
        if arguments.full:
            libraries += [build_mpi(find_system_mpi(name), folder) for name in (OPEN_MPI, MPICH)]
            libraries.append(gloo(arguments.python, folder))
        for library in libraries:
            compare(library, arguments, folder)


if __name__ == "__main__":
    try:
        main()
    except ComparisonError as error:
        sys.exit(f"compare_faults: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
