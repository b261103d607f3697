"""Ways for a job to end: `python -m tests.jobs.faults.endings NAME [ARGUMENT]`."""

import atexit
import mmap
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np

import mpicoll
from tests.jobs.faults.ordering import meet_in_folder, only_silent
from tests.jobs.faults.waits import (
    CULPRIT,
    LARGE,
    SMALL,
    hide_from_launcher,
    say,
    warm_up,
)

RANK = int(os.getenv("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])


def note_the_time():
    say("fault at", time.time())


def start_mpi_as_a_program_does():
    from mpi4py import MPI

    return MPI


def raises(when):
    def hook(kind, error, trace):
        say("the hook saw", error)

    def fail():
        if RANK == CULPRIT:
            note_the_time()
            raise LookupError("on purpose")

    atexit.register(say, "exit handler of rank", RANK)
    if when == "before init":
        fail()
    if when == "hook before init":
        sys.excepthook = hook
    comm = mpicoll.init()
    if when == "hook after init":
        sys.excepthook = hook
    if when == "beside a thread":
        threading.Thread(target=threading.Event().wait).start()
    if when == "with calls queued" and RANK == CULPRIT:
        comm.recv(0, async_op=True)
        comm.subgroup([RANK]).enqueue(threading.Event().wait)
    comm.barrier()
    fail()
    comm.barrier()


def leaves(how):
    if how == "before init" and RANK == CULPRIT:
        return note_the_time()
    MPI = start_mpi_as_a_program_does() if how == "finalize" else None
    warm_up(comm := mpicoll.init())
    if RANK != CULPRIT:
        return comm.allreduce(LARGE)
    note_the_time()
    {"return": bool, "exit": sys.exit, "finalize": lambda: MPI.Finalize()}[how]()


def finishes_late(starter):
    """Also has a forked child that ends through Python's exit, and leaves work for the exit."""
    if starter == "mpi4py":
        start_mpi_as_a_program_does()
    comm = mpicoll.init(timeout=5)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if (child := os.fork()) == 0:
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    comm.barrier()
    if comm.rank == 0:
        comm.allreduce(LARGE + 1, async_op=True)
        comm.send(LARGE + 2, 1, async_op=True)
        comm.recv(1, tag=9, async_op=True)
        comm.timeout = None
        return
    time.sleep(0.3)
    assert np.array_equal(comm.allreduce(LARGE), 2 * LARGE + 1)
    assert np.array_equal(comm.recv(0), LARGE + 2)
    time.sleep(0.3)
    say("all arrived")


def waits_at_exit():
    comm = mpicoll.init()
    process = comm.broadcast(os.getpid())
    if comm.rank == CULPRIT:
        import psutil

        def used():
            return sum(psutil.Process(process).cpu_times()[:2])

        time.sleep(1)
        before = used()
        time.sleep(2)
        say("share", (used() - before) / 2)
        note_the_time()
        os.kill(process, signal.SIGINT)
        time.sleep(60)


def leaves_rings_to_finalizers():
    """Some are collected in the midst of calls, and the rest at exit."""

    class Solver:
        def __init__(self):
            self.itself, self.ring = self, comm.dup()
            weakref.finalize(self, self.ring.close)

    comm = mpicoll.init()
    for step in range(1000):
        assert Solver().ring.allreduce(step) == comm.allreduce(step) == comm.size * step


def ignores_an_error():
    mpicoll.init().allreduce(np.ones(2 + RANK), async_op=True)


def aborts():
    comm = mpicoll.init()
    if RANK == CULPRIT:
        print("unflushed", end="")
        comm.abort(42)
    comm.barrier()


def is_signalled(name, launcher="sees"):
    """In the midst of large sums. The others catch their error."""
    if launcher == "blind":
        hide_from_launcher()
    comm, x = mpicoll.init(), np.arange(4 << 20, dtype="i4")
    only_silent(2).start()
    mine, total = x + comm.rank, comm.size * x + sum(range(comm.size))
    try:
        for step in range(10**9):
            assert np.array_equal(comm.allreduce(mine), total)
            if step == 3 and name == "SIGSTOP":
                comm.timeout = 1
            if step == 3 and comm.rank == 2:
                note_the_time()
                threading.Timer(0.02, os.kill, [os.getpid(), getattr(signal, name)]).start()
    except mpicoll.MpicollError as error:
        say(f"rank {comm.rank} caught {type(error).__name__}: {error}")


def dies_with_a_message_under_way(meanwhile, folder):
    """Rank 0 has MPI read from rank 1 while the kernel is still freeing that rank's memory."""
    hide_from_launcher()
    comm = mpicoll.init(timeout=20)
    survivors = comm.split(comm.rank == CULPRIT)
    memory = Path(f"/proc/{comm.allgather_object(os.getpid())[CULPRIT]}/statm")
    if comm.rank == CULPRIT:
        pages = mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_NOHUGEPAGE)  # Small pages take long to free.
        (ballast := np.frombuffer(pages, "u1")).fill(1)
    comm.barrier()
    meet_in_folder(comm, folder, "ready")  # A rank inside MPI would take the message in.
    if comm.rank == CULPRIT:
        comm.send(ballast[: 8 << 20], 0, async_op=True)
        time.sleep(0.3)
        note_the_time()
        os.kill(os.getpid(), signal.SIGKILL)
    with suppress(OSError):
        while not memory.read_text().startswith("0 "):
            time.sleep(0.0002)
    if meanwhile == "another ring":
        time.sleep(0.3 if comm.rank else 0)
        survivors.barrier()
    try:
        comm.recv(CULPRIT, async_op=True).wait() if meanwhile == "async" else comm.recv(CULPRIT)
    except mpicoll.MpicollError as error:
        say(f"rank {comm.rank} caught {type(error).__name__}: {error}")
    say("the survivors are", survivors.allreduce(1))
    survivors.barrier()


def stalls_before_init(starter, ending):
    if starter == "mpi4py":
        start_mpi_as_a_program_does()
    if RANK == CULPRIT:
        time.sleep(60)
    if ending == "ctrl-c":

        def interrupt():
            note_the_time()
            os.kill(os.getpid(), signal.SIGINT)

        threading.Timer(1.5, interrupt).start()
    try:
        mpicoll.init(timeout=0.5 if ending == "timeout" else None)
    except mpicoll.CollectiveTimeoutError as error:
        print(type(error).__name__, error, file=sys.stderr)


def differs(what):
    """Each rank reports its error, and then starts properly."""
    from mpicoll.dispatch import creation

    odd = {
        "version": (vars(creation), {"__version__": "0.0.1"}),
        "backend": (os.environ, {"MPICOLL_BACKEND": "reference"}),
        "chunk": (os.environ, {"MPICOLL_CHUNK_BYTES": "128"}),
        "invalid": (os.environ, {"MPICOLL_TIMEOUT": "soon"}),
        "timeout": (os.environ, {"MPICOLL_TIMEOUT": "77"}),
    }

    for name in what.split(","):
        with patch.dict(odd[name][0], odd[name][1] if RANK == CULPRIT else {}):
            try:
                with mpicoll.init() as comm:
                    say(name, RANK, "works with", comm.timeout, comm.allreduce(1))
            except (ValueError, mpicoll.MpicollError) as error:
                say(name, RANK, type(error).__name__, error)
    assert np.array_equal(mpicoll.init().allreduce(SMALL), 2 * SMALL)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
