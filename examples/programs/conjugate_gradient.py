"""Solve a screened Poisson equation on a square grid by conjugate gradients.

Each rank holds some rows. An iteration swaps the edge rows and sums two dot products.
"""

import numpy as np
from common import main, share

SIZES = {"small": {"n": 64, "screening": 0.01}, "large": {"n": 640, "screening": 1.0}}
TOLERANCE = 1e-8


def source(n):
    return np.random.default_rng(0).standard_normal((n, n))


def prepare(rank, ranks, n, screening):
    return source(n)[share(n, rank, ranks)], screening


def apply(padded, screening):
    """The operator, on the points inside a border."""
    result = (4 + screening) * padded[1:-1, 1:-1]
    for neighbours in padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]:
        result -= neighbours
    return result


def solve(b, screening, swap_edges, dot):
    x, r, padded = np.zeros_like(b), b.copy(), np.pad(b, 1)
    p, norm = padded[1:-1, 1:-1], dot(r, r)
    enough = TOLERANCE**2 * norm
    while norm > enough:
        swap_edges(padded)
        q = apply(padded, screening)
        step = norm / dot(p, q)
        x += step * p
        r -= step * q
        last, norm = norm, dot(r, r)
        p *= norm / last
        p += r
    return x


def with_mpicoll(comm, given, talk):
    up = comm.rank - 1 if comm.rank > 0 else None
    down = comm.rank + 1 if comm.rank + 1 < comm.size else None

    def swap_edges(padded):
        with talk:
            comm.sendrecv(padded[1], up, down, out=padded[-1])
            comm.sendrecv(padded[-2], down, up, out=padded[0])

    def dot(a, b):
        part = np.vdot(a, b)
        with talk:
            return comm.allreduce(part)

    return solve(*given, swap_edges, dot)


def with_mpi4py(comm, given, talk):
    from mpi4py import MPI

    up = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    down = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
    total = np.empty(1)

    def swap_edges(padded):
        with talk:
            comm.Sendrecv(padded[1], up, recvbuf=padded[-1], source=down)
            comm.Sendrecv(padded[-2], down, recvbuf=padded[0], source=up)

    def dot(a, b):
        part = np.vdot(a, b)
        with talk:
            total[0] = part
            comm.Allreduce(MPI.IN_PLACE, total)
            return total[0]

    return solve(*given, swap_edges, dot)


def check(results, n, screening):
    residual = source(n) - apply(np.pad(np.concatenate(results), 1), screening)
    assert np.linalg.norm(residual) < 2 * TOLERANCE * np.linalg.norm(source(n))


if __name__ == "__main__":
    main()
