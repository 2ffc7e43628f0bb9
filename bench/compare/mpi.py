"""The MPI peers: finding them, building their program, and their settings."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .children import Command, ComparisonError, ask, run
from .contender import Contender
from .machine import Machine
from .results import Race

OPEN_MPI, MPICH, OPEN_MPI_5 = "Open MPI", "MPICH", "Open MPI 5"
BENCH = Path(__file__).resolve().parents[1]
# Keeps the launchers' own traffic off the network. The data goes through shared memory anyway.
LOOPBACK = {
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "HYDRA_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
}
# Naming the one pml makes Open MPI fail if it cannot be used. Without InfiniBand, UCX must be told
# that any transport will do.
UCX = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
UCC = {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}


@dataclass(frozen=True)
class Mpi:
    name: str
    launcher: str
    compiler: str
    environment: Mapping[str, str] = field(default_factory=dict)

    def version(self) -> str:
        said = ask(self.launcher, "--version", environment=self.environment)
        found = re.search(r"\d+\.\d+[\w.]*", said)
        return found[0] if found else "unknown"

    def build(self, source: str, folder: Path) -> str:
        program = str(folder / f"{Path(source).stem}-{self.name.replace(' ', '')}")
        # -O3 is what symmem's copy of the timing loop gets. The macros leave out the C++ bindings.
        flags = ["-std=c++20", "-O3", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]
        flags += [f"-I{BENCH.parent}"]
        ask(self.compiler, *flags, str(BENCH / source), "-o", program, environment=self.environment)
        return program

    def launch_line(self, ranks: int, cpus: int) -> list[str]:
        if self.name == MPICH:
            return [self.launcher, "-n", str(ranks)]
        # Open MPI should yield if and only if CPUs are short, and cannot see an affinity mask.
        idling = ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1" if ranks > cpus else "0"]
        # The program pins its ranks itself, as symmem does.
        return [
            self.launcher,
            "--allow-run-as-root",
            "--bind-to",
            "none",
            *idling,
            "-n",
            str(ranks),
        ]


def find_system_mpi(name: str) -> Mpi:
    """Debian installs the two side by side, with a suffix; other systems have one."""
    suffix, mark, packages = {
        OPEN_MPI: (".openmpi", "open-mpi", "openmpi-bin and libopenmpi-dev"),
        MPICH: (".mpich", "HYDRA", "mpich and libmpich-dev"),
    }[name]
    for launcher, compiler in ((f"mpirun{suffix}", f"mpicxx{suffix}"), ("mpirun", "mpicxx")):
        if shutil.which(compiler) and mark in run(Command([launcher, "--version"]), 30).stdout:
            return Mpi(name, launcher, compiler, LOOPBACK)
    raise ComparisonError(f"{name} is missing; install {packages}")


def find_open_mpi_5(prefix: Path) -> Mpi:
    if not (prefix / "bin/mpirun").is_file():
        raise ComparisonError(
            f"{OPEN_MPI_5} is not in {prefix}; run 'scripts/setup.sh bench', or pass --openmpi5"
        )
    # Its wrapper would call conda's compiler, and probing for networks costs a second a launch.
    environment = {"OMPI_CXX": "c++", "OMPI_MCA_btl": "self,sm", "UCX_NET_DEVICES": "lo"}
    return Mpi(OPEN_MPI_5, str(prefix / "bin/mpirun"), str(prefix / "bin/mpicxx"), environment)


def confinement(race: Race, machine: Machine) -> list[str]:
    cpus = ",".join(map(str, machine.cpus[: race.cores]))
    return ["taskset", "--cpu-list", cpus] if race.cores else []


def _contender(
    mpi: Mpi, program: str, machine: Machine, name: str, variables: dict[str, str], is_huge: bool
) -> Contender:
    def command(race: Race, sizes: Sequence[int]) -> Command:
        launch = mpi.launch_line(race.ranks, race.cores or len(machine.cpus))
        rank = [*confinement(race, machine), program, *["--huge-pages"] * is_huge, race.operation]
        return Command([*launch, *rank, *map(str, sizes)], {**mpi.environment, **variables})

    def describe(record: dict[str, Any], _log: str) -> str:
        return "got no huge pages" if is_huge and record["huge_kib"] == 0 else ""

    def verify_ucc(race: Race, seconds: float) -> None:
        # At a size that makes few calls, since each is logged.
        trial = command(race, [2**20])
        verbose = {**trial.environment, "OMPI_MCA_coll_ucc_verbose": "3"}
        output = run(Command(trial.words, verbose), seconds)
        if "running ucc allreduce" not in output.stderr or "running fallback" in output.stderr:
            raise ComparisonError(f"UCC did not take the calls. {output.complaint()}")

    setting = ", ".join(filter(None, [name, "huge pages" * is_huge]))
    return Contender(mpi.name, setting, command, describe, verify_ucc if variables is UCC else None)


def contenders(mpi: Mpi, folder: Path, machine: Machine) -> list[Contender]:
    """Open MPI 5 at every setting that may be its best; the others as they come."""
    program = mpi.build("mpi_collectives.cpp", folder)
    if mpi.name != OPEN_MPI_5:
        return [_contender(mpi, program, machine, "", {}, is_huge=False)]
    settings: dict[str, dict[str, str]] = {"": {}, "UCX": UCX, "UCC": UCC}
    return [
        _contender(mpi, program, machine, name, variables, is_huge)
        for is_huge in (False, True)
        for name, variables in settings.items()
    ]
