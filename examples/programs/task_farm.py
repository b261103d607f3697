"""Find the primes in ranges of very unequal width, on whichever rank is free. It needs 2 ranks.

Rank 0 hands out the tasks, and takes in arrays whose length it cannot know. While no worker is
waiting for it, it summarises those that it has. Only the workers' communication is timed, since
waiting is rank 0's job.
"""

from math import isqrt

import numpy as np
from common import main

SIZES = {"small": {"tasks": 400, "width": 500}, "large": {"tasks": 40, "width": 600_000}}


def prepare(rank, ranks, tasks, width):
    if ranks < 2:
        raise SystemExit("the farm needs a manager and a worker: start 2 ranks or more")
    ends = np.cumsum(np.random.default_rng(0).exponential(width, tasks).astype(int) + 1) + 2
    starts = [2, *ends.tolist()]
    return [{"id": i, "start": starts[i], "end": starts[i + 1]} for i in range(tasks)]


def primes_in(start, end):
    is_prime = np.ones(end - start, bool)
    for factor in primes_in(2, isqrt(end) + 1).tolist() if end > 4 else ():
        is_prime[max(factor * factor - start, -start % factor) :: factor] = False
    return start + np.flatnonzero(is_prime)


def summary(primes):
    return len(primes), int(primes.sum())


def with_mpicoll(comm, tasks, talk):
    import mpicoll

    if comm.rank:
        task = comm.recv_object(0)
        while task:
            primes = primes_in(task["start"], task["end"])
            with talk:
                comm.send(primes, 0, tag=task["id"])
                task = comm.recv_object(0)
        return None
    waiting, backlog, summaries = iter(tasks), [], {}
    for worker in range(1, comm.size):
        comm.send_object(next(waiting, None), worker)
    for _ in tasks:
        while backlog and comm.probe(block=False) is None:
            number, primes = backlog.pop()
            summaries[number] = summary(primes)
        work = comm.recv(mpicoll.ANY, tag=mpicoll.ANY, async_op=True)
        primes = work.wait()
        comm.send_object(next(waiting, None), work.source)
        backlog.append((work.tag, primes))
    return summaries | {number: summary(primes) for number, primes in backlog}


def with_mpi4py(comm, tasks, talk):
    from mpi4py import MPI

    if comm.rank:
        task = comm.recv(source=0)
        while task:
            primes = primes_in(task["start"], task["end"])
            with talk:
                comm.Send(primes, 0, task["id"])
                task = comm.recv(source=0)
        return None
    waiting, backlog, summaries, status = iter(tasks), [], {}, MPI.Status()
    for worker in range(1, comm.size):
        comm.send(next(waiting, None), worker)
    for _ in tasks:
        while backlog and not comm.Iprobe():
            number, primes = backlog.pop()
            summaries[number] = summary(primes)
        comm.Probe(status=status)
        primes = np.empty(status.Get_count(MPI.INT64_T), np.int64)
        comm.Recv(primes, status.source, status.tag)
        comm.send(next(waiting, None), status.source)
        backlog.append((status.tag, primes))
    return summaries | {number: summary(primes) for number, primes in backlog}


def check(results, tasks, width):
    ranges = prepare(0, 2, tasks, width)
    primes = primes_in(2, ranges[-1]["end"])
    assert primes[:10].tolist() == [2, 3, 5, 7, 11, 13, 17, 19, 23, 29]
    parts = np.split(primes, primes.searchsorted([task["end"] for task in ranges[:-1]]))
    assert results[0] == dict(enumerate(map(summary, parts)))


if __name__ == "__main__":
    main()
