"""Time symmem in turns with its peers, check every result, and write JSON, a table and plots."""

import argparse
import datetime
import importlib.util
import itertools
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from . import report
from .children import ComparisonError
from .measuring import run_race, say
from .results import SYMMEM, Results, load
from .roster import TOOLS, Roster
from .sizes import parse_size
from .suites import SUITES, Plan

BUILD = TOOLS.parent / "build"
T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Lets argparse show the parser's own message."""

    def parse_or_explain(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_or_explain


def whole_number(text: str, least: int = 1) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise ValueError(f"'{text}' is not a whole number of {least} or more")
    return int(text)


def sizes(text: str) -> list[int]:
    return sorted({parse_size(item) for item in text.split(",")})


def rank_counts(text: str) -> list[int]:
    return sorted({whole_number(item, least=2) for item in text.split(",")})


def suites(text: str) -> list[str]:
    words = [word.strip().lower().replace("_", "-") for word in text.split(",")]
    for word in words:
        if word not in ("cpu", "gpu", *SUITES):
            raise ValueError(f"'{word}' is not one of cpu, gpu, {', '.join(SUITES)}")
    return [name for name in SUITES if name in words or name.partition("-")[0] in words]


def variables(text: str) -> dict[str, str]:
    pairs = [item.strip().partition("=") for item in text.split(",")]
    if not all(name and value for name, _, value in pairs):
        raise ValueError(f"'{text}' is not a list of variables such as NCCL_SYM_CTAS=32")
    return {name: value for name, _, value in pairs}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python3 -m bench.compare", description=__doc__)
    add = parser.add_argument
    add("--suites", type=checked(suites), default="cpu,gpu", help=f"cpu, gpu, {', '.join(SUITES)}")
    add("--sizes", type=checked(sizes), default=[], help="such as 8,16K,64M")
    add("--ranks", type=checked(rank_counts), default=[], help="for cpu-ranks and the GPU: 2,4,8")
    add("--rounds", type=checked(whole_number), default=3, help="how often each size is timed")
    add("--timeout", type=checked(whole_number), default=60, help="in seconds, for each launch")
    add("--programs", type=Path, default=BUILD / "bin", help="has symmem and the bench_ programs")
    add("--openmpi5", type=Path, default=TOOLS / "openmpi5", help="the prefix of Open MPI 5")
    add(
        "--nccl-setting",
        type=checked(variables),
        action="append",
        default=[],
        help="one more setting to try, as NAME=VALUE,NAME=VALUE; may be repeated",
    )
    add("--output", type=Path, help="the folder to write to; build/bench, or that of --redraw")
    add("--redraw", type=Path, help="a results.json to make the table and plots from, unmeasured")
    return parser.parse_args()


def measure(arguments: argparse.Namespace, folder: Path) -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        roster = Roster(
            arguments.programs.resolve(),
            arguments.openmpi5.resolve(),
            arguments.nccl_setting,
            Path(scratch),
        )
        today = datetime.date.today().isoformat()
        results = Results(today, roster.machine, arguments.rounds, roster.versions)
        plan = Plan(roster, results, arguments.sizes, arguments.ranks)
        for suite in arguments.suites:
            plan.add_suite(suite)
        if not plan.fields and not plan.launches:
            reasons = (f"\n  {what}: {why}" for what, why in results.skipped.items())
            raise ComparisonError(f"none of these suites can run here:{''.join(reasons)}")

        # An earlier run's would pass for this one's.
        for stale in [folder / "report.md", *folder.glob("[cg]pu-*.svg")]:
            stale.unlink(missing_ok=True)
        path = folder / "results.json"
        for race, field in plan.fields.items():
            run_race(race, field, results, arguments.timeout, lambda: results.save(path))
        for number, launch in itertools.product(range(results.rounds), plan.launches):
            say(f"{launch.title}: round {number + 1} of {results.rounds}")
            launch.run(results, arguments.timeout)
            results.save(path)
        results.is_complete = True
        results.save(path)
        return results


def present(results: Results, folder: Path) -> None:
    table = report.render(results)
    (folder / "report.md").write_text(table, encoding="utf-8")
    print(table, end="", flush=True)
    if importlib.util.find_spec("matplotlib"):
        from . import plots

        plots.draw_all(results, folder)
    else:
        say("no plots, since this Python lacks matplotlib; --redraw makes them later")
    say(f"wrote to {folder}")


def main() -> None:
    arguments = parse_arguments()
    saved = load(arguments.redraw) if arguments.redraw else None
    folder = arguments.output or (arguments.redraw.parent if saved else BUILD / "bench")
    folder.mkdir(parents=True, exist_ok=True)
    results = saved or measure(arguments, folder)
    present(results, folder)
    for series in results.series:
        if series.is_wrong or (series.failure and series.library == SYMMEM):
            raise ComparisonError(f"{series.name} failed in {series.race.title}: {series.failure}")


if __name__ == "__main__":
    # Children have sessions of their own, so they end only if this process gets to stop them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (ComparisonError, OSError) as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
