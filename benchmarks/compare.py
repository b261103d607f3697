"""Repeat `mpicoll bench` under MPICH, Open MPI and Intel MPI, and report in Markdown.

\b
    ./run python benchmarks/compare.py --plot docs/performance.png
    ./run python benchmarks/compare.py --quick --against ../an-older-checkout

A cell is one op at one size. Its ratio is a peer's time over mpicoll's, both from one interleaved
run, under whichever MPI library makes that ratio lowest.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median

import click
import libraries
from libraries import figure, markdown

from mpicoll.commands.bench import plot
from mpicoll.commands.bench.workload import OPS
from mpicoll.commands.commandline import FILE, Names, Sizes, format_size, joined, list_option
from mpicoll.conformance.outputs import SCHEMA_VERSION

K, M = 1 << 10, 1 << 20
SIZES = (8, 64, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M)


@dataclass(frozen=True)
class Row:
    """One row of the summary, and what is run for it."""

    work: str
    ops: str = "allreduce"
    options: str = ""
    mode: str = "out-of-place"
    sizes: Sequence[int] = SIZES
    ranks: Sequence[int] = (2,)
    peer: str = "mpi4py"
    series: str = "{op}"
    """The name of a line of cells, made from a result's fields."""


OTHERS = "broadcast,reduce,allgather,gather,scatter,alltoall"
ROWS = {
    "allreduce": Row("float32 allreduce and reduce_scatter", "allreduce,reduce_scatter"),
    "float16": Row("float16 allreduce", options="-d float16", series="float16 {op}"),
    "odd": Row(
        "float16 allreduce, at sizes that are not powers of two",
        options="-d float16",
        sizes=[int(size * 0.77) for size in SIZES],
        series="float16 {op}",
    ),
    "dtypes": Row(
        "every dtype and reduction, against mpicoll's float32 sum",
        options="-d all -o all --repeat-ms 1",
        sizes=(64, 16 * K, 256 * K, 4 * M),
        peer="float32",
        series="{type} {redop}",
    ),
    "others": Row(
        "the other collectives, round trip and barrier", f"{OTHERS},alltoallv,roundtrip,barrier"
    ),
    "uneven": Row(
        "uneven gathers and scatters, and sendrecv", "allgatherv,gatherv,scatterv,sendrecv"
    ),
    "scans": Row("scans, reduce_scatterv and minloc", "scan,exscan,reduce_scatterv,minloc"),
    "exact": Row(
        "float64 exact sums, against ordinary ones", "exact_sum,exact_dot", options="-d float64"
    ),
    "shared": Row(
        "allreduce in place on `comm.empty` arrays, from 256 KiB",
        options="--shared",
        mode="in-place",
        series="{op} on `comm.empty`",
        sizes=[size for size in SIZES if size >= 256 * K],
    ),
    "crowded": Row(
        "allreduce on 4 and 8 ranks",
        options="--repeats 3",
        sizes=(8, K, 16 * K, 256 * K, 4 * M, 64 * M),
        ranks=(4, 8),
        series="{op} on {ranks} ranks",
    ),
    "no-out": Row("no `out=`", "allreduce,allgather", mode="no-out"),
    "strided": Row("strided input", "allreduce,allgather", mode="strided"),
    "many": Row(
        "`allreduce_many` of 200 arrays, against a loop",
        "allreduce_many",
        sizes=(16 * K, 64 * K, 256 * K),
    ),
    "reference": Row(
        "the `reference` backend, from 1 MiB",
        f"allreduce,reduce_scatter,{OTHERS}",
        options="--backend reference",
        sizes=(M, 4 * M, 64 * M),
    ),
}


@dataclass(frozen=True)
class Sample:
    """One cell under one MPI library. Times are in microseconds."""

    target: str
    """The name of its row."""
    series: str
    size: int
    mpi: str
    ours: float
    peer: float
    memcpy: float | None

    @property
    def ratio(self) -> float:
        return self.peer / self.ours

    def __str__(self) -> str:
        return (
            f"{self.series}{f' at {format_size(self.size)}' * bool(self.size)}: {self.ratio:.2f}x"
        )


def measure(
    name: str, python: list[str], checkout: Path, ops: list[str], options: list[str]
) -> Iterator[Sample]:
    """Run one row with the mpicoll of `checkout`."""
    row, by_mode = ROWS[name], defaultdict(list)
    for op in row.ops.split(","):
        if op in ops:
            # MPI has only an in-place broadcast, and should not be charged for a copy.
            by_mode["in-place" if op == "broadcast" else row.mode].append(op)
    for ranks in row.ranks:
        for mode, chosen in by_mode.items():
            command = [*python, "-m", "mpicoll", "bench", *chosen, f"-n{ranks}", f"--mode={mode}"]
            command += [f"--vs={row.peer}", "--json", *["--no-memcpy"] * (name != "allreduce")]
            command += ["--repeats=5", "--repeat-ms=4", *row.options.split(), *options]
            report = libraries.report_of(command, checkout)
            for result in report["results"]:
                times = {library: each["time"] for library, each in result["libraries"].items()}
                series = row.series.format(**result, ranks=ranks)
                if row.peer in times:
                    found = times["mpicoll"], times[row.peer], times.get("memcpy")
                    yield Sample(name, series, result["size"], report["mpi"], *found)


def ops_of(python: list[str], checkout: Path) -> list[str]:
    """What the mpicoll of `checkout` can time."""
    command = [*python, "-m", "mpicoll", "bench", "all", "-s8", "--repeats=1", "-w0", "--json"]
    return ["roundtrip", *(row["op"] for row in libraries.report_of(command, checkout)["results"])]


def cells(samples: Iterable[Sample], name: str) -> list[Sample]:
    """For each cell of row `name`, the sample with the lowest ratio."""
    grouped = defaultdict(list)
    for sample in samples:
        if sample.target == name:
            grouped[sample.series, sample.size].append(sample)
    return [min(group, key=lambda sample: sample.ratio) for group in grouped.values()]


def summary(samples: list[Sample], before: list[Sample]) -> str:
    """Each row's mean and worst cell, and its mean in the other checkout."""
    lines = []
    for name, row in ROWS.items():
        if found := cells(samples, name):
            mean = geometric_mean(cell.ratio for cell in found)
            losing = f"{sum(cell.ratio < 1 for cell in found)} of {len(found)}"
            lines.append([row.work, f"{mean:.2f}x", min(found, key=lambda c: c.ratio), losing])
            if earlier := [cell.ratio for cell in cells(before, name)]:
                was = geometric_mean(earlier)
                lines[-1] += [f"{was:.2f}x", f"{mean / was - 1:+.0%}"]
            elif before:
                lines[-1] += ["", ""]
    heading = ["work", "mean", "worst cell", "cells below 1", *["before", "change"] * bool(before)]
    return markdown(heading, lines)


def ratio_table(found: list[Sample]) -> str:
    """One row's ratios by series and size. Those below 1 are bold."""
    ratios = defaultdict(dict)
    for cell in found:
        ratios[cell.series][cell.size] = cell.ratio
    sizes = sorted({cell.size for cell in found if cell.size})
    lines = [
        [
            *(series, libraries.ratio(geometric_mean(own.values()))),
            *(libraries.ratio(own[size]) if size in own else "" for size in sizes),
        ]
        for series, own in ratios.items()
    ]
    return markdown(["", "mean", *map(format_size, sizes)], lines)


def times_table(samples: list[Sample]) -> str:
    """One row's microseconds: mpicoll's and its peer's, under each MPI library."""
    libraries = list(dict.fromkeys(sample.mpi for sample in samples))
    pairs = {(s.series, s.size, s.mpi): f"{figure(s.ours)} / {figure(s.peer)}" for s in samples}
    rows = [
        [
            *(cell.series, format_size(cell.size), f"{cell.ratio:.2f}"),
            *(pairs.get((cell.series, cell.size, mpi), "") for mpi in libraries),
        ]
        for cell in cells(samples, samples[0].target)
    ]
    return markdown(["µs, mpicoll / peer", "size", "ratio", *libraries], rows)


def draw(path: Path, samples: list[Sample]) -> None:
    """Plot float32 allreduce: each MPI library, and mpicoll's median over their runs."""
    times = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        if sample.series == "allreduce" and sample.target == "allreduce":
            times["mpicoll"][sample.size].append(sample.ours)
            times[sample.mpi][sample.size].append(sample.peer)
            times["memcpy"][sample.size].append(sample.memcpy)
        elif sample.target == "shared":
            times["mpicoll, in place on comm.empty"][sample.size].append(sample.ours)
    if not times:
        raise click.ClickException("--plot needs the rows allreduce or shared")
    curves = {name: {size: median(each[size]) for size in each} for name, each in times.items()}
    plot.draw(path, "mpicoll and mpi4py on 2 ranks", {"float32 allreduce": curves})


@click.command(help=__doc__, epilog=f"ROWS are {', '.join(ROWS)}; by default all.")
@click.argument("rows", nargs=-1, type=Names(ROWS), callback=joined)
@libraries.options
@list_option("--ops", type=Names(OPS), default=["all"], help="Only these ops of each row.")
@list_option("--sizes", type=Sizes(many=True), help="These sizes in place of each row's.")
@click.option("--quick", is_flag=True, help="Every other size, and shorter repeats.")
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout, to run in turns with this one and compare means with.",
)
@click.option("--bench", multiple=True, help="More options for mpicoll bench.")
@click.option("--times", is_flag=True, help="Also print each cell's times.")
@click.option("--plot", "plot_path", type=FILE, help="Draw float32 allreduce here.")
@click.option("--results", type=FILE, help="A JSON file of cells to update, and to report on.")
@click.option("--report-only", is_flag=True, help="Measure nothing; report on --results.")
def main(rows, wheels, environments, ops, sizes, quick, against, bench, results, **shown):
    pythons = libraries.pythons(wheels, environments)
    if against and not (against / "mpicoll" / "cli.py").exists():
        raise click.BadParameter(f"{against} is not a checkout of mpicoll", param_hint="--against")
    saved = json.loads(results.read_text()) if results and results.exists() else {}
    known = {"samples": {}, "before": {}}

    def keep(part, samples):
        known[part] |= {(s.target, s.series, s.size, s.mpi): s for s in samples}

    for part in known:
        keep(part, [Sample(**each) for each in saved.get(part, [])])
    runs = [("samples", libraries.ROOT, ops)]
    if against:
        runs.append(("before", against, [op for op in ops_of(pythons[0], against) if op in ops]))
    for name in [] if shown["report_only"] else rows or ROWS:
        row, began = ROWS[name], time.monotonic()
        chosen = ",".join(f"{size}B" for size in sizes or row.sizes[:: 1 + quick])
        options = [f"--sizes={chosen}", *["--repeat-ms=1"] * quick, *" ".join(bench).split()]
        # mpicoll against itself does not depend on the MPI library.
        for python in pythons if row.peer == "mpi4py" else pythons[:1]:
            for part, checkout, its_ops in runs:
                keep(part, measure(name, python, checkout, its_ops, options))
            if results:
                parts = {part: list(map(asdict, each.values())) for part, each in known.items()}
                results.write_text(json.dumps({"schema_version": SCHEMA_VERSION, **parts}))
        click.echo(f"{name}: {time.monotonic() - began:.0f} s", err=True)
    samples, before = (list(each.values()) for each in known.values())
    if not samples:
        raise click.UsageError("no cell is selected")
    print(summary(samples, before))
    for name, row in ROWS.items():
        if found := cells(samples, name):
            print(f"\n### {row.work}\n\n{ratio_table(found)}")
            if shown["times"]:
                print(f"\n{times_table([each for each in samples if each.target == name])}")
    if shown["plot_path"]:
        draw(shown["plot_path"], samples)


if __name__ == "__main__":
    main()
