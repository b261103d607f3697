"""`mpicoll conformance`, and the supervision of its ranks."""

import faulthandler
import fcntl
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NoReturn

import click
from click import option

from ...conformance import catalogue
from ...conformance.cases import ALL_CALLS, DTYPES, Case
from ...conformance.outputs import Outputs
from ...conformance.results import DEFAULT_TIMEOUT, Options
from ...conformance.suite import BadRequest, Suite
from ...conformance.text import ProgressBar
from ...conformance.witness import REPORT_VARIABLE
from ...dtypes import REDUCTIONS
from ...runtime import launch
from ...settings import Settings
from .. import commandline as cli
from ..commandline import FILE, ExitStatus, Names, echo, list_option

_MOST_EXCEPTIONS = 10
"""Each costs a restart of the backend."""
_SECONDS = click.FloatRange(0, 86400, min_open=True)
_LIBRARIES = click.Choice(["cupy", "torch", "paddle"], case_sensitive=False)


class SupervisedCommand(cli.RankCommand):
    """A command whose `-n` waits for the launcher, and then for the witness.

    After a crash a launcher may exit, with a status of its own, before the witness has spoken. So
    the witness leaves its report in a file, and this process prints it.
    """

    def start_ranks(self, count: int, command: Sequence[str]) -> NoReturn:
        mpiexec = launch.find_mpiexec()
        forwarded: list[int] = []

        def forward(number: int, frame: object) -> None:
            forwarded.append(number)
            job.send_signal(number)

        with tempfile.NamedTemporaryFile(prefix="mpicoll-") as words:
            environment = launch.launch_environment(mpiexec) | {REPORT_VARIABLE: words.name}
            job = subprocess.Popen([mpiexec, "-n", str(count), *command], env=environment)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, forward)
            status = job.wait()
            fcntl.flock(words, fcntl.LOCK_EX)
            if sys.stdout.buffer.write(words.read()):
                status = ExitStatus.FAILED
        sys.exit(128 + forwarded[0] if forwarded else status)


@cli.rank_command("conformance", SupervisedCommand)
@cli.backend_option
@option("--full", is_flag=True, help="Run many more combinations, and larger arrays.")
@list_option("--call", "calls", type=Names(ALL_CALLS), help="Only these calls.")
@list_option("-d", "--dtype", "--datatype", "dtypes", type=Names(DTYPES), help="Only these dtypes.")
@list_option("-o", "--op", "ops", type=Names(REDUCTIONS), help="Only these reductions.")
@list_option("--case", "patterns", type=Names(), metavar="IDS", help="Only these; * matches any.")
@option("--list", is_flag=True, help="Print the cases' ids and run nothing.")
@option("--require-native", is_flag=True, help="Fail cases that run widened or staged.")
@option("--known-failures", type=FILE, multiple=True, help="Cases that may fail, or are skipped.")
@option("--arrays", type=_LIBRARIES, help="Pass a device backend this library's arrays.")
@option("--seed", type=int, default=0, help="Draw other inputs.")
@option("--timeout", type=_SECONDS, default=DEFAULT_TIMEOUT, help="Seconds until a case is hung.")
@option("-x", "--exitfirst", is_flag=True, help="Stop at the first failure.")
@option("--progress/--no-progress", default=True, help="Draw a bar on standard error.")
@cli.json_option
@option("--json-file", type=FILE, help="Write the JSON report here.")
@option("--junit", type=FILE, help="Write a JUnit XML report here.")
def command(backend: str | None, as_json: bool, **asked: Any) -> ExitStatus:
    """Hold a backend to the reference, on seeded inputs with edge values."""
    filters = [asked[name] for name in ("patterns", "calls", "dtypes", "ops")]
    cases = catalogue.select(asked["full"], *filters)
    unmatched = catalogue.unmatched(cases, *filters)
    if asked["list"]:
        echo("\n".join(case.id for case in cases))
        for each in unmatched:
            echo(f"{each} matches no case", err=True)
        return ExitStatus.OK if cases else ExitStatus.FAILED
    faulthandler.enable()
    outputs = Outputs("json" if as_json else "text", asked["json_file"], asked["junit"], unmatched)
    chosen = {name: asked[name] for name in ("seed", "timeout", "require_native", "arrays")}
    options = Options(backend or Settings.from_environment().backend, **chosen)
    try:
        with Suite(options, outputs, asked["known_failures"]) as suite:
            bar = asked["progress"] and suite.rank == 0
            _run(suite, suite.plan(cases), asked["exitfirst"], bar)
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
