"""The register of survivable failures, and what their checks share."""

from mpicoll import MpicollError
from tests.jobs.faults.waits import (
    SMALL,
    raises,
)

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def still_works(comm):
    assert comm.allgather(comm.rank).tolist() == list(range(comm.size))


def is_broken(comm, kind=MpicollError):
    for call in (comm.barrier, lambda: comm.send(SMALL, 0), lambda: comm.barrier(async_op=True)):
        with raises(kind, "is broken"):
            call()
