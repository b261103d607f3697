"""The numeric contract, in NumPy."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ... import dtypes

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_LOGICAL: dict[str, np.ufunc] = {
    "band": np.logical_and,
    "bor": np.logical_or,
    "bxor": np.logical_xor,
}

_libm = ctypes.PyDLL("libm.so.6")
_FloatEnvironment = ctypes.c_char * 64
_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)


@contextmanager
def standard_arithmetic() -> Iterator[None]:
    """Set aside the caller's np.errstate, rounding mode and flush-to-zero mode."""
    saved = _FloatEnvironment()
    _libm.fegetenv(saved)
    try:
        _libm.fesetenv(_DEFAULT_ENVIRONMENT)
        with np.errstate(all="ignore"):
            yield
    finally:
        _libm.fesetenv(saved)


def fold(parts: Sequence[np.ndarray], reduction: str, out: np.ndarray) -> None:
    """Reduce one part from each rank into `out`, which may be one of them."""
    if len(parts) == 1:
        np.copyto(out, parts[0])
        return
    wide = dtypes.accumulator(out.dtype)
    with standard_arithmetic():
        finish(
            _tree(parts, reduction, out if wide == out.dtype else None), reduction, len(parts), out
        )


def _tree(parts: Sequence[np.ndarray], reduction: str, out: np.ndarray | None = None) -> np.ndarray:
    if len(parts) == 1:
        return parts[0].astype(dtypes.accumulator(parts[0].dtype), copy=False)
    # Pairing neighbours round after round leaves the largest power of two on the left.
    left = 1 << (len(parts) - 1).bit_length() - 1
    return combine(_tree(parts[:left], reduction), _tree(parts[left:], reduction), reduction, out)


def combine(
    left: np.ndarray, right: np.ndarray, reduction: str, out: np.ndarray | None = None
) -> np.ndarray:
    """One step of a reduction, on flat accumulators. `out` may be either operand."""
    out = np.empty_like(left) if out is None else out
    kind = left.dtype.kind
    if kind == "b":
        _LOGICAL[dtypes.logical(reduction)](left.view(np.uint8), right.view(np.uint8), out=out)
    elif kind == "c" and reduction == "prod":
        # Spelled out, because NumPy's own product may fuse a multiplication with an addition.
        a, b, c, d = left.real, left.imag, right.real, right.imag
        out.real, out.imag = a * c - b * d, a * d + b * c
    elif kind == "f" and reduction in ("max", "min"):
        # Of two equal values only zeros differ, in the sign bit.
        tied = np.flatnonzero(left == right)
        first, second = left.flat[tied], right.flat[tied]
        _UFUNCS[reduction](left, right, out=out)
        out.flat[tied] = np.where(np.signbit(first) == (reduction == "min"), first, second)
    else:
        _UFUNCS[reduction](left, right, out=out)
    return out


def finish(total: np.ndarray, reduction: str, ranks: int, out: np.ndarray) -> None:
    """Turn the accumulator of all `ranks`, which this may change, into the result."""
    if total.dtype.kind in "fc" and total.size:
        reals = total.view(total.real.dtype)
        if reduction == "avg":
            np.divide(reals, reals.dtype.type(ranks), out=reals)
        # Which NaN an operation gives depends on the processor, so all become the same one.
        if np.isnan(reals.min()):
            reals[np.isnan(reals)] = np.nan
    if total is not out:
        np.copyto(out, total, casting="unsafe")
