"""Scenarios in which a rank leaves, stalls or is interrupted."""

import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from unittest.mock import patch

import numpy as np

import mpicoll
from mpicoll import CollectiveTimeoutError, MpicollError, PeerError
from mpicoll.transport import waiting
from mpicoll.transport.state import CALLS
from tests.jobs.faults.ordering import once_waiting, only_silent, stall_reports
from tests.jobs.faults.scenarios import is_broken, scenario, still_works
from tests.jobs.faults.waits import (
    CULPRIT,
    LARGE,
    SMALL,
    WAITS,
    meet_outside_mpicoll,
    raises,
    warm_up,
)

# On a loaded machine another rank may be late too.
BLAMED = re.compile(r"waiting for (rank [02] .*? and )?ranks? (0-)?1\b")


def in_every_wait(comm, culprit, check):
    """The other ranks run `check(name, ring)` for all WAITS at once, each on a ring and thread."""
    with ExitStack() as stack:
        rings = {name: stack.enter_context(comm.dup()) for name in WAITS}
        for ring in rings.values():
            warm_up(ring)
        try:
            if comm.rank == CULPRIT:
                culprit(rings.values())
            else:
                with ThreadPoolExecutor(len(rings)) as pool:
                    list(pool.map(check, rings, rings.values()))
        finally:
            meet_outside_mpicoll()


@scenario
def a_rank_closes_the_ring(comm):
    def check(name, ring):
        began = time.monotonic()
        with raises(PeerError, f"rank 1 on {comm.hosts[1]} left the ring"):
            WAITS[name](ring)
        assert time.monotonic() - began < 5, name
        is_broken(ring, PeerError)

    in_every_wait(comm, lambda rings: [ring.close() for ring in rings], check)
    still_works(comm)


@scenario
def what_a_rank_sent_before_it_left_still_arrives(comm):
    if comm.rank == CULPRIT:
        for tag in range(3):
            comm.send(SMALL + tag, 0, tag=tag)
        comm.close()
    meet_outside_mpicoll()
    if comm.rank == 0:
        for tag in (2, 0, 1):
            assert np.array_equal(comm.recv(CULPRIT, tag=tag), SMALL + tag)
    if comm.rank != CULPRIT:
        other = 2 - comm.rank
        assert comm.sendrecv(comm.rank, other, other) == other
        meet_outside_mpicoll()
        with raises(PeerError, "left the ring"):
            comm.recv(CULPRIT)
    else:
        meet_outside_mpicoll()


@scenario
def a_rank_stalls(comm):
    def check(name, ring):
        ring.timeout = 0.5
        with raises(CollectiveTimeoutError, "no progress for 0.5 s", "outside mpicoll") as caught:
            WAITS[name](ring)
        text = str(caught.error)
        assert BLAMED.search(text) and "allreduce(float32 (1048576,), op='sum')" in text, text
        is_broken(ring, CollectiveTimeoutError)

    in_every_wait(comm, list, check)
    still_works(comm)


@scenario
def a_late_rank_learns_that_the_others_gave_up(comm):
    warm_up(comm)
    if comm.rank != CULPRIT:
        comm.timeout = 0.1
        with raises(CollectiveTimeoutError):
            comm.allreduce(x := LARGE.copy(), out=x)
        x[:] = -1
    meet_outside_mpicoll()
    with raises(MpicollError, "is broken", "no progress for 0.1 s"):
        comm.allreduce(LARGE)


@scenario
def a_late_rank_never_gets_what_a_sender_wrote_after_giving_up(comm):
    def as_message(ring, x):
        ring.send(x, CULPRIT) if ring.rank == 0 else ring.recv(0, out=x)

    def as_a_backend_does(ring, x):
        ring._engine.group.transfer(*([(CULPRIT, x)], []) if ring.rank == 0 else ([], [(0, x)]))

    for move in (as_message, as_a_backend_does):
        with comm.dup() as ring:
            x = LARGE.copy()
            meet_outside_mpicoll()
            if comm.rank == 0:
                ring.timeout = 0.1
                with suppress(CollectiveTimeoutError):  # Not where MPI takes a copy.
                    move(ring, x)
                x[:] = -1
            meet_outside_mpicoll()
            try:
                if comm.rank == CULPRIT:
                    with suppress(CollectiveTimeoutError):
                        move(ring, x)
                        assert np.array_equal(x, LARGE)
            finally:
                meet_outside_mpicoll()


@scenario
def a_late_rank_never_writes_to_the_result_of_one_that_gave_up(comm):
    def into_shared_arrays(ring, x):
        ring.allreduce(x, out=x)

    def as_a_backend_does(ring, x):
        if ring.rank != 2:
            ring._engine.group.transfer(*([(0, x)], []) if ring.rank else ([], [(CULPRIT, x)]))

    for move, length in ((into_shared_arrays, 1 << 16), (as_a_backend_does, 4)):
        with comm.dup() as ring:
            (x := ring.empty(length))[:] = 1
            for _ in range(3):
                ring.allreduce(x, "max", out=x)
                ring.allreduce(x, out=x)
            meet_outside_mpicoll()
            if comm.rank != CULPRIT:
                ring.timeout = 0.1
                with suppress(CollectiveTimeoutError):
                    move(ring, x)
                x[:] = -1
            meet_outside_mpicoll()
            if comm.rank == CULPRIT:
                with suppress(CollectiveTimeoutError):
                    move(ring, x)
            meet_outside_mpicoll()
            assert comm.rank == CULPRIT or (x == -1).all()


@scenario
def queued_calls_end_after_ctrl_c_has_ended_the_first(comm):
    def interrupt():
        time.sleep(0.05)  # For the stream's thread to find the turn taken, and sleep again.
        raise KeyboardInterrupt

    for _ in range(3):
        with comm.subgroup([comm.rank]) as ring:
            first, second = ring.enqueue(interrupt), ring.barrier(async_op=True)
            with raises(KeyboardInterrupt | MpicollError):
                first.wait()
            with raises(MpicollError, "is broken"):
                mpicoll.wait_any([second], 10).wait()


@scenario
def queued_work_closes_its_own_ring_behind_the_calls_made_so_far(comm):
    queued = threading.Event()
    comm.enqueue(lambda: (queued.wait(), comm.close()))
    later = comm.allreduce(SMALL + comm.rank, async_op=True)
    queued.set()
    assert np.array_equal(later.wait(), 3 * SMALL + 3)
    with raises(MpicollError, "is closed"):
        comm.barrier()


@scenario
def a_slow_callback_does_not_put_off_the_timeout(comm):
    with comm.dup(timeout=None) as ring, comm.dup(timeout=None) as other:
        if comm.rank == 0:
            ring.timeout, other.timeout = 0.01, 1
            works = [each.recv(CULPRIT, async_op=True) for each in (ring, other)]
            works[0].add_done_callback(lambda _: time.sleep(0.3))
            ended = threading.Event()
            works[1].add_done_callback(lambda _: ended.set())
            in_time = ended.wait(10)
            for work in works:
                with raises(CollectiveTimeoutError):
                    work.wait()
        meet_outside_mpicoll()
        assert comm.rank != 0 or in_time


@scenario
def ranks_wait_on_different_rings(comm):
    with comm.dup() as other:
        if comm.rank == 0:
            comm.timeout = 1
            with only_silent(), raises(CollectiveTimeoutError) as caught:
                comm.barrier()
            other.send(1, 2, tag=7)
            other.barrier()
            for place in (f"(in barrier() on ring {other.ring_id})", "recv(peer=0, tag=7)"):
                assert place in str(caught.error), caught.error
        else:
            if comm.rank == 2:
                other.recv(0, tag=7)
            other.barrier()


@scenario
def a_long_wait_is_reported_once_and_goes_on(comm):
    for name in ("barrier", "async recv"):
        meet_outside_mpicoll()
        with stall_reports(comm, CULPRIT) as lines:
            if comm.rank == CULPRIT:
                comm.barrier() if name == "barrier" else [comm.send(1, r) for r in (0, 2)]
                continue
            WAITS[name](comm)
        assert len(lines) == (comm.rank == 0), lines
        for line in lines:
            assert BLAMED.search(line) and f"rank 0 on {comm.hosts[0]} has been in" in line, line
            assert "2 of the ring's 3 ranks are waiting" in line, line


@scenario
def ctrl_c_ends_every_wait(comm):
    sent = []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    for name, wait in WAITS.items():
        warm_up(ring := comm.dup())
        try:
            if comm.rank == 0:
                with raises(KeyboardInterrupt), ring:
                    threading.Timer(0.05, interrupt).start()
                    wait(ring)
                assert time.monotonic() - sent[-1] < 1, name
        finally:
            meet_outside_mpicoll()
            ring.close()


@scenario
def failed_calls_do_not_hide_the_exception_that_leaves_a_with_block(comm):
    with raises(KeyboardInterrupt) as caught, comm.dup() as ring:
        work = ring.allreduce(SMALL, "total", async_op=True)
        mpicoll.wait_any([work])
        raise KeyboardInterrupt
    assert "unknown op 'total'" in caught.error.__notes__[0]


@scenario
def an_exception_in_mid_call_breaks_the_ring_on_all(comm):
    def alarm(*_):
        raise MemoryError("in mid-call")

    warm_up(comm)
    signal.signal(signal.SIGALRM, alarm)
    if comm.rank == 0:
        with raises(MemoryError), once_waiting(lambda: signal.setitimer(signal.ITIMER_REAL, 0.2)):
            comm.allreduce(x := LARGE.copy(), out=x)
        x[:] = -1
    meet_outside_mpicoll()
    if comm.rank != 0:
        with raises(PeerError, "rank 0 on", "MemoryError: in mid-call"):
            comm.allreduce(LARGE)
    is_broken(comm)


@scenario
def an_exception_between_steps_breaks_the_ring_on_all(comm):
    def raise_after_first_step(frame, event, argument):
        caller = (frame.f_back if event == "return" else frame).f_code.co_name
        is_between_steps = caller.startswith(
            ("locate", "_run_singles", "reduce_pickled", "allreduce")
        )
        if is_between_steps and ring._ring.state[CALLS] > calls:
            raise TimeoutError("as a signal's handler would")

    for call in (
        lambda: ring.minloc(100 - comm.rank),
        lambda: ring.maxloc(SMALL.astype(">f8")),
        lambda: ring.allreduce_many([1, 2]),
        lambda: ring.allreduce_many({"a": SMALL}),
        lambda: ring.allreduce_object([1]),
    ):
        with comm.dup() as ring:
            call()
            meet_outside_mpicoll()
            calls = ring._ring.state[CALLS]
            with raises(TimeoutError) if comm.rank == 0 else raises(PeerError, "TimeoutError"):
                sys.setprofile(raise_after_first_step if comm.rank == 0 else None)
                call()
            is_broken(ring)
            meet_outside_mpicoll()


@scenario
def a_waiting_rank_leaves_its_core_alone(comm):
    def measure():
        has_begun = waits.wait(30)
        time.sleep(1.3)
        before = time.process_time(), time.monotonic()
        time.sleep(0.7)
        share = (time.process_time() - before[0]) / (time.monotonic() - before[1])
        meet_outside_mpicoll()
        assert has_begun
        return share

    waits, check = threading.Event(), waiting.Wait.check
    for names in (("barrier", "large allreduce"), ("send", "async recv"), ("await", "recv")):
        with comm.dup() as ring, ThreadPoolExecutor() as pool:
            warm_up(ring)
            if comm.rank == CULPRIT:
                meet_outside_mpicoll()
                continue
            waits.clear()
            share = pool.submit(measure)
            # Even where MPI always seems to have transfers of the program's to move.
            busy = patch.object(waiting, "drive_mpi", lambda: sum(range(20_000)) > 0)
            begins = patch.object(waiting.Wait, "check", lambda wait: waits.set() or check(wait))
            with busy if "barrier" in names else nullcontext(), begins, raises(PeerError):
                WAITS[names[comm.rank // 2]](ring)
        assert share.result() < 0.05, (names[comm.rank // 2], share.result())
