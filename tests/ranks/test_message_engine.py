"""What one engine promises on every backend: cancelling, probing, layouts and odd moments."""

import gc
import math
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI

import mpicoll
from mpicoll import ANY
from mpicoll.conformance.inputs import values
from tests.harness.polling import eventually
from tests.ranks.checks import assert_same, neighbours

several = pytest.mark.mpi(min_size=2)
three = pytest.mark.mpi(min_size=3)
PATIENCE = 60
MIB = 1 << 20


@pytest.fixture
def ring(comm):
    with comm.dup(timeout=PATIENCE) as own:
        meet_outside_mpicoll()  # A rank that is still in `dup` takes in all messages.
        yield own


def message(length, rank, seed=0):
    return values((length,), "i8", rank, seed, edges=False)


def meet_outside_mpicoll():
    assert eventually(MPI.COMM_WORLD.Ibarrier().Test)


def held(ring):
    """The bytes of messages that the rank has taken in before their receives."""
    return ring._ring.mailbox.core.box.held


@pytest.mark.parametrize("length", [3, 300_000])
def test_a_cancelled_receive_leaves_its_message(ring, length):
    after, before = neighbours(ring)
    for source, tag in ((before, 4), (ANY, ANY), (before, 4)):
        out, called = np.zeros(length, "i8"), []
        first, second = (ring.recv(source, tag=tag, out=o, async_op=True) for o in (out, None))
        first.add_done_callback(called.append)
        assert first.cancel() and first.cancel() and first.done()
        assert eventually(called.copy)  # The progress thread may be the one to call back.
        assert called == [first] and first.source is first.tag is None
        ring.barrier()
        ring.send(message(length, ring.rank), after, tag=4)
        assert_same(second.wait(), message(length, before))
        assert not out.any() and not second.cancel()
        with pytest.raises(mpicoll.MpicollError, match="cancelled"):
            first.wait()
        ring.synchronize()
        ring.barrier()


def test_a_cancelled_receive_is_done_though_another_thread_is_checking_it(ring):
    work = ring.recv(ring.rank, async_op=True)
    with ThreadPoolExecutor(1) as other:
        other.submit(work._lock().acquire).result()
        seen = work.cancel(), work.done()
        other.submit(work._lock().release).result()
    assert seen == (True, True)
    with pytest.raises(mpicoll.MpicollError, match="cancelled"):
        work.wait()


@several
def test_a_short_asynchronous_send_is_not_held_up_by_a_message_that_has_come(
    world, one_host, monkeypatch
):
    with world.dup(backend="shm") as ring:
        after, before = neighbours(ring)
        ring.send(message(3, ring.rank), before, tag=1)
        meet_outside_mpicoll()
        # Or the progress thread may be at the pipe, taking in the peer's long message.
        # Set only now, as any wait that sleeps clears it.
        monkeypatch.setattr("mpicoll.transport.waiting.Backoff.main_sleeps", True)
        waiting = ring.recv(after, tag=2, async_op=True)
        work = ring.send(message(20_000, ring.rank), after, async_op=True)
        assert work._transfer.finished and waiting.cancel()
        meet_outside_mpicoll()  # A peer's close would fail the receive before it is cancelled.
        assert_same(ring.recv(before), message(20_000, before))
        assert_same(ring.recv(after, tag=1), message(3, after))


def test_only_receives_can_be_cancelled(ring):
    after, before = neighbours(ring)
    works = [ring.send(message(300_000, ring.rank), after, async_op=True)]
    works.append(ring.allreduce(1, async_op=True))
    assert [work.cancel() for work in works] == [False, False]
    assert_same(ring.recv(before), message(300_000, before))
    assert [work.wait() for work in works] == [None, ring.size]
    assert {(work.source, work.tag) for work in works} == {(None, None)}


def test_a_task_farm(ring):
    tasks = [ring.recv_object(ANY, tag=ANY, async_op=True) for _ in range(ring.size)]
    assert tasks[0].source is None
    ring.barrier()
    for peer in range(ring.size):
        note = {"from": ring.rank}
        work = ring.send_object(note, np.int16(peer), tag=np.uint64(20 + ring.rank), async_op=True)
        note.clear()
        assert work.wait() is None
    found = []
    while tasks:
        tasks.remove(work := mpicoll.wait_any(tasks))
        assert work.wait() == {"from": work.source} and work.wait() is work.wait()
        found.append((work.source, work.tag))
    assert sorted(found) == [(rank, 20 + rank) for rank in range(ring.size)]
    assert ring.send_object(1, None, async_op=True).wait() is None
    assert ring.recv_object(None, async_op=True).wait() is None


SHAPES = [(), (0,), (5,), (3, 4), (0, 2), (2, 0), (2, 1, 3), (1, 1, 2, 70_000, 1), (1,) * 8 + (2,)]
DTYPES = ["f4", "q", "?", ml_dtypes.bfloat16, "M8[s]", "M8[ms]", "U2", "i2,f8"]


def test_probe_gives_the_shape_and_dtype(ring):
    after, before = neighbours(ring)
    assert ring.probe(block=False) is ring.probe(before, tag=3, block=False) is None
    ring.barrier()
    for seed, (shape, dtype) in enumerate((s, d) for s in SHAPES for d in DTYPES):
        ring.send(values(shape, dtype, ring.rank, seed), after, tag=seed)
        while (status := ring.probe(before, block=seed % 2 == 0)) is None:
            time.sleep(0)
        for each in (status, pickle.loads(pickle.dumps(status))):
            assert (each, each.shape, each.dtype) == ((before, seed), shape, np.dtype(dtype))
        out = np.empty(status.shape, status.dtype) if seed % 3 else None
        assert_same(ring.recv(before, tag=seed, out=out), values(shape, dtype, before, seed))
    ring.send_object("text", after)
    assert ring.probe(before).shape is ring.probe(before).dtype is None
    assert ring.recv_object(before) == "text"


def test_layouts_that_differ_in_one_length_do_not_fit(ring):
    after, before = neighbours(ring)
    for shape, other in (((2, 6), (3, 4)), ((2, 3, 4), (2, 4, 3)), ((0, 2), (0, 3)), ((), (1,))):
        for dtype in ("f4", "U1"):
            ring.send(values(shape, dtype, ring.rank), after)
            with pytest.raises(mpicoll.MismatchError, match="still there"):
                ring.recv(before, out=np.empty(other, dtype))
            assert_same(ring.recv(before), values(shape, dtype, before))


def test_a_message_that_fails_the_check_stays_the_oldest(ring):
    after, before = neighbours(ring)
    for seed in range(3):
        ring.send(message(2 + seed, ring.rank, seed), after)
    ring.barrier()
    for is_async in (False, True):
        with pytest.raises(mpicoll.MismatchError, match=r"int64 \(2,\); too short"):
            ring.recv(before, check=lambda *_: "too short", async_op=is_async).wait()
    for seed in range(3):
        found = ring.recv(before, check=lambda dtype, shape: None)
        assert_same(found, message(2 + seed, before, seed))


def test_mpi4pys_constants_count_unless_they_are_minus_one(ring):
    after, before = neighbours(ring)
    for _ in range(2):
        with pytest.raises(ValueError, match="rank - 1 on rank 0"):
            ring.recv(-1)
        with pytest.raises(ValueError, match="dest -1"):
            ring.send(1, -1)
        ring.send(ring.rank, after, tag=9)
        source = before if MPI.ANY_SOURCE == -1 else MPI.ANY_SOURCE
        assert ring.recv(source, tag=MPI.ANY_TAG) == before
        if MPI.PROC_NULL != -1:
            assert ring.sendrecv(1, MPI.PROC_NULL, MPI.PROC_NULL) is None


@pytest.mark.parametrize("is_async", [False, True])
def test_only_the_fields_that_out_shows_are_written(ring, is_async):
    after, before = neighbours(ring)

    def particles(rank, length):
        records = np.zeros(length, [("x", "f8"), ("mass", "f8"), ("y", "f4"), ("id", "i4")])
        for n, name in enumerate(records.dtype.names):
            records[name] = np.arange(length) + 100 * rank + n
        return records

    for length in (3, 3, 40_000):
        mine, want = particles(ring.rank, length), particles(ring.rank, length)
        want["x"], want["y"] = (particles(before, length)[name] for name in "xy")
        view = mine[["x", "y"]]
        result = ring.sendrecv(view, after, before, out=view, async_op=is_async)
        assert (result.wait() if is_async else result) is view
        assert mine.tobytes() == want.tobytes()


def test_out_must_have_the_messages_unit(ring):
    units, (after, before) = pytest.importorskip("astropy.units"), neighbours(ring)
    ring.send(np.full(2, ring.rank + 1.0) * units.km, after)
    for out in (np.zeros(2) * units.m, np.zeros(2)):
        with pytest.raises(mpicoll.MismatchError, match=r"in km; out is in (m|no unit)"):
            ring.recv(before, out=out)
    assert ring.recv(before, out=np.zeros(2) * units.km)[1] == (before + 1) * units.km


def test_vectors_of_dtypes_that_look_alike_stay_apart(ring):
    swapped = [("f1", "i4"), ("f0", "f4")]
    pairs = [("M8[s]", "M8[ms]"), (">M8[s]", "m8[s]"), ("U2", "S8"), ("i4,f4", swapped)]
    for seed, (dtype, other) in enumerate([*pairs, *(pair[::-1] for pair in pairs)] * 2):
        native, length = np.dtype(dtype).newbyteorder("="), seed % 5
        for step in range(ring.size):
            dest, source = (ring.rank + step) % ring.size, (ring.rank - step) % ring.size
            x, want = (np.arange(length).astype("u8") + rank for rank in (ring.rank, source))
            ring.send(x.view(native).astype(dtype), dest)
            with pytest.raises(mpicoll.MismatchError, match="still there"):
                ring.recv(source, out=np.empty(length, other))
            found = ring.recv(source, out=np.empty(length, dtype))
            assert_same(found.astype(native).view("u8"), want)


def test_results_share_no_dtype(ring):
    after, before = neighbours(ring)
    for _ in range(4):
        x = np.array([(ring.rank, 0.5)], [("a", "i8"), ("b", "f8")])
        for found in (ring.sendrecv(x, after, before), ring.sendrecv(x, ring.rank, ring.rank)):
            assert found.dtype.names == ("a", "b") and found["b"] == 0.5
            found.dtype.names = ("b", "a")
        x.dtype.names = ("c", "d")
        assert ring.sendrecv(x, after, before)["c"] == before


def test_many_waiting_messages_are_taken_in_any_order(ring):
    after, before = neighbours(ring)
    tags = [tag * 128 for tag in range(400)]
    early = [ring.recv(before, tag=tag + 1, async_op=True) for tag in tags]
    for tag in tags:
        ring.send(tag + ring.rank, after, tag=tag)
    for tag in reversed(tags):
        ring.send(-tag, after, tag=tag + 1)
    assert [work.wait() for work in early] == [-tag for tag in tags]
    assert [ring.recv(before, tag=tag) for tag in tags[:99:-1]] == [
        t + before for t in tags[:99:-1]
    ]
    assert [ring.recv(ANY, tag=ANY) for _ in range(100)] == [tag + before for tag in tags[:100]]


def test_a_callback_may_post_the_next_receive(ring, caplog):
    after, before = neighbours(ring)
    count, found, ended = 2000, [], threading.Event()
    for number in range(count):
        ring.send(number + ring.rank, after)
    ring.sendrecv(0, after, before, tag=1)

    def handle(work):
        found.append(work.wait())
        if len(found) == count:
            ended.set()
        else:
            ring.recv(before, async_op=True).add_done_callback(handle)

    ring.recv(before, async_op=True).add_done_callback(handle)
    assert ended.wait(PATIENCE) and not caplog.text
    assert found == [number + before for number in range(count)]


def test_arrays_go_with_the_last_reference(ring):
    after, before = neighbours(ring)
    gc.disable()
    try:
        for length in (3, 3, 300_000):
            x, out = message(length, ring.rank), np.empty(length, "i8")
            gone = [weakref.ref(each) for each in (x, out, ring.sendrecv(x, after, before))]
            ring.sendrecv(x, after, before, out=out)
            del x, out
            assert [each() is None for each in gone] == [True] * 3
    finally:
        gc.enable()


@several
@pytest.mark.parametrize("nbytes", [2049, 8001, 100_000])
def test_a_send_that_fits_a_pipe_ends_without_its_receiver(ring, nbytes):
    after, before = neighbours(ring)
    meet_outside_mpicoll()
    ring.send(x := values((nbytes,), "u1", ring.rank), after)
    x[:] = 0
    meet_outside_mpicoll()
    assert_same(ring.recv(before), values((nbytes,), "u1", before))


@several
def test_such_a_send_outlasts_its_senders_close(ring):
    if ring.rank == 1:
        ring.send(message(12_000, 1), 0)
        ring.close()
    meet_outside_mpicoll()
    if ring.rank == 0:
        assert_same(ring.recv(1), message(12_000, 1))


@three
@pytest.mark.parametrize("pattern", ["in turn", "pipeline"])
def test_a_sender_is_held_back_while_another_rank_is_slow(ring, pattern):
    length, rounds, most = MIB + 1, 4, 0
    for seed in range(rounds if ring.rank < 3 else 0):
        if ring.rank == 0:
            assert ring.recv(1)[-1] == seed
            ring.recv(2) if pattern == "in turn" else ring.send(np.zeros(length), 2)
            most = max(most, held(ring))
        elif ring.rank == 1:
            ring.send(np.full(length, seed), 0)
        else:
            time.sleep(0.05)
            ring.send(seed, 0) if pattern == "in turn" else ring.recv(0)
    assert most < 8 * length


@three
@pytest.mark.parametrize("source", [0, ANY])
def test_a_send_and_its_slow_receive_are_not_taken_for_a_deadlock(ring, source):
    length = MIB + 1
    if ring.rank == 0:
        ring.send(np.zeros(length), 2)
        most = held(ring)
        assert ring.recv(1)[-1] == 7
    elif ring.rank == 1:
        ring.send(np.full(length, 7), 0)
    elif ring.rank == 2:
        # The engine stands still for a while, and the wait goes on hearing notices.
        (box := ring._ring.mailbox.core.box).in_mpi = 1
        threading.Timer(0.1, setattr, (box, "in_mpi", 0)).start()
        ring.probe(source)
        ring.recv(0)
    meet_outside_mpicoll()
    assert ring.rank or most < 8 * length


@three
def test_a_deadlock_through_a_send_that_is_past_the_limit_is_found(comm, monkeypatch):
    monkeypatch.setattr("mpicoll.transport.message_wait._DOUBLING_TIME", math.inf)
    length = MIB + 1
    with comm.dup(timeout=None) as ring:
        if ring.rank == 2:
            ring._ring.mailbox.core.box.limit = MIB
        meet_outside_mpicoll()
        if ring.rank == 0:
            ring.send(np.full(length, 6), 2)
            assert ring.recv(1)[-1] == 7
        elif ring.rank == 1:
            ring.send(np.full(length, 7), 0)
            ring.send(1, 2, tag=5)
        elif ring.rank == 2:
            assert ring.recv(ANY, tag=5) == 1 and ring.recv(0)[-1] == 6
        meet_outside_mpicoll()


@three
@pytest.mark.parametrize("middle", ["mpicoll", "mpi4py"])
def test_a_sender_is_let_through_where_that_would_deadlock(comm, middle):
    length = MIB + 1
    with comm.dup(timeout=4 if middle == "mpi4py" else PATIENCE) as ring:
        meet_outside_mpicoll()
        if ring.rank == 0:
            assert ring.recv(2) == 2
            assert ring.recv(1)[-1] == 7
        elif ring.rank == 1:
            ring.send(np.full(length, 7), 0)
            ring.send(1, 2) if middle == "mpicoll" else MPI.COMM_WORLD.send(1, 2)
        elif ring.rank == 2:
            ring.recv(1) if middle == "mpicoll" else MPI.COMM_WORLD.recv(source=1)
            ring.send(2, 0)
        meet_outside_mpicoll()


def test_large_sends_may_go_round_the_ring_before_any_receive(ring):
    after, before = neighbours(ring)
    for seed in range(2):
        ring.send(np.full(2 * MIB, ring.rank + seed), after)
    assert [ring.recv(before)[-1] for _ in range(2)] == [before, before + 1]


def test_a_signal_handler_may_send_on_a_ring_of_its_own(comm, ring):
    after, before = neighbours(ring)
    sent, turn = [], threading.Lock()

    def beat(*_):
        if turn.acquire(blocking=False):  # The next signal may come at any line of this one.
            if len(sent) < 150:
                ring.send(np.array([len(sent), ring.rank]), after)
                sent.append(True)
            turn.release()

    previous = signal.signal(signal.SIGALRM, beat)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        while comm.allreduce(len(sent), "min") < 150:
            time.sleep(0.002 * (comm.rank == len(sent) % comm.size))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert [ring.recv(before).tolist() for _ in sent] == [[n, before] for n in range(150)]


@several
def test_ctrl_c_in_the_poll_of_an_idle_ring_leaves_it_working(comm, ring):
    after, before = neighbours(ring)
    ring.sendrecv(1, after, before)
    pending = ring.recv(before, tag=1, async_op=True)
    is_polling = []

    def interrupt(*_):
        if is_polling:
            is_polling.clear()
            raise KeyboardInterrupt

    meet_outside_mpicoll()
    while ring._ring.mailbox.progress("the end of the last message"):
        pass
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for turn in range(200):
            with pytest.raises(KeyboardInterrupt):
                is_polling.append(True)
                signal.setitimer(signal.ITIMER_REAL, 20e-6 + turn * 1e-6)
                while True:
                    ring._ring.mailbox.progress("a wait on another ring")
    finally:
        signal.signal(signal.SIGALRM, previous)
    meet_outside_mpicoll()
    ring.send(ring.rank, after, tag=1)
    assert pending.wait() == before and ring.allreduce(1) == ring.size
