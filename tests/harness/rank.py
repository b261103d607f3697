"""The part of the harness that runs inside each rank.

A failure leaves the ranks out of step, so it ends the job; the driver starts another for the
remaining tests. Outcomes go to files, not over MPI, which may be the very thing that hangs.
"""

import faulthandler
import json
import os
import signal
import time
from pathlib import Path

import pytest

GRACE_SECONDS = 1  # for the other ranks to record a failure or a hang of their own


class Rank:
    """Records this rank's outcomes in `folder`; without one, prints its first failure."""

    def __init__(self, folder, hang_seconds):
        from mpi4py import MPI

        self.rank = MPI.COMM_WORLD.rank
        self.folder = folder and Path(folder)
        self.hang_seconds = hang_seconds
        self.stderr = open(os.dup(2), "w")  # noqa: SIM115 (open until the process ends)
        self.stacks = (self.folder / f"{self.rank}.stack").open("w") if folder else self.stderr
        self.outcome, self.text = "passed", ""
        if self.rank:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self.folder:
            by_id = {item.nodeid: item for item in items}
            items[:] = [by_id[name] for name in json.loads((self.folder / "plan").read_text())]

    def pytest_runtest_logstart(self):
        self.outcome, self.text = "passed", ""
        faulthandler.dump_traceback_later(self.hang_seconds, file=self.stacks)
        # The alarm ends the rank, and so the job, once the others have written their stacks too.
        signal.setitimer(signal.ITIMER_REAL, self.hang_seconds + GRACE_SECONDS)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            output = report.capstdout + report.capstderr
            self.end_job(report.nodeid, f"{report.longreprtext}\n{output}".rstrip())
        if report.skipped:
            self.outcome = "skipped"
            self.text = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]

    def pytest_runtest_logfinish(self, nodeid):
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.record(nodeid, self.outcome, self.text)

    def record(self, nodeid, outcome, text):
        if self.folder:
            with (self.folder / f"{self.rank}.jsonl").open("a") as log:
                print(json.dumps([nodeid, outcome, text]), file=log)

    def end_job(self, nodeid, text):
        self.record(nodeid, "failed", text)
        if self.folder:
            time.sleep(GRACE_SECONDS)
        else:
            time.sleep(GRACE_SECONDS * self.rank / 2)  # the lowest failing rank speaks for all
            print(f"\nFAILED on rank {self.rank}: {nodeid}\n{text}", file=self.stderr, flush=True)
        os._exit(1)
