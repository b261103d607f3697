"""Scenarios with threads, child processes, closed rings and a lack of resources."""

import multiprocessing
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np

import mpicoll
from mpicoll import MpicollError, PeerError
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


@scenario
def two_threads_in_one_ring(comm):
    for first in ("small allreduce", "new allreduce"):
        with comm.dup() as ring, ThreadPoolExecutor() as pool:
            warm_up(ring)
            if comm.rank == 0:
                both = [pool.submit(WAITS[name], ring) for name in (first, "small allreduce")]
                for each in both:
                    with raises(MpicollError, "two threads", "comm.dup()"):
                        each.result()
            meet_outside_mpicoll()
            if comm.rank != 0:
                with raises(PeerError, "two threads"):
                    while True:  # Rank 0's part of one call may have been there.
                        assert np.array_equal(ring.allreduce(SMALL), 3 * SMALL)


@scenario
def threads_take_turns_or_have_a_ring_each(comm):
    def sums(ring, offset):
        for step in range(150):
            x = SMALL + offset + step
            assert np.array_equal(ring.allreduce(x + ring.rank), 3 * x + 3)

    def talk(tag):
        after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        for step in range(100):
            x = (LARGE[:50_000] if step % 10 == 0 else SMALL) + tag + step
            assert np.array_equal(comm.sendrecv(x + comm.rank, after, before, tag=tag), x + before)

    with comm.dup() as other, ThreadPoolExecutor(4) as pool:
        for offset in range(2):
            pool.submit(sums, comm, offset).result()
        jobs = [(sums, comm, 0), (sums, other, 1000), (talk, 0), (talk, 1000)]
        for each in [pool.submit(*job) for job in jobs]:
            each.result()


@scenario
def closing_a_ring_under_another_threads_wait(comm):
    for name in ("large allreduce", "send", "recv"):
        with comm.dup() as ring, ThreadPoolExecutor() as pool:
            warm_up(ring)
            if comm.rank == 0:
                waiting = pool.submit(WAITS[name], ring)
                time.sleep(0.05)
                try:
                    ring.close()
                except MpicollError as error:
                    assert "two threads" in str(error)
                with raises(MpicollError):
                    waiting.result(timeout=30)
            meet_outside_mpicoll()


@scenario
def a_closed_ring(comm):
    warm_up(comm)
    comm.close()
    for wait in WAITS.values():
        with raises(MpicollError, f"ring {comm.ring_id} is closed"):
            wait(comm)


@scenario
def a_read_only_out(comm):
    for x in (SMALL, LARGE):
        for _ in range(3):
            comm.allreduce(x, out=np.empty_like(x))
        out = np.frombuffer(bytes(x.nbytes), x.dtype) if comm.rank == CULPRIT else np.zeros_like(x)
        with raises(ValueError if comm.rank == CULPRIT else PeerError, "read-only"):
            comm.allreduce(x, out=out)
        assert not out.any()
    warm_up(comm)
    comm.send(SMALL, (comm.rank + 1) % 3)
    with raises(ValueError, "read-only"):
        comm.recv((comm.rank - 1) % 3, out=np.frombuffer(bytes(SMALL.nbytes)))
    assert np.array_equal(comm.recv((comm.rank - 1) % 3), SMALL)


@scenario
def a_forked_child_cannot_use_mpicoll(comm):
    warm_up(comm)
    pending = comm.recv(comm.rank, tag=5, async_op=True)

    def child():
        calls = [lambda wait=wait: wait(comm) for wait in WAITS.values()]
        for call in (*calls, mpicoll.init, pending.wait, pending.done, comm.synchronize):
            with raises(MpicollError, "forked child"):
                call()
        comm.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    comm.send(3, comm.rank, tag=5)
    assert process.exitcode == 0 and pending.wait() == 3
    still_works(comm)


@scenario
def other_children_do_no_harm(comm):
    if comm.rank == CULPRIT:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        command = [sys.executable, "-c", "import mpicoll; mpicoll.init()"]
        child = subprocess.run(command, capture_output=True, text=True)
        assert child.returncode == 1 and "is a child of rank 1" in child.stderr, child.stderr
    still_works(comm)


@scenario
def no_shared_memory_on_one_rank(comm):
    """With no descriptor left, the rank can neither make nor open it."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for poor in (0, CULPRIT):
        try:
            if comm.rank == poor:
                resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            shared = comm.empty(LARGE.shape, LARGE.dtype)
            with raises(mpicoll.UnavailableError, "'shm' cannot start", f"rank {poor} on"):
                comm.dup(backend="shm")
            fallen_back = comm.dup(backend="auto")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with fallen_back:
            assert fallen_back.backend == "reference"
            assert "Too many open files" in str(fallen_back.explain("allreduce", SMALL))
            shared[:] = LARGE + comm.rank
            for ring in (comm, fallen_back):
                assert np.array_equal(ring.allreduce(shared), 3 * LARGE + 3)


@scenario
def an_array_changes_under_a_call_that_has_begun(comm):
    with comm.dup(backend="shm") as ring:
        warm_up(ring)
        if comm.rank == 0:
            with patch.object(ring._stream._worker, "wake", lambda: True):
                work = ring.allreduce(SMALL, out=(out := np.zeros(3)), async_op=True)
            out.flags.writeable = False
            with raises(MpicollError, "were changed before it was done"):
                work.wait()
        meet_outside_mpicoll()
        with raises(MpicollError, "were changed before it was done"):
            while True:  # Rank 0's part of one call is there.
                assert np.array_equal(ring.allreduce(SMALL), 3 * SMALL)


@scenario
def nothing_comes_between_a_calls_beginning_and_its_queueing(comm):
    def interrupt(ring):
        raise KeyboardInterrupt

    for intruder, kind in (
        (interrupt, KeyboardInterrupt),
        (WAITS["small allreduce"], MpicollError),
    ):
        with comm.dup(backend="shm") as ring:
            warm_up(ring)
            if comm.rank == 0:
                with patch.object(ring._stream, "append", lambda *_: intruder(ring)), raises(kind):  # noqa: B023
                    ring.allreduce(SMALL, async_op=True)
                is_broken(ring)
            meet_outside_mpicoll()
            if comm.rank != 0:
                with raises(PeerError, kind.__name__):
                    while True:
                        assert np.array_equal(ring.allreduce(SMALL), 3 * SMALL)
