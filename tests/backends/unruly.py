"""Backends that crash, hang, raise or do not start, and some that only look suspicious."""

import ctypes
import os
import signal
import time

import numpy as np

from mpicoll.backend import Backend, Support
from mpicoll.errors import UnavailableError
from tests.backends.wrong import Narrow


class Trapped(Narrow):
    """Sound until it meets int16, where the ranks in TRAPPED_RANKS spring the trap."""

    def reduce(self, call, x, out):
        if call.dtype == np.int16 and str(self.group.rank) in os.environ["TRAPPED_RANKS"]:
            self.spring()
        super().reduce(call, x, out)


class Crashes(Trapped):
    def spring(self):
        os.kill(os.getpid(), signal.SIGSEGV)


class Aborts(Trapped):
    def spring(self):
        from mpi4py import MPI

        MPI.COMM_WORLD.Abort(7)
        signal.pause()  # MPICH returns, and its launcher kills the rank a moment later.


class Hangs(Trapped):
    def spring(self):
        ctypes.PyDLL(None).sleep(600)  # with the GIL held


class Raises(Trapped):
    def spring(self):
        raise RuntimeError("status 17 <\x1b[0m> & more")


class HangsAtStart(Narrow):
    def __init__(self, group):
        super().__init__(group)
        time.sleep(600 * (group.rank == 1))


class FailsToClose(Narrow):
    def close(self):
        raise RuntimeError("still busy")


class SupportsNothing(Backend):
    pass


class Absent(Backend):
    @classmethod
    def probe(cls):
        raise UnavailableError("libabsent.so was not found")


class FromTheFuture(Backend):
    contract_version = 999


class AnyOrder(Narrow):
    """Conforms: it says that its order is its own, and reduces bool and complex numbers too."""

    exact_order = False

    def supports(self, collective, dtype, reduction):
        return Support("native", "any order") if collective.reduces else Support(None, "no")

    def fold(self, level, op):
        total = super().fold(level[::-1], "sum" if op == "avg" else op)
        if op == "avg":
            total.view(total.real.dtype)[:] *= 1 / len(level)
        return total
