"""Running a race. Contenders take turns, because a shared machine's speed drifts within seconds."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .children import ComparisonError, run
from .contender import Contender
from .nccl import NOT_SYMMETRIC
from .results import DEVICE_COPY, SYMMEM, Race, Results, Series
from .sizes import format_size
from .suites import Field


def say(message: str) -> None:
    print(f"compare: {message}", file=sys.stderr, flush=True)


def _take_fastest(series: Series, size: int, peers: Sequence[dict[str, Any]]) -> None:
    """Of that library's settings. It has none at a size where its blocks do not fit the GPU."""
    settings = [each for each in peers if each["library"] == series.library]
    for each in settings:
        if each["wrong"] != 0:
            series.is_wrong = True
            series.times.clear()
            where = f"at {format_size(size)} with {each['setting']}"
            series.failure = f"{each['wrong']} wrong elements {where}"
    if settings and not series.is_wrong:
        fastest = min(settings, key=lambda each: each["time_us"])
        series.times.setdefault(size, []).append(fastest["time_us"])
        series.notes[size] = fastest["setting"]


@dataclass
class Runner:
    """A contender in a race."""

    contender: Contender
    series: Series
    # Those that it is still to be timed at, ascending.
    sizes: list[int]
    seconds: float
    # Takes the time of the device copy that our command reports beside its own.
    copies: Series | None = None
    # Those of the contender's companions.
    companions: Sequence[Series] = ()

    def verify(self) -> None:
        try:
            if self.contender.verify:
                self.contender.verify(self.series.race, self.seconds)
        except ComparisonError as error:
            self._give_up(0, str(error))

    def take_turn(self, offered: list[int]) -> None:
        if not (sizes := [size for size in offered if size in self.sizes]):
            return None
        race = self.series.race
        command = self.contender.command(race, sizes)
        self.series.command = str(command)
        output = run(command, self.seconds)
        records = output.records()
        for size, (record, log) in zip(sizes, records, strict=False):
            if (record["ranks"], record["bytes"]) != (race.ranks, size):
                return self._give_up(size, f"ran {record['bytes']} B on {record['ranks']} ranks")
            if record["wrong"] != 0:
                self.series.is_wrong = True
                self.series.times.clear()
                return self._give_up(0, f"{record['wrong']} wrong elements at {format_size(size)}")
            self.series.times.setdefault(size, []).append(record["time_us"])
            if note := self.contender.describe(record, log):
                self.series.notes[size] = note
            if self.copies:
                self.copies.times.setdefault(size, []).append(record["copy_us"])
            for companion in self.companions:
                _take_fastest(companion, size, record["peers"])
        if len(records) < len(sizes):
            size = sizes[len(records)]
            self._give_up(size, f"no result at {format_size(size)}; {output.complaint()}")
        elif output.fault:
            self._give_up(sizes[-1] + 1, output.complaint())
        elif set(self.series.notes.values()) == {NOT_SYMMETRIC}:
            # At some sizes NCCL may prefer its other kernels; at all of them, the set-up is amiss.
            self._give_up(sizes[0], "its log names no symmetric kernel")
        return None

    def _give_up(self, first_size: int, reason: str) -> None:
        """Tries no more sizes from there on, so that a hang costs one timeout."""
        self.sizes = [size for size in self.sizes if size < first_size]
        self.series.failure = reason
        say(f"{self.series.race.title}: {self.series.name}: {reason}")


def run_race(
    race: Race, field: Field, results: Results, seconds: float, save: Callable[[], None]
) -> None:
    runners = [
        Runner(
            contender, Series(race, contender.library, contender.setting), sorted(sizes), seconds
        )
        for contender, sizes in field.values()
    ]
    results.series += [runner.series for runner in runners]
    for runner in runners:
        runner.verify()
        runner.companions = [Series(race, library) for library in runner.contender.companions]
        results.series += runner.companions
        if race.device == "gpu" and runner.series.name == SYMMEM and not runner.companions:
            runner.copies = Series(race, DEVICE_COPY)
            results.series.append(runner.copies)

    sizes = sorted({size for runner in runners for size in runner.sizes})
    # A GPU's speed is steady, and starting a process on it takes seconds.
    legs = [sizes] if race.device == "gpu" else [[size] for size in sizes]
    for number in range(results.rounds):
        say(f"{race.title}: round {number + 1} of {results.rounds}")
        for leg_number, leg in enumerate(legs):
            first = (number + leg_number) % len(runners)
            for runner in runners[first:] + runners[:first]:
                runner.take_turn(leg)
                save()
