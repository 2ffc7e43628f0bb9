"""What a run finds, and its JSON. The table and the plots are made from this alone."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .children import ComparisonError
from .machine import Machine

FORMAT_VERSION = 2

# Libraries that the other modules know by name.
SYMMEM = "symmem"
MEMCPY = "memcpy"
DEVICE_COPY = "device copy"


@dataclass(frozen=True)
class Race:
    """Work at which contenders take turns."""

    device: str
    operation: str
    ranks: int
    # How many cores the ranks are confined to; 0 if they are not.
    cores: int = 0
    # What sets it apart from the operation's usual race, such as "bfloat16 tokens".
    operands: str = ""
    # Torch's threads in each rank; 0 for work without torch.
    threads: int = 0

    @property
    def title(self) -> str:
        crowding = f" on {self.cores} cores" if self.cores else ""
        crowding += f" x {self.threads} threads" if self.threads else ""
        work = f"{self.operation} of {self.operands}" if self.operands else self.operation
        return f"{self.device.upper()} {work}, {self.ranks} ranks{crowding}"

    @property
    def slug(self) -> str:
        crowding = f"-on-{self.cores}" if self.cores else ""
        crowding += f"x{self.threads}" if self.threads else ""
        work = "-".join([self.operation, *self.operands.split()])
        return f"{self.device}-{work}-{self.ranks}{crowding}"


@dataclass
class Series:
    """One library at one setting, in one race."""

    race: Race
    library: str
    setting: str = ""
    # The last that was run.
    command: str = ""
    # By size in bytes: each round's microseconds, and what ran.
    times: dict[int, list[float]] = field(default_factory=dict)
    notes: dict[int, str] = field(default_factory=dict)
    failure: str = ""
    is_wrong: bool = False

    @property
    def name(self) -> str:
        return name_of(self.library, self.setting)


@dataclass
class Comparison:
    """One of our series beside the fastest of its rivals at each size."""

    suite: str
    race: Race
    subject: str
    beside: str
    rivals: list[str]
    sizes: list[int]
    # Rivals that the suite names, but that this machine lacks.
    absent: list[str] = field(default_factory=list)


@dataclass
class Results:
    date: str
    machine: Machine
    rounds: int
    # By library.
    versions: dict[str, str] = field(default_factory=dict)
    # The reason, by what was skipped.
    skipped: dict[str, str] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
    is_complete: bool = False

    def races(self) -> list[Race]:
        return list(dict.fromkeys(series.race for series in self.series))

    def series_of(self, race: Race) -> list[Series]:
        return [series for series in self.series if series.race == race]

    def ratios(self, comparison: Comparison) -> dict[int, float]:
        """By size, how many times as fast the subject is. Sizes without both are left out."""
        series = self.series_of(comparison.race)
        ours = best_times(each for each in series if each.name == comparison.subject)
        theirs = best_times(each for each in series if each.name in comparison.rivals)
        sizes = (size for size in comparison.sizes if size in ours and size in theirs)
        return {size: theirs[size] / ours[size] for size in sizes}

    def save(self, path: Path) -> None:
        # Renamed into place, so that a run which is killed leaves a whole file.
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"version": FORMAT_VERSION} | asdict(self), indent=1) + "\n")
        draft.replace(path)


def name_of(library: str, setting: str) -> str:
    return f"{library} ({setting})" if setting else library


def best_times(series: Iterable[Series]) -> dict[int, float]:
    """By size, the least of the series' medians."""
    medians: dict[int, list[float]] = {}
    for each in series:
        for size, times in each.times.items():
            medians.setdefault(size, []).append(statistics.median(times))
    return {size: min(medians[size]) for size in sorted(medians)}


def _read_series(saved: dict[str, Any]) -> Series:
    by_size = {
        key: {int(size): value for size, value in saved[key].items()} for key in ("times", "notes")
    }
    fields: dict[str, Any] = saved | by_size | {"race": Race(**saved["race"])}
    return Series(**fields)


def _read_comparison(saved: dict[str, Any]) -> Comparison:
    saved.pop("targets", None)  # Format 1 had them.
    fields: dict[str, Any] = saved | {"race": Race(**saved["race"])}
    return Comparison(**fields)


def load(path: Path) -> Results:
    try:
        saved = json.loads(path.read_text())
        if (version := saved.pop("version")) not in range(1, FORMAT_VERSION + 1):
            raise ComparisonError(
                f"{path} has format {version}, not 1 to {FORMAT_VERSION}; "
                "use the release that wrote it, or measure again"
            )
        saved["machine"] = Machine(**saved["machine"])
        saved["series"] = [_read_series(series) for series in saved["series"]]
        saved["comparisons"] = [_read_comparison(each) for each in saved["comparisons"]]
        return Results(**saved)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ComparisonError(f"cannot read {path} as a run's results.json: {error}") from error
