"""Asynchronous collectives of several meetings, which run at once if all ranks are in them."""

import time

import numpy as np
import pytest

import mpicoll
from mpicoll.collectives import COLLECTIVES
from mpicoll.dispatch.stream import QueuedWork
from mpicoll.dispatch.work import FinishedWork
from mpicoll.kernels.channel import MOST_BYTES_AT_ONCE
from mpicoll.transport.state import HAS_WAITED
from tests.ranks.checks import REPEATS, WITH_ARRAYS, assert_same, everyone, expected

pytestmark = pytest.mark.ranks(2, 3)
LONG = 20_000


@pytest.fixture
def ring(world, one_host):
    with world.dup(backend="shm", timeout=60) as own:
        yield own


def waiting_for(ring, seconds):
    """Have the next asynchronous call wait so long for the others, even on shared cores."""
    ring.synchronize()
    host = ring._engine.channel._segment.host
    host.spins, host.courtesy, ring._ring.state[HAS_WAITED] = 1, int(seconds * 1e9), 1


@pytest.mark.parametrize("name", WITH_ARRAYS)
def test_the_call_has_ended_when_it_returns(ring, name):
    call, shape = getattr(ring, name), (ring.size, LONG)
    options = {"root": 1} if COLLECTIVES[name].rooted else {}
    for _ in REPEATS:
        call(np.zeros(shape, "f4"), **options)
    inputs = everyone(ring, shape)
    waiting_for(ring, 30)
    work = call(inputs[ring.rank], **options, async_op=True)
    assert type(work) is FinishedWork
    assert_same(work.wait(), expected(ring, name, inputs, **options))


@pytest.mark.parametrize("late", [0, 1])
def test_no_rank_waits_for_one_that_is_late(world, ring, late):
    x = np.arange(ring.rank + 1)
    for _ in REPEATS:
        whole = ring.allgatherv(x)
    waiting_for(ring, 3600 if ring.rank == late else 1e-3)
    if ring.rank == late:
        world.barrier()
    work = ring.allgatherv(x, async_op=True)
    if ring.rank != late:
        world.barrier()
    assert type(work) is QueuedWork
    assert_same(work.wait(), whole)


def test_a_long_call_is_left_to_the_background(ring):
    x = np.ones(MOST_BYTES_AT_ONCE + 1, "u1")
    for _ in REPEATS:
        ring.allreduce(x)
    waiting_for(ring, 30)
    work = ring.allreduce(x, async_op=True)
    assert type(work) is QueuedWork and (work.wait() == ring.size).all()


@pytest.mark.parametrize("fault", ["length", "out"])
def test_an_error_needs_no_other_thread_and_comes_from_wait(ring, monkeypatch, fault):
    odd, out = ring.rank == 1, np.zeros((ring.size, 2))
    for _ in REPEATS:
        ring.allgatherv(np.ones((1, 2)))
    monkeypatch.setattr(ring._stream._worker, "wake", lambda: True)
    waiting_for(ring, 30)
    if fault == "length":
        work, error = ring.allgatherv(np.ones((1, 2 + odd)), async_op=True), mpicoll.MismatchError
    else:
        work = ring.allgatherv(np.ones((1, 2)), out=out[odd:], async_op=True)
        error = ValueError if odd else mpicoll.PeerError
    assert work._finished and not out.any()
    with pytest.raises(error):
        work.wait()
    assert ring.allreduce(ring.rank, "max") == ring.size - 1


def test_ranks_that_come_as_the_roll_closes_agree(ring):
    delays, size = np.random.default_rng(ring.rank).uniform(0, 30e-6, 1000), ring.size
    at_once = []
    for step, delay in enumerate(delays):
        waiting_for(ring, 5e-6)
        ring.barrier()
        until = time.perf_counter() + delay
        while time.perf_counter() < until:
            pass
        work = ring.allgatherv(np.array([step + ring.rank]), async_op=True)
        at_once.append(type(work) is FinishedWork)
        assert work.wait().tolist() == list(range(step, step + size))
    assert ring.allgather_object(at_once) == [at_once] * size


@pytest.mark.parametrize(("nbytes", "is_queued"), [(8 << 20, False), (9 << 20, True)])
def test_mpi4pys_calls_run_at_once_up_to_a_greater_length(one_host, nbytes, is_queued):
    from mpi4py import MPI

    from mpicoll.mpi import wrap
    from mpicoll.mpi.requests import CollectiveRequest
    from mpicoll.mpi.route import route_of

    comm = wrap(MPI.COMM_WORLD).Dup()
    x = np.arange(nbytes // 8) + comm.rank
    comm.Barrier()
    for _ in REPEATS:
        comm.Ibcast(x.copy()).Wait()
    waiting_for(route_of(comm).ring, 30)
    request = comm.Ibcast(x, root=0)
    was_queued = type(request) is CollectiveRequest
    request.Wait()
    comm.Free()
    assert was_queued == is_queued
    assert_same(x, np.arange(nbytes // 8))
