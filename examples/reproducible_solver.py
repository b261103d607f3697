"""A conjugate-gradient solver whose solution has the same bytes on any number of ranks.

    for n in 1 2 3 7; do mpiexec -n $n python examples/reproducible_solver.py; done

All of the method works element by element, and so does not depend on how the grid is split, except
for its dot products. `exact_dot` rounds those once, whatever the split. With an ordinary sum of
each rank's part, the last bits of the solution change with the number of ranks.
"""

import hashlib

import numpy as np

import mpicoll

N, TOLERANCE = 50, 1e-10

comm = mpicoll.init()
up = comm.rank - 1 if comm.rank > 0 else None
down = comm.rank + 1 if comm.rank + 1 < comm.size else None


def laplacian(rows):
    padded = np.pad(rows, 1)
    comm.sendrecv(padded[1], up, down, out=padded[-1])
    comm.sendrecv(padded[-2], down, up, out=padded[0])
    return 4 * rows - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def solve(b, dot):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    norm = dot(r, r)
    enough = TOLERANCE**2 * norm
    while norm > enough:
        q = laplacian(p)
        step = norm / dot(p, q)
        x += step * p
        r -= step * q
        last, norm = norm, dot(r, r)
        p = r + norm / last * p
    return x


def ordinary_dot(x, y):
    return comm.allreduce(np.vdot(x, y))


b = np.array_split(np.random.default_rng(0).random((N, N)), comm.size)[comm.rank]
for name, dot in ("exact_dot", comm.exact_dot), ("allreduce", ordinary_dot):
    x = solve(b, dot)
    error = comm.allreduce(np.abs(b - laplacian(x)).max(), "max")
    whole = comm.gatherv(x)
    if comm.rank == 0:
        digest = hashlib.sha256(whole.tobytes()).hexdigest()[:16]
        print(f"{comm.size} rank(s), {name}: residual {error:.0e}, solution {digest}")
