"""What a comparison must reach. A ratio is the rival's time over ours."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    # The geometric mean of the ratios, the least of them, or the inverse of the least.
    kind: Literal["mean", "least", "slowdown"]
    bound: float

    def figure(self, ratios: Collection[float]) -> float:
        if self.kind == "mean":
            return statistics.geometric_mean(ratios)
        return min(ratios) if self.kind == "least" else 1 / min(ratios)

    def is_met(self, ratios: Collection[float]) -> bool:
        figure = self.figure(ratios)
        return figure <= self.bound if self.kind == "slowdown" else figure >= self.bound

    def __str__(self) -> str:
        return {
            "mean": "{:g}x as a geometric mean",
            "least": "{:g}x at every size",
            "slowdown": "at most {:g}x the time",
        }[self.kind].format(self.bound)
