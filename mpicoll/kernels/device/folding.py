"""The numeric contract in the kernels of CuPy, PyTorch or Paddle.

A fold takes a tensor with a row from each rank, and gives one with the bytes of the result. Each
step is a kernel of its own, so none is fused with another, and none makes the host wait.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ... import dtypes
from ...dtypes import DType
from .libraries import ArrayLibrary

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}
_INT32, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("int32", "int64", "float32", "float64"))
_SMALLEST_NORMAL, _SUBNORMAL_STEPS = 2.0**-126, 2.0**149


def row_dtype(dtype: DType, reduction: str) -> DType:
    """As what the rows are read. The libraries have few kernels for unsigned integers."""
    if dtype.kind == "c":
        return np.finfo(dtype).dtype
    return dtype if dtype in dtypes.FLOATS and reduction not in ("max", "min") else _bits(dtype)


class OrderKeys:
    """Floats as integers of the same order, in which -0 is below 0 and a NaN beats all."""

    def __init__(self, dtype: DType, reduction: str, operand: Callable[[int], Any] = int) -> None:
        """`operand` gives a number in the form that the arrays' operators take."""
        self.dtype = _bits(dtype)
        limits = np.iinfo(self.dtype)
        lowest = operand(int(limits.min))  # Paddle passes numbers as floats, and this one is exact.
        self._sign, self._magnitude = operand(limits.bits - 1), ~lowest
        self._infinity = operand(int(np.array(np.inf, dtype).view(self.dtype)))
        self.winner = self._magnitude if reduction == "max" else lowest

    def encode(self, bits: Any) -> Any:
        is_nan = (self._infinity - (bits & self._magnitude)) >> self._sign
        return (self.decode(bits) & ~is_nan) | (is_nan & self.winner)

    def decode(self, keys: Any) -> Any:
        """Turns the order of the negative numbers round. Either winner becomes some NaN."""
        return keys ^ ((keys >> self._sign) & self._magnitude)


class KernelFold:
    """Folds with a library's own float arithmetic."""

    def __init__(self, library: ArrayLibrary, dtype: DType, reduction: str) -> None:
        self._library, self._module = library, library.module
        self._dtype, self._reduction = dtype, reduction
        self._real = row_dtype(dtype, "sum")
        extremes = {"max": self._module.maximum, "min": self._module.minimum}
        self._combine = (extremes | _OPERATORS)[reduction]

    def __call__(self, rows: Any) -> Any:
        dtype, reduction, ranks = self._dtype, self._reduction, rows.shape[0]
        if dtype.kind == "b":
            return _pairwise(_OPERATORS[dtypes.logical(reduction)], rows != 0, ranks)
        if dtype.kind == "u" and reduction in ("max", "min"):
            sign = self._library.operand(rows, int(np.iinfo(_bits(dtype)).min))
            return _pairwise(self._combine, rows ^ sign, ranks) ^ sign
        if dtype.kind in "iu":
            return _pairwise(self._combine, rows, ranks)
        if reduction in ("max", "min"):
            keys = OrderKeys(dtype, reduction, partial(self._library.operand, rows))
            best = _pairwise(self._combine, keys.encode(rows), ranks)
            return self._with_one_nan(best == keys.winner, keys.decode(best), dtype)
        total = self._total(self._load(rows), ranks)
        bits = self._library.reinterpreted(self._store(total), _bits(self._real))
        return self._with_one_nan(total != total, bits, self._real)

    def _load(self, values: Any) -> Any:
        return self._library.converted(values, dtypes.accumulator(self._real))

    def _round(self, values: Any) -> Any:
        return values

    def _store(self, values: Any) -> Any:
        return self._library.converted(values, self._real)

    def _total(self, rows: Any, ranks: int) -> Any:
        if self._dtype.kind == "c" and self._reduction == "prod":
            product = _pairwise(self._multiply, _ComplexRows(rows[:, 0::2], rows[:, 1::2]), ranks)
            return self._module.stack([product.real, product.imag], -1)
        total = _pairwise(lambda left, right: self._round(self._combine(left, right)), rows, ranks)
        if self._reduction == "avg":
            # Given a number, the libraries multiply by its reciprocal.
            return self._round(total / self._module.full_like(total[:, :1], ranks))
        return total

    def _multiply(self, left: "_ComplexRows", right: "_ComplexRows") -> "_ComplexRows":
        a, b, c, d, rounded = left.real, left.imag, right.real, right.imag, self._round
        return _ComplexRows(
            rounded(rounded(a * c) - rounded(b * d)), rounded(rounded(a * d) + rounded(b * c))
        )

    def _with_one_nan(self, is_nan: Any, bits: Any, dtype: DType) -> Any:
        nan = int(np.array(np.nan, dtype).view(_bits(dtype)))
        return self._library.replaced(bits, is_nan, nan)


class SubnormalFold(KernelFold):
    """For kernels that flush float32 subnormals to zero, as CuPy compiles its own to.

    Each step is taken in float64 and rounded as float32 would be, which gives the same number.
    Subnormals come and go as integers.
    """

    def _load(self, values: Any) -> Any:
        library, where = self._library, self._module.where
        bits = library.reinterpreted(values := super()._load(values), _INT32)
        small = library.converted(bits & 0x7FFFFFFF, _FLOAT64) * (1 / _SUBNORMAL_STEPS)
        is_small = small < _SMALLEST_NORMAL
        return where(is_small, where(bits < 0, -small, small), library.converted(values, _FLOAT64))

    def _round(self, values: Any) -> Any:
        converted = self._library.converted
        small = self._module.round(values * _SUBNORMAL_STEPS) * (1 / _SUBNORMAL_STEPS)
        normal = converted(converted(values, _FLOAT32), _FLOAT64)
        return self._module.where(abs(values) < _SMALLEST_NORMAL, small, normal)

    def _store(self, values: Any) -> Any:
        converted, reinterpreted = self._library.converted, self._library.reinterpreted
        sign = converted(reinterpreted(values, _INT64) >> 32, _INT32) & -0x80000000
        small = converted((size := abs(values)) * _SUBNORMAL_STEPS, _INT32) | sign
        normal = reinterpreted(converted(values, _FLOAT32), _INT32)
        bits = self._module.where(size < _SMALLEST_NORMAL, small, normal)
        return super()._store(reinterpreted(bits, _FLOAT32))


@dataclass
class _ComplexRows:
    real: Any
    imag: Any

    def __getitem__(self, rows: slice) -> "_ComplexRows":
        return _ComplexRows(self.real[rows], self.imag[rows])


def _pairwise(combine: Callable[[Any, Any], Any], rows: Any, count: int) -> Any:
    """The contract's order, with all pairs of a round in one step. Gives one row."""
    carried = None
    while count > 1:
        if count % 2:
            odd = rows[count - 1 : count]
            carried = odd if carried is None else combine(odd, carried)
        count //= 2
        rows = combine(rows[0 : 2 * count : 2], rows[1 : 2 * count : 2])
    return rows if carried is None else combine(rows, carried)


def _bits(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")
