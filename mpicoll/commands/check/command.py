"""`mpicoll check`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from click import IntRange, option

from ...communicator import Communicator
from ...errors import MpicollError, UnavailableError
from ...runtime import launch
from .. import commandline as cli
from ..bench.measuring import COPIES
from ..commandline import ExitStatus, Positive, echo, format_size, format_table
from ..info import BackendState, backends, describe_hosts, start
from . import speeds, values, verdicts
from .speeds import Speed
from .values import Outcome

_MOST_LINKS_SHOWN = 10


@cli.rank_command("check")
@cli.list_option("--require", type=cli.BackendNames(), help="Exit with 3 without these backends.")
@option("--expect-hosts", type=IntRange(1), metavar="N", help="Exit with 1 unless on N hosts.")
@option("--timeout", type=Positive(), help="Exit with 1 after so many seconds without progress.")
@option("--min-busbw", type=Positive(), help="Exit with 4 if a host or the job has fewer GB/s.")
@option("--max-slowdown", type=Positive(1), help="Exit with 4 if a host or link lags this much.")
@option("--size", type=cli.Sizes(), default="4M", help="At which speeds are measured.")
@cli.json_option
def check(timeout: float | None, as_json: bool, **demands: Any) -> ExitStatus:
    """Verify each collective on each usable backend, and time each host and link."""
    try:
        with start(timeout) as world:
            return _check(world, as_json, demands)
    except MpicollError as error:
        if as_json:
            status = "unavailable" if isinstance(error, UnavailableError) else "failed"
            cli.echo_json({"status": status, "problems": [str(error)], "warnings": []})
        raise


def _check(world: Communicator, as_json: bool, demands: dict[str, Any]) -> ExitStatus:
    size, expected, slowdown = demands["size"], demands["expect_hosts"], demands["max_slowdown"]
    cli.check_fits(world, size, COPIES)
    states: list[BackendState] = []
    outcomes: list[Outcome] = []
    for state, comm in backends(world):
        states.append(state)
        outcomes += values.check_backend(world, comm, state.name) if comm else []
    with world.dup(backend="auto") as comm:
        timed = speeds.measure_all(comm, size)
    hosts = describe_hosts(world)
    failures = list(verdicts.wrong_values(outcomes, timed, world.hosts))
    if expected not in (None, len(hosts)):
        names = ", ".join(host["name"] for host in hosts)
        failures.append(f"expected {expected} host(s), but found {len(hosts)}: {names}")
    lagging = list(verdicts.laggards(timed, slowdown or verdicts.NOTABLE_SLOWDOWN))
    warnings, too_slow = ([], lagging) if slowdown else (lagging, [])
    problems = {
        ExitStatus.FAILED: failures,
        ExitStatus.UNAVAILABLE: [
            f"backend {state.name} is required, but cannot be used: {state.reason}"
            for state in states
            if state.name in demands["require"] and not state.usable
        ],
        ExitStatus.TOO_SLOW: [*verdicts.below(timed, demands["min_busbw"] or 0), *too_slow],
    }
    status = next((status for status, found in problems.items() if found), ExitStatus.OK)
    sentences = [sentence for found in problems.values() for sentence in found]
    if as_json:
        report: dict[str, Any] = {"status": status.name.lower(), "problems": sentences}
        report |= {"warnings": warnings, "mpi": launch.library_name(), "hosts": hosts}
        lists: dict[str, Any] = {"backends": states, "results": outcomes, "speeds": timed}
        cli.echo_json(report | {name: list(map(asdict, each)) for name, each in lists.items()})
        return status
    echo(f"{launch.library_name()}: {cli.describe_world(world.hosts)}\n")
    echo(f"{_values_table(states, outcomes)}\n\n{_speeds_table(timed, size)}\n")
    for line in [*(f"warning: {each}" for each in warnings), *(f"FAILED: {s}" for s in sentences)]:
        echo(line)
    if not status:
        echo(f"OK: all values are right on {', '.join(s.name for s in states if s.usable)}")
    return status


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
