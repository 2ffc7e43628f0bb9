"""One SVG for each race: latency and bus bandwidth against size. Needs matplotlib."""

import itertools
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from .cpu_peers import DEEPSPEED
from .engines import FLASHINFER, SGLANG, VLLM
from .mpi import MPICH, OPEN_MPI, OPEN_MPI_5
from .nccl import NCCL
from .report import SHARED_GPU
from .results import DEVICE_COPY, MEMCPY, SYMMEM, Race, Results, Series, best_times
from .sizes import format_size

# Middle tones on no background, which read on a white page and on a black one.
INK = "#7d8590"
COLOURS = {
    SYMMEM: "#2f81f7",
    OPEN_MPI: "#db6d28",
    MPICH: "#a371f7",
    OPEN_MPI_5: "#2da44e",
    NCCL: "#2da44e",
    SGLANG: "#db6d28",
    VLLM: "#a371f7",
    FLASHINFER: "#2da44e",
    DEEPSPEED: "#db6d28",
}
MARKERS = {SYMMEM: "o", OPEN_MPI: "s", MPICH: "^", OPEN_MPI_5: "D", NCCL: "D"}
MARKERS |= {SGLANG: "s", VLLM: "^", FLASHINFER: "D", DEEPSPEED: "s"}
STYLE = {
    # Text stays text, and the same results give the same file.
    "svg.fonttype": "none",
    "svg.hashsalt": "symmem",
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "lines.markersize": 4,
    "legend.fontsize": 9,
    "legend.handlelength": 3,
    "legend.frameon": False,
} | dict.fromkeys(
    ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"],
    INK,
)


def bus_gbps(race: Race, times: dict[int, float]) -> list[float]:
    """As nccl-tests and `symmem bench` define it."""
    share = (race.ranks - 1) / race.ranks
    factors = {
        "all_reduce": 2 * share,
        "all_reduce_rms_norm": 2 * share,
        "broadcast": 1,
        "reduce": 1,
    }
    factor = factors.get(race.operation, share)
    return [size / microseconds / 1e3 * factor for size, microseconds in times.items()]


def _draw_libraries(results: Results, race: Race, latency: Axes, bandwidth: Axes) -> None:
    """A line for each of our settings, and one for each peer at its best."""
    lines: dict[str, list[Series]] = {}
    for each in results.series_of(race):
        if each.library in COLOURS and each.times:
            lines.setdefault(each.name if each.library == SYMMEM else each.library, []).append(each)
    dashes = itertools.cycle(["--", "-."])
    for name, series in lines.items():
        library, times = series[0].library, best_times(series)
        is_variant = library == SYMMEM and name != SYMMEM
        style: dict[str, Any] = {
            "label": f"{name}, best settings" if len(series) > 1 else name,
            "color": COLOURS[library],
            "marker": MARKERS[library],
            "fillstyle": "none" if is_variant else "full",
            "linestyle": next(dashes) if is_variant else "-",
            "linewidth": 2.2 if name == SYMMEM else 1.3,
        }
        latency.plot(list(times), list(times.values()), **style)
        bandwidth.plot(list(times), bus_gbps(race, times), **style)


def _draw_limit(results: Results, race: Race, bandwidth: Axes) -> None:
    if race.device == "gpu" and not results.machine.shares_a_gpu(race.ranks):
        if rate := results.machine.nvlink_gbps:
            bandwidth.axhline(rate, color=INK, linestyle=":", label=f"NVLink, {rate:.0f} GB/s")
        return
    for each in results.series_of(race):
        if each.library in (MEMCPY, DEVICE_COPY) and (times := best_times([each])):
            label = f"{each.library} on every rank"
            bandwidth.plot(list(times), bus_gbps(race, times), ":", color=INK, label=label)


def _draw(results: Results, race: Race, sizes: list[int]) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    latency, bandwidth = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    _draw_libraries(results, race, latency, bandwidth)
    _draw_limit(results, race, bandwidth)
    ticks = sizes[:: math.ceil(len(sizes) / 6)]
    for axes, title in (
        (latency, "Time, µs (lower is better)"),
        (bandwidth, "Bus bandwidth, GB/s"),
    ):
        axes.set(xscale="log", yscale="log", ylabel=title)
        axes.set_xticks(ticks, [format_size(size) for size in ticks], rotation=30)
        axes.minorticks_off()
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=[1] if high > 200 * low else [1, 2, 5]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))

    machine = results.machine
    is_gpu = race.device == "gpu"
    title = f"{race.title}: {machine.gpus[0]['name'] if is_gpu else machine.cpu}"
    figure.suptitle(
        f"{title}\n{SHARED_GPU}" if is_gpu and machine.shares_a_gpu(race.ranks) else title
    )
    figure.legend(*bandwidth.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def draw_all(results: Results, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for race in results.races():
            timed = [each for each in results.series_of(race) if each.library in COLOURS]
            if sizes := list(best_times(timed)):
                _draw(results, race, sizes).savefig(
                    folder / f"{race.slug}.svg", transparent=True, metadata={"Date": None}
                )
