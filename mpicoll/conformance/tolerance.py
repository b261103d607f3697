"""Where a reduction may differ from the reference's bits, and by how much.

A plug-in may give another NaN. A backend without `exact_order` may add and multiply in any order,
so its result must lie within a forward error bound of the exact one, worked out in long double.
"""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..dtypes import COMPLEXES, FLOATS, DType, accumulator

Excuse = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the flat result and the reference's, a mask of the elements that are near enough."""


def excuse(
    dtype: DType, op: str, exact_order: bool, operands: Callable[[], Sequence[np.ndarray]]
) -> Excuse | None:
    """The latitude of a reduction, if it has any. `operands` gives each rank's share in it."""
    if dtype not in (*FLOATS, *COMPLEXES):
        return None
    if exact_order or op in ("max", "min"):
        return same_but_for_nan_payloads
    return lambda found, _: within_bound(found, np.stack([x.reshape(-1) for x in operands()]), op)


def same_but_for_nan_payloads(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Which elements have the same bits, or a NaN in the same place."""
    if found.dtype.kind == "c":
        real, imag = (same_but_for_nan_payloads(f(found), f(expected)) for f in (np.real, np.imag))
        return real & imag
    bits = f"u{found.itemsize}"
    with np.errstate(all="ignore"):
        return (found.view(bits) == expected.view(bits)) | (np.isnan(found) & np.isnan(expected))


def within_bound(found: np.ndarray, operands: np.ndarray, op: str) -> np.ndarray:
    """Which elements of `found` some order of reducing the rows of `operands` could give."""
    with np.errstate(all="ignore"):
        if found.dtype.kind != "c":
            return (_product if op == "prod" else _sum)(found, _wide(operands), op)
        if op == "prod":
            return _complex_product(found, operands.astype(np.clongdouble))
        real, imag = (_sum(f(found), _wide(f(operands)), op) for f in (np.real, np.imag))
        return real & imag


class _Arithmetic:
    """The limits of the type in which `dtype` is accumulated."""

    def __init__(self, dtype: DType, roundings: float) -> None:
        info: Any = ml_dtypes.finfo(accumulator(dtype))
        self.error = (1 + np.longdouble(info.eps) / 2) ** roundings - 1
        """The most relative error of so many roundings."""
        self.overflow = np.longdouble(info.max) / (1 + self.error)
        self.underflow = np.longdouble(info.tiny) * (1 + self.error)
        self.least = np.longdouble(info.smallest_subnormal)


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(accumulator(x.dtype)).astype(np.longdouble)


def _between(found: np.ndarray, exact: np.ndarray, bound: np.ndarray) -> np.ndarray:
    # Rounding keeps order, so rounding the ends allows for the one rounding of a half type.
    dtype = found.dtype
    low, high = (
        end.astype(accumulator(dtype)).astype(dtype) for end in (exact - bound, exact + bound)
    )
    return (low <= found) & (found <= high)


def _sum(found: np.ndarray, x: np.ndarray, op: str) -> np.ndarray:
    ranks, is_avg = len(x), op == "avg"
    # An average may multiply by a rounded 1/n, before summing or after.
    arithmetic = _Arithmetic(found.dtype, ranks - 1 + 2 * is_avg + ranks / 1024)
    finite = np.where(np.isfinite(x), x, 0)
    above, below = np.maximum(finite, 0).sum(0), np.maximum(-finite, 0).sum(0)
    exact, bound = x.sum(0), arithmetic.error * (above + below)
    if is_avg:
        exact, bound = exact / ranks, bound / ranks + ranks * arithmetic.least
    rises = (x == np.inf).any(0) | (above >= arithmetic.overflow)
    falls = (x == -np.inf).any(0) | (below >= arithmetic.overflow)
    return np.select(
        [np.isnan(found), found == np.inf, found == -np.inf],
        [np.isnan(exact) | (rises & falls), rises & (exact > -np.inf), falls & (exact < np.inf)],
        False,
    ) | _between(found, exact, bound)


def _reach(x: np.ndarray, arithmetic: _Arithmetic) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whether a partial product may overflow, whether underflow, and the error of the latter."""
    sizes = np.where(np.isfinite(x) & (x != 0), abs(x), 1)
    largest, smallest = np.maximum(sizes, 1).prod(0), np.minimum(sizes, 1).prod(0)
    underflows = smallest < arithmetic.underflow
    lost = np.where(underflows, 2 * len(x) * arithmetic.least * largest, 0)
    return largest >= arithmetic.overflow, underflows, lost


def _product(found: np.ndarray, x: np.ndarray, op: str) -> np.ndarray:
    arithmetic = _Arithmetic(found.dtype, len(x) - 1 + len(x) / 1024)
    overflows, underflows, lost = _reach(x, arithmetic)
    exact, has_zero, has_inf = x.prod(0), (x == 0).any(0), np.isinf(x).any(0)
    must_be_nan = np.isnan(x).any(0) | (has_zero & has_inf)
    grows, vanishes = overflows | has_inf, underflows | has_zero
    signed_right = np.signbit(found) == (np.signbit(x).sum(0) % 2 == 1)
    near = _between(found, exact, arithmetic.error * abs(exact) + np.where(has_zero, 0, lost))
    near |= (np.isinf(found) & grows & ~has_zero) | (np.isinf(lost) & ~has_inf)
    return np.where(
        np.isnan(found), must_be_nan | (grows & vanishes), near & signed_right & ~must_be_nan
    )


def _complex_product(found: np.ndarray, x: np.ndarray) -> np.ndarray:
    # One complex product errs by under three roundings, measured on its modulus.
    arithmetic = _Arithmetic(found.real.dtype, 3 * len(x))
    overflows, _, lost = _reach(x, arithmetic)
    exact, all_finite = x.prod(0), np.isfinite(x).all(0)
    near = ~(abs(found - exact) > arithmetic.error * abs(exact) + lost)
    return np.where(np.isfinite(found), all_finite & near, overflows | ~all_finite)
