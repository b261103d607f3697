"""Small asynchronous collectives, which `shm` begins on the caller's thread."""

import threading
import time

import numpy as np
import pytest

import mpicoll
from mpicoll.collectives import COLLECTIVES
from mpicoll.dispatch.stream import BegunWork
from tests.ranks.checks import EVEN, REPEATS, assert_same, everyone, expected

pytestmark = pytest.mark.ranks(2, 3, 4)


@pytest.fixture
def ring(world, one_host):
    with world.dup(backend="shm") as own:
        yield own


def one_late(world, ring, late, start):
    """`start()` on all ranks, on rank `late` only after it has returned on the others."""
    ring.synchronize()
    if world.rank == late:
        world.barrier()
        return start()
    work = start()
    world.barrier()
    assert type(work) is BegunWork
    return work


def polled(work):
    while not work.done():
        pass
    return work.wait()


ENDINGS = [mpicoll.Work.wait, polled, lambda work: mpicoll.wait_any([work]).wait()]


@pytest.mark.parametrize("name", EVEN)
@pytest.mark.parametrize("length", [1, 300])
def test_values_whoever_is_late_and_however_it_is_waited_for(world, ring, name, length):
    call, shape = getattr(ring, name), (ring.size, length)
    options = {"root": 1} if COLLECTIVES[name].rooted else {}
    for _ in REPEATS:
        call(np.zeros(shape, "f4"), **options)
    for seed in range(2 * len(ENDINGS)):
        inputs = everyone(ring, shape, seed=seed)
        x = inputs[ring.rank]
        work = one_late(
            world, ring, seed % ring.size, lambda x=x: call(x, **options, async_op=True)
        )
        assert_same(ENDINGS[seed // 2](work), expected(ring, name, inputs, **options), seed)


def test_calls_behind_one_that_has_begun_keep_their_order(world, ring):
    x = np.zeros(5, int)
    for _ in REPEATS:
        ring.allreduce(x, out=x)
    x[:] = np.arange(5) + ring.rank
    total = np.arange(5) * ring.size + sum(range(ring.size))
    one_late(world, ring, 0, lambda: ring.allreduce(x, out=x, async_op=True))
    ring.allreduce(x, out=x, async_op=True)
    assert ring.allreduce(x).tolist() == (total * ring.size**2).tolist()


def test_the_others_finish_before_a_ranks_own_thread_has_run(world, ring, monkeypatch):
    x = np.arange(3.0) + ring.rank
    for _ in REPEATS:
        ring.allreduce(x, "max")
    monkeypatch.setattr(ring._stream._worker, "wake", lambda: True)
    work = one_late(world, ring, 1, lambda: ring.allreduce(x, "max", async_op=True))
    if ring.rank == 1:
        work.wait()
    world.barrier()
    assert work.wait().tolist() == (np.arange(3.0) + ring.size - 1).tolist()


@pytest.mark.parametrize("late", [0, 1])
def test_a_mismatch_writes_nothing_and_leaves_the_ring_working(world, ring, late):
    x = np.ones(2 + (ring.rank == 1))
    for length in (2, 3) * 2:
        ring.allreduce(np.ones(length))
    work = one_late(world, ring, late, lambda: ring.allreduce(x, out=x, async_op=True))
    with pytest.raises(mpicoll.MismatchError, match=r"float64 \(3,\)"):
        work.wait()
    assert (x == 1).all() and ring.allreduce(ring.rank, "max") == ring.size - 1


def test_code_that_comes_in_on_a_wait_and_polls_does_not_run_the_call_again(
    world, ring, monkeypatch
):
    for _ in REPEATS:
        ring.allreduce(1)
    stream, execute = ring._stream, ring._stream._execute
    monkeypatch.setattr(stream._worker, "wake", lambda: True)
    monkeypatch.setattr(stream, "_execute", lambda work, *rest: (work.done(), execute(work, *rest)))
    work = one_late(world, ring, 1, lambda: ring.allreduce(1, async_op=True))
    world.barrier()
    assert (work.wait(), ring.allreduce(2)) == (ring.size, 2 * ring.size)


def test_the_call_does_not_wait_for_a_tensor_that_is_still_being_computed(ring):
    torch = pytest.importorskip("torch")
    computed = threading.Event()

    class Pending(torch.Tensor):
        def trigger_wait(self):
            assert computed.wait(20)
            return self.as_subclass(torch.Tensor)

    x = (torch.arange(3.0) + ring.rank).as_subclass(Pending)
    computed.set()
    for _ in REPEATS:
        ring.allreduce(x, "max")
    computed.clear()
    began = time.monotonic()
    work = ring.allreduce(x, "max", async_op=True)
    computed.set()
    assert time.monotonic() - began < 20
    assert work.wait().tolist() == [each + ring.size - 1 for each in range(3)]
