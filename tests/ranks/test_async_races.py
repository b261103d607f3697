"""Asynchronous calls whose ends meet another thread at the worst moment."""

from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest

from mpicoll import MismatchError, MpicollError
from mpicoll.dispatch import progress

PATIENCE = 60


@pytest.fixture
def ring(comm):
    with comm.dup(timeout=PATIENCE) as own:
        own.sendrecv(0, own.rank, own.rank)  # So that compiled code takes the next.
        yield own


@pytest.fixture
def unattended(ring, monkeypatch):
    """A ring whose messages the progress thread leaves alone."""
    monkeypatch.setattr(progress.progress_thread, "look_after", lambda _: None)
    return ring


def strided():
    """An `out` that Python has to fill."""
    return np.zeros(200_000)[::2]


def test_synchronize_waits_for_all_before_it_raises(unattended):
    ring, out = unattended, strided()
    for tag, each in enumerate((np.zeros(3), out)):
        ring.recv(ring.rank, tag=tag, out=each, async_op=True)
        ring.send(np.ones(out.shape), ring.rank, tag=tag)
    with pytest.raises(MismatchError):
        ring.synchronize()
    assert out.all()


def test_synchronize_does_not_raise_for_a_cancelled_receive(unattended):
    ring, x = unattended, np.ones(1 << 19)
    work = ring.sendrecv(x, (ring.rank + 1) % ring.size, ring.rank, async_op=True)
    if work.cancel():  # On one rank it has met its own message.
        try:
            ring.synchronize()
        finally:
            ring.recv((ring.rank - 1) % ring.size)
        with pytest.raises(MpicollError, match="cancelled"):
            work.wait()


def test_a_wait_may_take_the_error_that_synchronize_is_about_to_raise(ring):
    class Failed(OrderedDict):
        def __len__(self):
            length = super().__len__()
            with suppress(ZeroDivisionError):  # As a callback may, on another thread.
                work.wait()
            return length

    ring._stream._failed = Failed()
    work = ring.enqueue(lambda: 1 / 0)
    with suppress(ZeroDivisionError):
        ring.synchronize()
