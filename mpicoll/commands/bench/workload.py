"""A case's arrays on one rank: filling them, and counting the wrong values in a result.

Each rank's input repeats a pattern of its own. So any rank can work out any result, of any size,
without a second copy of it.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from ...arrays.memory import HOST, Memory
from ...conformance import inputs, oracle
from ...dtypes import DType
from .cases import IN_PLACE, ROUNDTRIP, SENDRECV, STRIDED, Case

_PERIOD = 4093
"""A prime, so that a block which lands in the wrong place does not match."""
_POISON = 0xA5


class Workload:
    """The input `x` and the place `y` for the result."""

    memory: Memory = HOST

    def __init__(self, case: Case, rank: int, empty: Callable[..., Any] = np.empty) -> None:
        self.case, self.rank = case, rank
        self.x, self.y = _lay_out(case, rank, empty)
        self._pattern = _pattern(case.dtype, case.reduction, rank, case.ranks)

    def rewrite(self) -> None:
        """Write the input afresh, as a program would have just before the call."""
        rows, rest = _periods(self.x)
        rows[...] = self._pattern
        rest[...] = self._pattern[: len(rest)]

    def reset(self) -> None:
        """Rewrite the input and spoil the last result, so that a call has to make it again."""
        self.y.view(np.uint8).fill(_POISON)
        self.rewrite()

    def count_wrong(self, result: Any, root: int) -> int:
        """The number of wrong elements in `result`, from one call on a rewritten input."""
        case = self.case
        idle = case.op is ROUNDTRIP and self.rank ^ 1 == case.ranks
        if idle or not case.count or (case.op.to_root and self.rank != root):
            return 0
        if isinstance(result, list):
            result = np.concatenate([self.memory.to_host(each) for each in result])
        elif result is not None:
            result = self.memory.to_host(result)
        if result is None or (result.shape, result.dtype) != (self.y.shape, case.dtype):
            return max(self.y.size, 1)
        return sum(
            _count_unequal(part, expected[: part.shape[-1]], case.reduction == "avg")
            for place, expected in self._expected(root)
            for part in _periods(result[place])
        )

    def _expected(self, root: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Each block of the result, with one period of its values."""
        case, op, rank = self.case, self.case.op, self.rank
        sender = {SENDRECV: (rank - 1) % case.ranks, ROUNDTRIP: rank & ~1}.get(op, root)
        for source in range(case.ranks) if op.joins else [sender]:
            if case.reduction:
                pattern = _reduced(case.dtype, case.reduction, case.ranks)
            else:
                pattern = _pattern(case.dtype, None, source, case.ranks)
            start = case.block(source, rank).start if op.splits else 0
            yield case.block(rank, source) if op.joins else slice(None), np.roll(pattern, -start)


class DeviceWorkload(Workload):
    """The same in a device's `memory`."""

    def __init__(self, case: Case, rank: int, memory: Memory) -> None:
        on_host = Workload(case, rank)
        on_host.reset()
        super().__init__(case, rank, memory.empty)
        self.memory = memory
        self._fresh_x, self._spoilt_y = memory.from_host(on_host.x), memory.from_host(on_host.y)

    def rewrite(self) -> None:
        self.memory.copy(self.x, self._fresh_x)
        self.memory.synchronize()

    def reset(self) -> None:
        self.memory.copy(self.y, self._spoilt_y)
        self.rewrite()


def _lay_out(case: Case, rank: int, empty: Callable[..., Any]) -> tuple[Any, Any]:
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
    whole = len(array) // _PERIOD * _PERIOD
    return array[:whole].reshape(-1, _PERIOD), array[whole:]


def _count_unequal(found: np.ndarray, expected: np.ndarray, rounded: bool) -> int:
    bits = f"u{min(found.itemsize, 8)}" if found.itemsize <= 8 else found.dtype
    wrong = int(np.count_nonzero(found.view(bits) != expected.view(bits)))
    if wrong and rounded:
        # Other libraries multiply by 1/n, or divide before they add.
        slack = 8 * float(ml_dtypes.finfo(found.dtype).eps)
        close = np.isclose(found.astype(complex), expected.astype(complex), rtol=slack, atol=0)
        return int(np.count_nonzero(~close))
    return wrong


@lru_cache(maxsize=1024)
def _pattern(dtype: DType, reduction: str | None, rank: int, ranks: int) -> np.ndarray:
    if dtype.kind == "b" or reduction not in ("sum", "avg", "prod"):
        return inputs.values((_PERIOD,), dtype, rank, edges=False)
    # Few and small enough to be exact in any order, even in int8 and bfloat16: so every library
    # can be held to the same result.
    terms, largest, neutral = (4, 3, 1) if reduction == "prod" else (8, 15, 0)
    values = np.random.default_rng(rank).integers(1, largest + 1, _PERIOD)
    return np.where((np.arange(_PERIOD) + rank) % ranks < terms, values, neutral).astype(dtype)


@lru_cache(maxsize=16)
def _reduced(dtype: DType, reduction: str, ranks: int) -> np.ndarray:
    everyone = [_pattern(dtype, reduction, rank, ranks) for rank in range(ranks)]
    return oracle.reduced(everyone, reduction)
