"""`mpicoll conformance`."""

import faulthandler
from pathlib import Path
from typing import Any

import click

from ...conformance.cases import CALLS, DTYPES, Case
from ...conformance.catalogue import select
from ...conformance.outputs import Outputs
from ...conformance.results import DEFAULT_TIMEOUT, Options
from ...conformance.suite import BadRequest, Suite
from ...conformance.text import ProgressBar
from ...dtypes import REDUCTIONS
from ..commandline import ExitStatus, Names, check_backend, echo, json_option
from .supervisor import SupervisedCommand

_MOST_EXCEPTIONS = 10
"""Each costs a restart of the backend."""
_A_DAY = 86400
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(cls=SupervisedCommand)
@click.option(
    "--backend",
    default="auto",
    envvar="MPICOLL_BACKEND",
    callback=check_backend,
    metavar="NAME",
    help="The backend to test; by default the one for host arrays.",
)
@click.option("--full", is_flag=True, help="Run many more combinations, and larger arrays.")
@click.option("--call", "calls", type=Names(CALLS), default=(), help="Only these calls.")
@click.option("--dtype", "dtypes", type=Names([*DTYPES]), default=(), help="Only these dtypes.")
@click.option("--op", "ops", type=Names([*REDUCTIONS]), default=(), help="Only these reductions.")
@click.option(
    "--case",
    "patterns",
    multiple=True,
    metavar="ID",
    help="Only this case, or those that match a pattern with *. May be repeated.",
)
@click.option("--list", "only_list", is_flag=True, help="Print the cases' ids and run nothing.")
@click.option("--require-native", is_flag=True, help="Fail cases that run widened or staged.")
@click.option(
    "--known-failures", type=_FILE, help="Cases that may fail, or are skipped: a pattern a line."
)
@click.option(
    "--arrays",
    type=click.Choice(["cupy", "torch", "paddle"], case_sensitive=False),
    help="Pass a device backend this library's arrays.",
)
@click.option("--seed", type=int, default=0, help="Draw other inputs.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, _A_DAY, min_open=True),
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="After this a case counts as hung.",
)
@click.option("-x", "--exitfirst", is_flag=True, help="Stop at the first failure.")
@click.option("--progress/--no-progress", default=True, help="Draw a bar on standard error.")
@json_option
@click.option("--json-file", type=_FILE, help="Write the JSON report here.")
@click.option("--junit", type=_FILE, help="Write a JUnit XML report here.")
def command(
    *,
    full: bool,
    calls: list[str],
    dtypes: list[str],
    ops: list[str],
    patterns: tuple[str, ...],
    only_list: bool,
    known_failures: Path | None,
    exitfirst: bool,
    progress: bool,
    as_json: bool,
    json_file: Path | None,
    junit: Path | None,
    **options: Any,
) -> ExitStatus:
    """Hold a backend to the reference, on seeded inputs with edge values."""
    cases = select(full, patterns, calls, dtypes, ops)
    if only_list:
        echo("\n".join(case.id for case in cases))
        return ExitStatus.OK if cases else ExitStatus.FAILED
    faulthandler.enable()
    outputs = Outputs("json" if as_json else "text", json_file, junit)
    try:
        with Suite(Options(**options), outputs, known_failures) as suite:
            _run(suite, suite.plan(cases), exitfirst, progress and suite.rank == 0)
    except BadRequest as error:
        raise click.UsageError(str(error)) from None
    return ExitStatus.OK if suite.report.ok else ExitStatus.FAILED


def _run(suite: Suite, cases: list[Case], exitfirst: bool, progress: bool) -> None:
    def draw(text: str) -> None:
        if progress and cases and text:
            click.echo(text, nl=False, err=True)

    bar, exceptions = ProgressBar(len(cases)), 0
    draw(bar.start())
    for case in cases:
        result = suite.run(case)
        draw(bar.advance(result))
        exceptions += any(fault.traceback for fault in result.faults)
        if exceptions == _MOST_EXCEPTIONS:
            suite.report.stopped = f"{exceptions} cases raised exceptions"
        elif exitfirst and result.status == "failed":
            suite.report.stopped = "of --exitfirst"
        if suite.report.stopped:
            break
    draw("\n")
