"""Let heat spread through a cube that wraps round along its first axis.

Each rank holds a slab. A step posts the halos, updates the slab's inside while they travel, and
then updates its two faces.
"""

import numpy as np
from common import main, share

SIZES = {"small": {"n": 16, "steps": 200}, "large": {"n": 112, "steps": 12}}
UPWARDS, DOWNWARDS = 1, 2


def initial(n):
    return np.random.default_rng(0).random((n, n, n))


def prepare(rank, ranks, n, steps):
    return np.pad(initial(n)[share(n, rank, ranks)], [(1, 1), (0, 0), (0, 0)]), steps


def update(old, new, first, end):
    """Planes `first` to `end` of `new`, from the six neighbours of each point."""
    target, inside = new[first:end, 1:-1, 1:-1], old[first:end]
    np.add(old[first - 1 : end - 1, 1:-1, 1:-1], old[first + 1 : end + 1, 1:-1, 1:-1], target)
    for side in (
        inside[:, :-2, 1:-1],
        inside[:, 2:, 1:-1],
        inside[:, 1:-1, :-2],
        inside[:, 1:-1, 2:],
    ):
        target += side
    target *= 1 / 6


def with_mpicoll(comm, given, talk):
    (slab, steps), up, down = given, (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    old, new, last = slab.copy(), slab.copy(), len(slab) - 2
    for _ in range(steps):
        with talk:
            halos = [
                comm.recv(down, tag=UPWARDS, out=old[-1], async_op=True),
                comm.recv(up, tag=DOWNWARDS, out=old[0], async_op=True),
                comm.send(old[1], up, tag=UPWARDS, async_op=True),
                comm.send(old[-2], down, tag=DOWNWARDS, async_op=True),
            ]
        update(old, new, 2, last)
        with talk:
            for work in halos:
                work.wait()
        update(old, new, 1, 2)
        update(old, new, last, last + 1)
        old, new = new, old
    return old[1:-1]


def with_mpi4py(comm, given, talk):
    from mpi4py import MPI

    (slab, steps), up, down = given, (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    old, new, last = slab.copy(), slab.copy(), len(slab) - 2
    for _ in range(steps):
        with talk:
            halos = [
                comm.Irecv(old[-1], down, UPWARDS),
                comm.Irecv(old[0], up, DOWNWARDS),
                comm.Isend(old[1], up, UPWARDS),
                comm.Isend(old[-2], down, DOWNWARDS),
            ]
        update(old, new, 2, last)
        with talk:
            MPI.Request.Waitall(halos)
        update(old, new, 1, 2)
        update(old, new, last, last + 1)
        old, new = new, old
    return old[1:-1]


def check(results, n, steps):
    cube = initial(n)
    for _ in range(steps):
        old = np.pad(cube, [(1, 1), (0, 0), (0, 0)], "wrap")
        update(old, new := old.copy(), 1, n + 1)
        cube = new[1:-1]
    assert np.array_equal(np.concatenate(results), cube)


if __name__ == "__main__":
    main()
