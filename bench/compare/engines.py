"""The serving engines' kernels, which one program times in turns with ours."""

from collections.abc import Sequence
from pathlib import Path

from .children import Command
from .contender import Contender
from .results import SYMMEM, Race

SGLANG = "SGLang"
VLLM = "vLLM"
FLASHINFER = "FlashInfer"
RANKS = (2, 4, 8)
LEAST_COMPUTE_CAPABILITY = 9.0
ROUND_TRIP = "moe_by_rank"
RIVALS = {
    "all_reduce": (SGLANG, VLLM),
    "all_reduce_rms_norm": (SGLANG, FLASHINFER),
    ROUND_TRIP: (FLASHINFER,),
}


def hidden(operation: str) -> int:
    return 7168 if operation == ROUND_TRIP else 8192


def token_bytes(operation: str) -> int:
    return 2 * hidden(operation)


def versions(requirements: Path) -> dict[str, str]:
    pinned = dict(line.split("==") for line in requirements.read_text().split("\n") if "==" in line)
    flashinfer = pinned["flashinfer-python"]
    return {
        SGLANG: pinned["sglang"],
        FLASHINFER: flashinfer,
        VLLM: f"as in FlashInfer {flashinfer}",
    }


def contender(program: Path, operation: str) -> Contender:
    def command(race: Race, sizes: Sequence[int]) -> Command:
        tokens = ",".join(str(size // token_bytes(operation)) for size in sizes)
        work = ["--operations", operation, "-n", str(race.ranks), "--tokens", tokens]
        return Command([str(program), *work])

    return Contender(SYMMEM, "", command, companions=RIVALS[operation])
