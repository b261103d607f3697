"""Every way to give mpi4py a collective's buffers, counts and displacements."""

import array

import numpy as np


class OnlyDLPack:
    """As an array whose library refuses to export it as a buffer."""

    def __init__(self, x):
        self._x = x

    def __dlpack__(self, **options):
        return self._x.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._x.__dlpack_device__()

    def __buffer__(self, flags):
        raise BufferError("use DLPack")


def forms(MPI, rank, size):
    """For each call, functions from a full and an empty array of 64 * size to its arguments."""
    root, IN_PLACE, INT = size - 1, MPI.IN_PLACE, MPI.INT
    counts = [(peer + 2) % 3 * 2 for peer in range(size)]
    backwards = [8 * (size - peer) for peer in range(size)]
    pairs = [(rank + peer) % 3 for peer in range(size)]
    starts, pair_starts = ([sum(each[:peer]) for peer in range(size)] for each in (counts, pairs))
    mixed = [(MPI.SHORT, MPI.INT64_T)[(rank + peer) % 2] for peer in range(size)]
    steps = [8 * peer for peer in range(size)]
    mine, at_root = counts[rank], rank == root
    grid = lambda x, n: x[: 6 * n].reshape((2, 3 * n) if rank else (3 * n, 2))  # noqa: E731
    return {
        "Bcast": [
            lambda x, y: ([grid(x, 2), 7, INT], root),
            lambda x, y: (x, root),
            lambda x, y: (grid(x, 2).T, 0),
            lambda x, y: ([x, (5, 3), INT], root),
            lambda x, y: ([x, 5, 2, "i"], root),
            lambda x, y: ([x.tobytes() if at_root else x, INT], root),
            lambda x, y: ([MPI.buffer(x), 7, INT], root),
            lambda x, y: ([None, 0, INT], root),
            lambda x, y: ([x.view("i,f")[1:], INT], root),
            lambda x, y: ([x, np.str_("i")] if at_root else x, root),
            lambda x, y: (OnlyDLPack(x) if at_root else x, root),
        ],
        "Allgather": [
            lambda x, y: ([x, 3, INT], [y, 3, INT]),
            lambda x, y: (IN_PLACE, [x, 3, INT]),
            lambda x, y: (x[:6], y[: 6 * size]),
            lambda x, y: (grid(x, 1).T, grid(y, size)),
            lambda x, y: (array.array("i", x[:3]), [y, (3, 5)]),
            lambda x, y: (IN_PLACE, x),
            lambda x, y: ([IN_PLACE, INT], x),
        ],
        "Gather": [
            lambda x, y: (x[:4], y[: 4 * size] if at_root else None, root),
            lambda x, y: ([x, 4], [y, 4, INT], root),
            lambda x, y: (IN_PLACE if at_root else x[:64], x, root),
        ],
        "Scatter": [
            lambda x, y: ([x, 3, INT], [y, 3, INT], root),
            lambda x, y: (x if at_root else None, y[:64], root),
            lambda x, y: ([x, 3], [y, 3, 1, INT], root),
            lambda x, y: (x, IN_PLACE if at_root else y[:64], root),
            lambda x, y: (x, [IN_PLACE, 0, INT] if at_root else y[:64], root),
        ],
        "Alltoall": [
            lambda x, y: ([x, 3, INT], [y, 3, INT]),
            lambda x, y: (IN_PLACE, [x, 5, INT]),
            lambda x, y: (x, y),
            lambda x, y: (grid(x, size), grid(y, size).T),
            lambda x, y: (IN_PLACE, [x, 5]),
        ],
        "Allgatherv": [
            lambda x, y: ([x, mine, INT], [y, tuple(counts), np.array(starts), INT]),
            lambda x, y: (x[:mine], [y, counts]),
            lambda x, y: (x[:mine], [y, np.array(counts), np.array(backwards), INT]),
            lambda x, y: (x[:3], [y, (3, 7)]),
            lambda x, y: ([x[:3], "i"], [y, 3, "i"]),
            lambda x, y: (IN_PLACE, [x, 3, 3, INT]),
            lambda x, y: (x[: 2 + (rank == 0)], y[: 2 * size + 1]),
            lambda x, y: (IN_PLACE, [x, (counts, backwards)]),
            lambda x, y: (x[:mine], [y, dict(enumerate(counts)), dict(enumerate(backwards)), INT]),
        ],
        "Gatherv": [
            lambda x, y: ([x, mine, INT], [y, counts, starts, INT], root),
            lambda x, y: (x[:mine], [y, counts, INT] if at_root else None, root),
            lambda x, y: (x[: 2 + (rank == 0)], y[: 2 * size + 1], root),
            lambda x, y: (x[:mine], [y, (counts, backwards), INT], 0),
            lambda x, y: (IN_PLACE if rank == 0 else x[:mine], [x, (counts, backwards)], 0),
        ],
        "Scatterv": [
            lambda x, y: ([x, (np.array(counts), starts), INT], [y, mine, INT], 0),
            lambda x, y: ([x, counts] if at_root else None, y[:mine], root),
            lambda x, y: ([x, counts, backwards, INT], [y, mine], 0),
            lambda x, y: ([x, (counts, [1] * size)], y[:mine], 0),
            lambda x, y: ([x, (len(x), 0)], y, 0),
            lambda x, y: (x[: 2 * size + 1], None if rank == 0 else y[:2], 0),
            lambda x, y: ([x, (counts, backwards)], IN_PLACE if rank == 0 else y[:mine], 0),
        ],
        "Alltoallv": [
            lambda x, y: ([x, pairs, pair_starts, INT], [y, (pairs, tuple(pair_starts)), INT]),
            lambda x, y: ([x, pairs], [y, pairs]),
            lambda x, y: ((grid(x, size), np.array(pairs), INT), [y, pairs, INT]),
            lambda x, y: ([x, (pairs, backwards)], [y, pairs, 5, INT]),
            lambda x, y: (IN_PLACE, [x, (pairs, backwards)]),
        ],
        "Alltoallw": [
            lambda x, y: (
                [x, pairs, backwards, [INT] * size],
                [y, (pairs, backwards), [INT] * size],
            ),
            lambda x, y: (
                [x, np.array(pairs), np.multiply(pair_starts, 8), mixed],
                [y, pairs, [8 * start for start in pair_starts], tuple(mixed)],
            ),
            lambda x, y: (
                [x, [2] * size, steps, [INT] * size],
                [y, [2] * size, steps, [INT] * size],
            ),
            lambda x, y: (IN_PLACE, [x, [2] * size, steps, [INT] * size]),
        ],
        "Allreduce": [
            lambda x, y: ([x, 7, INT], [y, 7, INT]),
            lambda x, y: (x, y),
            lambda x, y: ([x, INT], [y, INT], MPI.MIN),
            lambda x, y: (grid(x, 2), grid(y, 2).T, MPI.BXOR),
            lambda x, y: (x[0, ...], y[1, ...], MPI.PROD),
            lambda x, y: (IN_PLACE, x, MPI.MAX),
            lambda x, y: (None, x, MPI.MIN),
            lambda x, y: (x % 3 == 0, y.view(bool)[: len(x)], MPI.LXOR),
        ],
        "Reduce": [
            lambda x, y: ([x, 7, INT], [y, 7, INT], MPI.MAX, root),
            lambda x, y: (x, y if at_root else None, MPI.SUM, root),
            lambda x, y: (IN_PLACE if rank == 0 else x, x if rank == 0 else y, MPI.BAND, 0),
            lambda x, y: ([IN_PLACE, INT] if at_root else x, x, MPI.SUM, root),
        ],
        "Reduce_scatter_block": [
            lambda x, y: ([x, 3, INT], [y, 3, INT]),
            lambda x, y: (x, y[:64]),
            lambda x, y: ([x, 3], [y, 3], MPI.MAX),
        ],
        "Reduce_scatter": [
            lambda x, y: (x[: sum(counts)], y[:mine], counts),
            lambda x, y: (x[: sum(counts)], y[:mine], None, MPI.MIN),
        ],
        "Scan": [lambda x, y: (x, y), lambda x, y: (IN_PLACE, x, MPI.MAX)],
        "Exscan": [lambda x, y: (x, y), lambda x, y: (IN_PLACE, x, MPI.MAX)],
    }
