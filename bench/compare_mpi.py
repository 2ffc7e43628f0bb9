#!/usr/bin/env python3
"""Compare symmem's collectives on the CPU with Open MPI's and MPICH's (float32).

All three run the timing loop of host_timing.hpp on the same CPUs, and check their results. They
take turns at each size, because a shared machine's speed drifts within seconds.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent
SYMMEM = "symmem"
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
# Keeps the launchers' own traffic off the network. The data goes through shared memory anyway.
LOOPBACK = {
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "HYDRA_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
}

# The command that times one library's operation at some sizes, and prints a line of JSON for each.
Command = Callable[[str, str], list[str]]
# By library, the microseconds of each round.
Times = dict[str, list[float]]


class ComparisonError(Exception):
    """A fault that the user can mend."""


@dataclass(frozen=True)
class Mpi:
    name: str
    # Debian installs the two side by side, as mpirun.SUFFIX.
    suffix: str
    packages: str
    launcher_flags: Sequence[str] = ()

    def tool(self, name: str) -> str:
        program = f"{name}.{self.suffix}"
        if shutil.which(program) is None:
            raise ComparisonError(f"{program} is missing; install {self.packages}")
        return program


def rivals(ranks: int) -> list[Mpi]:
    # Open MPI yields instead of spinning if it believes that CPUs are short, so tell it the truth.
    slots = "--use-hwthread-cpus" if ranks <= len(os.sched_getaffinity(0)) else "--oversubscribe"
    # The program pins its ranks itself, as symmem does.
    open_mpi_flags = ["--allow-run-as-root", "--bind-to", "none", slots]
    return [
        Mpi("Open MPI", "openmpi", "openmpi-bin and libopenmpi-dev", open_mpi_flags),
        Mpi("MPICH", "mpich", "mpich and libmpich-dev"),
    ]


def run(command: list[str]) -> str:
    result = subprocess.run(
        command, env=LOOPBACK | os.environ, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode != 0:
        raise ComparisonError(
            f"'{shlex.join(command)}' ended with status {result.returncode}:\n{result.stderr}"
        )
    return result.stdout


def symmem_command(program: Path, ranks: int) -> Command:
    if not program.is_file():
        raise ComparisonError(f"{program} is missing; run 'make build', or pass --symmem")
    bench = [str(program.resolve()), "bench", "--backend", "host", "--json"]
    return lambda operation, sizes: [*bench, operation, "-n", str(ranks), "--sizes", sizes]


def build_mpi_command(mpi: Mpi, ranks: int, folder: Path) -> Command:
    launcher = [mpi.tool("mpirun"), *mpi.launcher_flags, "-n", str(ranks)]
    program = str(folder / mpi.suffix)
    # -O3 is what symmem's copy of the timing loop gets. The macros leave out MPI's C++ bindings.
    flags = ["-std=c++20", "-O3", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]
    run([mpi.tool("mpicxx"), *flags, str(BENCH / "mpi_collectives.cpp"), "-o", program])
    return lambda operation, size: [*launcher, program, operation, size]


def records(command: list[str]) -> list[dict[str, float]]:
    # An MPI may print warnings among the results.
    return [json.loads(line) for line in run(command).splitlines() if line.startswith("{")]


def time_once(name: str, command: list[str], size: int, ranks: int) -> float:
    found = records(command)
    if [(record["ranks"], record["bytes"]) for record in found] != [(ranks, size)]:
        raise ComparisonError(f"{name} did not run {size} bytes on {ranks} ranks, but: {found}")
    if found[0]["wrong"] != 0:
        raise ComparisonError(f"{name} left {found[0]['wrong']} wrong elements at {size} bytes")
    return found[0]["time_us"]


def measure(
    commands: dict[str, Command], operation: str, typed_sizes: str, ranks: int, rounds: int
) -> dict[int, Times]:
    # A first sweep lets the command read and round the sizes, as it does everywhere else.
    sizes = [int(record["bytes"]) for record in records(commands[SYMMEM](operation, typed_sizes))]
    names = list(commands)
    times: dict[int, Times] = {size: defaultdict(list) for size in sizes}
    for number in range(rounds):
        print(f"{operation}: round {number + 1} of {rounds}", file=sys.stderr)
        first = number % len(names)
        for size in times:
            for name in names[first:] + names[:first]:
                command = commands[name](operation, str(size))
                times[size][name].append(time_once(name, command, size, ranks))
    return times


def speedup(times: dict[str, float]) -> float:
    """How many times as fast symmem is as the faster MPI."""
    return min(time for name, time in times.items() if name != SYMMEM) / times[SYMMEM]


def format_size(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:g} {unit}"
    return f"{size} B"


def print_row(*cells: str) -> None:
    print("".join(f"{cell:>14}" for cell in cells))


def report(
    operation: str, times: dict[int, Times], names: list[str], ranks: int, rounds: int
) -> None:
    print(f"{operation}, {ranks} ranks, float32, input rewritten; median of {rounds} rounds\n")
    print_row("size", *(f"{name} us" for name in names), "speed-up")
    speedups = []
    for size, samples in times.items():
        medians = {name: statistics.median(samples[name]) for name in names}
        speedups.append(speedup(medians))
        cells = (f"{medians[name]:.3f}" for name in names)
        print_row(format_size(size), *cells, f"{speedups[-1]:.2f}")

    by_round = [
        statistics.geometric_mean(
            speedup({name: samples[name][number] for name in names}) for samples in times.values()
        )
        for number in range(rounds)
    ]
    print(
        f"\nGeometric mean of {operation}'s speed-up over the faster MPI: "
        f"{statistics.geometric_mean(speedups):.2f} "
        f"(single rounds: {min(by_round):.2f} to {max(by_round):.2f})\n",
        flush=True,
    )


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def operations(text: str) -> list[str]:
    names = [name.strip().lower().replace("-", "_") for name in text.split(",")]
    for name in names:
        if name not in OPERATIONS:
            raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(OPERATIONS)}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("-n", "--ranks", type=positive, default=2, help="how many ranks")
    parser.add_argument(
        "--operations", type=operations, default=",".join(OPERATIONS), help="separated by commas"
    )
    parser.add_argument("--rounds", type=positive, default=9, help="how often each size is timed")
    parser.add_argument("--sizes", default="8,1K,16K,256K,4M,64M", help="as for 'symmem bench'")
    parser.add_argument(
        "--symmem", type=Path, default=BENCH.parent / "build/bin/symmem", help="the command"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    ranks, rounds = arguments.ranks, arguments.rounds
    commands = {SYMMEM: symmem_command(arguments.symmem, ranks)}
    # Bad sizes and wrong results show before the compilers run.
    run(commands[SYMMEM](arguments.operations[0], arguments.sizes))
    with tempfile.TemporaryDirectory() as folder:
        for mpi in rivals(ranks):
            commands[mpi.name] = build_mpi_command(mpi, ranks, Path(folder))
        for operation in arguments.operations:
            times = measure(commands, operation, arguments.sizes, ranks, rounds)
            report(operation, times, list(commands), ranks, rounds)


if __name__ == "__main__":
    try:
        main()
    except ComparisonError as error:
        sys.exit(f"compare_mpi: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
