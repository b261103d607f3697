"""What each collective must give, as a serial NumPy function of all ranks' inputs.

It shares no code with any backend, so that it can judge the reference too.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from ..collectives import COLLECTIVES, Everyone
from ..dtypes import HALVES, native

_ON_INTEGERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_IDENTITIES = {"sum": 0, "prod": 1, "band": -1, "bor": 0, "bxor": 0}


def results(
    name: str,
    inputs: Sequence[Any],
    *,
    op: str = "sum",
    root: int = 0,
    axis: int = 0,
    concat_axis: int | None = None,
    counts: Any = None,
) -> list[Any]:
    """Each rank's result of collective `name`, or None where it gets none.

    `inputs[r]` is rank r's `x`. For scatterv `counts` is the root's argument, and for alltoallv
    `counts[r]` is rank r's. In a transposition `axis` is the one that is split.
    """
    plain: list[Any] = [x if x is None else _plain(x) for x in inputs]
    concat_axis = axis if concat_axis is None else concat_axis

    def reduce(operands: Sequence[Any]) -> Any:
        if operands or op not in _IDENTITIES:
            return reduced(operands, op) if operands else None
        return np.full(plain[0].shape, _IDENTITIES[op]).astype(plain[0].dtype)

    call = Everyone(plain, reduce, root, axis, concat_axis, counts)
    return COLLECTIVES[name].expected(call)


def reduced(inputs: Sequence[Any], op: str = "sum") -> np.ndarray:
    """The reduction of one array from each rank, bit for bit."""
    first = _plain(inputs[0])
    if len(inputs) == 1:
        return first
    with np.errstate(all="ignore"):
        level = [_widened(_plain(x).reshape(-1)) for x in inputs]
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=False)
            odd_one = level[-1:] if len(level) % 2 else []
            level = [*(_step(left, right, op) for left, right in pairs), *odd_one]
        total = level[0]
        if total.dtype.kind in "fc":
            parts = total.view(total.real.dtype)
            if op == "avg":
                parts /= len(inputs)
            parts[np.isnan(parts)] = np.nan
        return total.astype(first.dtype).reshape(first.shape)


def extreme_ranks(inputs: Sequence[Any], op: str) -> np.ndarray:
    """For each element, the first rank that has a NaN, or else the "min" or "max"."""
    stacked = np.stack([_widened(_plain(x)) for x in inputs])
    return np.asarray(stacked.argmin(0) if op == "min" else stacked.argmax(0), np.int64)


def exact_sum(terms: np.ndarray) -> np.ndarray:
    """The sum of `terms` as fractions, rounded once to their dtype."""
    if terms.dtype.kind == "c":
        parts = np.stack([exact_sum(terms.real), exact_sum(terms.imag)])
        return parts.view(terms.dtype).reshape(())
    with np.errstate(all="ignore"):
        values, info = terms.astype(float).reshape(-1), ml_dtypes.finfo(terms.dtype)
        if special := values[~np.isfinite(values)].sum():
            return np.array(np.nan if np.isnan(special) else special).astype(terms.dtype)
    total = sum(map(Fraction, values.tolist()), Fraction())
    exponent = int(abs(total) * 2**1074).bit_length() - 1075
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(total / unit) * unit
    too_large = np.inf if total > 0 else -np.inf
    return np.array(float(rounded) if abs(rounded) <= float(info.max) else too_large, terms.dtype)


def _plain(x: Any) -> np.ndarray:
    array = np.asarray(x)
    return array.astype(native(array.dtype), order="C")


def _widened(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "b":
        return x.view(np.uint8) != 0
    return x.astype(np.float32) if x.dtype in HALVES else x


def _step(left: np.ndarray, right: np.ndarray, op: str) -> np.ndarray:
    if left.dtype.kind in "biu":
        return _ON_INTEGERS[op](left, right)
    if op in ("sum", "avg"):
        return left + right
    if op == "prod" and left.dtype.kind == "c":
        product = np.empty_like(left)
        product.real = left.real * right.real - left.imag * right.imag
        product.imag = left.real * right.imag + left.imag * right.real
        return product
    if op == "prod":
        return left * right
    below = (left < right) | ((left == right) & np.signbit(left))
    chosen = np.where(below == {"min": True, "max": False}[op], left, right)
    chosen[np.isnan(left) | np.isnan(right)] = np.nan
    return chosen
