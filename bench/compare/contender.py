"""What the measuring needs to know of a library at one setting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .children import Command
from .results import Race, name_of


def _algorithm(record: dict[str, Any], _log: str) -> str:
    return str(record.get("algorithm", ""))


@dataclass(frozen=True)
class Contender:
    library: str
    setting: str
    # It times those sizes in order, and prints a line of JSON for each.
    command: Callable[[Race, Sequence[int]], Command]
    # Says what ran, from such a line and the log before it.
    describe: Callable[[dict[str, Any], str], str] = _algorithm
    # Runs before the first timing. Raises ComparisonError if the setting does not take effect.
    verify: Callable[[Race, float], None] | None = None
    # Libraries that the same program times, and reports as the `peers` of each line.
    companions: Sequence[str] = ()

    @property
    def name(self) -> str:
        return name_of(self.library, self.setting)
