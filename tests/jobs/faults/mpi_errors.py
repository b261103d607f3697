"""Scenarios in which MPI itself reports an error, with no rank lost."""

import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

import mpicoll
from mpicoll import PeerError
from mpicoll.transport import losses
from tests.jobs.faults.scenarios import is_broken, scenario
from tests.jobs.faults.waits import CULPRIT, WAITS, meet_outside_mpicoll, raises


def apart():
    """A ring on an MPI communicator of its own, so that its errors reach no other."""
    from mpi4py import MPI

    return mpicoll.init(MPI.COMM_WORLD, backend="reference", timeout=20)


class _Patchable:
    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self._wrapped, name)


@contextmanager
def failing_once(ring, method):
    """The main thread's next use of `method` on the ring's MPI communicator raises."""
    from mpi4py import MPI

    family, errors = ring._engine.ring.family, [MPI.Exception(MPI.ERR_OTHER)]
    holder, envelopes = family, ring._engine.ring.mailbox.core.box.envelope_tag
    if method == "Iprobe":  # How the mailbox looks for messages.
        holder = family.mpi = _Patchable(family.mpi)
    works = getattr(holder, method)

    def fails(*arguments):
        is_chosen = holder is family or arguments == (MPI.ANY_SOURCE, envelopes)
        if errors and is_chosen and threading.current_thread() is threading.main_thread():
            raise errors.pop()
        return works(*arguments)

    with patch.object(holder, method, fails), patch.object(losses, "_CAUSE_TIME", 0.05):
        yield


@scenario
def an_error_of_mpi_in_any_wait_breaks_the_ring_on_all(comm):
    for method in ("notices", "Iprobe"):
        for name in ("barrier", "recv", "async recv", "split"):
            with apart() as ring:
                meet_outside_mpicoll()
                if ring.rank == 0:
                    with failing_once(ring, method), raises(PeerError, "MPI failed"):
                        WAITS[name](ring)
                meet_outside_mpicoll()
                with raises(PeerError, "MPI said to rank 0 on"):
                    ring.recv((ring.rank + 1) % ring.size)
                is_broken(ring, PeerError)
                meet_outside_mpicoll()


@scenario
def ctrl_c_in_the_search_for_a_lost_rank_still_breaks_the_ring(comm):
    with apart() as ring:
        meet_outside_mpicoll()
        if ring.rank == 0:
            work = ring.recv(CULPRIT, async_op=True)
            clock = patch.object(losses, "time", wraps=time)
            with failing_once(ring, "notices"), clock as interrupted, raises(KeyboardInterrupt):
                interrupted.monotonic.return_value = 0
                interrupted.sleep.side_effect = KeyboardInterrupt
                work.wait()
            with raises(PeerError, "MPI failed"):
                work.wait()
        with raises(PeerError, "MPI said to rank 0 on"):
            ring.recv((ring.rank + 1) % ring.size)
        meet_outside_mpicoll()
