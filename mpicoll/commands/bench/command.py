"""`mpicoll bench`."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any

import click
import numpy as np

from ... import dtypes, world
from ..._version import __version__
from ...collectives import BARRIER
from ...communicator import Communicator
from ...errors import UnavailableError
from ...kernels.registry import AUTO
from ...runtime import launch
from ...settings import Settings
from ..commandline import (
    ExitStatus,
    Names,
    Positive,
    RankCommand,
    Sizes,
    check_backend,
    describe_world,
    echo,
    echo_json,
    format_size,
    json_option,
)
from . import report
from .cases import IN_PLACE, MODES, OPS, OUT_OF_PLACE, ROUNDTRIP, Case
from .suite import PEERS, Result, Suite, check_fits
from .timing import Method

_OP_ALIASES = {
    **{f"all_{name}": f"all{name}" for name in ("reduce", "gather", "gatherv")},
    **{"all_to_all": "alltoall", "bcast": "broadcast", "pingpong": "roundtrip"},
}
_TYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16"}
_FIRST_SIZE, _LAST_SIZE = 8, 64 << 20
_MOST_SIZES = 1000
_MOST_PANELS = 32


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


@click.command("bench", cls=RankCommand, context_settings={"show_default": True})
@click.argument("ops", nargs=-1, type=Names(list(OPS), _OP_ALIASES))
@click.option("-b", "--minbytes", type=Sizes(), help="The first size.  [default: 8]")
@click.option("-e", "--maxbytes", type=Sizes(), help="The last size.  [default: 64M]")
@click.option(
    "-f",
    "--stepfactor",
    type=Positive(above=1),
    default=2,
    help="From one size to the next.",
)
@click.option("-s", "--sizes", type=Sizes(many=True), help="These sizes, in place of -b -e -f.")
@click.option(
    "-d",
    "--datatype",
    "types",
    type=Names([str(dtype) for dtype in dtypes.REDUCIBLE], _TYPE_ALIASES),
    default="float32",
    help="Dtypes, or all.",
)
@click.option(
    "-o",
    "--op",
    "reductions",
    type=Names(list(dtypes.REDUCTIONS)),
    default="sum",
    help="Reductions, or all.",
)
@click.option("-r", "--root", default="all", help="A rank, or all to take each in turn.")
@click.option(
    "-m",
    "--mode",
    "modes",
    type=Names(MODES),
    default=f"{OUT_OF_PLACE},{IN_PLACE}",
    help=f"How arrays are passed: {', '.join(MODES)}.",
)
@click.option("--shared", is_flag=True, help="Give mpicoll arrays from comm.empty.")
@click.option("--backend", callback=check_backend, help="[default: MPICOLL_BACKEND, or auto]")
@click.option("--vs", "peers", type=Names(PEERS), default=(), help=f"Also time {', '.join(PEERS)}.")
@click.option("--memcpy/--no-memcpy", default=True, help="Also time a local copy of each size.")
@click.option("-w", "--warmup_iters", "warmup", type=click.IntRange(0), help="Untimed calls.")
@click.option("--iters", "calls", type=click.IntRange(1, 10**7), help="Calls in each repeat.")
@click.option(
    "--repeat-ms",
    type=Positive(),
    default=Method.repeat_seconds * 1e3,
    help="Without --iters, the length of a repeat.",
)
@click.option("--repeats", type=click.IntRange(1), default=Method.repeats, help="For the median.")
@click.option("-c", "--check", type=click.IntRange(0), default=1, help="0 verifies no values.")
@click.option("-I", "--per_iter_timing", "spread", is_flag=True, help="Add single calls' spread.")
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_check_plot,
    help="Draw latency and bandwidth against size.",
)
@json_option
def command(
    *,
    backend: str | None,
    peers: list[str],
    memcpy: bool,
    warmup: int | None,
    calls: int | None,
    repeat_ms: float,
    repeats: int,
    check: int,
    spread: bool,
    plot_path: Path | None,
    as_json: bool,
    **selection: Any,
) -> ExitStatus:
    """Time collectives and verify their values.

    OPS are allreduce (the default), any other collective, allreduce_many, sendrecv, roundtrip, or
    all. Lists take commas, and sizes take K, M and G. A ratio is a peer's time over mpicoll's.
    """
    method = Method(repeats, repeat_ms / 1e3, calls, warmup, bool(check), spread)
    table = report.Table(selection["modes"], peers, spread, memcpy)
    say = (lambda text: None) if as_json else echo
    results: list[Result] = []
    backend = backend or Settings.from_environment().backend
    with world.init(backend=AUTO) as pacer, pacer.dup(backend=backend) as comm:
        backend = comm.backend if backend == AUTO else backend
        title = f"mpicoll {__version__}, backend {backend}, {launch.library_name()}"
        series = _select(comm, **selection)
        check_fits(comm, max(rows[-1][0].nbytes for rows in series))
        if plot_path:
            _check_plot_fits(comm, plot_path, len(series) * len(selection["modes"]))
        with Suite(comm, pacer, method, peers) as suite:
            say(f"# {title}: {describe_world(comm.hosts)}")
            for rows in series:
                say(f"#\n# {rows[0][0].op.name}\n{table.heading()}")
                for cases in rows:
                    row = [suite.measure(case, memcpy and case is cases[0]) for case in cases]
                    say(table.row(row))
                    results += row
        say(table.footer(results))
        if as_json:
            setting = {"mpi": launch.library_name(), "backend": backend, "hosts": comm.hosts}
            records = [report.record(result) for result in results]
            echo_json({**setting, "shared": selection["shared"], "results": records})
        if plot_path and comm.rank == 0:
            _draw(plot_path, f"{title}, {comm.size} rank(s)", results)
    return ExitStatus.FAILED if report.count_wrong(results) else ExitStatus.OK


def _select(
    comm: Communicator,
    ops: Sequence[list[str]],
    types: list[str],
    reductions: list[str],
    modes: list[str],
    root: str,
    shared: bool,
    **sizing: Any,
) -> list[list[list[Case]]]:
    """The cases of each row of each table."""
    sizes, series = _sizes(**sizing), {}
    for name, dtype, reduction in product(chain(*ops or [["allreduce"]]), types, reductions):
        op = OPS[name]
        first = Case(op, np.dtype(dtype), None, 0, comm.size, modes[0], shared, _root(root, comm))
        if op is BARRIER:
            series[name, "", ""] = [[replace(first, mode=OUT_OF_PLACE)]]
        elif op.reduces and first.dtype not in dtypes.REDUCTIONS[reduction]:
            continue
        elif op is not ROUNDTRIP or comm.size > 1:
            first = replace(first, reduction=reduction if op.reduces else None)
            cases = (replace(first, asked_bytes=size) for size in sizes)
            series[name, dtype, first.reduction or ""] = [
                [replace(case, mode=mode) for mode in modes]
                for case in {case.count: case for case in cases}.values()
            ]
    if not series:
        undefined = f"{', '.join(reductions)} is not defined for {', '.join(types)}"
        raise click.UsageError("roundtrip needs 2 ranks" if name == ROUNDTRIP.name else undefined)
    return list(series.values())


def _sizes(
    minbytes: int | None, maxbytes: int | None, stepfactor: float, sizes: list[int] | None
) -> list[int]:
    if sizes:
        if minbytes or maxbytes:
            raise click.UsageError("give either --sizes, or --minbytes and --maxbytes")
        return sorted(sizes)
    last = maxbytes or max(_LAST_SIZE, minbytes or 0)
    found = [minbytes or min(_FIRST_SIZE, last)]
    if found[0] > last:
        raise click.UsageError(
            f"--minbytes ({format_size(found[0])}) is above --maxbytes ({format_size(last)})"
        )
    while (size := max(found[-1] * stepfactor, found[-1] + 1)) <= last:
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


def _draw(path: Path, title: str, results: list[Result]) -> None:
    from . import plot

    panels: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        case = result.case
        work = " ".join(filter(None, [case.op.name, str(case.dtype), case.reduction, case.mode]))
        for name, timing in result.timings.items():
            # A barrier has no size, but a logarithmic axis needs one.
            panels[work][name][max(case.nbytes, 1)] = timing.seconds * 1e6
    plot.draw(path, title, panels)
