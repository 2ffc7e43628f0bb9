"""The serving engines' CPU collectives, which bench/cpu_peers times beside ours.

Importing torch takes seconds, so one launch makes a whole round of turns.
"""

import platform
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .children import Command, ComparisonError, ask, run
from .engines import VLLM
from .machine import Machine, physical_cores
from .mpi import BENCH
from .results import SYMMEM, Comparison, Race, Results, Series, name_of
from .sizes import KIB, MIB, format_size

SUITE = "cpu-engines"
DEEPSPEED, ALONE = "DeepSpeed", "all-reduce alone"
NORM, SYMMETRIC = "all_reduce_rms_norm", "symmetric"
SIZES = [16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 32 * MIB]
TOKEN_BYTES, MOST_TOKENS = 16 * KIB, 256
# As each one's own build has them. vLLM's makes a library for each instruction set.
FLAGS = {VLLM: ["-O3", "-march=native"], DEEPSPEED: ["-O2"]}


@dataclass(frozen=True)
class Launch:
    title: str
    command: Command
    races: Mapping[str, Race]

    def run(self, results: Results, seconds: float) -> None:
        """Adds a round to each series."""
        output = run(self.command, seconds)
        for record, _ in output.records():
            series = self._series(
                results, record["operation"], record["library"], record["setting"]
            )
            size = record["bytes"]
            if record["wrong"] != 0:
                series.is_wrong, series.times = True, {}
                series.failure = f"{record['wrong']} wrong elements at {format_size(size)}"
            if not series.is_wrong:
                series.times.setdefault(size, []).append(statistics.median(record["times_us"]))
        if output.fault:
            self._series(results, next(iter(self.races)), SYMMEM, "").failure = output.complaint()

    def _series(self, results: Results, operation: str, library: str, setting: str) -> Series:
        for series in results.series_of(self.races[operation]):
            if series.name == name_of(library, setting):
                return series
        results.series.append(Series(self.races[operation], library, setting, str(self.command)))
        return results.series[-1]


def _build(name: str, python: Path, sources: Path, folder: Path, results: Results) -> Path:
    found = sorted(sources.glob(f"{name.lower()}-*"))
    if not found:
        raise ComparisonError(f"{name} is not in {sources}; run 'scripts/setup.sh python bench'")
    if platform.machine() == "x86_64" and results.machine.simd != "avx512":
        raise ComparisonError("on x86-64 their bfloat16 code needs AVX-512")
    find = "import importlib.util as it; print(it.find_spec('torch').origin)"
    torch, source = Path(ask(str(python), "-c", find).strip()).parent, found[-1]
    headers = [BENCH / "cpu_peers", source, source / "csrc"]
    headers += [torch / "include", torch / "include/torch/csrc/api/include"]
    library = folder / f"{name.lower()}.so"
    ask(
        *["c++", "-std=c++20", "-shared", "-fPIC", "-fopenmp", "-DNDEBUG", "-w", *FLAGS[name]],
        *[f"-I{each}" for each in headers],
        *[str(BENCH / f"cpu_peers/{name.lower()}.cpp"), "-o", str(library)],
        *[f"-L{torch}/lib", "-ltorch_cpu", "-lc10"],
    )
    results.versions[name] = source.name.partition("-")[2]
    return library


def _layouts(machine: Machine) -> Iterator[tuple[int, int, list[str]]]:
    """Ranks, threads for each, and operations."""
    cores = len(physical_cores(machine.cpus))
    for ranks in (2, 4):
        if cores >= ranks:
            yield ranks, cores // ranks, ["all_reduce", "all_gather", "gather", NORM]
    if cores >= 4:
        yield 2, 1, [NORM]


def _comparisons(race: Race, sizes: list[int], peers: Sequence[str]) -> Iterator[Comparison]:
    able = [VLLM, DEEPSPEED] if race.operation == "all_reduce" else [VLLM]
    rivals = [name for name in able if name in peers]
    for setting in ["", SYMMETRIC] if race.operation.startswith("all_reduce") else [""]:
        if race.operation == NORM:
            rivals = [name_of(ALONE, setting)]
        if rivals:
            beside = f"the faster of {' and '.join(rivals)}" if rivals[1:] else rivals[0]
            yield Comparison(SUITE, race, name_of(SYMMEM, setting), beside, rivals, sizes)


def plan_launches(
    tools: Path, package: Path, scratch: Path, sizes: Sequence[int], results: Results
) -> list[Launch]:
    """Builds the peers, and adds the comparisons to `results`. `package` holds our Python's."""
    python = tools / "venv/bin/python"
    if not python.is_file() or not any(package.glob("symmem/_torch_ops*.so")):
        raise ComparisonError("torch or symmem's Python package is missing; run 'make bench'")
    if not (layouts := list(_layouts(results.machine))):
        raise ComparisonError("too few cores: it needs 2")
    if not (sizes := [size for size in sizes or SIZES if size % TOKEN_BYTES == 0]):
        raise ComparisonError(f"none of the sizes is a multiple of {format_size(TOKEN_BYTES)}")
    peers = {}
    for name in FLAGS:
        try:
            peers[name] = _build(name, python, tools / "cpu-peers", scratch, results)
        except ComparisonError as error:
            results.skipped[name] = str(error)

    launches = []
    for ranks, threads, operations in layouts:
        cpus = physical_cores(results.machine.cpus)[: ranks * threads]
        words = [str(python), "-m", "bench.cpu_peers", "--ranks", str(ranks), "--batches", "5"]
        words += [f"--cpus={','.join(map(str, cpus))}", *(f"--peer={it}" for it in peers.values())]
        races = {}
        for operation in operations:
            own = [size for size in sizes if operation != NORM or size <= MOST_TOKENS * TOKEN_BYTES]
            if own:
                races[operation] = Race("cpu", operation, ranks, 0, "bfloat16 tensors", threads)
                results.comparisons += _comparisons(races[operation], own, list(peers))
                words.append(f"{operation}={','.join(map(str, own))}")
        if races:
            environment = {"PYTHONPATH": f"{package}:{BENCH.parent}", "CUDA_VISIBLE_DEVICES": ""}
            title = f"{SUITE}, {ranks} ranks x {threads} threads"
            launches.append(Launch(title, Command(words, environment), races))
    return launches
