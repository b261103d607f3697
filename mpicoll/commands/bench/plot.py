"""Latency and bandwidth against size. It needs matplotlib."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..commandline import format_size

Curves = Mapping[str, Mapping[int, float]]
"""For each library, the microseconds of each size in bytes."""


def formats() -> list[str]:
    """The file types that `draw` can write."""
    return sorted(Figure().canvas.get_supported_filetypes())


def draw(path: Path, title: str, panels: Mapping[str, Curves]) -> None:
    """Write a row of two charts for each of `panels`, which are named by their work."""
    figure = Figure(figsize=(11, 0.4 + 3.6 * len(panels)), layout="constrained")
    figure.suptitle(title)
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    rows = figure.subplots(len(panels), 2, squeeze=False)
    for (latency, bandwidth), (work, curves) in zip(rows, panels.items(), strict=True):
        for name, times in curves.items():
            sizes = sorted(times)
            style = {"color": f"C{names.index(name)}", "marker": "o", "markersize": 3}
            if name == "memcpy":
                style = {"color": "grey", "linestyle": "--"}
            latency.plot(sizes, [times[size] for size in sizes], label=name, **style)
            bandwidth.plot(sizes, [size / times[size] / 1e3 for size in sizes], **style)
        latency.set(ylabel="time (µs)", yscale="log")
        bandwidth.set(ylabel="size / time (GB/s)", yscale="log")
        latency.legend()
        for chart in latency, bandwidth:
            chart.set_xscale("log", base=2)
            chart.set(title=work, xlabel="size")
            chart.xaxis.set_major_locator(LogLocator(base=2, numticks=7))
            chart.xaxis.set_major_formatter(lambda size, _: format_size(size))
            chart.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
