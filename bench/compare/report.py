"""The results as Markdown."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from .results import Comparison, Race, Results, best_times
from .sizes import format_size

SHARED_GPU = "Ranks share one GPU: this shows protocol overhead and memory efficiency, not NVLink."
FIGURES: list[Callable[[Iterable[float]], float]] = [statistics.geometric_mean, min]


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.3g}"


def _format_range(sizes: Sequence[int]) -> str:
    return " to ".join(dict.fromkeys([format_size(min(sizes)), format_size(max(sizes))]))


def gaps(results: Results, comparison: Comparison) -> str:
    """What its ratios lack, unless every rival ran as it should at every size."""
    ratios = results.ratios(comparison)
    if not ratios:
        return "not measured"
    sound = (each for each in results.series_of(comparison.race) if not each.failure)
    whole = {each.name for each in sound if set(ratios) <= set(each.times)}
    lacking = comparison.absent + [name for name in comparison.rivals if name not in whole]
    lacking += [format_size(size) for size in comparison.sizes if size not in ratios]
    return f"without {' and '.join(lacking)}" if lacking else "-"


def _summary(results: Results) -> str:
    rows = []
    for each in results.comparisons:
        ratios = results.ratios(each).values()
        figures = [f"{of(ratios):.2f}x" if ratios else "-" for of in FIGURES]
        work = [each.suite, each.race.title, _format_range(each.sizes), each.subject, each.beside]
        rows.append([*work, *figures, gaps(results, each)])
    heading = ["Suite", "Work", "Sizes", "Ours", "Beside", "Geometric mean", "Least", "Gaps"]
    return _table(heading, rows)


def _race(results: Results, race: Race) -> list[str]:
    series = results.series_of(race)
    sizes = list(best_times(series))

    def row(name: str, cells: dict[int, str]) -> list[str]:
        return [name, *(cells.get(size, "-") for size in sizes)]

    rows = []
    for each in series:
        medians = {size: _format_time(time) for size, time in best_times([each]).items()}
        spreads = [max(times) / min(times) for times in each.times.values() if len(times) > 1]
        rows.append([*row(each.name, medians), f"{max(spreads):.2f}x" if spreads else "-"])
    # Suites that differ only in their sizes share a row.
    ratios: dict[str, dict[int, str]] = {}
    for pair in results.comparisons:
        if pair.race == race:
            cells = ratios.setdefault(f"**{pair.subject} beside {pair.beside}**", {})
            cells |= {size: f"{ratio:.2f}x" for size, ratio in results.ratios(pair).items()}
    rows += [[*row(name, cells), ""] for name, cells in ratios.items()]

    heading = [format_size(size) for size in sizes]
    parts = [f"## {race.title}"]
    if race.device == "gpu" and results.machine.shares_a_gpu(race.ranks):
        parts.append(SHARED_GPU)
    parts.append(_table(["Time in µs", *heading, "Spread"], rows))
    if notes := [row(each.name, each.notes) for each in series if each.notes]:
        parts.append(_table(["What ran", *heading], notes))
    return parts


def _setting(results: Results) -> str:
    machine = results.machine
    hardware = f"{len(machine.cpus)} CPUs of {machine.cpu} ({machine.simd})"
    if machine.gpus:
        hardware += f", {len(machine.gpus)} x {machine.gpus[0]['name']}"
    versions = ", ".join(f"{name}: {version}" for name, version in results.versions.items())
    return (
        f"{results.date}. {hardware}, Linux {machine.kernel}. {versions}.\n"
        f"A time is the slowest rank's, in float32 unless stated. Rounds: {results.rounds}, of "
        "which the median counts.\nA ratio is the fastest rival's time at that size, over ours.\n"
        "The spread is the slowest round's time over the fastest's, at the size where that is most."
    )


def render(results: Results) -> str:
    parts = ["# symmem beside its peers", _setting(results)]
    if not results.is_complete:
        parts.append("**The run was cut short, so some times rest on fewer rounds.**")
    failed = [each for each in results.series if each.failure]
    if failed:
        lines = (f"- {each.race.title}: {each.name}: {each.failure}" for each in failed)
        parts += ["## Failures", "\n".join(lines)]
    parts += ["## Ratios", _summary(results)]
    for race in results.races():
        parts += _race(results, race)
    by_reason: dict[str, list[str]] = {}
    for what, reason in results.skipped.items():
        by_reason.setdefault(reason, []).append(what)
    if by_reason:
        lines = (f"- {', '.join(names)}: {reason}" for reason, names in by_reason.items())
        parts += ["## Skipped", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"
