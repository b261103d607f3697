"""Scenarios in which the program's code runs in the midst of mpicoll's, or MPI works beside it."""

import gc
import math
import random
import signal
import sys
import time
import weakref
from contextlib import contextmanager, suppress
from unittest.mock import patch

import numpy as np

import mpicoll
from mpicoll import MpicollError
from mpicoll.dispatch import service
from mpicoll.transport import waiting
from tests.jobs.faults.ordering import once_waiting
from tests.jobs.faults.scenarios import scenario, still_works
from tests.jobs.faults.waits import CULPRIT, SMALL, meet_outside_mpicoll, raises, warm_up


@contextmanager
def alarms(handler, first, interval=0):
    signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, first, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def no_ring_or_error_left_behind(comm):
    before, ignored = set(service.open_services), []
    with patch.object(sys, "unraisablehook", ignored.append):
        yield
        gc.collect()
    deadline = time.monotonic() + 30
    while set(service.open_services) - before:
        assert time.monotonic() < deadline, "some rings were never closed"
        time.sleep(0.01)
    assert not ignored, ignored[0].exc_value
    still_works(comm)


class Cycle:
    def __init__(self, ring):
        self.itself = self
        weakref.finalize(self, ring.close)


@scenario
def finalizers_close_rings_at_any_moment(comm):
    usual, chance = gc.get_threshold(), random.Random(comm.rank)
    try:
        with no_ring_or_error_left_behind(comm):
            for step in range(200):
                owner = Cycle(ring := comm.dup())
                total = ring.allreduce(step + comm.rank, async_op=True)
                gc.set_threshold(chance.randrange(1, 200), 1, 1000)
                del owner
                assert comm.allreduce(step) == 3 * step and total.wait() == 3 * step + 3
    finally:
        gc.set_threshold(*usual)


@scenario
def a_signal_handler_closes_rings_at_any_moment(comm):
    with no_ring_or_error_left_behind(comm):
        rings = [comm.dup() for _ in range(40)]
        with alarms(lambda: rings and rings.pop().close(), 0.001, 0.002):
            while comm.allreduce(len(rings), "max"):
                comm.dup().close()


@scenario
def a_signal_handler_closes_the_ring_whose_call_it_interrupts(comm):
    calls = {
        "allreduce": lambda ring: ring.allreduce(SMALL),
        "sendrecv": lambda ring: 3 * ring.sendrecv(SMALL, (ring.rank + 1) % 3, (ring.rank - 1) % 3),
        "async": lambda ring: ring.allreduce(SMALL, async_op=True).wait(),
    }
    for call in calls.values():
        with no_ring_or_error_left_behind(comm), comm.dup() as ring:
            warm_up(ring)
            if comm.rank == 2:

                def close(ring=ring):
                    ring.close()
                    meet_outside_mpicoll()

                alarm = once_waiting(lambda: signal.setitimer(signal.ITIMER_REAL, 0.1))
                with alarms(close, 0), alarm:
                    assert np.array_equal(call(ring), 3 * SMALL)
                with raises(MpicollError, "is closed"):
                    ring.barrier()
            else:
                meet_outside_mpicoll()
                assert np.array_equal(call(ring), 3 * SMALL)


@scenario
def a_signal_handler_sends_on_a_ring_of_its_own(comm):
    after, before, sent = (comm.rank + 1) % 3, (comm.rank - 1) % 3, []

    def report():
        if not sent or sent[-1] is not None:  # Alarms can interrupt their own handler.
            sent.append(None)
            own.send(len(sent), after)
            sent[-1] = len(sent)

    with comm.dup() as own:
        with alarms(report, 0.001, 0.001):
            while comm.allreduce(len(sent), "min") < 100:
                assert comm.sendrecv(comm.rank, after, before) == before
                time.sleep(0.003 * (comm.rank == CULPRIT))
        count = comm.sendrecv(len(sent), after, before)
        assert [own.recv(before) for _ in range(count)] == list(range(1, count + 1))
        own.barrier()


@scenario
def ctrl_c_anywhere_in_a_waits_poll_spares_an_idle_ring(comm):
    def poll_and_interrupt(events):
        """Python looks for signals at the start of a function, and after a call of C."""

        def count(frame, event, argument):
            nonlocal events
            events -= event in ("call", "c_return")
            if events < 0:
                raise KeyboardInterrupt

        backoff = waiting.Backoff()
        with suppress(KeyboardInterrupt):
            sys.setprofile(count)
            backoff.idle("a test")
            events = math.inf
            sys.setprofile(None)
        return events < 0

    after, before, events = (comm.rank + 1) % 3, (comm.rank - 1) % 3, 0
    with comm.dup() as idle:
        while comm.allreduce(poll_and_interrupt(events), "max"):
            events += 1
        assert events > 10 and idle.sendrecv(idle.rank, after, before) == before
        still_works(idle)


@scenario
def queued_work_that_closes_another_ring_waits_for_its_calls(comm):
    def work():
        time.sleep(0.1 * (comm.rank == CULPRIT))
        with other:
            other.allreduce(SMALL, out=total, async_op=True)
        return total.copy()

    other, total = comm.dup(), np.zeros(3)
    assert np.array_equal(comm.enqueue(work).wait(), 3 * SMALL)
    with raises(ValueError, "unknown ring_id"):
        mpicoll.get_comm(other.ring_id)


@scenario
def a_wait_moves_the_programs_own_transfer_without_sleeping_for_each_piece(comm):
    """MPICH needs a thousand polls for it, and a sleeping rank has about two for each turn."""
    from mpi4py import MPI

    x, turns = np.arange(2 << 20, dtype="f8"), []
    strided = MPI.DOUBLE.Create_vector(len(x) // 2, 1, 2).Commit()
    rest = waiting.Backoff._rest
    warm_up(comm)
    if comm.rank == 0:
        request = MPI.COMM_WORLD.Isend([x, 1, strided], CULPRIT)
        with patch.object(waiting.Backoff, "_rest", lambda *a: turns.append(1) or 0.01 + rest(*a)):
            comm.barrier()
        request.Wait()
        assert len(turns) < 150, len(turns)
    else:
        if comm.rank == CULPRIT:
            MPI.COMM_WORLD.Recv(got := np.empty(len(x) // 2), 0)
            assert np.array_equal(got, x[::2])
        comm.barrier()
    strided.Free()
