"""A process that follows the run, and reports it if a backend takes the job down.

When one rank crashes, launchers kill the others without warning, so no rank can be relied on to
say which case it was. Rank 0 tells this process, which the launcher does not know of.
"""

import fcntl
import os
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from .compare import Fault
from .outputs import Outputs
from .results import Report, Result

GRACE = 2.0
"""Seconds for ranks that can still answer to do so, once time is up."""
HUNG = "the backend hung"
CRASHED = "a rank crashed or was killed"
REPORT_VARIABLE = "MPICOLL_WITNESS_FILE"
"""Names the file from which `mpicoll conformance -n`, the supervisor, prints the report."""
_MAIN = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from mpicoll.conformance.witness import follow; follow(int(sys.argv[2]))"
)


class Witness:
    """Rank 0's end."""

    def __init__(self, outputs: Outputs, report: Report) -> None:
        self._line, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, Path(__file__).parents[2], str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._line.send((outputs, report))
        self._line.recv()

    def update(self, report: Report) -> None:
        """Replace the report so far."""
        self._line.send(report)

    def begin(self, result: Result) -> None:
        """Say what is about to be tried."""
        self._line.send(("begin", result))

    def end(self, result: Result | None) -> None:
        """Say that it is over, and what to add to the report."""
        self._line.send(("end", result))

    def conclude(self, report: Report | None) -> None:
        """Have the process publish a report that was cut short, and wait for that."""
        if not self._line.closed:
            with self._line, suppress(BrokenPipeError):
                self._line.send(report)
            self._process.wait()

    def dismiss(self) -> None:
        """Let the process end without a word."""
        self.conclude(None)


def follow(descriptor: int) -> None:
    """The witness's own end."""
    line = Connection(descriptor)
    outputs, report = line.recv()
    _print_through_supervisor()
    line.send("ready")
    current, since = None, time.monotonic()
    with suppress(EOFError, OSError):
        # A hang is reported just before the ranks' own timers end the job.
        while line.poll(None if current is None else report.options.timeout + 2.5 * GRACE):
            match line.recv():
                case None:
                    return
                case Report() as report:
                    pass
                case "begin", current:
                    since = time.monotonic()
                case "end", result:
                    report.results += [result] if result else []
                    current, since = None, time.monotonic()
    if report.stopped is None:
        current = current or Result("between cases", None)
        current.status, current.seconds = "failed", time.monotonic() - since
        hung = current.seconds >= report.options.timeout
        report.stopped = HUNG if hung else CRASHED
        current.faults = [Fault(f"{HUNG} for {current.seconds:.0f} s" if hung else CRASHED)]
        report.results.append(current)
    with suppress(OSError):
        os.write(2, b"\n")  # The progress bar's line is still open.
    outputs.publish(report)


def _print_through_supervisor() -> None:
    """Send standard output to the supervisor, if one is on this host, and have it wait for it."""
    with suppress(KeyError, OSError):
        words = os.open(os.environ[REPORT_VARIABLE], os.O_WRONLY | os.O_NOFOLLOW)
        fcntl.flock(words, fcntl.LOCK_EX)
        os.dup2(words, sys.stdout.fileno())
