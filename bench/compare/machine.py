"""The hardware, and the settings that bear on a measurement."""

import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .children import Command, run

SETTINGS = ("SYMMEM_", "NCCL_", "CUDA_", "OMPI_", "UCX_", "UCC_", "MPIR_", "GLIBC_TUNABLES")


@dataclass(frozen=True)
class Machine:
    cpu: str
    # Those that this process may use: one of each core, then the cores' further hardware threads.
    cpus: list[int]
    simd: str = ""
    kernel: str = ""
    # As `symmem info --json` lists them.
    gpus: list[dict[str, Any]] = field(default_factory=list)
    # What one GPU can send over all of its links, in GB/s.
    nvlink_gbps: float | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def shares_a_gpu(self, ranks: int) -> bool:
        return ranks > len(self.gpus)


def _read(path: str) -> str:
    return Path(path).read_text() if Path(path).is_file() else ""


def _by_core(cpus: Iterable[int]) -> list[list[int]]:
    cores: dict[str, list[int]] = {}
    for cpu in sorted(cpus):
        siblings = _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return list(cores.values())


def physical_cores(cpus: Iterable[int]) -> list[int]:
    """One CPU of each core."""
    return [core[0] for core in _by_core(cpus)]


def _allowed_cpus() -> list[int]:
    cores = _by_core(os.sched_getaffinity(0))
    return [cpu for _, cpu in sorted(pair for core in cores for pair in enumerate(core))]


def nvlink_gbps(status: str) -> float | None:
    """From `nvidia-smi nvlink --status` for one GPU, which gives each link's rate one way."""
    return sum(map(float, re.findall(r"Link \d+: ([\d.]+) GB/s", status))) or None


def survey(info: dict[str, Any]) -> Machine:
    """`info` is the output of `symmem info --json`."""
    model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    links = Command(["nvidia-smi", "nvlink", "--status", "--id=0"])
    return Machine(
        cpu=model[1] if model else platform.machine(),
        cpus=_allowed_cpus(),
        simd=info["simd"],
        kernel=platform.release(),
        gpus=info["gpus"],
        nvlink_gbps=nvlink_gbps(run(links, 30).stdout) if len(info["gpus"]) > 1 else None,
        environment={name: text for name, text in os.environ.items() if name.startswith(SETTINGS)},
    )
