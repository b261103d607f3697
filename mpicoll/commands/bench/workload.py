"""What is timed, its arrays on one rank, and counting the wrong values in a result.

Each rank's input repeats a pattern of its own. So any rank can work out any result, of any size,
without a second copy of it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from ...arrays.memory import HOST, Memory
from ...collectives import ALLREDUCE, BARRIER, COLLECTIVES, Collective
from ...conformance import inputs, oracle
from ...conformance.cases import COMPOSITE_DTYPES
from ...dtypes import DType

SENDRECV = Collective("sendrecv", None, lambda n: 1.0)
"""Each rank sends to the next, round the ring."""
ROUNDTRIP = Collective("roundtrip", None, lambda n: 2.0)
"""Each even rank sends to the next, which sends the array back."""
MANY = Collective("allreduce_many", None, ALLREDUCE.bus_factor, reduces=True)
LOCATING = {Collective(f"{op}loc", None, ALLREDUCE.bus_factor): op for op in ("min", "max")}
EXACT_SUM, EXACT_DOT = (Collective(name, None, lambda n: 0) for name in ("exact_sum", "exact_dot"))
COMPOSITES = {op: COMPOSITE_DTYPES[op.name] for op in (*LOCATING, EXACT_SUM, EXACT_DOT)}
"""The calls of composites.py, with the dtypes that they take."""
OPS = COLLECTIVES | {op.name: op for op in (MANY, *COMPOSITES, SENDRECV, ROUNDTRIP)}

OUT_OF_PLACE, IN_PLACE, NO_OUT, STRIDED = MODES = ("out-of-place", "in-place", "no-out", "strided")
MANY_ARRAYS = 200
PERIOD = 4093
"""A prime, so that a block which lands in the wrong place does not match."""
_POISON = 0xA5


@dataclass(frozen=True)
class Problem:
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
        count = self.asked_bytes // self.dtype.itemsize
        if self.op is MANY:
            return max(count, MANY_ARRAYS)
        blocks = self.ranks if self.op.splits or self.op.joins else 1
        return 0 if self.op is BARRIER else max(count // blocks, 1) * blocks

    @property
    def nbytes(self) -> int:
        """The size that bandwidths are reckoned from, as in nccl-tests."""
        return self.count * self.dtype.itemsize

    def blocks(self, rank: int) -> list[int]:
        """The lengths of the blocks that `rank` splits its input into, or joins its result from.

        Uneven ones grow to twice the length of the first.
        """
        least, weights = 0, np.linspace(1, 1 + self.op.uneven, self.ranks)
        if self.op is MANY:
            spread = np.geomspace(1, 256, MANY_ARRAYS)
            least, weights = 1, np.random.default_rng(0).permutation(spread)
        ends = np.rint(np.cumsum(weights) / weights.sum() * (self.count - least * len(weights)))
        lengths = least + np.diff(ends.astype(np.int64), prepend=0)
        return np.roll(lengths, -rank * (self.op.splits and self.op.joins)).tolist()

    def block(self, rank: int, index: int) -> slice:
        """Where one of the `blocks` of `rank` lies."""
        lengths = self.blocks(rank)
        return slice(sum(lengths[:index]), sum(lengths[: index + 1]))


class Workload:
    """The input `x` and the place `y` for the result, in `memory` or else made by `empty`."""

    def __init__(
        self, case: Problem, rank: int, memory: Memory = HOST, empty: Callable[..., Any] = np.empty
    ) -> None:
        self.case, self.rank, self.memory = case, rank, memory
        self.x, self.y = _lay_out(case, rank, empty if memory is HOST else memory.empty)
        self._period = pattern(case.dtype, case.reduction, rank, case.ranks)
        if memory is not HOST:
            (twin := Workload(case, rank)).reset()
            self._fresh_x, self._spoilt_y = memory.from_host(twin.x), memory.from_host(twin.y)

    def rewrite(self) -> None:
        """Write the input afresh, as a program would have just before the call."""
        if self.memory is HOST:
            for part in _periods(self.x):
                part[...] = self._period[: part.shape[-1]]
        else:
            self.memory.copy(self.x, self._fresh_x)
            self.memory.synchronize()

    def reset(self) -> None:
        """Rewrite the input and spoil the last result, so that a call has to make it again."""
        if self.memory is HOST:
            self.y.view(np.uint8).fill(_POISON)
        else:
            self.memory.copy(self.y, self._spoilt_y)
        self.rewrite()

    def pieces(self, array: Any) -> list[Any]:
        """`array` as the list of arrays that allreduce_many takes."""
        lengths = self.case.blocks(self.rank)
        return [array[end - n : end] for n, end in zip(lengths, np.cumsum(lengths), strict=True)]

    def count_wrong(self, result: Any, root: int) -> int:
        """The number of wrong elements in `result`, from one call on a rewritten input."""
        if not (blocks := list(self._expected(root))):
            return 0
        if isinstance(result, list):
            result = np.concatenate([self.memory.to_host(each) for each in result])
        elif result is not None:
            result = self.memory.to_host(result)
        if result is None or (result.shape, result.dtype) != (self.y.shape, self.case.dtype):
            return max(self.y.size, 1)
        rounded = self.case.reduction == "avg"
        return sum(count_unequal(result[place], period, rounded) for place, period in blocks)

    def _expected(self, root: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Each block of this rank's result, with one period of its values."""
        case, op, rank = self.case, self.case.op, self.rank
        idle = op is ROUNDTRIP and rank ^ 1 == case.ranks
        if idle or not case.count or (op.to_root and rank != root):
            return
        sender = {SENDRECV: (rank - 1) % case.ranks, ROUNDTRIP: rank & ~1}.get(op, root)
        for source in range(case.ranks) if op.joins else [sender]:
            period = pattern(case.dtype, case.reduction, source, case.ranks)
            if case.reduction:
                name = ALLREDUCE.name if op.splits or op is MANY else op.name
                period = _results(name, case.dtype, case.reduction, case.ranks, root)[rank]
            if period is not None:
                start = case.block(source, rank).start if op.splits else 0
                yield (
                    case.block(rank, source) if op.joins else slice(None),
                    np.roll(period, -start),
                )


def _lay_out(case: Problem, rank: int, empty: Callable[..., Any]) -> tuple[Any, Any]:
    op, in_place, step = case.op, case.mode == IN_PLACE, 2 if case.mode == STRIDED else 1
    # Whole lengths on every rank, because comm.empty is collective.
    x = empty((case.count * step,), case.dtype)[::step]
    y = x if in_place else empty((case.count,), case.dtype)
    if op.splits == op.joins:
        return x, y
    own = case.block(rank, rank)
    own = own if in_place else slice(own.stop - own.start)
    return (x[own], y) if op.joins else (x, y[own])


def _periods(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    whole = len(array) // PERIOD * PERIOD
    return array[:whole].reshape(-1, PERIOD), array[whole:]


def count_unequal(found: np.ndarray, period: np.ndarray, rounded: bool = False) -> int:
    """How many elements of `found` do not repeat `period`, bit for bit unless it is `rounded`."""
    bits, wrong = f"u{found.itemsize}" if found.itemsize <= 8 else found.dtype, 0
    for part in _periods(found):
        expected = period[: part.shape[-1]]
        differ = part.view(bits) != expected.view(bits)
        if rounded and differ.any():
            # Other libraries multiply by 1/n, or divide before they add.
            slack = 8 * float(ml_dtypes.finfo(found.dtype).eps)
            differ = ~np.isclose(part.astype(complex), expected.astype(complex), rtol=slack, atol=0)
        wrong += int(np.count_nonzero(differ))
    return wrong


@lru_cache(maxsize=1024)
def pattern(dtype: DType, reduction: str | None, rank: int, ranks: int) -> np.ndarray:
    """One period of the input of `rank`."""
    if dtype.kind == "b" or reduction not in ("sum", "avg", "prod"):
        return inputs.values((PERIOD,), dtype, rank, edges=False)
    # Few and small enough to be exact in any order, even in int8 and bfloat16: so every library
    # can be held to the same result.
    terms, largest, neutral = (4, 3, 1) if reduction == "prod" else (8, 15, 0)
    values = np.random.default_rng(rank).integers(1, largest + 1, PERIOD)
    return np.where((np.arange(PERIOD) + rank) % ranks < terms, values, neutral).astype(dtype)


@lru_cache(maxsize=16)
def _results(name: str, dtype: DType, reduction: str, ranks: int, root: int) -> list[Any]:
    """A period of each rank's result, by the collective's own record."""
    everyone = [pattern(dtype, reduction, rank, ranks) for rank in range(ranks)]
    return oracle.results(name, everyone, op=reduction, root=root)
