"""Calls that `mpicoll bench` leaves out, beside what the same job takes with mpi4py.

mpiexec -n 2 python benchmarks/everyday.py
"""

import resource
from collections.abc import Callable
from itertools import cycle

import numpy as np
from mpi4py import MPI
from rounds import Step, medians

import mpicoll
from mpicoll.commands.commandline import echo, format_table

LENGTHS = range(1, 3000)
"""More than a ring remembers, so that each one is new when it comes round."""

comm, world = mpicoll.init(), MPI.COMM_WORLD
after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
x, grid = np.ones(1 << 20, np.float32), np.ones((64, 64), np.float32)


def varying(call: Callable[[int], object]) -> Step:
    lengths = cycle(LENGTHS)
    return lambda: call(next(lengths))


def mpi_alltoallv(n: int) -> None:
    sent = np.full(comm.size, n)
    world.Alltoall(sent, received := np.empty_like(sent))
    world.Alltoallv([x[: n * comm.size], sent], [np.empty(received.sum(), x.dtype), received])


def mpi_broadcast(n: int) -> None:
    n = world.bcast(n)
    world.Bcast(np.empty(n, x.dtype) if comm.rank else x[:n])


def mpi_halo() -> None:
    world.Sendrecv(grid[:, 1].copy(), after, 0, column := np.empty(len(grid), grid.dtype), before)
    grid[:, 0] = column


def mpi_columns() -> None:
    world.Allgather(grid, blocks := np.empty((comm.size, *grid.shape), grid.dtype))
    np.concatenate(blocks, 1)


def pass_object(n: int) -> None:
    comm.send_object("a" * n, after)
    comm.recv_object(before)


def jobs() -> dict[str, tuple[Step, Step]]:
    odd, odd_out = (np.ones(4 * 1_000_003 + 1, np.uint8)[1:].view(np.float32) for _ in range(2))
    return {
        "allreduce of an int": (lambda: comm.allreduce(1), lambda: world.allreduce(1)),
        "allreduce of 1,000,003 unaligned floats": (
            lambda: comm.allreduce(odd, out=odd_out),
            lambda: world.Allreduce(
                [odd.view(np.uint8), MPI.FLOAT], [odd_out.view(np.uint8), MPI.FLOAT]
            ),
        ),
        "sendrecv of a column into a column": (
            lambda: comm.sendrecv(grid[:, 1], after, before, out=grid[:, 0]),
            mpi_halo,
        ),
        "allgather of 64 x 64 along axis 1": (lambda: comm.allgather(grid, axis=1), mpi_columns),
        "alltoallv, new counts": (
            varying(lambda n: comm.alltoallv(x[: n * comm.size], [n] * comm.size)),
            varying(mpi_alltoallv),
        ),
        "broadcast_object, new length": (
            varying(lambda n: comm.broadcast_object("a" * n, root=n % comm.size)),
            varying(lambda n: world.bcast("a" * n, root=n % comm.size)),
        ),
        "allgather_object, new length": (
            varying(lambda n: comm.allgather_object("a" * n)),
            varying(lambda n: world.allgather("a" * n)),
        ),
        "send_object and recv_object, new length": (
            varying(pass_object),
            varying(lambda n: world.sendrecv("a" * n, after, source=before)),
        ),
        "allreduce, new shape": (
            varying(lambda n: comm.allreduce(x[:n])),
            varying(lambda n: world.Allreduce(x[:n], np.empty(n, x.dtype))),
        ),
        "broadcast, new shape that only the root knows": (
            varying(lambda n: comm.broadcast(None if comm.rank else x[:n])),
            varying(mpi_broadcast),
        ),
    }


def scaling() -> list[tuple[str, str, str]]:
    """The time of large calls, and what they add to the process's peak memory."""
    large, out = (np.ones(160 << 20, np.float32) for _ in range(2))
    rows, peak = [], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for mebibytes in 64, 640:
        length = mebibytes << 18
        step = {"": lambda n=length: comm.allreduce(large[:n], out=out[:n])}
        seconds = medians(comm, step)[""]
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
        rows.append((f"{mebibytes} MiB", f"{seconds * 1e3:.1f}", f"{grown / 1024:.1f}"))
    return rows


def main() -> None:
    echo(f"{comm.size} ranks, backend {comm.backend}, {MPI.get_vendor()[0]}\n")
    rows = []
    for name, pair in jobs().items():
        ours, theirs = medians(comm, dict(zip(("mpicoll", "mpi4py"), pair, strict=True))).values()
        rows.append((name, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"))
    echo(format_table([("µs", "mpicoll", "mpi4py", "ratio"), *rows]) + "\n")
    echo(format_table([("allreduce", "ms", "peak memory added, MiB"), *scaling()]))


if __name__ == "__main__":
    main()
