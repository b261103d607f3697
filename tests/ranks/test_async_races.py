"""Asynchronous calls whose ends meet another thread at the worst moment."""

from collections import OrderedDict
from threading import Event, Thread, current_thread, main_thread

import numpy as np
import pytest

from mpicoll import MismatchError, MpicollError
from mpicoll.dispatch import progress
from mpicoll.transport import delivery
from mpicoll.transport.message_wait import MessageWait
from tests.harness.polling import eventually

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
            if length and current_thread() is main_thread():
                with pytest.raises(ZeroDivisionError):  # As a callback may, on another thread.
                    work.wait()
                taken.append(work)
            return length

    ring._stream._failed, taken = Failed(), []
    work = ring.enqueue(lambda: 1 / 0)
    ring.synchronize()
    assert taken == [work]


@pytest.fixture
def checked(ring, monkeypatch):
    """A receive that has ended during the progress thread's check, and what lets that go on."""
    is_inside, may_go_on = Event(), Event()

    def check_late(wait, check=MessageWait.check):
        if wait.ring is ring._ring:
            is_inside.set()
            may_go_on.wait(PATIENCE)
        check(wait)

    def check_as_if_quiet(thread, restraint, is_quiet, check=progress.ProgressThread._check):
        check(thread, restraint, True)

    def go_on():
        may_go_on.set()
        assert eventually(lambda: not ring._messages.core.box.is_armed)

    monkeypatch.setattr(MessageWait, "check", check_late)
    monkeypatch.setattr(progress.ProgressThread, "_check", check_as_if_quiet)
    work = ring.recv(ring.rank, async_op=True)
    assert is_inside.wait(PATIENCE)
    ring.send(np.arange(3), ring.rank)
    yield work, go_on
    may_go_on.set()


def test_a_callback_that_is_added_during_a_check_runs(checked):
    (work, go_on), calls = checked, []
    work.add_done_callback(calls.append)
    go_on()
    assert calls == [work]


def test_a_callback_does_not_make_a_call_that_is_done_pending_again(checked):
    work, _ = checked
    assert work.done()
    work.add_done_callback(lambda _: None)
    assert work.done()


def test_a_call_that_is_done_keeps_its_result_if_the_ring_closes_during_a_check(ring, checked):
    work, go_on = checked
    assert work.done()
    ring.close()
    go_on()
    assert work.wait().tolist() == [0, 1, 2]


def test_a_sendrecv_is_done_once_its_wait_has_returned(unattended):
    ring, is_inside, may_go_on = unattended, Event(), Event()
    work = ring.sendrecv(np.arange(3), ring.rank, ring.rank, async_op=True)

    def check_late():
        with work._lock():  # As the progress thread does.
            is_inside.set()
            may_go_on.wait(PATIENCE)

    if ring.backend != "reference":  # There the wait would end the Work.
        assert work.wait().tolist() == [0, 1, 2]
    (checker := Thread(target=check_late)).start()
    try:
        assert is_inside.wait(PATIENCE) and work.done()
    finally:
        may_go_on.set()
        checker.join()


@pytest.mark.parametrize("asker", ["synchronize", "progress thread"])
def test_a_receive_is_seen_while_the_interpreted_engine_lets_go_of_it(
    unattended, asker, monkeypatch
):
    ring, out, is_inside, may_go_on = unattended, strided(), Event(), Event()
    if ring.backend != "reference":
        pytest.skip("compiled code lists it in the same step")

    def let_go_late(box, transfer, let_go=delivery.let_go):
        if transfer.out is not None:
            is_inside.set()
            may_go_on.wait(0.3)  # Whoever asks has to wait for this step.
        let_go(box, transfer)

    monkeypatch.setattr(delivery, "let_go", let_go_late)
    ring.recv(ring.rank, out=out, async_op=True)
    sender = Thread(target=ring.send, args=(np.ones(out.shape), ring.rank))
    sender.start()
    try:
        assert is_inside.wait(PATIENCE)
        if asker == "synchronize":
            ring.synchronize()
            assert out.all()
        else:
            assert progress._is_busy(ring._messages)
    finally:
        may_go_on.set()
        sender.join()


def test_a_late_thread_does_not_fill_a_strided_tensor_again(monkeypatch):
    torch = pytest.importorskip("torch")
    from mpicoll.torch import transfers

    tensor, is_inside, may_go_on = torch.zeros(3, 2).T, Event(), Event()

    def fill_late(out, flat, fill=transfers._fill):
        if not is_inside.is_set():
            is_inside.set()
            may_go_on.wait(0.3)  # The other thread has to wait for this one.
        fill(out, flat)

    monkeypatch.setattr(transfers, "_fill", fill_late)
    flat, finish = transfers.staged(tensor)
    flat[:] = 1
    (future := Thread(target=finish)).start()
    assert is_inside.wait(PATIENCE)
    finish()
    tensor += 1
    may_go_on.set()
    future.join()
    assert (tensor == 2).all()


def test_a_poll_leaves_the_error_of_a_strided_receive_unseen(ring):
    torch = pytest.importorskip("torch")
    from mpicoll.torch.group import ProcessGroup

    work = ProcessGroup(ring, None).recv([torch.zeros(3, 2).T], ring.rank)
    ring.send(torch.ones(5), ring.rank)
    assert eventually(work.is_completed)
    with pytest.raises(MismatchError):
        ring.synchronize()


@pytest.mark.parametrize("ask", ["wait", "is_completed"])
def test_the_future_is_done_when_its_work_is(ring, ask, monkeypatch):
    torch = pytest.importorskip("torch")
    from mpicoll.torch import work as module

    may_end, has_ended, may_go_on = Event(), Event(), Event()

    def come_late(_):
        has_ended.set()
        may_go_on.wait(0.3)  # Whoever asks has to wait for the next callback.

    monkeypatch.setattr(module, "_FUTURE_TIME", PATIENCE)
    call, x = ring.enqueue(lambda: may_end.wait(PATIENCE)), torch.ones(3)
    call.add_done_callback(come_late)
    future = (work := module.DistWork(call, [x])).get_future()
    may_end.set()
    try:
        assert has_ended.wait(PATIENCE) and getattr(work, ask)()
        assert future.done() and future.value()[0] is x
    finally:
        may_go_on.set()
