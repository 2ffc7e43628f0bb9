"""The contenders that this machine can field. Asking for one that it lacks raises an error."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import engines, mpi, nccl
from .children import Command, ComparisonError, ask
from .contender import Contender
from .machine import survey
from .results import MEMCPY, SYMMEM, Race

TOOLS = mpi.BENCH.parent / ".tools"


class Roster:
    def __init__(
        self,
        programs: Path,
        open_mpi_5: Path,
        nccl_settings: Sequence[Mapping[str, str]],
        scratch: Path,
    ) -> None:
        self._programs = programs
        self._open_mpi_5 = open_mpi_5
        self._nccl_settings = nccl_settings
        self.scratch = scratch
        self.python_package = programs.parent / "python"
        self._built: dict[str, list[Contender]] = {}
        if (fetched := TOOLS / "vendors/nvidia/nccl").is_dir():
            os.environ.setdefault("NCCL_HOME", str(fetched))
        info = json.loads(ask(str(self._program("symmem")), "info", "--json"))
        self._backends = {backend["name"]: backend for backend in info["backends"]}
        self.machine = survey(info)
        # Of the libraries that have been asked for.
        self.versions: dict[str, str] = {SYMMEM: info["version"]}

    def symmem(self, setting: str = "", *flags: str, operation: str = "") -> Contender:
        def command(race: Race, sizes: Sequence[int]) -> Command:
            backend = "cuda" if race.device == "gpu" else "host"
            bench = ["bench", operation or race.operation, "--backend", backend, "--json", *flags]
            return self._command("symmem", bench, race, sizes)

        return Contender(SYMMEM, setting, command)

    def memcpy(self) -> Contender:
        self._program("bench_memcpy")
        return Contender(
            MEMCPY, "", lambda race, sizes: self._command("bench_memcpy", [], race, sizes)
        )

    def mpi(self, name: str) -> list[Contender]:
        if name not in self._built:
            is_fifth = name == mpi.OPEN_MPI_5
            found = mpi.find_open_mpi_5(self._open_mpi_5) if is_fifth else mpi.find_system_mpi(name)
            self._built[name] = mpi.contenders(found, self.scratch, self.machine)
            self.versions[name] = found.version()
        return self._built[name]

    def require_cuda(self) -> None:
        self._require_backend("cuda", "CUDA")

    def beside_engines(self, race: Race) -> Contender:
        if race.ranks not in engines.RANKS:
            raise ComparisonError("the engines' kernels are compiled for 2, 4 and 8 ranks")
        capability = min(float(gpu["compute_capability"]) for gpu in self.machine.gpus)
        if capability < engines.LEAST_COMPUTE_CAPABILITY:
            raise ComparisonError("the engines' kernels need compute capability 9.0 or newer")
        program = self._program("bench_gpu_peers")
        versions = engines.versions(TOOLS.parent / "scripts/gpu-peer-requirements.txt")
        self.versions |= {name: versions[name] for name in engines.RIVALS[race.operation]}
        return engines.contender(program, race.operation)

    def nccl_on_default_blocks(self, ranks: int) -> list[Contender]:
        version = self._require_backend("nccl", nccl.NCCL)
        is_old = tuple(map(int, version.split("."))) < nccl.OLDEST_ON_A_SHARED_GPU
        if is_old and self.machine.shares_a_gpu(ranks):
            raise ComparisonError(
                f"the ranks of NCCL {version} cannot share a GPU; put 2.32 first on LD_LIBRARY_PATH"
            )
        return nccl.on_default_blocks(self._program("bench_nccl"))

    def nccl_at_its_best(self, ranks: int) -> list[Contender]:
        found = self.nccl_on_default_blocks(ranks)
        program = self._program("bench_nccl")
        found.append(nccl.on_most_blocks(program, ranks, self.machine))
        for variables in self._nccl_settings:
            setting = ", ".join(f"{name}={value}" for name, value in variables.items())
            found.append(nccl.contender(program, setting, variables))
        return found

    def _require_backend(self, backend: str, library: str) -> str:
        found = self._backends[backend]
        if not found["available"]:
            raise ComparisonError(found["reason"])
        self.versions[library] = found["version"]
        return self.versions[library]

    def _program(self, name: str) -> Path:
        if not (program := self._programs / name).is_file():
            raise ComparisonError(f"{program} is missing; run 'make bench', or pass --programs")
        return program

    def _command(self, name: str, flags: list[str], race: Race, sizes: Sequence[int]) -> Command:
        work = ["-n", str(race.ranks), "--sizes", ",".join(map(str, sizes))]
        confined = mpi.confinement(race, self.machine)
        return Command([*confined, str(self._program(name)), *flags, *work])
