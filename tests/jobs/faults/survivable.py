"""Failures that break a ring but not the job, so that one job of 3 ranks can hold them all.

Each gets a ring of its own. Rank 0 prints a JSON line for each, with the ranks' tracebacks.
"""

import json
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest.mock import patch

import numpy as np

import mpicoll
from mpicoll import CollectiveTimeoutError, MpicollError, PeerError
from mpicoll.runtime import watchdog
from tests.jobs.faults.waits import (
    CULPRIT,
    LARGE,
    SMALL,
    WAITS,
    meet_outside_mpicoll,
    raises,
    say,
    warm_up,
)

SCENARIOS = {}
# On a loaded machine another rank may be late too.
BLAMED = re.compile(r"waiting for ranks? (0-)?1\b")


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def still_works(comm):
    assert comm.allgather(comm.rank).tolist() == list(range(comm.size))


def is_broken(comm, kind=MpicollError):
    for call in (comm.barrier, lambda: comm.send(SMALL, 0), lambda: comm.barrier(async_op=True)):
        with raises(kind, "is broken"):
            call()


def in_every_wait(comm, culprit, check):
    """The other ranks run `check(name, ring)` for all WAITS at once, each on a ring and thread."""
    with ExitStack() as stack:
        rings = {name: stack.enter_context(comm.dup()) for name in WAITS}
        for ring in rings.values():
            warm_up(ring)
        meet_outside_mpicoll()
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
def a_close_that_was_refused_can_be_repeated(comm):
    with raises(MpicollError, "cannot be closed"):
        comm.enqueue(comm.close).wait()
    still_works(mpicoll.get_comm(comm.ring_id))
    comm.close()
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
            with raises(CollectiveTimeoutError) as caught:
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
        lines = []
        with patch.multiple(watchdog, REPORT_AFTER=0.1, say=lines.append):
            meet_outside_mpicoll()
            if comm.rank == CULPRIT:
                time.sleep(1.5)
                comm.barrier() if name == "barrier" else [comm.send(1, r) for r in (0, 2)]
                continue
            WAITS[name](comm)
        assert len(lines) == 1 and BLAMED.search(lines[0]), lines
        assert f"rank {comm.rank} on {comm.hosts[0]} has been in" in lines[0]


@scenario
def ctrl_c_ends_every_wait(comm):
    sent = []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    for name, wait in WAITS.items():
        warm_up(ring := comm.dup())
        meet_outside_mpicoll()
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
        with raises(MemoryError):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            comm.allreduce(x := LARGE.copy(), out=x)
        x[:] = -1
    meet_outside_mpicoll()
    if comm.rank != 0:
        with raises(PeerError, "rank 0 on", "MemoryError: in mid-call"):
            comm.allreduce(LARGE)
    is_broken(comm)


@scenario
def a_waiting_rank_leaves_its_core_alone(comm):
    def measure():
        time.sleep(1)
        before = time.process_time(), time.monotonic()
        time.sleep(0.7)
        return (time.process_time() - before[0]) / (time.monotonic() - before[1])

    for names in (("barrier", "large allreduce"), ("send", "async recv")):
        with comm.dup() as ring, ThreadPoolExecutor() as pool:
            warm_up(ring)
            if comm.rank == CULPRIT:
                time.sleep(1.8)
                continue
            share = pool.submit(measure)
            with raises(PeerError):
                WAITS[names[comm.rank // 2]](ring)
        assert share.result() < 0.05, (names[comm.rank // 2], share.result())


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
            meet_outside_mpicoll()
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


def main(backend, *names):
    world = mpicoll.init(backend="shm")
    for name in names or SCENARIOS:
        failure = None
        try:
            with world.dup(backend=backend) as comm:
                SCENARIOS[name](comm)
        except BaseException:
            failure = f"rank {world.rank}: {traceback.format_exc(limit=4)}"
            sys.stderr.write(failure)  # The others may never get to the report.
        failures = list(filter(None, world.allgather_object(failure)))
        if world.rank == 0:
            say(json.dumps([name, failures]))


if __name__ == "__main__":
    main(*sys.argv[1:])
