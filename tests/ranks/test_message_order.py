"""Long messages whose two ends may differ in the order of their memory."""

import time
import tracemalloc
import weakref
from threading import Event, current_thread, main_thread

import numpy as np
import pytest

from mpicoll import MismatchError
from mpicoll.conformance.inputs import values
from mpicoll.dispatch.progress import MessageWork
from tests.harness.polling import eventually
from tests.jobs.faults.waits import meet_outside_mpicoll
from tests.ranks.checks import assert_same, neighbours

SHAPE = (31, 20, 67)
ARRANGED = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.asfortranarray(x.repeat(2, axis=0))[::2],
}


@pytest.fixture
def ring(comm):
    """One that has carried a message, so that compiled code takes the next."""
    with comm.dup(timeout=60) as own:
        own.sendrecv(0, *neighbours(own))
        yield own


def message(rank, dtype="f4"):
    return values(SHAPE, dtype, rank, edges=False)


def at_once(ring, x, out, after, before):
    return ring.sendrecv(x, after, before, out=out)


def polled(ring, x, out, after, before):
    work, deadline = ring.sendrecv(x, after, before, out=out, async_op=True), time.time() + 60
    while not work.done():
        assert time.time() < deadline
    return work.wait() if out is None else out


def receive_first(ring, x, out, after, before):
    work = ring.recv(before, out=out, async_op=True)
    ring.barrier()
    ring.send(x, after)
    return work.wait()


def after_refusals(ring, x, out, after, before):
    ring.send(x, after)
    assert ring.probe(before).shape == SHAPE
    for unfit in ({"out": np.zeros(SHAPE[::-1], x.dtype)}, {"check": lambda *_: "not yet"}):
        with pytest.raises(MismatchError, match=r"\(31, 20, 67\)"):
            ring.recv(before, **unfit)
    return ring.recv(before, out=out)


@pytest.mark.parametrize("exchange", [at_once, polled, receive_first, after_refusals])
def test_values_meet_by_index(ring, exchange):
    after, before = neighbours(ring)
    for dtype in ("f4", "bfloat16"):
        wanted = message(before, dtype)
        for arrange in ARRANGED.values():
            x = arrange(message(ring.rank, dtype))
            for out in (None, *(each(np.zeros_like(wanted)) for each in ARRANGED.values())):
                got = exchange(ring, x, out, after, before)
                assert got is out or (out is None and got.flags.c_contiguous)
                assert_same(got, wanted)


@pytest.mark.parametrize("is_async", [False, True])
def test_in_place_in_fortrans_order(ring, is_async):
    (after, before), x = neighbours(ring), np.asfortranarray(message(ring.rank))
    got = ring.sendrecv(x, after, before, out=x, async_op=is_async)
    assert (got.wait() if is_async else got) is x
    assert_same(x, message(before))


@pytest.mark.mpi(min_size=2)
def test_fortrans_order_at_both_ends_needs_no_copy(ring):
    if ring.backend == "reference":
        pytest.skip("only compiled code keeps the order")
    (after, before), x = neighbours(ring), np.asfortranarray(message(ring.rank).repeat(9, axis=0))
    out = np.zeros_like(x)
    tracemalloc.start()
    try:
        receive_first(ring, x, out, after, before)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()
    assert_same(out, message(before).repeat(9, axis=0))


def receive_that_needs_python(ring):
    """On rank 0: a `Work` and its `out`, once the message is there and the engine stands still."""
    work, out = None, np.zeros(SHAPE, "f4")
    if ring.rank == 0:
        work = ring.recv(1, out=out, async_op=True)
        ring._ring.mailbox.core.box.in_mpi = 1
    meet_outside_mpicoll()
    if ring.rank == 1:
        ring.send(np.asfortranarray(message(1)), 0)
    meet_outside_mpicoll()
    return work, out


@pytest.fixture
def shm(world, one_host):
    with world.dup(backend="shm", timeout=60) as own:
        if own.rank < 2:
            own.sendrecv(0, 1 - own.rank, 1 - own.rank)
        yield own


@pytest.mark.mpi(min_size=3)
def test_synchronize_sees_a_receive_that_has_ended_earlier_in_the_pass(shm):
    (work, out), seen = receive_that_needs_python(shm), []
    if shm.rank == 0:
        # The send ends later in that pass, and lets go of its array first.
        weakref.finalize(x := np.arange(3), lambda: seen.append(work in shm._messages.under_way()))
        shm.send(x, 2, async_op=True)
        del x
        shm._ring.mailbox.core.box.in_mpi = 0
        assert eventually(seen.copy) and seen == [True]
        shm.synchronize()
        assert_same(out, message(1))
    elif shm.rank == 2:
        assert shm.recv(0).tolist() == [0, 1, 2]


@pytest.mark.mpi(min_size=2)
def test_synchronize_sees_a_receive_that_the_progress_thread_is_taking_over(shm, monkeypatch):
    (_, out), is_taken, may_go_on = receive_that_needs_python(shm), Event(), Event()

    def watch_late(work, watch=MessageWork._watch):
        if current_thread() is not main_thread():
            is_taken.set()
            may_go_on.wait(60)
        watch(work)

    if shm.rank == 0:
        monkeypatch.setattr(MessageWork, "_watch", watch_late)
        shm._ring.mailbox.core.box.in_mpi = 0
        try:
            assert is_taken.wait(60)
            shm.synchronize()
            assert_same(out, message(1))
        finally:
            may_go_on.set()
