"""A call of each differentiable collective, and its derivatives in one process, in NumPy.

The calls are linear, so the serial result on unit vectors gives their whole Jacobian.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
import pytest


def rank_counts(*usual, slow):
    """A fixture that runs a module's tests on the `usual` counts, and with --slow on another."""
    marks = pytest.mark
    choices = [
        pytest.param(None, id="usual", marks=marks.ranks(*usual)),
        pytest.param(None, id="slow", marks=[marks.ranks(slow), marks.slow]),
    ]
    return pytest.fixture(autouse=True, params=choices)(lambda: None)


def random(seed, shape):
    return np.random.default_rng(seed).normal(size=shape)


def even(rank, size):
    return (size, 2 * size)


def uneven(rank, size):
    return ((2 + 2 * rank) % 4 + 2 * rank, 3)


def rows(size):
    return [uneven(rank, size)[0] for rank in range(size)]


def shares(length, size):
    return [len(part) for part in np.array_split(range(length), size)]


def block(x, xs, rank, axis=0):
    return np.array_split(x, len(xs), axis)[rank]


def mean(xs):
    return sum(xs) / len(xs)


def exchanged(xs, rank):
    return np.concatenate([block(x, xs, rank) for x in xs])


class Linear(NamedTuple):
    name: str
    call: Callable  # (the framework's module, x, rank, size) -> the result
    serial: Callable  # (each rank's x, rank) -> the result
    shape: Callable = even
    only_on_last: bool = False

    def __str__(self):
        return self.name

    def inputs(self, size, seed=0):
        return [random(seed + rank, self.shape(rank, size)) for rank in range(size)]

    def result(self, xs, rank, zeros=False):
        """Off the root, nothing or `zeros`."""
        y = self.serial(xs, rank)
        if self.only_on_last and rank < len(xs) - 1:
            return np.zeros_like(y) if zeros else np.zeros(0)
        return y

    def pulled_back(self, cotangents, rank):
        """The adjoint: the gradient on `rank`, from that of each rank's result."""
        size = len(cotangents)
        xs = [np.zeros(self.shape(peer, size)) for peer in range(size)]
        grad = np.zeros(prod(xs[rank].shape))
        holders = [size - 1] if self.only_on_last else range(size)
        for i, unit in enumerate(np.eye(len(grad))):
            xs[rank] = unit.reshape(xs[rank].shape)
            grad[i] = sum(np.vdot(self.serial(xs, r), cotangents[r]) for r in holders)
        return grad.reshape(xs[rank].shape)

    def gradient(self, xs, rank):
        """Of the sum over the ranks r of (r + 1) * sum(sin(result))."""
        return self.pulled_back(
            [(r + 1) * np.cos(self.serial(xs, r)) for r in range(len(xs))], rank
        )

    def curvature(self, xs, ts, rank):
        """The derivative of `gradient` in the direction `ts`."""
        changes = [
            -(r + 1) * np.sin(self.serial(xs, r)) * self.serial(ts, r) for r in range(len(xs))
        ]
        return self.pulled_back(changes, rank)


LINEAR = [
    Linear("allreduce", lambda m, x, r, n: m.allreduce(x), lambda xs, r: sum(xs)),
    Linear("allreduce avg", lambda m, x, r, n: m.allreduce(x, "AVG"), lambda xs, r: mean(xs)),
    Linear(
        "reduce",
        lambda m, x, r, n: m.reduce(x, "avg", root=n - 1),
        lambda xs, r: mean(xs),
        only_on_last=True,
    ),
    Linear(
        "reduce_scatter",
        lambda m, x, r, n: m.reduce_scatter(x, "avg", axis=-1),
        lambda xs, r: block(mean(xs), xs, r, 1),
    ),
    Linear("broadcast", lambda m, x, r, n: m.broadcast(x, root=n - 1), lambda xs, r: xs[-1]),
    Linear(
        "allgather", lambda m, x, r, n: m.allgather(x, axis=-1), lambda xs, r: np.concatenate(xs, 1)
    ),
    Linear(
        "scalars", lambda m, x, r, n: m.allgather(x), lambda xs, r: np.stack(xs), lambda r, n: ()
    ),
    Linear(
        "gather",
        lambda m, x, r, n: m.gather(x, root=n - 1),
        lambda xs, r: np.concatenate(xs),
        only_on_last=True,
    ),
    Linear(
        "scatter",
        lambda m, x, r, n: m.scatter(x, root=n - 1, axis=1),
        lambda xs, r: block(xs[-1], xs, r, 1),
    ),
    Linear("scan", lambda m, x, r, n: m.scan(x, "avg"), lambda xs, r: mean(xs[: r + 1])),
    Linear("exscan", lambda m, x, r, n: m.exscan(x), lambda xs, r: sum(xs[:r], 0 * xs[0])),
    Linear(
        "reduce_scatterv",
        lambda m, x, r, n: m.reduce_scatterv(x, [2 * n - 1, *[0] * (n - 2), 1], "avg", axis=-1),
        lambda xs, r: np.split(mean(xs), [2 * len(xs) - 1] * (len(xs) - 1), 1)[r],
    ),
    Linear(
        "transpose",
        lambda m, x, r, n: m.alltoall(x, split_axis=-1, concat_axis=0),
        lambda xs, r: block(np.concatenate(xs), xs, r, 1),
    ),
    Linear(
        "uneven transpose",
        lambda m, x, r, n: m.alltoallv(x, split_axis=1, concat_axis=-2, recv_counts=rows(n)),
        lambda xs, r: block(np.concatenate(xs), xs, r, 1),
        lambda r, n: (rows(n)[r], n + 1),
    ),
    Linear(
        "uneven columns",
        lambda m, x, r, n: m.scatterv(m.allgatherv(x, axis=1, recv_counts=rows(n)), axis=-1),
        lambda xs, r: block(np.concatenate(xs, 1), xs, r, 1),
        lambda r, n: (2, rows(n)[r]),
    ),
    Linear("alltoall", lambda m, x, r, n: m.alltoall(x), exchanged),
    Linear(
        "allgatherv",
        lambda m, x, r, n: m.allgatherv(x, recv_counts=rows(n)),
        lambda xs, r: np.concatenate(xs),
        uneven,
    ),
    Linear(
        "gatherv",
        lambda m, x, r, n: m.gatherv(x, root=n - 1, recv_counts=rows(n)),
        lambda xs, r: np.concatenate(xs),
        uneven,
        only_on_last=True,
    ),
    Linear(
        "scatterv",
        lambda m, x, r, n: m.scatterv(x, root=n - 1),
        lambda xs, r: block(xs[-1], xs, r),
        lambda r, n: (2 * n - 1, 2),
    ),
    Linear(
        "alltoallv",
        lambda m, x, r, n: m.alltoallv(
            x, shares(rows(n)[r], n), recv_counts=[shares(each, n)[r] for each in rows(n)]
        ),
        exchanged,
        uneven,
    ),
]
