"""Jobs that must work in unfriendly places: `python -m tests.jobs.faults.surroundings NAME`."""

import ctypes
import errno
import os
import platform
import struct
import sys
from contextlib import suppress

import numpy as np

import mpicoll
from tests.jobs.faults.waits import CULPRIT, say


def check_large_calls(comm, length, repeats):
    x = np.arange(length, dtype="i4")
    for step in range(repeats):
        mine = x + comm.rank + step
        total = comm.size * (x + step) + sum(range(comm.size))
        assert np.array_equal(comm.allreduce(mine), total)
        assert np.array_equal(comm.broadcast(mine, root=step % 2), x + step % 2 + step)
        assert np.array_equal(comm.allgather(mine)[-length:], x + comm.size - 1 + step)


def _deny_process_vm_readv():
    """As a container's seccomp profile does, here for this thread and its later ones."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load_number, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    rules = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    rules += [(give, 0, 0, fail | errno.EPERM), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    libc, no_new_privileges, set_seccomp, by_filter = ctypes.CDLL(None), 38, 22, 2
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(set_seccomp, ctypes.c_ulong(by_filter), program) == 0


def denied_reads():
    comm = mpicoll.init()
    if comm.rank == CULPRIT:
        _deny_process_vm_readv()
    check_large_calls(comm, 1 << 20, 24)
    say(comm.backend, "may pull:", comm._engine.channel._segment.host.can_pull)


def full_dev_shm():
    """Only for a /dev/shm of the job's own."""
    from mpi4py import MPI

    assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize <= 64 << 20
    mpicoll.init(backend="reference").close()  # MPI takes what it needs first.
    if MPI.COMM_WORLD.rank == 0:
        with suppress(OSError), open("/dev/shm/filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))
    comm = mpicoll.init()
    check_large_calls(comm, 32 << 20, 1)
    shared = comm.empty(32 << 20, "i4")
    shared[:] = np.arange(len(shared))
    assert comm.allreduce(shared, out=shared)[-1] == comm.size * (len(shared) - 1)
    say(comm.backend, "with free blocks:", os.statvfs("/dev/shm").f_bavail)


def no_cache():
    from mpi4py import MPI  # noqa: F401 (Open MPI needs TMPDIR to start)

    os.environ.update(MPICOLL_CACHE_DIR="/proc/cache", TMPDIR="/proc/tmp")
    check_large_calls(comm := mpicoll.init(), 1 << 18, 3)
    say(comm.backend)


def crowded():
    os.sched_setaffinity(0, map(int, sys.argv[2:]))
    world = mpicoll.init()
    for backend in ("shm", "reference"):
        comm = world.dup(backend=backend)
        for step in range(1000):
            assert comm.allreduce(step + comm.rank) == comm.size * step + sum(range(comm.size))


def thread_level():
    """Stress both backends, and fail if a thread other than the main one calls MPI."""
    import threading

    import mpi4py

    from mpicoll.commands.stress.runner import Run

    mpi4py.rc.thread_level = level = sys.argv[2]
    world, faults = mpicoll.init(), []
    from mpi4py import MPI

    assert MPI.Query_thread() == getattr(MPI, f"THREAD_{level.upper()}")

    class Watched:
        def __getattr__(self, name, mpi=world._ring.family.mpi):
            if threading.current_thread() is not threading.main_thread():
                faults.append(f"{name} on {threading.current_thread().name}")
            return getattr(mpi, name)

    world._ring.family.mpi = Watched()
    for backend in ("shm", "reference"):
        Run(world.dup(backend=backend), 5, 1 << 20, faults.append).perform(600)
    assert not faults, faults


if __name__ == "__main__":
    globals()[sys.argv[1]]()
