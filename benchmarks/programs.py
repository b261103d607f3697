"""Time the whole programs of examples/programs: their mpicoll and their mpi4py versions.

\b
    ./run python benchmarks/programs.py
    ./run python benchmarks/programs.py stencil,fft --mpi mpich -n 4

Each runs at a small and a large size under each MPI library, and its results are checked. Three
contenders take turns in one job: the two versions, and the mpi4py version with its collectives on
mpicoll, as under `mpicoll run`. A ratio is mpi4py's time over mpicoll's, under the library on which
mpi4py spends the least time in communication.
"""

import importlib
import json
import sys
from statistics import geometric_mean, median

import click
import libraries
from libraries import figure, ratio

import mpicoll
from mpicoll.commands.commandline import Names, joined
from mpicoll.commands.timing import Contender, Schedule, race
from mpicoll.runtime import launch

sys.path.append(str(libraries.ROOT / "examples" / "programs"))

PROGRAMS = ["conjugate_gradient", "stencil", "sample_sort", "fft", "task_farm", "routing"]
REPEATS = {"small": 31, "large": 15}
RUN = "mpicoll run"
VERSIONS = {"mpi4py": "with_mpi4py", "mpicoll": "with_mpicoll", RUN: "with_mpi4py"}


def time_program(comm, program, size, repeats):
    """For each version, the median milliseconds in communication and in all."""
    from common import Stopwatch
    from mpi4py import MPI

    from mpicoll.mpi import wrap

    given, versions = program.prepare(comm.rank, comm.size, **size), list(VERSIONS)
    comms = {"mpi4py": MPI.COMM_WORLD, "mpicoll": comm, RUN: wrap(MPI.COMM_WORLD)}
    watches = {version: [] for version in versions}

    def run(version):
        watches[version].append(talk := Stopwatch())
        return getattr(program, VERSIONS[version])(comms[version], given, talk)

    for version in versions:
        # Every rank checks, so that their allocators stay alike and none waits for page faults.
        program.check(comm.allgather_object(run(version)), **size)
    contenders = [Contender(lambda version=version: run(version)) for version in versions]
    totals = race(comm, contenders, Schedule(repeats, calls=1, warmup=1))
    found = {}
    for version, total in zip(versions, totals, strict=True):
        by_rank = comm.allgather_object([talk.seconds for talk in watches[version][-repeats:]])
        # The mean over the ranks that time their communication.
        means = [sum(each) / sum(map(bool, each)) for each in zip(*by_rank, strict=True)]
        found[version] = median(means) * 1e3, total * 1e3
    return found


def measure(names, quick):
    """Print this job's report."""
    comm, cells = mpicoll.init(), {}
    for name in names:
        program = importlib.import_module(name)
        for label, size in program.SIZES.items():
            repeats = 1 if quick else REPEATS[label]
            cells[f"{name}, {label}"] = time_program(comm, program, size, repeats)
    if comm.rank == 0:
        click.echo(json.dumps({"mpi": launch.library_name(), "cells": cells}))


def table(cells, version):
    """`cells` has the name, the library, and each version's times."""
    rows, ratios = [], []
    for name, mpi, times in cells:
        pairs = list(zip(times[version], times["mpi4py"], strict=True))
        ratios.append([theirs / ours for ours, theirs in pairs])
        rows.append([name.replace("_", " ")])
        for ours, theirs in pairs:
            rows[-1] += [f"{figure(ours)} / {figure(theirs)}", ratio(theirs / ours)]
        rows[-1].append(mpi)
    talk, total = (ratio(geometric_mean(column)) for column in zip(*ratios, strict=True))
    heading = [f"ms, {version} / mpi4py", "communication", "ratio", "total", "ratio", "on"]
    return libraries.markdown(heading, [*rows, ["geometric mean", "", talk, "", total, ""]])


@click.command(help=__doc__, epilog=f"NAMES are {', '.join(PROGRAMS)}; by default all.")
@click.argument("names", nargs=-1, type=Names(PROGRAMS), callback=joined)
@libraries.options
@click.option("-n", "ranks", type=click.IntRange(2), default=2, help="The number of ranks.")
@click.option("--each", is_flag=True, help="Also print the tables of each library.")
@click.option("--quick", is_flag=True, help="Time one run of each, to see that they work.")
@click.option("--as-rank", is_flag=True, hidden=True)
def main(names, wheels, environments, ranks, each, quick, as_rank):
    if as_rank:
        return measure(names or PROGRAMS, quick)
    if launcher := launch.started_by():
        raise click.UsageError(f"it starts its own ranks, so run it without {launcher}")
    script, by_library = [__file__, *names, *["--quick"] * quick, "--as-rank"], []
    for python in libraries.pythons(wheels, environments):
        report = libraries.on_ranks(python, ranks, script)
        by_library.append([(name, report["mpi"], times) for name, times in report["cells"].items()])
    fastest = [min(c, key=lambda cell: cell[2]["mpi4py"]) for c in zip(*by_library, strict=True)]
    chosen = [fastest, *by_library * each]
    click.echo("\n\n".join(table(cells, v) for cells in chosen for v in ("mpicoll", RUN)))


if __name__ == "__main__":
    main()
