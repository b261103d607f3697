"""Loops that NumPy is slow at. Imported only for arrays large enough to repay compiling them."""

import numpy as np
from numba import njit
from numpy import float32, uint32

from ..dtypes import BFLOAT16


@njit(nogil=True)
def add_rows(sums: np.ndarray, rows: np.ndarray, terms: np.ndarray, places: np.ndarray) -> None:
    for i in range(len(rows)):
        total, term = sums[rows[i]], terms[places[i]]
        for j in range(len(total)):
            total[j] += term[j]


# Numba has no float16, and NumPy's casts take 50 ns for each subnormal, as probabilities often
# are. These have no branches, so they vectorise.


@njit(nogil=True)
def widen_float16(bits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(bits)):
        magnitude = uint32(bits[i] & 0x7FFF)
        rebias = uint32(224 << 23) if magnitude >= 0x7C00 else uint32(112 << 23)
        normal = uint32(uint32(magnitude << 13) + rebias).view(float32)
        value = float32(np.int32(magnitude)) * float32(2.0**-24) if magnitude < 0x400 else normal
        out[i] = -value if bits[i] & 0x8000 else value


@njit(nogil=True)
def narrow_to_float16(bits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(bits)):
        magnitude = uint32(bits[i] & 0x7FFFFFFF)
        odd = uint32(magnitude >> 13) & 1
        normal = min(uint32(uint32(magnitude - (112 << 23) + 0xFFF + odd) >> 13), uint32(0x7C00))
        # Adding 0.5 rounds to a multiple of 2**-24, which is the spacing of the subnormals.
        subnormal = float32(uint32(magnitude).view(float32) + float32(0.5)).view(uint32)
        half = uint32(subnormal - (126 << 23)) if magnitude < 113 << 23 else normal
        out[i] = uint32(bits[i] >> 16) & 0x8000 | (
            uint32(0x7E00) if magnitude > 255 << 23 else half
        )


@njit(nogil=True)
def widen_bfloat16(bits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(bits)):
        out[i] = uint32(uint32(bits[i]) << 16).view(float32)


@njit(nogil=True)
def narrow_to_bfloat16(bits: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(bits)):
        high = uint32(bits[i] >> 16)
        nearest = uint32(uint32(bits[i] + 0x7FFF + (high & 1)) >> 16)
        out[i] = uint32(high | 0x40) if uint32(bits[i] & 0x7FFFFFFF) > 255 << 23 else nearest


WIDEN = {np.dtype(np.float16): widen_float16, BFLOAT16: widen_bfloat16}
NARROW = {np.dtype(np.float16): narrow_to_float16, BFLOAT16: narrow_to_bfloat16}
