"""What can happen to two hosts of two ranks: `situations.py NAME...` runs those functions."""

import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import mpicoll
from benchmarks.namespaces import INTERFACE
from mpicoll.kernels.native import mapping
from mpicoll.transport.processes import Process
from tests.jobs.faults.ordering import meet_in_folder, only_silent
from tests.jobs.faults.waits import say
from tests.ranks.checks import REPEATS, assert_same, everyone, expected

LENGTHS = (5, 300_001)


def check_sum(comm, length):
    inputs = everyone(comm, (length,))
    for _ in REPEATS:
        assert_same(comm.allreduce(inputs[comm.rank]), expected(comm, "allreduce", inputs))
    return inputs[comm.rank]


def shared_memory_stays_inside_a_host(world):
    assert (world.local_size, world.local_rank) == (2, world.rank % 2)
    with pytest.raises(mpicoll.UnavailableError, match="on 2 hosts"):
        world.dup(backend="shm")
    for color, backend in ((0, "twolevel"), (world.rank // 2, "shm"), (world.rank % 2, "twolevel")):
        with world.split(color) as comm:
            assert comm.explain("allreduce").backend == backend
            for length in LENGTHS:
                x = check_sum(comm, length)
                for peer in ((turn - comm.rank) % comm.size for turn in range(comm.size)):
                    assert_same(comm.sendrecv(x, peer, peer), everyone(comm, (length,))[peer])
            peers = [rank for rank in range(comm.size) if rank != comm.rank]
            piped = [bool(comm._ring.mailbox.core.peer(rank).pipes) for rank in peers]
            assert piped == [comm.hosts[rank] == comm.hosts[comm.rank] for rank in peers]


def new_lengths_and_counts_need_no_new_program(world):
    rank, size = world.rank, world.size

    def check(name, inputs, *arguments, **options):
        found = getattr(world, name)(inputs[rank], *arguments)
        assert_same(found, expected(world, name, inputs, **options), name)

    def check_all(longest, turn):
        inputs = everyone(world, (longest * size,), seed=turn)
        for name in ("allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall"):
            check(name, inputs)
        counts = np.roll([longest, 0, longest // (2 + turn), 1], turn).tolist()
        check("allgatherv", [x[:count] for x, count in zip(inputs, counts, strict=True)])
        inputs = [x[: sum(counts)] for x in inputs]
        check("reduce_scatterv", inputs, counts, counts=counts)
        table = [np.roll(counts, each).tolist() for each in range(size)]
        check("alltoallv", inputs, table[rank], counts=table)

    for power in (8, 512, 8 << 10, 128 << 10):
        check_all(power + 1, 0)
        with mock.patch.object(type(world._engine.channel), "plan", side_effect=AssertionError):
            for turn, longest in enumerate((2 * power - 1, power + 2, power * 3 // 2), 1):
                check_all(longest, turn)


def shared_arrays_are_reduced_where_they_lie(world):
    with world.dup() as comm:
        inputs, x = everyone(comm, (LENGTHS[1],)), comm.empty(LENGTHS[1], np.float32)
        x[:] = inputs[comm.rank]
        room = comm._engine.channel._plans._site.rooms[comm.rank]
        for given, is_copied in ((x, False), (x.copy(), True)):
            assert_same(comm.allreduce(given), expected(comm, "allreduce", inputs))
            assert any(ctypes.string_at(room.start, x.nbytes)) == is_copied


def mismatches_leave_the_ring_working(world):
    small, large = (check_sum(world, length) for length in LENGTHS)
    odd_calls = [
        (lambda x, out: world.allreduce(large if x is small else small), "300001"),
        (lambda x, out: world.allreduce(x, "max", out=out), "max"),
        (lambda x, out: world.allreduce(x.astype(np.int32)), "int32"),
        (lambda x, out: world.allgather(x), "allgather"),
        (lambda x, out: world.barrier(), "barrier"),
    ]
    for odd in ([0], [3], [2, 3]):
        for x in (small, large):
            out = np.full_like(x, 7)
            for call, word in odd_calls:
                with pytest.raises(mpicoll.MismatchError, match=word) as caught:
                    call(x, out) if world.rank in odd else world.allreduce(x, out=out)
                assert world.hosts[3] in str(caught.value)
                assert (out == 7).all()
            with pytest.raises(
                ValueError if world.rank in odd else mpicoll.PeerError, match="mean"
            ):
                world.allreduce(x, "mean" if world.rank in odd else "sum")
            check_sum(world, len(x))


def all_fall_back_with_one_host(world):
    refusal = OSError(38, "Function not implemented") if world.rank == 2 else mapping.memory_file
    with mock.patch.object(mapping, "memory_file", side_effect=refusal):
        with pytest.raises(mpicoll.UnavailableError, match="not implemented"):
            world.dup(backend="twolevel")
        comm = world.dup()
    with comm:
        choice = comm.explain("allreduce")
        assert choice.backend == "reference"
        assert "not implemented" in str(choice) and world.hosts[2] in str(choice)
        check_sum(comm, LENGTHS[1])


def closing_releases_the_memory(world):
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:mpicoll")

    gc.collect()
    before = mappings()
    with world.dup() as comm:
        check_sum(comm, LENGTHS[1])
        assert mappings() > before
    assert mappings() == before


def calls_overlap_on_two_rings(world):
    with world.dup() as other:
        inputs = everyone(world, (LENGTHS[1],))
        rings = [world, other][:: 1 if world.rank < 2 else -1]
        works = [ring.allreduce(inputs[world.rank], async_op=True) for ring in rings * 3]
        for work in works:
            assert_same(work.wait(), expected(world, "allreduce", inputs))
    check_sum(world, LENGTHS[0])


def expect(comm, x, error, *words):
    with pytest.raises(error) as caught:
        comm.allreduce(x)
    assert all(word in str(caught.value) for word in words), caught.value
    with pytest.raises(mpicoll.MpicollError, match="broken"):
        comm.barrier()


def a_rank_that_leaves_is_named(world):
    for leaver in (2, 3):
        for length in LENGTHS:
            with world.dup() as comm:
                x = check_sum(comm, length)
                world.barrier()  # Or the ring could break under a rank that is still in the sum.
                if comm.rank != leaver:
                    expect(comm, x, mpicoll.PeerError, f"rank {leaver} on {comm.hosts[3]}", "left")
            world.barrier()


def a_late_rank_is_named(world):
    with world.dup() as comm, only_silent():
        x = check_sum(comm, LENGTHS[1])
        world.barrier()
        comm.timeout = 1.5
        if comm.rank != 3:
            late = f"waiting for rank 3 on {comm.hosts[3]} (in barrier"
            expect(comm, x, mpicoll.CollectiveTimeoutError, late)
        world.barrier()


def an_error_from_mpi_breaks_the_ring(world):
    from mpi4py import MPI

    with world.dup() as comm:
        x = check_sum(comm, LENGTHS[1])
        world.barrier()
        if comm.rank == 3:
            comm._engine.channel._plans.connection.record.byte = MPI.DATATYPE_NULL.handle
        expect(comm, x, mpicoll.PeerError, "MPI said")


def a_late_rank_never_gets_what_a_sender_wrote_after_giving_up(world):
    """MPI reads the array of an abandoned send whenever its receiver comes."""
    for name in ("broadcast", "scatter"):
        with world.split(world.rank % 2) as comm, world.split(world.rank % 2) as aside:
            x, mpi = np.ones(1 << 16, np.float32), aside.to_mpi4py()
            if comm.rank == 0:
                comm.timeout = 1
                with pytest.raises(mpicoll.CollectiveTimeoutError):
                    getattr(comm, name)(x)
                x[:] = -1
                mpi.Barrier()
            else:
                connection = comm._engine.channel._plans.connection

                def late(connection=connection, mpi=mpi):
                    function, _, nbytes, *_ = connection._pending
                    if function == connection.record.irecv and nbytes in (1 << 17, 1 << 18):
                        mpi.Barrier()
                    return connection._call_pending()

                connection.record.relay = id(late)
                with pytest.raises(mpicoll.CollectiveTimeoutError, match="gave up"):
                    getattr(comm, name)(x)
            mpi.Barrier()


def struck_in_mid_call(world, number):
    x = check_sum(world, 1 << 20)
    only_silent(2).start()
    world.timeout = 2
    forked, tell = os.pipe()
    if world.rank == 2 and not os.fork():
        os.read(forked, 1)  # Python ignores a KeyboardInterrupt in the handlers of a fork.
        time.sleep(0.2)
        os.kill(os.getppid(), number)
        os._exit(0)
    os.write(tell, b"x")
    while True:
        world.allreduce(x)


def unplugged(world):
    """Only in the namespaces of benchmarks/namespaces.py, whose link the last host takes down."""
    meet = partial(meet_in_folder, world, os.environ["MEETING_FOLDER"])
    x = check_sum(world, 1 << 20)
    meet("summed")
    if world.rank == 2:
        assert socket.gethostname().startswith("mpicoll-")
        subprocess.run(["ip", "link", "set", INTERFACE, "down"], check=True)
    meet("unplugged")
    world.timeout = 2
    try:
        with only_silent(2, 3) if world.rank < 2 else only_silent(0, 1):
            world.allreduce(x)
    except mpicoll.CollectiveTimeoutError as error:
        say(f"rank {world.rank} caught {error}")
        meet("caught")
        sys.keeps_from_mpi_abort = _SlowToGo()
        raise


class _SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(60)


def stopped(world):
    struck_in_mid_call(world, signal.SIGSTOP)


def killed(world):
    struck_in_mid_call(world, signal.SIGKILL)


def killed_out_of_sight(world):
    """As on separate machines, only the dead rank's own host can see that its process is gone."""
    from mpi4py import MPI

    if world.rank < 2:
        mock.patch.object(Process, "has_died", return_value=False).start()
    x = check_sum(world, LENGTHS[1])
    with world.split(world.rank == 2) as survivors:
        MPI.COMM_WORLD.gather(None, root=2)  # Or a slow rank would get the error from `split`.
        if world.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        expect(world, x, mpicoll.PeerError, f"rank 2 on {world.hosts[2]} died")
        print(f"{world.rank}\n", end="", flush=True)
        survivors.barrier()
    sys.exit()


def interrupted(world):
    struck_in_mid_call(world, signal.SIGINT)


if __name__ == "__main__":
    ring = mpicoll.init(timeout=60)
    for name in sys.argv[1:]:
        globals()[name](ring)
        ring.barrier()
        if ring.rank == 0:
            print(name, flush=True)
    # A rank with a broken ring ends the job when it exits, so all must have printed by then.
    ring.barrier()
