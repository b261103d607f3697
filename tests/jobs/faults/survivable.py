"""Failures that break a ring but not the job, so that one job of 3 ranks can hold them all.

Each gets a ring of its own. Rank 0 prints a JSON line for each, with the ranks' tracebacks.
"""

import json
import sys
import traceback

import mpicoll
from tests.jobs.faults import absences, misuse, mpi_errors, reentry  # noqa: F401  They register.
from tests.jobs.faults.scenarios import SCENARIOS
from tests.jobs.faults.waits import (
    say,
)


def main(backend, *names):
    world = mpicoll.init(backend="shm")
    for name in names or SCENARIOS:
        failure = None
        try:
            with world.dup(backend=backend) as comm:
                SCENARIOS[name](comm)
        except BaseException:
            failure = f"rank {world.rank}: {traceback.format_exc(limit=4)}"
            sys.stderr.write(failure)  # The others may never get to the report.
        failures = list(filter(None, world.allgather_object(failure)))
        if world.rank == 0:
            say(json.dumps([name, failures]))


if __name__ == "__main__":
    main(*sys.argv[1:])
