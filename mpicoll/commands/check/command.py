"""`mpicoll check` and `mpicoll info`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from ...communicator import Communicator
from ...errors import MpicollError, name_ranks
from ...runtime import launch
from ...settings import UNSET
from ...world import init
from ..bench.suite import check_fits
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
    format_table,
    json_option,
)
from . import speeds, survey, values, verdicts
from .speeds import Speed
from .survey import BackendState
from .values import Outcome

_TIMEOUT = 60.0
_MOST_LINKS_SHOWN = 10


@click.command("info", cls=RankCommand)
@json_option
def info(as_json: bool) -> None:
    """Show the MPI library, the launcher, the hosts and which backends can be used."""
    variables = {k: v for k, v in sorted(os.environ.items()) if k.startswith("MPICOLL_")}
    with _start() as world:
        hosts = survey.hosts(world)
        states = [state for state, _ in survey.backends(world)]
        with world.dup(backend="auto") as comm:
            auto = comm.backend
        if world.rank:
            return
        found: dict[str, Any] = survey.software() | {"environment": variables}
    if as_json:
        echo_json({**found, "hosts": hosts, "backends": list(map(asdict, states)), "auto": auto})
        return
    mpi = found["mpi"]
    rows = [
        ["versions", ", ".join(" ".join(pair) for pair in found["versions"].items())],
        ["MPI", f"{mpi['library']}, thread level {mpi['thread_level']}"],
        ["library", mpi["path"] or "linked into mpi4py"],
        ["mpiexec", mpi["mpiexec"] or "none found for this library"],
        ["started by", found["started_by"] or "no launcher, so this is a world of one rank"],
        *(["setting", f"{name}={value}"] for name, value in found["environment"].items()),
        *(["host", f"{name_ranks(h['ranks'], world.hosts)}; cores: {h['cores']}"] for h in hosts),
        ["auto picks", f"{auto}, for arrays in host memory"],
    ]
    backends = [["backend", "usable", "why"]]
    for state in states:
        backends.append([state.name, "yes" if state.usable else "no", state.reason])
        backends += [["", "", device] for device in state.devices]
    echo(f"{format_table(rows)}\n\n{format_table(backends)}")


@click.command("check", cls=RankCommand, context_settings={"show_default": True})
@click.option(
    "--require",
    type=Names(),
    default=(),
    metavar="BACKENDS",
    callback=lambda ctx, param, names: [check_backend(ctx, param, name) for name in names],
    help="Exit with 3 unless all ranks can use these.",
)
@click.option(
    "--expect-hosts",
    type=click.IntRange(1),
    metavar="N",
    help="Exit with 1 unless the ranks are on N hosts.",
)
@click.option(
    "--timeout",
    type=Positive(),
    metavar="SECONDS",
    help=f"Exit with 1 after this long without progress; MPICOLL_TIMEOUT or {_TIMEOUT:g}.",
)
@click.option(
    "--min-busbw",
    type=Positive(),
    metavar="GB/S",
    help="Exit with 4 if a host's or the whole job's allreduce has less bus bandwidth.",
)
@click.option(
    "--max-slowdown",
    type=Positive(above=1),
    metavar="FACTOR",
    help="Exit with 4 if a host or link is this much slower than the rest. "
    f"Without it, a factor of {verdicts.NOTABLE_SLOWDOWN:g} gives a warning.",
)
@click.option("--size", type=Sizes(), default="4M", help="At which speeds are measured.")
@json_option
def check(timeout: float | None, as_json: bool, **demands: Any) -> ExitStatus:
    """Verify each collective on each usable backend, and time each host and link."""
    try:
        with _start(timeout) as world:
            return _check(world, as_json, **demands)
    except MpicollError as error:
        if as_json:
            status = ExitStatus.of(error).name.lower()
            echo_json({"status": status, "problems": [str(error)], "warnings": []})
        raise


def _check(
    world: Communicator,
    as_json: bool,
    require: list[str],
    expect_hosts: int | None,
    min_busbw: float | None,
    max_slowdown: float | None,
    size: int,
) -> ExitStatus:
    check_fits(world, size)
    states: list[BackendState] = []
    outcomes: list[Outcome] = []
    for state, comm in survey.backends(world):
        states.append(state)
        outcomes += values.check_backend(world, comm, state.name) if comm else []
    with world.dup(backend="auto") as comm:
        timed = speeds.measure(comm, size)
    hosts = survey.hosts(world)
    failures = list(verdicts.wrong_values(outcomes, timed, world.hosts))
    if expect_hosts not in (None, len(hosts)):
        names = ", ".join(host["name"] for host in hosts)
        failures.append(f"expected {expect_hosts} host(s), but found {len(hosts)}: {names}")
    lagging = list(verdicts.laggards(timed, max_slowdown or verdicts.NOTABLE_SLOWDOWN))
    warnings = [] if max_slowdown else lagging
    problems = {
        ExitStatus.FAILED: failures,
        ExitStatus.UNAVAILABLE: [
            f"backend {state.name} is required, but cannot be used: {state.reason}"
            for state in states
            if state.name in require and not state.usable
        ],
        ExitStatus.TOO_SLOW: [
            *verdicts.below(timed, min_busbw or 0),
            *lagging * bool(max_slowdown),
        ],
    }
    status = next((status for status, found in problems.items() if found), ExitStatus.OK)
    sentences = [sentence for found in problems.values() for sentence in found]
    if as_json:
        report = {
            "status": status.name.lower(),
            "problems": sentences,
            "warnings": warnings,
            "mpi": launch.library_name(),
            "hosts": hosts,
            "backends": list(map(asdict, states)),
            "results": list(map(asdict, outcomes)),
            "speeds": list(map(asdict, timed)),
        }
        echo_json(report)
        return status
    echo(f"{launch.library_name()}: {describe_world(world.hosts)}\n")
    echo(f"{_values_table(states, outcomes)}\n\n{_speeds_table(timed, size)}\n")
    for line in [*(f"warning: {each}" for each in warnings), *(f"FAILED: {s}" for s in sentences)]:
        echo(line)
    if not status:
        echo(f"OK: all values are right on {', '.join(s.name for s in states if s.usable)}")
    return status


def _start(timeout: float | None = None) -> Communicator:
    """Ring 0 on the reference, which is trusted with the verdicts on the other backends."""
    usual = UNSET if os.getenv("MPICOLL_TIMEOUT", "").strip() else _TIMEOUT
    return init(backend="reference", timeout=timeout or usual)


def _values_table(states: Sequence[BackendState], outcomes: Sequence[Outcome]) -> str:
    usable = [state.name for state in states if state.usable]
    cells: dict[str, dict[str, str]] = {}
    for each in outcomes:
        path = "" if each.path == "native" else f" ({each.path})"
        cells.setdefault(each.op, {})[each.backend] = "WRONG" if each.wrong_ranks else f"ok{path}"
    rows = [[op, *(found.get(name, "-") for name in usable)] for op, found in cells.items()]
    notes = [f"{state.name} is not usable: {state.reason}" for state in states if not state.usable]
    return "\n".join([format_table([["", *usable], *rows]), *[""] * bool(notes), *notes])


def _speeds_table(timed: Sequence[Speed], size: int) -> str:
    links = sorted((s for s in timed if s.kind == speeds.LINK), key=lambda link: link.bandwidth)
    hidden = set(links[_MOST_LINKS_SHOWN:])
    rows = [[f"at {format_size(size)}", "GB/s"]]
    rows += [[str(speed), f"{speed.bandwidth:.3g}"] for speed in timed if speed not in hidden]
    rows += [[f"{len(hidden)} faster links", ""]] * bool(hidden)
    return format_table(rows)
