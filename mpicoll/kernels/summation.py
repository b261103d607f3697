"""Exact sums. A total is one long integer in units of the least double, held as 32-bit limbs.

Each limb has a word to itself, so that adding totals word by word is exact in any order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .routing import Words

LIMB_BITS = 32
LIMB_MASK = (1 << LIMB_BITS) - 1
LIMBS = 68
NANS, INFINITIES, NEGATIVE_INFINITIES, TOTAL_WORDS = range(LIMBS, LIMBS + 4)
"""After the limbs, how many of each there were."""
FRACTION_BITS = 52
SPECIAL_EXPONENT = 0x7FF
_INFINITY = SPECIAL_EXPONENT << FRACTION_BITS
_NAN = _INFINITY | 1 << FRACTION_BITS - 1
_SIGN = -(1 << 63)


class Summation(NamedTuple):
    """A backend's two kernels. All arrays are contiguous."""

    accumulate: Callable[..., Any]
    """(totals, x, y, rows, length): add each row of float64 `x`, or of `x * y`, to its total."""
    conclude: Callable[..., Any]
    """(totals, results, rows, precision, lowest): `rounded` for each, into float64 `results`."""


def carry(total: Words) -> None:
    """Bring each limb into its 32 bits. The last one keeps the sign."""
    for limb in range(LIMBS - 1):
        total[limb + 1] += total[limb] >> LIMB_BITS
        total[limb] &= LIMB_MASK


def rounded(total: Words, precision: int, lowest: int) -> int:
    """The bits of the double nearest to `total` that has `precision` bits, none below `lowest`."""
    if total[NANS] or (total[INFINITIES] and total[NEGATIVE_INFINITIES]):
        return _NAN
    if total[INFINITIES] or total[NEGATIVE_INFINITIES]:
        return _INFINITY if total[INFINITIES] else _INFINITY + _SIGN
    carry(total)
    sign = _SIGN if total[LIMBS - 1] < 0 else 0
    if sign:
        for limb in range(LIMBS):
            total[limb] = -total[limb]
        carry(total)
    top = LIMBS - 1
    while top > 0 and total[top] == 0:
        top -= 1
    length = top * LIMB_BITS
    while total[top] >> length - top * LIMB_BITS:
        length += 1
    # One bit more than is kept, and whether any below that is set.
    last = max(length - precision, lowest)
    kept = rest = 0
    for limb in range(top + 1):
        shift = limb * LIMB_BITS - (last - 1)
        if shift >= 0:
            kept += total[limb] << shift
        else:
            kept += total[limb] >> min(-shift, LIMB_BITS)
            rest |= total[limb] & (1 << min(-shift, LIMB_BITS)) - 1
    kept = (kept >> 1) + (kept & 1 and (rest != 0 or kept & 2 != 0))
    while 0 < kept < 1 << FRACTION_BITS and last > 0:
        kept, last = kept << 1, last - 1
    # The leading bit adds one to the exponent, as a carry out of the fraction does.
    if last + (kept >> FRACTION_BITS) >= SPECIAL_EXPONENT:
        return _INFINITY + sign
    return ((last << FRACTION_BITS) + kept if kept else 0) + sign
