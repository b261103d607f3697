"""Holding a ring to the serial oracle, bit for bit."""

import numpy as np

from mpicoll.collectives import COLLECTIVES
from mpicoll.conformance import oracle
from mpicoll.conformance.cases import Case, Setting
from mpicoll.conformance.compare import difference
from mpicoll.conformance.inputs import values
from mpicoll.conformance.trial import perform

WITH_ARRAYS = [name for name in COLLECTIVES if name != "barrier"]
EVEN = [name for name in WITH_ARRAYS if not COLLECTIVES[name].uneven]
REDUCING = [name for name in WITH_ARRAYS if COLLECTIVES[name].reduces]

REPEATS = range(4)
"""shm learns a call the second time it comes, and replays it from the third."""


def check(comm, call, **how):
    """Run `Case(call, **how)`, repeatedly on a backend that replays: values, guards, inputs."""
    case = Case(call, **{"mode": "once" if comm.backend == "reference" else "repeated", **how})
    setting = Setting(case, comm.size)
    for round, (result, faults) in enumerate(perform(setting, comm)):
        faults.append(difference(result, setting.serial_result(comm.rank, round)))
        assert not any(faults), f"{case.id}, round {round}: {[str(f) for f in faults if f]}"


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def assert_same(found, expected, note=""):
    """Equal dtype (byte order aside), shape and bits."""
    fault = difference(found, expected)
    assert fault is None, f"{note}: {fault}"


def everyone(comm, shape, dtype="float32", seed=0):
    """Every rank's input."""
    return [values(shape, dtype, rank, seed) for rank in range(comm.size)]


def expected(comm, name, inputs, **options):
    """This rank's result, by the oracle."""
    return oracle.results(name, inputs, **options)[comm.rank]


def holding(comm, column, dtype, length=37):
    """An array filled with this rank's entry of `column`, long enough for vector code too."""
    return np.full(length, np.array(column[comm.rank]).astype(dtype), dtype)
