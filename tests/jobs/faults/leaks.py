"""What a rank holds in the course of many calls and rings.

mpiexec -n 2 python -m tests.jobs.faults.leaks CALLS RINGS
"""

import gc
import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

import mpicoll
from tests.jobs.faults.waits import say

CALLS_IN_A_ROUND, RINGS_IN_A_ROUND = 10, 4
PARTS = 4


def calls(comm, step):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    x = np.arange(4.0) + step
    comm.allreduce(x, out=x)
    comm.broadcast(x if comm.rank == 0 else None)
    comm.allgatherv(np.ones(step % 7 + comm.rank))
    comm.allreduce(x, async_op=True).wait()
    comm.barrier(async_op=True)
    receive = comm.recv(before, tag=step, async_op=True)
    comm.send(x, after, tag=step)
    receive.wait()
    comm.sendrecv(np.ones(100_000 if step % 100 == 0 else 2), after, before)
    comm.allreduce_many([x, x[:2]])
    with suppress(mpicoll.MismatchError):
        # Between calls that also succeed. Others take 2048 mismatches to fill shm's plan cache.
        comm.allreduce(np.ones(1 + (step + comm.rank * (step % 50 == 0)) % 2))


def rings(comm, step):
    from mpi4py import MPI

    own_mpi = mpicoll.init(MPI.COMM_WORLD, backend=comm.backend)
    for ring in (comm.dup(), comm.split(0, -comm.rank), comm.subgroup(range(comm.size)), own_mpi):
        with ring:
            ring.allreduce(ring.empty(100_000, "u1"), async_op=True).wait()
            ring.send(step, (ring.rank + 1) % ring.size)  # Never received.
            ring.barrier()


def held(comm):
    from mpi4py import MPI

    for _ in range(2):  # A ring goes once its last member's farewell has been heard.
        comm.dup().close()
    comm.barrier()
    gc.collect()
    probe = MPI.COMM_SELF.Dup()
    handle = probe.py2f() & 0xFFFF  # Libraries hand out a free one before they make more.
    probe.Free()
    return {
        "KiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        >> 10,
        "Python blocks": sys.getallocatedblocks(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:mpicoll"),
        "threads": threading.active_count(),
        "MPI communicator handle": handle,
    }


def main(call_count, ring_count):
    comm = mpicoll.init()

    def work(call_count, ring_count):
        for step in range(call_count // CALLS_IN_A_ROUND):
            calls(comm, step)
        for step in range(ring_count // RINGS_IN_A_ROUND):
            rings(comm, step)
        return held(comm)

    # Caches and pipes fill early on and pages are touched late, but a leak shows in every part.
    work(2000, 40)
    samples = [held(comm)]
    samples += [work(call_count // PARTS, ring_count // PARTS) for _ in range(PARTS)]
    say(json.dumps({name: [sample[name] for sample in samples] for name in samples[0]}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
