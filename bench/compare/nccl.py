"""The NCCL peer: its settings, and which kernels it ran."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .children import Command
from .contender import Contender
from .machine import Machine
from .results import Race

NCCL = "NCCL"
NOT_SYMMETRIC = "no symmetric kernel"
OLDEST_ON_A_SHARED_GPU = (2, 30, 3)
MOST_BLOCKS = 64
CLUSTER_BLOCKS = 4
# NCCL logs while a graph is captured, so this costs the replays nothing.
LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "TUNING"}
# By default NCCL records an event after each call in a graph, for the sake of calls outside it.
NO_MIXING = {"NCCL_GRAPH_MIXING_SUPPORT": "0"}


def most_blocks(ranks: int, machine: Machine) -> int:
    """Blocks wait for their peers, so those of all ranks on a GPU must fit on it together."""
    sharers = math.ceil(ranks / len(machine.gpus))
    fitting = int(min(gpu["multiprocessors"] for gpu in machine.gpus)) // sharers
    return max(1, min(MOST_BLOCKS, fitting - fitting % CLUSTER_BLOCKS))


def describe(_record: dict[str, Any], log: str) -> str:
    found = re.search(
        r"\[Symmetric\]: \d+ Bytes -> Kernel (?:[A-Za-z]+_)?(\w+) nchannels (\d+)", log
    )
    return f"{found[1]} on {found[2]}" if found else NOT_SYMMETRIC


def contender(program: Path, setting: str, variables: Mapping[str, str]) -> Contender:
    def command(race: Race, sizes: Sequence[int]) -> Command:
        words = [str(program), "-n", str(race.ranks), "--sizes", ",".join(map(str, sizes))]
        return Command([*words, "--operations", race.operation], {**LOGGING, **variables})

    return Contender(NCCL, setting, command, describe)


def on_default_blocks(program: Path) -> list[Contender]:
    return [contender(program, "", {}), contender(program, "no mixing", NO_MIXING)]


def on_most_blocks(program: Path, ranks: int, machine: Machine) -> Contender:
    blocks = str(most_blocks(ranks, machine))
    return contender(program, f"no mixing, {blocks} blocks", NO_MIXING | {"NCCL_SYM_CTAS": blocks})
