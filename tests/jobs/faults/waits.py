"""Every way of waiting for rank 1, and what the programs here share."""

import asyncio
import os
import sys
import time

import numpy as np

import mpicoll

CULPRIT = 1
SMALL, LARGE = np.arange(3.0), np.arange(1 << 20, dtype="f4")


async def _awaited(work):
    return await work


WAITS = {
    "barrier": lambda c: c.barrier(),
    "small allreduce": lambda c: c.allreduce(SMALL),
    "large allreduce": lambda c: c.allreduce(LARGE),
    "new allreduce": lambda c: c.allreduce(np.ones(77)),
    "object": lambda c: c.allgather_object(c.rank),
    "send": lambda c: c.send(LARGE, CULPRIT),
    "recv": lambda c: c.recv(CULPRIT),
    "sendrecv": lambda c: c.sendrecv(SMALL, CULPRIT, CULPRIT),
    "probe": lambda c: c.probe(CULPRIT),
    "split": lambda c: c.split(0),
    "subgroup": lambda c: c.subgroup([c.rank, CULPRIT]),
    "empty": lambda c: c.empty(1 << 20),
    "to_mpi4py": lambda c: c.to_mpi4py(),
    "async allreduce": lambda c: c.allreduce(SMALL, async_op=True).wait(),
    "async recv": lambda c: c.recv(CULPRIT, async_op=True).wait(),
    "wait_any": lambda c: mpicoll.wait_any([c.barrier(async_op=True)]).wait(),
    "await": lambda c: asyncio.run(_awaited(c.recv(CULPRIT, async_op=True))),
}


def warm_up(comm):
    """Repeat the calls of WAITS until shm runs them in compiled code.

    All ranks have left the last of them when this returns, so any may now break the ring.
    """
    for _ in range(3):
        for x in (SMALL, LARGE):
            comm.allreduce(x)
            for peer in range(comm.size):
                comm.sendrecv(x, (comm.rank + peer) % comm.size, (comm.rank - peer) % comm.size)
        comm.barrier()
    meet_outside_mpicoll()


def meet_outside_mpicoll():
    from mpi4py import MPI

    request = MPI.COMM_WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


def hide_from_launcher():
    """Go on in a child, so that the launcher does not end the job when that is killed."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        time.sleep(60 if status < 0 else 0)
        os._exit(status)


def say(*words):
    """Print a line in one piece, so that it does not mix with other ranks'."""
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()


class raises:
    """Like pytest.raises, which would take each rank a third of a second to import."""

    def __init__(self, kind, *texts):
        self.kind, self.texts = kind, texts

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        assert error is not None, f"{self.kind} was not raised"
        self.error = error
        return isinstance(error, self.kind) and all(text in str(error) for text in self.texts)
