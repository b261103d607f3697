"""What can be timed: an op, a dtype, a size and a way of passing the arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...collectives import BARRIER, COLLECTIVES, Collective
from ...dtypes import DType

SENDRECV = Collective("sendrecv", None, lambda n: 1.0)
"""Each rank sends to the next, round the ring."""
ROUNDTRIP = Collective("roundtrip", None, lambda n: 2.0)
"""Each even rank sends to the next, which sends the array back."""
MANY = Collective("allreduce_many", None, COLLECTIVES["allreduce"].bus_factor, reduces=True)
OPS: dict[str, Collective] = COLLECTIVES | {op.name: op for op in (MANY, SENDRECV, ROUNDTRIP)}

OUT_OF_PLACE, IN_PLACE, NO_OUT, STRIDED = MODES = ("out-of-place", "in-place", "no-out", "strided")
MANY_ARRAYS = 200


@dataclass(frozen=True)
class Case:
    """One measurement, the same on all ranks."""

    op: Collective
    dtype: DType
    reduction: str | None
    asked_bytes: int
    ranks: int
    mode: str = OUT_OF_PLACE
    shared: bool = False
    """Whether mpicoll's arrays come from `comm.empty`."""
    root: int | None = None
    """None takes each rank in turn."""

    @cached_property
    def count(self) -> int:
        """Elements in the call's larger array: what was asked, rounded to what the op can take."""
        if self.op is BARRIER:
            return 0
        count = self.asked_bytes // self.dtype.itemsize
        if self.op is MANY:
            return max(count, MANY_ARRAYS)
        blocks = self.ranks if self.op.splits or self.op.joins else 1
        return max(count // blocks, 1) * blocks

    @property
    def nbytes(self) -> int:
        """The size that bandwidths are reckoned from, as in nccl-tests."""
        return self.count * self.dtype.itemsize

    @cached_property
    def shares(self) -> np.ndarray:
        """How `count` divides into blocks. Uneven ones grow to twice the length of the first."""
        if self.op is MANY:
            weights = np.random.default_rng(0).permutation(np.geomspace(1, 256, MANY_ARRAYS))
            return 1 + _divide(self.count - MANY_ARRAYS, weights)
        if self.op.uneven:
            return _divide(self.count, np.linspace(1, 2, self.ranks))
        return np.full(self.ranks, self.count // self.ranks)

    def blocks(self, rank: int) -> np.ndarray:
        """The lengths of the blocks that `rank` splits its input into, or joins its result from."""
        return np.roll(self.shares, -rank) if self.op.splits and self.op.joins else self.shares

    def block(self, rank: int, index: int) -> slice:
        """Where one of the `blocks` of `rank` lies."""
        lengths = self.blocks(rank)
        start = int(lengths[:index].sum())
        return slice(start, start + int(lengths[index]))

    def __str__(self) -> str:
        if self.op is BARRIER:
            return self.op.name
        what = " ".join(filter(None, [self.op.name, str(self.dtype), self.reduction]))
        return f"{what}, {self.nbytes} B, {self.mode}"


def _divide(total: int, weights: np.ndarray) -> np.ndarray:
    ends = np.rint(np.cumsum(weights) / weights.sum() * total).astype(np.int64)
    return np.diff(ends, prepend=0)
