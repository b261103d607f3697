"""Long messages whose two ends may differ in the order of their memory."""

import time
import tracemalloc

import numpy as np
import pytest

from mpicoll import MismatchError
from mpicoll.conformance.inputs import values
from tests.ranks.checks import assert_same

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


def neighbours(ring):
    return (ring.rank + 1) % ring.size, (ring.rank - 1) % ring.size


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
