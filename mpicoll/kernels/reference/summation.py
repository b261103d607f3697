"""Exact sums in plain integer arithmetic."""

import numpy as np

from ..summation import (
    FRACTION_BITS,
    INFINITIES,
    LIMB_BITS,
    LIMB_MASK,
    NANS,
    SPECIAL_EXPONENT,
    TOTAL_WORDS,
    Summation,
    rounded,
)
from .numerics import standard_arithmetic

_COLUMNS = 1 << 15


def _accumulate(
    totals: np.ndarray, x: np.ndarray, y: np.ndarray | None, rows: int, length: int
) -> None:
    x, y = x.reshape(rows, length), None if y is None else y.reshape(rows, length)
    for start in range(0, length, _COLUMNS):
        columns = slice(None), slice(start, start + _COLUMNS)
        with standard_arithmetic():
            _add_rows(totals, (x[columns] if y is None else x[columns] * y[columns]).view(np.int64))


def _add_rows(totals: np.ndarray, bits: np.ndarray) -> None:
    rows = len(bits)
    words, start = totals.reshape(-1), np.arange(rows)[:, None] * TOTAL_WORDS
    exponent, is_negative = bits >> FRACTION_BITS & SPECIAL_EXPONENT, bits < 0
    fraction, is_finite = bits & (1 << FRACTION_BITS) - 1, exponent != SPECIAL_EXPONENT
    np.add.at(words, (start + np.where(fraction, NANS, INFINITIES + is_negative))[~is_finite], 1)
    value = (fraction | (exponent > 0).astype(np.int64) << FRACTION_BITS) * is_finite
    limb, shift = np.divmod(np.maximum(exponent - 1, 0), LIMB_BITS)
    low, high = (value & LIMB_MASK) << shift, value >> LIMB_BITS << shift
    pieces = low & LIMB_MASK, (low >> LIMB_BITS) + (high & LIMB_MASK), high >> LIMB_BITS
    for place, piece in enumerate(pieces):
        np.add.at(
            words, (start + limb + place).ravel(), np.where(is_negative, -piece, piece).ravel()
        )
    by_row = words.reshape(rows, TOTAL_WORDS)
    carries = by_row[:, : NANS - 1] >> LIMB_BITS
    by_row[:, : NANS - 1] &= LIMB_MASK
    by_row[:, 1:NANS] += carries


def _conclude(
    totals: np.ndarray, results: np.ndarray, rows: int, precision: int, lowest: int
) -> None:
    each = totals.reshape(rows, TOTAL_WORDS).tolist()
    results.reshape(-1).view(np.int64)[:] = [rounded(total, precision, lowest) for total in each]


SUMMATION = Summation(_accumulate, _conclude)
