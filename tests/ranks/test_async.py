"""Asynchronous calls: their order, their progress in the background, and Work."""

import asyncio
import gc
import math
import threading
import time
import weakref

import numpy as np
import pytest

import mpicoll
from mpicoll.conformance.cases import CALLS
from mpicoll.conformance.inputs import values
from mpicoll.transport.ring import serve
from tests.harness.polling import eventually
from tests.ranks.checks import REPEATS, assert_same, check, everyone, expected, neighbours

several = pytest.mark.mpi(min_size=2)
each_size = pytest.mark.parametrize("length", [0, 3, 5_000, 600_000])
PATIENCE = 60


@pytest.fixture
def ring(comm):
    """A ring of the test's own, beside `comm`, which it can use to hold ranks back."""
    with comm.dup() as own:
        yield own


def message(length, rank, seed=0):
    return values((length,), "i8", rank, seed, edges=False)


def held_back(comm, start, while_pending):
    """Rank 0 starts its call, and runs `while_pending(work)` before any other rank does."""
    if comm.rank == 0:
        while_pending(work := start())
    comm.barrier()
    return work if comm.rank == 0 else start()


def ends_by_itself(work):
    """Whether `work` ends while this thread stays out of mpicoll."""
    ended = threading.Event()
    work.add_done_callback(lambda _: ended.set())
    return ended.wait(PATIENCE)


@pytest.mark.parametrize("call", CALLS)
def test_every_call(comm, call):
    check(comm, call, mode="async", shape=(5,))
    check(comm, call, mode="async", shape=(20_001,))


@several
def test_the_call_returns_before_the_peers_have_made_it(comm, ring):
    def still_running(work):
        assert isinstance(work, mpicoll.Work) and not work.done()
        for timeout in (0, 0.01):
            with pytest.raises(mpicoll.CollectiveTimeoutError, match="waited for again"):
                work.wait(timeout)
            with pytest.raises(mpicoll.CollectiveTimeoutError, match="none of 1 calls"):
                mpicoll.wait_any([work], timeout)

    work = held_back(comm, lambda: ring.allgather(ring.rank, async_op=True), still_running)
    assert work.wait().tolist() == list(range(ring.size))
    assert work.done() and work.wait(0) is work.wait()
    assert held_back(comm, lambda: ring.barrier(async_op=True), still_running).wait() is None


@each_size
def test_calls_advance_without_being_polled(ring, length):
    after, before = neighbours(ring)
    inputs = everyone(ring, (length,))
    works = [
        ring.allreduce(inputs[ring.rank], async_op=True),
        ring.recv(before, async_op=True),
        ring.send(message(length, ring.rank), after, async_op=True),
    ]
    assert all(map(ends_by_itself, works))
    assert_same(works[0].wait(), expected(ring, "allreduce", inputs))
    assert_same(works[1].wait(), message(length, before))


def test_blocking_and_asynchronous_collectives_keep_program_order(ring):
    x, want = np.arange(7) + ring.rank, np.arange(7) + np.arange(ring.size)[:, None]
    for step in range(60):
        # Each takes the last one's result, and the ranks differ in which they wait for.
        op = "max" if step % 3 == 0 else "sum"
        ring.allreduce(x, op, out=x, async_op=(step + ring.rank) % 5 != 0)
        want[:] = getattr(want, op)(axis=0)
    assert_same(ring.broadcast(x), want[0])


@several
def test_rings_do_not_hold_each_other_up(comm, ring):
    rings = [comm, ring][:: 1 if comm.rank else -1]
    works = {each: each.allreduce(each.ring_id, async_op=True) for each in rings}
    for each in rings:
        assert works[each].wait() == each.ring_id * each.size


@each_size
@pytest.mark.parametrize("async_send", [False, True])
def test_a_pending_recv_holds_up_neither_a_send_nor_a_collective(ring, length, async_send):
    after, before = neighbours(ring)
    for seed in REPEATS:
        receive = ring.recv(before, async_op=True)
        assert ring.allreduce(1) == ring.size
        ring.send(message(length, ring.rank, seed), after, async_op=async_send)
        assert_same(receive.wait(), message(length, before, seed))


def test_messages_with_one_peer_and_tag_keep_their_order(ring):
    after, before = neighbours(ring)
    lengths = [300_000, 3, 3, 3, 0, 9_000, 3, 300_000, 3] * 3
    early = [ring.recv(before, async_op=True) for _ in lengths[:10]]
    for seed, length in enumerate(lengths):
        ring.send(message(length, ring.rank, seed), after, async_op=seed % 4 != 3)
    late = [ring.recv(before, async_op=seed % 2 == 0) for seed in range(10, len(lengths))]
    for seed, each in reversed(list(enumerate(early + late))):
        found = each.wait() if isinstance(each, mpicoll.Work) else each
        assert_same(found, message(lengths[seed], before, seed), seed)


@several
def test_arrays_live_until_the_call_ends_even_if_all_is_dropped(comm, ring):
    after, before = neighbours(ring)
    length, arrays = 300_000, []

    def start():
        x, out, sent = (message(length, ring.rank, seed) for seed in range(3))
        arrays.extend(map(weakref.ref, (x, out, sent)))
        ring.broadcast(x, out=out, async_op=True)
        ring.send(sent, after, async_op=True)
        return out if ring.rank else None

    def still_alive(_):
        gc.collect()
        assert arrays[0]() is not None and arrays[1]() is not None
        assert all(np.zeros(length, "i8").size for _ in range(4))  # Would take freed memory.

    out = held_back(comm, start, still_alive)
    assert_same(ring.recv(before), message(length, before, 2))
    ring.synchronize()
    assert ring.rank == 0 or np.array_equal(out, message(length, 0))
    del out
    ring.close()

    def are_gone():
        gc.collect()
        return all(each() is None for each in arrays)

    assert eventually(are_gone)  # The progress thread may be in the middle of a look at the send.


def failing_call(ring):
    return ring.allreduce(np.ones(3), "total" if ring.rank == 0 else "sum", async_op=True)


def its_error(ring):
    return pytest.raises(mpicoll.PeerError if ring.rank else ValueError, match="unknown op 'total'")


def test_wait_raises_the_calls_error_and_later_calls_work(ring):
    bad, good = failing_call(ring), ring.allreduce(1, async_op=True)
    assert good.wait() == ring.size and bad.done()
    for _ in range(2):
        with its_error(ring):
            bad.wait()
    ring.synchronize()


@pytest.mark.parametrize("name", ["barrier", "synchronize", "close"])
def test_an_error_that_nobody_waits_for_comes_from_the_next_synchronisation(ring, name):
    for _ in REPEATS:
        ring.barrier()
    failing_call(ring)
    with its_error(ring):
        getattr(ring, name)()
    getattr(ring, name)()


def test_a_message_that_does_not_fit_raises_from_wait_and_is_kept(ring):
    after, before = neighbours(ring)
    receive = ring.recv(before, out=np.zeros(4, "i8"), async_op=True)
    ring.send(message(3, ring.rank), after)
    with pytest.raises(mpicoll.MismatchError, match="still there"):
        receive.wait()
    assert_same(ring.recv(before), message(3, before))


def test_wait_any_gives_the_one_that_ends(comm, ring):
    after, before = neighbours(ring)
    works = [ring.recv(before, tag=tag, async_op=True) for tag in range(3)]
    works.append(comm.allreduce(1, async_op=True))
    assert mpicoll.wait_any(works) is works[3]
    pending = works[:3]
    for tag in (1, 2, 0):
        comm.barrier()
        ring.send(message(3, ring.rank, tag), after, tag=tag)
        first = mpicoll.wait_any(iter(pending))
        assert first is works[tag]
        assert_same(first.wait(), message(3, before, tag))
        pending.remove(first)


def test_bad_arguments_to_the_waits(ring):
    with pytest.raises(ValueError, match="at least one"):
        mpicoll.wait_any([])
    with pytest.raises(TypeError, match="got ndarray"):
        mpicoll.wait_any([np.ones(2)])
    work = ring.barrier(async_op=True)
    for timeout in (-1, float("nan"), "1"):
        with pytest.raises(ValueError, match="timeout must be"):
            mpicoll.wait_any([work], timeout)
    assert mpicoll.wait_any([work], float("inf")) is work


def test_await_lets_the_event_loop_run(ring):
    after, before = neighbours(ring)

    async def receive():
        return await ring.recv(before, async_op=True)

    async def send():
        await ring.barrier(async_op=True)
        await ring.send(message(5, ring.rank), after, async_op=True)

    async def main():
        received, _ = await asyncio.gather(receive(), send())
        assert_same(received, message(5, before))
        with its_error(ring):
            await failing_call(ring)
        work = ring.recv(ring.rank, tag=1, async_op=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work, 0.01)
        ring.send(7, ring.rank, tag=1)
        assert await work == 7

    asyncio.run(main())


def test_callbacks_run_once_in_order_and_may_fail(ring, caplog):
    called, gate = [], threading.Event()
    work = ring.enqueue(gate.wait)
    for callback in (called.append, lambda _: 1 / 0, lambda _: called.append("last")):
        work.add_done_callback(callback)
    gate.set()
    ring.synchronize()
    work.add_done_callback(lambda _: called.append("late"))
    assert called == [work, "last", "late"]
    assert "ZeroDivisionError" in caplog.text


def test_a_callback_may_wait_for_other_messages(ring):
    after, before = neighbours(ring)
    found = []
    first, second = (ring.recv(before, tag=tag, async_op=True) for tag in range(2))
    first.add_done_callback(lambda _: found.append(ring.synchronize() or second.wait()))
    ring.barrier()
    for tag in range(2):
        ring.send(10 * ring.rank + tag, after, tag=tag)
    assert ends_by_itself(first)
    assert eventually(lambda: found) and found == [10 * before + 1]


def test_enqueued_functions_run_in_order_and_may_make_calls(ring):
    x = np.array([ring.rank + 1])
    ring.allreduce(x, "max", out=x, async_op=True)
    work = ring.enqueue(lambda: ring.allreduce(x) + ring.allreduce(x, async_op=True).wait())
    assert ring.allreduce(1) == ring.size and work.done()
    assert work.wait() == 2 * ring.size**2


def test_close_finishes_queued_calls(ring):
    after, before = neighbours(ring)
    works = [ring.allreduce(step, async_op=True) for step in range(20)]
    receive = ring.recv(before, async_op=True)
    ring.send(message(600_000, ring.rank), after, async_op=True)
    ring.close()
    assert all(work.done() for work in (*works, receive))
    assert [work.wait() for work in works] == [step * ring.size for step in range(20)]
    assert_same(receive.wait(), message(600_000, before))


@several
def test_close_gives_up_a_receive_that_nobody_answers(ring, monkeypatch):
    # Or a quick peer's farewell would fail the receive before this rank has begun to close.
    monkeypatch.setattr("mpicoll.transport.message_wait._LAST_WORDS", math.inf)
    monkeypatch.setattr("mpicoll.dispatch.service._GRACE", 0.05)
    receive = ring.recv(neighbours(ring)[1], async_op=True)
    ring.close()
    with pytest.raises(mpicoll.MpicollError, match="closed before the message"):
        receive.wait()


@several
def test_close_gives_up_a_receive_whose_sender_leaves(ring, monkeypatch):
    def rank_0_is_closing():
        serve("a test")
        return 0 in ring._ring.left

    monkeypatch.setattr("mpicoll.dispatch.service._GRACE", PATIENCE)
    if ring.rank == 0:
        receive = ring.recv(1, async_op=True)
        ring.close()
        with pytest.raises(mpicoll.PeerError, match="left the ring"):
            receive.wait()
    elif ring.rank == 1:
        assert eventually(rank_0_is_closing)


def test_a_stream_costs_nothing_until_it_is_used_and_while_it_is_idle(comm):
    threads = set(threading.enumerate())
    with comm.dup() as ring:
        after, before = neighbours(ring)
        ring.sendrecv(ring.allreduce(np.ones(3)), after, before)
        assert set(threading.enumerate()) == threads
        receive = ring.recv(before, async_op=True)
        ring.barrier(async_op=True).wait()
        ring.send(1, after)
        assert receive.wait() == 1
        own = [each for each in threading.enumerate() if each.name.startswith("mpicoll")]
        clocks = [time.pthread_getcpuclockid(each.ident) for each in own]

        def used_in_a_while():
            before = sum(map(time.clock_gettime_ns, clocks))
            time.sleep(0.05)
            return sum(map(time.clock_gettime_ns, clocks)) - before

        assert len(own) >= 2 and any(used_in_a_while() == 0 for _ in range(100))
    assert f"mpicoll ring {ring.ring_id}" not in [each.name for each in threading.enumerate()]
