"""`mpicoll bench`."""

import os
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
from click import IntRange, option

from ... import dtypes, world
from ..._version import __version__
from ...collectives import BARRIER
from ...communicator import Communicator
from ...errors import UnavailableError
from ...kernels.registry import AUTO
from ...runtime import launch
from ...settings import Settings
from .. import commandline as cli
from ..commandline import ExitStatus, Names, Positive, Sizes, format_size, list_option
from ..timing import Schedule
from . import report
from .measuring import COPIES, PEERS, Measurement, measure, start_peer
from .workload import COMPOSITES, IN_PLACE, MODES, OPS, OUT_OF_PLACE, ROUNDTRIP, Problem

_FIRST_SIZE, _LAST_SIZE = 8, 64 << 20
_MOST_SIZES = 1000
_MOST_PANELS = 32
_DTYPES, _REDUCTIONS = Names(map(str, dtypes.REDUCIBLE)), Names(dtypes.REDUCTIONS)
_USUAL_MODES = [OUT_OF_PLACE, IN_PLACE]


def _check_plot(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    try:
        from . import plot
    except ImportError:
        raise UnavailableError("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix[1:].lower() not in plot.formats():
        raise click.BadParameter(f"end the name in one of .{', .'.join(plot.formats())}")
    return path


@cli.rank_command("bench")
@click.argument("ops", nargs=-1, type=Names(OPS), callback=cli.joined)
@option("-b", "--minbytes", type=Sizes(), help="The first size.  [default: 8]")
@option("-e", "--maxbytes", type=Sizes(), help="The last size.  [default: 64M]")
@option("-f", "--stepfactor", type=Positive(above=1), default=2, help="From one size to the next.")
@list_option("-s", "--sizes", type=Sizes(many=True), help="These sizes, in place of -b -e -f.")
@list_option("-d", "--datatype", "--dtype", type=_DTYPES, default=["float32"], help="Dtypes.")
@list_option("-o", "--op", "reductions", type=_REDUCTIONS, default=["sum"], help="Reductions.")
@option("-r", "--root", default="all", help="A rank, or all to take each in turn.")
@list_option(
    "-m", "--mode", "modes", type=Names(MODES), default=_USUAL_MODES, help=", ".join(MODES)
)
@option("--shared", is_flag=True, help="Give mpicoll arrays from comm.empty.")
@cli.backend_option
@list_option("--vs", "peers", type=Names(PEERS), help=f"Also time {', '.join(PEERS)}.")
@option("--memcpy/--no-memcpy", default=True, help="Also time a local copy of each size.")
@option("-w", "--warmup_iters", "warmup", type=IntRange(0), help="Untimed calls.")
@option("--iters", "calls", type=IntRange(1, 10**7), help="Calls in each repeat.")
@option("--repeat-ms", type=Positive(), default=5, help="Without --iters, the length of a repeat.")
@option("--repeats", type=IntRange(1), default=Schedule.repeats, help="For the median.")
@option("-c", "--check", type=IntRange(0), default=1, help="0 verifies no values.")
@option("-I", "--per_iter_timing", "spread", is_flag=True, help="Add single calls' spread.")
@option("--plot", type=cli.FILE, callback=_check_plot, help="Draw latency and bandwidth here.")
@cli.json_option
def command(
    backend: str | None, peers: list[str], memcpy: bool, plot: Path | None, **asked: Any
) -> ExitStatus:
    """Time collectives and verify their values.

    OPS are allreduce (the default), any other collective, sendrecv, roundtrip, or
    all. Lists take commas or `all`, and sizes take K, M and G.
    A ratio is a peer's time over mpicoll's.
    """
    counts = asked["calls"], asked["warmup"], asked["spread"]
    schedule = Schedule(asked["repeats"], asked["repeat_ms"] / 1e3, *counts)
    table = report.TimesTable(asked["modes"], peers, schedule.spread, memcpy)
    say = (lambda text: None) if asked["as_json"] else cli.echo
    results: list[Measurement] = []
    backend = backend or Settings.from_environment().backend
    with (
        world.init(backend=AUTO) as pacer,
        pacer.dup(backend=backend) as comm,
        ExitStack() as stack,
    ):
        backend = comm.backend if backend == AUTO else backend
        title = f"mpicoll {__version__}, backend {backend}, {launch.library_name()}"
        series = _select(comm, asked)
        cli.check_fits(comm, max(rows[-1].nbytes for rows in series), COPIES)
        if plot:
            _check_plot_fits(comm, plot, len(series) * len(asked["modes"]))
        started = {name: start_peer(name, comm, pacer, stack) for name in peers}
        say(f"# {title}: {cli.describe_world(comm.hosts)}")
        for rows in series:
            say(f"#\n# {rows[0].op.name}\n{table.heading()}")
            for first in rows:
                row: list[Measurement] = []
                for mode in [OUT_OF_PLACE] if first.op is BARRIER else asked["modes"]:
                    case, extras = replace(first, mode=mode), (memcpy and not row, asked["check"])
                    row.append(measure(comm, pacer, case, schedule, started, *extras))
                say(table.row(row))
                results += row
        say(table.footer(results))
        if asked["as_json"]:
            setting = {"mpi": launch.library_name(), "backend": backend, "hosts": comm.hosts}
            records = [report.record(result) for result in results]
            cli.echo_json({**setting, "shared": asked["shared"], "results": records})
        if plot and comm.rank == 0:
            _draw(plot, f"{title}, {comm.size} rank(s)", results)
    return ExitStatus.FAILED if report.count_wrong(results) else ExitStatus.OK


def _select(comm: Communicator, asked: dict[str, Any]) -> list[list[Problem]]:
    """The rows of each table. Whatever was named but has no row is pointed out."""
    sizes = _sizes(asked["minbytes"], asked["maxbytes"], asked["stepfactor"], asked["sizes"])
    names, root = asked["ops"] or ["allreduce"], _root(asked["root"], comm)
    series, left_out = {}, {}
    for name, dtype, reduction in product(names, asked["datatype"], asked["reductions"]):
        op = OPS[name]
        first = Problem(op, np.dtype(dtype), reduction if op.reduces else None, 0, comm.size)
        if op.reduces and first.dtype not in dtypes.REDUCTIONS[reduction]:
            left_out[f"{reduction} is not defined for {dtype}"] = {name, dtype, reduction}
        elif first.dtype not in COMPOSITES.get(op, [first.dtype]):
            left_out[f"{name} is not defined for {dtype}"] = {name, dtype}
        elif op is ROUNDTRIP and comm.size == 1:
            left_out["roundtrip needs 2 ranks"] = {name}
        else:
            rows = (replace(first, asked_bytes=n, shared=asked["shared"], root=root) for n in sizes)
            key = (name,) if op is BARRIER else (name, dtype, first.reduction)
            series[key] = list({case.count: case for case in rows}.values())
    missed = "; ".join(why for why, words in left_out.items() if words.difference(*series))
    if not series:
        raise click.UsageError(missed)
    if missed:
        cli.echo(f"mpicoll bench: left out, because {missed}", err=True)
    return list(series.values())


def _sizes(first: int | None, last: int | None, factor: float, sizes: list[int]) -> list[int]:
    if sizes:
        if first or last:
            raise click.UsageError("give either --sizes, or --minbytes and --maxbytes")
        return sorted(sizes)
    last = last or max(_LAST_SIZE, first or 0)
    found = [first or min(_FIRST_SIZE, last)]
    if found[0] > last:
        raise click.UsageError(
            f"--minbytes ({format_size(found[0])}) is above --maxbytes ({format_size(last)})"
        )
    while (size := max(found[-1] * factor, found[-1] + 1)) <= last:
        found.append(round(size))
        if len(found) > _MOST_SIZES:
            raise click.UsageError(f"that is over {_MOST_SIZES} sizes; give a larger --stepfactor")
    return found


def _root(text: str, comm: Communicator) -> int | None:
    text = text.strip().lower()
    if text in ("all", "-1"):
        return None
    if not (text.isdecimal() and int(text) < comm.size):
        raise click.UsageError(f"--root must be 0 to {comm.size - 1}, or all; got {text!r}")
    return int(text)


def _check_plot_fits(comm: Communicator, path: Path, panels: int) -> None:
    if panels > _MOST_PANELS:
        raise click.UsageError(f"--plot draws at most {_MOST_PANELS} series; this is {panels}")
    if not comm.broadcast_object(os.access(path if path.exists() else path.parent, os.W_OK)):
        raise click.UsageError(f"--plot cannot write {path}: the folder is missing or read-only")


def _draw(path: Path, title: str, results: list[Measurement]) -> None:
    from . import plot

    panels: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        case = result.case
        work = " ".join(filter(None, [case.op.name, str(case.dtype), case.reduction, case.mode]))
        for name, timing in result.timings.items():
            # A barrier has no size, but a logarithmic axis needs one.
            panels[work][name][max(case.nbytes, 1)] = timing.seconds * 1e6
    plot.draw(path, title, panels)
