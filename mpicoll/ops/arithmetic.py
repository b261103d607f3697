"""The arithmetic of the embedding and the softmax, on the host. Half types work in float32."""

from collections.abc import Iterator

import numpy as np

from ..dtypes import HALVES, DType, accumulator, native

COMPILE_FROM = 1 << 15
"""Elements from which a compiled loop takes over from NumPy's. Both give the same values."""
_BLOCK = 1 << 17
"""Elements that go through all steps while they are in the cache."""


def widened(x: np.ndarray, dtype: DType | None = None) -> np.ndarray:
    """`x` in `dtype`, by default the one that it is summed in. It may be `x` itself."""
    wide = accumulator(native(x.dtype)) if dtype is None else dtype
    if x.dtype not in HALVES or wide != np.float32 or x.size < COMPILE_FROM:
        return x.astype(wide, copy=False)
    from .compiled import WIDEN

    result = np.empty(x.shape, wide)
    WIDEN[x.dtype](x.ravel().view(np.uint16), result.ravel())
    return result


def round_into(out: np.ndarray, x: np.ndarray) -> None:
    """Round float32 values to nearest even in `out`, a contiguous array of a half type."""
    if x.size < COMPILE_FROM:
        out[...] = x
        return
    from .compiled import NARROW

    NARROW[out.dtype](x.ravel().view(np.uint32), out.ravel().view(np.uint16))


def add_rows(sums: np.ndarray, rows: np.ndarray, terms: np.ndarray, places: np.ndarray) -> None:
    """Add `terms[places[i]]` to `sums[rows[i]]` for each i in turn."""
    if len(rows) * sums.shape[1] < COMPILE_FROM:
        np.add.at(sums, rows, terms[places])
        return
    from . import compiled

    compiled.add_rows(sums, rows, np.require(terms, requirements=["C", "A"]), places)


def exponentiate(x: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's highest value and sum of exp(x - highest), whose terms a wide `out` gets."""
    wide = accumulator(out.dtype)
    highest, total = np.empty(len(x), wide), np.empty(len(x), wide)
    floor = np.finfo(wide).min  # A shard may be masked out entirely with -inf.
    for block in _blocks(x):
        part = widened(x[block])
        place = out[block] if out.dtype == wide else part
        part.max(1, out=highest[block], initial=floor)
        np.exp(np.subtract(part, highest[block, None], out=place), out=place)
        place.sum(1, out=total[block])
    return highest.astype(np.float64), total


def normalize(x: np.ndarray, out: np.ndarray, highest: np.ndarray, factor: np.ndarray) -> None:
    """After `exponentiate`, make each row of `out` exp(x - highest) * factor."""
    if out.dtype not in HALVES:
        scale(out, out, factor)
        return
    shift, factor = highest.astype(np.float32), factor.astype(np.float32)
    for block in _blocks(x):  # Worked out again, so as to round only once.
        part = widened(x[block])
        np.exp(np.subtract(part, shift[block, None], out=part), out=part)
        round_into(out[block], np.multiply(part, factor[block, None], out=part))


def scale(x: np.ndarray, out: np.ndarray, factor: np.ndarray) -> None:
    """Make each row of `out` that of `x` times its `factor`."""
    column = factor.astype(accumulator(out.dtype))[:, None]
    if out.dtype not in HALVES:
        np.multiply(x, column, out=out)
        return
    for block in _blocks(x):
        part = widened(x[block])
        round_into(out[block], np.multiply(part, column[block], out=part))


def _blocks(x: np.ndarray) -> Iterator[slice]:
    height = max(1, _BLOCK // max(1, x.shape[1]))
    return (slice(top, top + height) for top in range(0, len(x), height))
